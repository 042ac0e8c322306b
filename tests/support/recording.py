"""Seeing an attack's own Recovery, and holding its error draws against the truth."""

from dataclasses import replace

import numpy as np

import extractor
from attention_core import AttentionModel
from attention_core.data.queries import Queries
from victim_server import Victim


def recorded(attack, truth, precision="float32", victim=None, run=None, **settings):
    """The result, the attack's own Recovery, and the copies that it showed on the way."""
    recoveries, copies = [], []

    def watched(target):
        recoveries.append((yield from attack(replace(target, checkpoint=copies.append))))
        return recoveries[-1]

    if "max_heads" not in settings:
        settings.setdefault("heads", truth.heads)
    served = Victim(truth, precision, seed=0, **victim or {})
    result = extractor.attack(served, run, method=watched, bias=truth.has_bias, **settings)
    return result, recoveries[-1] if recoveries else None, copies


def output_errors(truth, recovery, cap=np.inf):
    """The copy's true RMS error, and the one that its error draws predict."""
    X = np.random.default_rng(0).normal(size=(300, 5, truth.dim))
    X *= np.minimum(1, cap / np.linalg.norm(X, axis=2, keepdims=True))
    queries, copy, changes = Queries.of(X), recovery.model, []
    outputs = copy.in_floats().outputs(queries)
    assert 0 < len(recovery.error_draws) <= 16
    for draw in recovery.error_draws:
        parts = {name: getattr(copy, name).values for name in ("W", "v", "b", "offset")}
        step = 1e-6 / max(float(np.abs(part).max()) for part in draw.values())
        for name, part in draw.items():
            assert part.shape == parts[name].shape
            parts[name] = parts[name] + step * part.astype(float)
        changes.append((AttentionModel(**parts).in_floats().outputs(queries) - outputs) / step)
    misses = outputs - truth.in_floats().outputs(queries)
    return np.sqrt(np.mean(misses**2)), np.sqrt(np.mean(np.square(changes)))


def assert_draws_are_honest(truth, recovery, cap=np.inf, factor=2):
    true, predicted = output_errors(truth, recovery, cap)
    assert true / factor < predicted < factor * true, (true, predicted)
