"""What a defence costs an honest user: the error of its answers on ordinary inputs.

Ordinary inputs are sequences of 1 to 32 standard normal tokens. An honest user obeys a cap by
scaling a long token down to it, or by keeping only the last tokens of a long sequence.
"""

from collections.abc import Sequence
from dataclasses import replace
from decimal import Decimal

import numpy as np

from attention_core.errors import Refusal
from attention_core.evaluation.rounded import evaluate
from attention_core.models.protocol import Model
from attention_core.models.random import random_stream
from attention_core.numbers import Floats, Numbers
from attention_core.precision import MAX_DIGITS, Precision
from extractor.lab.sweep.records import DefenceSettings, HonestCost, Shape
from extractor.lab.sweep.trials import derived_seed, drawn_model
from victim_server.victim import Victim

_LENGTHS = (1, 2, 4, 8, 16, 32) * 10
_MODELS = 4


def measure_cost(
    shape: Shape, defence: DefenceSettings, seed: int, own_model: Model | None = None
) -> HonestCost:
    """Pooled over the sweep's first models. A quota or rate limit changes no answer."""
    flags = replace(defence, quota=None, rate=None).flags()
    precision = Precision.parse(defence.precision)
    fine = f"digits:{min(MAX_DIGITS, int(precision.digits) + 12)}"
    served, wanted, within_caps, altered = [], [], [], []
    for index in range(_MODELS):
        model = own_model or drawn_model(shape, seed, index)
        rng = random_stream("honest", derived_seed("honest", seed, index))
        ordinary = [rng.normal(size=(length, shape.dim)) for length in _LENGTHS]
        sent = [obeying(sequence, defence) for sequence in ordinary]
        changed = [not np.array_equal(x, y) for x, y in zip(ordinary, sent, strict=True)]
        try:
            answers = Victim(model, **flags, seed=int(rng.integers(2**62))).answer(sent)
            within_caps.append(evaluate(model, sent, fine))
            wanted.append(evaluate(model, ordinary, fine) if any(changed) else within_caps[-1])
        except Refusal as refusal:
            return HonestCost(shape, defence, None, None, 0.0, str(refusal))
        served.append(
            _best_guess(answers, within_caps[-1]) if precision.kind == "label" else answers
        )
        altered += changed
    errors = _relative_rms(served, wanted), _relative_rms(served, within_caps)
    return HonestCost(shape, defence, *errors, float(np.mean(altered)))


def obeying(sequence: Floats, defence: DefenceSettings) -> Floats:
    """The nearest sequence that the caps allow."""
    kept = sequence[-(defence.max_length or len(sequence)) :]
    cap = (defence.max_norm or np.inf) * (1 - 1e-9)
    return np.asarray(kept * np.minimum(1, cap / np.linalg.norm(kept, axis=1, keepdims=True)))


def _best_guess(labels: Numbers, outputs: Numbers) -> Numbers:
    """The most that a label tells about an output: the mean of the outputs with that label."""
    means = {x: outputs.values[labels.values == x].mean() for x in np.unique(labels.values)}
    return Numbers(np.array([means[label] for label in labels.values]))


def _relative_rms(served: Sequence[Numbers], truth: Sequence[Numbers]) -> float:
    exact = Numbers.concatenate(truth)
    missed, whole = (
        sum((x * x for x in numbers.decimals()), Decimal(0))
        for numbers in (Numbers.concatenate(served) - exact, exact)
    )
    return float((missed / whole).sqrt()) if whole else float(bool(missed))
