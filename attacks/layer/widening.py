"""More heads and neurons than the layer has, and back again.

A student of the right size usually ends with two of its units on one true unit, and none on
another. With twice as many, every true unit is found. A penalty empties most of the spare ones,
and `narrowed` drops the units whose work the others can take over.

A unit is a neuron, or a group of heads that share their keys and values.

A neuron may also be found with the wrong sign, since act(-x) = act(x) - x for all our activations.
So for a while each computes act(x) - m x, and `unmirrored` negates those whose m came out near 1.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from attacks.layer.lessons import Lessons
from attacks.layer.soap import Array
from attacks.layer.student import LayerStudent, Named, drawn
from attention_core.models.architecture import DOWN, OUT, QKV, UP, Architecture
from attention_core.models.torch_layer import MIRRORED
from attention_core.numbers.decimals import Floats, Integers

_WIDER, _FEWEST_GROUPS = 2, 4
_NEW_OUTPUTS = 0.03  # of their usual size, so that new units hardly disturb a good fit
# Small units turn towards the true ones before they grow. That helps the neurons behind pooling.
# For heads it helps on some models and harms on others, so attempts take turns.
_SMALL_HEADS = {QKV + "weight": 0.3, OUT + "weight": 0.1}
_SMALL_NEURONS = {UP + "weight": 0.3, DOWN + "weight": 0.1}
_ROUNDED_TIP = 1e-4  # of the penalty's cone, at a unit's norm of 0
_TOKENS_PER_UNKNOWN = 20  # in the regressions of `narrowed`
_RIDGE = 1e-7  # of their largest term


def widened(
    student: LayerStudent, rng: np.random.Generator, *, fresh: bool, small_heads: bool
) -> LayerStudent:
    """The student's units come first, unless it is to start `fresh`."""
    layer = student.layer
    groups = max(_WIDER * layer.kv_heads, _FEWEST_GROUPS)
    heads = groups * layer.heads // layer.kv_heads
    wide = replace(layer, heads=heads, kv_heads=groups, ffn=_WIDER * layer.ffn)
    weights = drawn(wide.shapes(), rng)
    if fresh:
        small = (_SMALL_HEADS if small_heads else {}) | (
            {} if layer.pooling == "none" else _SMALL_NEURONS
        )
        for name in weights.keys() & small:
            weights[name] *= small[name]
    else:
        places = _places(wide, np.arange(layer.kv_heads), np.arange(layer.ffn))
        for name, old in student.named(student.theta).items():
            weights[name] *= _NEW_OUTPUTS if name.startswith((OUT, DOWN)) else 1
            weights[name][places.get(name, ...)] = old
    return student.changed(wide, weights)


def unit_penalty(student: LayerStudent, weight: float) -> Callable[[Array], Array]:
    """The gradient of `weight` times the sum of the units' norms."""
    layer = student.layer
    owners = np.zeros(len(student.theta), dtype=np.int64)  # 0 for a weight of no unit
    named, none = student.named(owners), np.arange(0)
    units = [(np.array([g]), none) for g in range(layer.kv_heads)]
    units += [(none, np.array([j])) for j in range(layer.ffn)]
    for number, unit in enumerate(units, 1):
        for name, place in _places(layer, *unit).items():
            named[name][place] = number

    def gradient(theta: Array) -> Array:
        pull = weight / (np.sqrt(np.bincount(owners, theta * theta)) + _ROUNDED_TIP)
        pull[0] = 0
        return np.asarray(theta * pull.astype(np.float32)[owners])

    return gradient


def narrowed(student: LayerStudent, layer: Architecture, lessons: Lessons) -> LayerStudent:
    """The units that matter most, with their outputs fitted to stand in for the others'."""
    wide, weights = student.layer, student.named(student.theta.astype(np.float64))
    pooled, hidden = _seen(student, lessons)
    groups = _merge_heads(wide, layer.kv_heads, weights, pooled)
    neurons, mirrored = np.arange(0), {}
    if layer.ffn:
        given = hidden @ weights[DOWN + "weight"].T
        neurons, fitted = best_subset(hidden[:, :, None], given, layer.ffn, layer.bias)
        weights[DOWN + "weight"][:, neurons] = fitted[: layer.ffn].T
        if layer.bias:
            weights[DOWN + "bias"] += fitted[-1]
        mirrored[MIRRORED] = np.zeros(layer.ffn)
    places = _places(wide, groups, neurons)
    kept = {name: array[places.get(name, ...)] for name, array in weights.items()}
    return student.changed(layer, kept | mirrored)


def unmirrored(student: LayerStudent) -> LayerStudent:
    layer, weights = student.layer, student.named(student.theta.copy())
    if layer.ffn:
        signs = np.where(weights.pop(MIRRORED) > 0.5, -1, 1)
        signs = np.append(signs, np.ones(layer.ffn * layer.gated))
        weights[UP + "weight"] *= signs[:, None]
        if layer.bias:
            weights[UP + "bias"] *= signs
    return student.changed(layer, weights)


def _places(
    layer: Architecture, groups: Integers, neurons: Integers
) -> dict[str, tuple[slice | Integers, ...]]:
    """For each array that units have a share of, the index of these units' share."""
    sections = np.split(np.arange(sum(layer.qkv_rows)), np.cumsum(layer.qkv_rows[:2]))
    q, k, v = (rows.reshape(layer.kv_heads, -1)[groups].ravel() for rows in sections)
    inputs = {
        QKV: np.concatenate([q, k, v]),
        UP: np.append(neurons, layer.ffn + neurons[: len(neurons) * layer.gated]),
    }
    places: dict[str, tuple[slice | Integers, ...]] = {
        stem + part: (rows,) for stem, rows in inputs.items() for part in ("weight", "bias")
    }
    places |= {OUT + "weight": (slice(None), q), DOWN + "weight": (slice(None), neurons)}
    return {name: place for name, place in places.items() if name in layer.shapes()}


def _seen(student: LayerStudent, lessons: Lessons) -> tuple[Floats, ...]:
    """Per token: each head's average of the tokens, and the neurons' outputs."""
    layer = student.layer
    wanted = _TOKENS_PER_UNKNOWN * max(layer.heads * layer.dim, layer.ffn)
    normed = layer.norm != "none" and layer.norm_position == "pre"
    units = 1.0 if normed else torch.tensor(student.sizes.features)
    parts = []
    for X, _ in lessons.chunks(torch.float32, min(1.0, wanted / lessons.counts.sum())):
        seen: dict[str, torch.Tensor] = {}
        student.outputs(torch.tensor(student.theta), X, seen)
        pooled = torch.einsum("hijn,djn->inhd", seen["attention"], seen[QKV]).flatten(0, 1)
        hidden = seen.get(DOWN, seen[QKV][:0]).flatten(1).T
        parts.append((pooled / units, hidden))
    return tuple(torch.cat(x).double().numpy() for x in zip(*parts, strict=True))


def _merge_heads(wide: Architecture, count: int, weights: Named, pooled: Floats) -> Integers:
    """Choose `count` groups, and refit their values and outputs in `weights`.

    Two heads with the same attention may each carry a part of one true head's values. So the fit
    is of whole maps from tokens to outputs, which are then cut to the rank of a head.
    """
    G, k, d = wide.kv_heads, wide.head_dim, wide.dim
    start = sum(wide.qkv_rows[:2])
    values = weights[QKV + "weight"][start:].reshape(G, k, d)
    outputs = weights[OUT + "weight"].reshape(d, G, -1, k)
    pooled = pooled.reshape(len(pooled), G, -1, d)
    given = np.einsum("ngmd,gkd,egmk->ne", pooled, values, outputs, optimize=True)
    groups, fitted = best_subset(pooled.reshape(len(pooled), G, -1), given, count, wide.bias)
    if wide.bias:  # a value's bias passes through the softmax unchanged
        value_bias = weights[QKV + "bias"][start:].reshape(G, k)
        weights[OUT + "bias"] += fitted[-1] + np.einsum("gk,egmk->e", value_bias, outputs)
        value_bias[:] = 0
    maps = fitted[: len(fitted) - wide.bias].reshape(count, -1, d, d)
    for g, heads in zip(groups, maps, strict=True):
        U, S, Vt = np.linalg.svd(np.hstack(list(heads)), full_matrices=False)
        root, rank = np.sqrt(S[:k]), min(k, d)
        values[g], outputs[:, g] = 0, 0
        values[g, :rank] = (U[:, :k] * root).T
        outputs[:, g, :, :rank] = (Vt[:k].T * root).reshape(-1, d, rank).swapaxes(0, 1)
    return groups


def best_subset(features: Floats, y: Floats, count: int, constant: bool) -> tuple[Integers, Floats]:
    """Backward elimination. `features` is (rows, units, columns of a unit).

    It returns the units that remain, and the coefficients of their columns and of the constant.
    """
    _, units, width = features.shape
    A = np.column_stack([features.reshape(len(y), -1), np.ones((len(y), int(constant)))])
    gram = A.T @ A
    inverse = np.linalg.inv(gram + (_RIDGE * gram.max() + 1e-30) * np.eye(len(gram)))
    fitted, kept = inverse @ (A.T @ y), list(range(units))
    columns = np.arange(units * width).reshape(units, width)
    while len(kept) > count:
        own = columns[kept]
        slack = np.linalg.solve(inverse[own[:, :, None], own[:, None]], fitted[own])
        cheapest = int(np.argmin((slack * fitted[own]).sum(axis=(1, 2))))
        gone = columns[kept.pop(cheapest)]
        fitted -= inverse[:, gone] @ slack[cheapest]
        inverse -= inverse[:, gone] @ np.linalg.solve(inverse[np.ix_(gone, gone)], inverse[gone])
    return np.array(kept), fitted[np.append(columns[kept], np.arange(units * width, len(gram)))]
