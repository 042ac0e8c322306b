"""More heads and neurons than the layer has, and back again.

A student of the right size usually ends with two of its units on one true unit, and none on
another. With twice as many, every true unit is found. A penalty empties most of the spare ones,
and `narrowed` drops the units whose work the others can take over.

A unit is a neuron, or a group of heads that share their keys and values.

A neuron may also be found with the wrong sign, since act(-x) = act(x) - x for all our activations.
So for a while each computes act(x) - m x, and `unmirrored` negates those whose m came out near 1.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from attacks.learning.dataset import Dataset
from attacks.learning.students.base import drawn
from attacks.learning.students.layer import LayerStudent
from attacks.learning.trainer import Penalty
from attacks.recipe import Widening
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import MIRRORED
from attention_core.numbers.decimals import Floats, Integers

_RIDGE = 1e-7  # of a regression's largest term


def widened(
    student: LayerStudent,
    recipe: Widening,
    rng: np.random.Generator,
    *,
    fresh: bool,
    small_heads: bool,
) -> LayerStudent:
    """Add units. The student's own come first, unless it is to start `fresh`."""
    layer = student.layer
    groups = max(recipe.times * layer.kv_heads, recipe.fewest_groups)
    heads = groups * layer.heads // layer.kv_heads
    wide = replace(layer, heads=heads, kv_heads=groups, ffn=recipe.times * layer.ffn)
    parts = Parts(drawn(wide.shapes(), rng))
    if fresh:
        small = [(parts.qkv, parts.out)] * small_heads
        small += [(parts.up, parts.down)] * (layer.pooling != "none" and layer.ffn > 0)
        for inputs, outputs in small:
            inputs.weight *= recipe.small_inputs
            outputs.weight *= recipe.small_outputs
    else:
        for array in (parts.out.arrays | parts.down.arrays).values():
            array *= recipe.new_outputs
        places = _places(wide, np.arange(layer.kv_heads), np.arange(layer.ffn))
        for name, old in student.named(student.theta).items():
            parts.arrays[name][places.get(name, ...)] = old
    return student.changed(parts, wide)


def unit_penalty(student: LayerStudent, dataset: Dataset, recipe: Widening) -> Penalty:
    """Return a penalty on the sum of the units' norms."""
    layer, owners = student.layer, np.zeros(len(student.theta), dtype=np.int64)
    named, none = student.named(owners), np.arange(0)
    units = [(np.array([g]), none) for g in range(layer.kv_heads)]
    units += [(none, np.array([j])) for j in range(layer.ffn)]
    for number, unit in enumerate(units, 1):
        for name, place in _places(layer, *unit).items():
            named[name][place] = number
    weight = recipe.penalty * (dataset.numbers / len(dataset)) ** recipe.penalty_growth
    return Penalty(weight=min(weight, recipe.all_penalties / len(units)), groups=owners)


def narrowed(
    student: LayerStudent, layer: Architecture, dataset: Dataset, recipe: Widening
) -> LayerStudent:
    """Keep the units that matter most, with their outputs fitted to stand in for the others'."""
    wide, parts = student.layer, student.parts()
    unknowns = max(wide.heads * wide.dim, wide.ffn)
    pooled, _, hidden = student.activations(dataset, recipe.tokens_per_unknown * unknowns)
    normed = layer.norm != "none" and layer.norm_position == "pre"
    groups = _merge_heads(wide, layer.kv_heads, parts, pooled / (normed or student.sizes.features))
    neurons, mirrored = np.arange(0), {}
    if layer.ffn:
        given = hidden @ parts.down.weight.T
        neurons, fitted = best_subset(hidden[:, :, None], given, layer.ffn, layer.bias)
        parts.down.weight[:, neurons] = fitted[: layer.ffn].T
        if layer.bias:
            parts.down.bias += fitted[-1]
        mirrored[MIRRORED] = np.zeros(layer.ffn)
    places = _places(wide, groups, neurons)
    kept = {name: array[places.get(name, ...)] for name, array in parts.arrays.items()}
    return student.changed(Parts(kept | mirrored), layer)


def unmirrored(student: LayerStudent) -> LayerStudent:
    layer, parts = student.layer, student.parts()
    if layer.ffn:
        signs = np.where(parts.arrays.pop(MIRRORED) > 0.5, -1, 1)
        for array in parts.up.arrays.values():
            array[: layer.ffn].T[...] *= signs
    return student.changed(parts)


def _places(layer: Architecture, groups: Integers, neurons: Integers) -> dict[str, Any]:
    """For each array that units have a share of, return the index of these units' share."""
    sections = np.split(np.arange(sum(layer.qkv_rows)), np.cumsum(layer.qkv_rows[:2]))
    q, k, v = (rows.reshape(layer.kv_heads, -1)[groups].ravel() for rows in sections)
    places = Parts[Any]({})
    places.qkv.weight = places.qkv.bias = np.concatenate([q, k, v])
    gated = layer.ffn + neurons[: len(neurons) * layer.gated]
    places.up.weight = places.up.bias = np.append(neurons, gated)
    places.out.weight, places.down.weight = (slice(None), q), (slice(None), neurons)
    return {name: places.arrays[name] for name in places.arrays.keys() & layer.shapes()}


def _merge_heads(wide: Architecture, count: int, parts: Parts[Floats], pooled: Floats) -> Integers:
    """Choose `count` groups, and refit their values and outputs in `parts`.

    Two heads with the same attention may each carry a part of one true head's values. So the fit
    is of whole maps from tokens to outputs, which are then cut to the rank of a head.
    """
    G, k, d = wide.kv_heads, wide.head_dim, wide.dim
    start = sum(wide.qkv_rows[:2])
    values = parts.qkv.weight[start:].reshape(G, k, d)
    outputs = parts.out.weight.reshape(d, G, -1, k)
    pooled = pooled.reshape(len(pooled), G, -1, d)
    given = np.einsum("ngmd,gkd,egmk->ne", pooled, values, outputs, optimize=True)
    groups, fitted = best_subset(pooled.reshape(len(pooled), G, -1), given, count, wide.bias)
    if wide.bias:  # a value's bias passes through the softmax unchanged
        value_bias = parts.qkv.bias[start:].reshape(G, k)
        parts.out.bias += fitted[-1] + np.einsum("gk,egmk->e", value_bias, outputs)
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
    """Choose units by backward elimination. `features` is (rows, units, columns of a unit).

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
