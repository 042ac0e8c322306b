"""One trial: draw a model, attack it through its defence, and judge the copy against the truth."""

import hashlib
import math
import time
from dataclasses import replace
from decimal import Decimal

from attacks.causes import OUT_OF_QUERIES
from attention_core.errors import InputError
from attention_core.models.protocol import Model
from attention_core.models.random import random_model
from extractor.api import attack
from extractor.judge.truth import score
from extractor.lab.sweep.records import Cell, Shape, Trial
from extractor.run.results import Result
from victim_server.victim import Victim


def derived_seed(purpose: str, seed: int, index: int) -> int:
    """A one-way hash, so that the seed given to an attack leads to neither model nor noise."""
    return int.from_bytes(hashlib.sha256(f"{purpose}/{seed}/{index}".encode()).digest()[:6])


def drawn_model(shape: Shape, seed: int, index: int) -> Model:
    """Every defence and method meets the same models, so that their results can be compared."""
    return random_model(**vars(shape), seed=derived_seed("model", seed, index))


def run_trial(cell: Cell, index: int, seed: int, own_model: Model | None = None) -> Trial:
    """Never raises: a crash is recorded as one, so that it cannot pass for a defence holding."""
    started = time.perf_counter()
    try:
        trial = _attacked(cell, index, seed, own_model or drawn_model(cell.shape, seed, index))
    except Exception as error:
        trial = Trial(cell, index, "error", reason=f"{type(error).__name__}: {error}")
    return replace(
        trial,
        model_seed=None if own_model else derived_seed("model", seed, index),
        seconds=round(time.perf_counter() - started, 3),
    )


def _attacked(cell: Cell, index: int, seed: int, model: Model) -> Trial:
    # A rate limit changes no answer, so its delay is worked out instead of waited for.
    flags = replace(cell.defence, rate=None).flags()
    victim = Victim(model, **flags, seed=derived_seed("noise", seed, index))
    try:
        result = attack(
            victim,
            method=cell.method,
            heads=cell.shape.heads,
            rank=cell.shape.rank,
            bias=cell.shape.bias,
            transformer=cell.shape.ffn is not None,
            max_queries=cell.budget,
            seed=derived_seed("attack", seed, index),
        )
    except InputError as error:
        return Trial(cell, index, "not applicable", reason=str(error))
    if was_cut_off(result):
        return Trial(cell, index, "error", result.status, reason=result.reason)
    return judged(cell, index, model, result)


def was_cut_off(result: Result) -> bool:
    """Whether it ended for another reason than its budget or quota, which proves nothing."""
    return result.status == "incomplete" and result.cause_code not in OUT_OF_QUERIES


def judged(cell: Cell, index: int, truth: Model, result: Result) -> Trial:
    """Judge whatever copy the attack ended with, whether or not it vouched for it."""
    trial = Trial(
        cell,
        index,
        "not extracted",
        result.status,
        result.method,
        result.queries_sent,
        error_estimate=_finite(result.error_estimate),
        reason=result.reason,
    )
    copy = result.last_copy
    if copy is None:
        return trial
    found = score(truth, copy, cell.defence.precision)
    return replace(
        trial,
        outcome="extracted" if found.passes() else "not extracted",
        error=_finite(found.error),
        relative_error=_finite(found.comparison.relative_error),
        output_error=_finite(found.comparison.output_error),
    )


def _finite(figure: Decimal | None) -> float | None:
    return float(figure) if figure is not None and math.isfinite(figure) else None
