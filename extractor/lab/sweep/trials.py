"""One trial: draw a model, attack it through its defence, and judge the copy against the truth."""

import hashlib
import math
import time
from collections.abc import Callable, Reversible, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache
from itertools import takewhile
from typing import Any

import numpy as np

from attacks.causes import OUT_OF_QUERIES
from attention_core.data.ordinary_inputs import standard_inputs, within_caps
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.models.heads import Model
from attention_core.models.protocol import AnyModel
from attention_core.models.random import random_model, random_stream
from attention_core.truth.closeness import fidelity_bar, is_working_copy
from attention_core.truth.scoring import score, true_fidelity, true_service_error
from extractor.api import attack
from extractor.judge.honest_inputs import units_of
from extractor.lab.sweep.records import Cell, Outcome, Shape, Trial
from extractor.run.progress import Progress
from extractor.run.results import Result
from victim_server.victim import Victim

Checkpoint = tuple[int, AnyModel]  # the attack's queries so far, and its copy then


@dataclass(frozen=True)
class Supplied:
    """What the user gave a sweep. It goes to the workers, and is never stored."""

    model: AnyModel | None = None
    inputs: Queries | None = None
    fidelity: float | None = None


NOTHING = Supplied()


class Copies(Progress):
    """Keeps the attack's copies as it goes, and passes the rest on."""

    def __init__(self, shown: Progress | None = None) -> None:
        self.copies: list[Checkpoint] = []
        self._shown = shown or Progress()

    def note(self, text: str) -> None:
        self._shown.note(text)

    def update(self, stage: str, done: int, total: int) -> None:
        self._shown.update(stage, done, total)

    def checkpoint(self, queries: int, copy: AnyModel) -> None:
        self.copies.append((queries, copy))


def derived_seed(purpose: str, seed: int, index: int) -> int:
    """Hash a seed, so that the one given to an attack leads to neither model nor noise."""
    return int.from_bytes(hashlib.sha256(f"{purpose}/{seed}/{index}".encode()).digest()[:6])


def drawn_model(shape: Shape, seed: int, index: int) -> Model:
    """Draw a trial's model. Every defence and method meets the same ones, to be comparable."""
    options: dict[str, Any] = {"rank": shape.rank, "ffn": shape.ffn, "bias": shape.bias}
    return random_model(shape.dim, shape.heads, **options, seed=derived_seed("model", seed, index))


def ordinary_inputs(model: AnyModel, own: Supplied, rng: np.random.Generator) -> Queries:
    """Return the user's inputs, or else standard normal ones of lengths that the model takes."""
    inputs = own.inputs or standard_inputs(model.dim, rng, model.intake.length)
    return within_caps(inputs, None, model.intake.max_length)


def run_trial(cell: Cell, index: int, seed: int, own: Supplied = NOTHING) -> Trial:
    """Run one trial. A crash is recorded as one, so that it cannot pass for a defence holding."""
    started = time.perf_counter()
    try:
        trial = _attacked(cell, index, seed, own)
    except Exception as error:
        trial = Trial(cell, index, "error", reason=f"{type(error).__name__}: {error}")
    return replace(
        trial,
        model_seed=None if own.model else derived_seed("model", seed, index),
        seconds=round(time.perf_counter() - started, 3),
    )


def _attacked(cell: Cell, index: int, seed: int, own: Supplied) -> Trial:
    try:
        model, result, copies = attack_cell(cell, index, seed, own)
    except InputError as error:
        return Trial(cell, index, "not applicable", reason=str(error))
    if was_cut_off(result):
        return Trial(cell, index, "error", result.status, reason=result.reason)
    return judged(cell, index, model, result, own, copies)


def attack_cell(
    cell: Cell,
    index: int,
    seed: int,
    own: Supplied,
    input_range: tuple[float, float] | None = None,
) -> tuple[AnyModel, Result, list[Checkpoint]]:
    """Run the attack, and return the true model, the result, and the copies on the way."""
    model, seen = own.model or drawn_model(cell.shape, seed, index), Copies()
    # A rate limit changes no answer, so its delay is worked out instead of waited for.
    flags = cell.defence.flags(without=["rate"])
    result = attack(
        Victim(model, **flags, seed=derived_seed("noise", seed, index)),
        method=cell.method,
        **model.canonical().disclosed(),
        rank=cell.shape.rank,
        max_queries=cell.budget,
        inputs=own.inputs,
        input_range=input_range,
        fidelity=own.fidelity,
        seed=derived_seed("attack", seed, index),
        progress=seen,
    )
    return model, result, seen.copies


def was_cut_off(result: Result) -> bool:
    """Whether it ended for another reason than its budget or quota, which proves nothing."""
    return result.status == "incomplete" and result.cause_code not in OUT_OF_QUERIES


def judged(
    cell: Cell,
    index: int,
    truth: AnyModel,
    result: Result,
    own: Supplied = NOTHING,
    earlier: Sequence[Checkpoint] = (),
) -> Trial:
    """Judge whatever copy the attack ended with, whether or not it vouched for it."""
    defence = cell.defence
    inputs = ordinary_inputs(truth, own, random_stream("sweep/honest", index))
    inputs = within_caps(inputs, defence.max_norm, defence.max_length)
    units = units_of(own.inputs, defence.max_norm) if own.inputs else None
    service = true_service_error(
        truth, inputs, defence.precision, defence.noise, defence.input_precision, defence.top_k
    )
    trial = Trial(
        cell,
        index,
        "not extracted",
        result.status,
        result.method,
        result.queries_sent,
        error_estimate=_finite(result.error_estimate),
        reason=result.reason,
        conclusion=result.conclusion,
        cause_code=result.cause_code,
        fair_trial=bool(result.diagnostics.get("fidelity", {}).get("fair_trial")),
        attack_queries=result.queries,
        fidelity_estimate=result.fidelity_error,
        service_error=service,
    )
    if result.last_copy is None:
        return trial
    copies = dict([*earlier, (result.queries, result.last_copy)])
    errors = {
        n: true_fidelity(truth, copy, inputs, defence.precision, defence.top_k)
        for n, copy in copies.items()
    }
    scored = cache(lambda n: score(truth, copies[n], defence.precision, units))
    final, bar = scored(result.queries), fidelity_bar(service, own.fidelity)
    to_weights = _since(copies, lambda n: scored(n).passes())
    to_copy = _since(
        copies, lambda n: is_working_copy(errors[n], bar) or (final.passes() and scored(n).passes())
    )
    outcome: Outcome = "not extracted" if to_copy is None else "copied"
    return replace(
        trial,
        outcome="extracted" if final.passes() else outcome,
        error=_finite(final.error),
        relative_error=_finite(final.comparison.relative_error),
        output_error=_finite(final.comparison.output_error),
        fidelity_error=errors[result.queries],
        queries_to_copy=to_copy,
        queries_to_weights=to_weights,
        curve=tuple((n, float(f"{error:.3g}")) for n, error in errors.items()),
    )


def _since(counts: Reversible[int], holds: Callable[[int], bool]) -> int | None:
    """The first count of queries from which on something holds, to the end."""
    return min(takewhile(holds, reversed(counts)), default=None)


def _finite(figure: Decimal | None) -> float | None:
    return float(figure) if figure is not None and math.isfinite(figure) else None
