"""One trial: draw a model, attack it through its defence, and judge the copy against the truth."""

import hashlib
import math
import time
from dataclasses import replace
from decimal import Decimal

import numpy as np

from attention_core.errors import InputError
from attention_core.models import AttentionModel, Model
from attention_core.precision import Precision
from attention_core.random_models import random_model
from extractor.api import attack
from extractor.comparison import compare
from extractor.report.records import SUCCESS, Cell, Defence, Shape, Trial
from extractor.results import Result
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
    return result.status == "incomplete" and " ran out" not in (result.cause or "")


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
    comparison = compare(_knowable(truth, cell.defence), _knowable(copy, cell.defence))
    error = _finite(comparison.output_error if cell.shape.ffn else comparison.error)
    return replace(
        trial,
        outcome="extracted" if error is not None and error < SUCCESS else "not extracted",
        error=error,
        relative_error=_finite(comparison.relative_error),
        output_error=_finite(comparison.output_error),
    )


def _knowable(model: Model, defence: Defence) -> Model:
    """Labels at threshold 0, or with an unknown offset, fix only the direction of v."""
    precision = Precision.parse(defence.precision)
    if precision.kind != "label" or not isinstance(model, AttentionModel):
        return model
    size = float(np.linalg.norm(model.v.values))
    if not size or (precision.threshold and not model.has_bias):
        return model
    offset = (float(model.offset.values) - precision.threshold) / size
    return AttentionModel(model.W, model.v.values / size, model.b, offset)


def _finite(figure: Decimal | None) -> float | None:
    return float(figure) if figure is not None and math.isfinite(figure) else None
