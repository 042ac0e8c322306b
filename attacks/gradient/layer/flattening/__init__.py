"""A start for a deep pre-norm stack (ours), from the wide layer that it becomes for large tokens.

Each block reads the normalised stream, and adds something of size 1. For tokens of size s,

    f(x) = x + Σ attention_l(x / s) + Σ ffn_l(x / s) + O(1 / s)

so all layers act side by side, and only the 1 / s term shows their order.

1. Find the size at which the answers are flattest (`asking`).
2. Fit the neurons of that wide layer on single tokens, and then its heads (`wide`, `filtering`).
3. Fit each unit's depth to the same sequences at a smaller size, and cut the depths into layers
   (`sorting`).

The result is only a start. `search` fits and prunes it, and `evidence` judges it, as any other.
"""

import math
from contextlib import suppress
from dataclasses import replace
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from attacks.conversation import Asking, AttackFailure, NoMoreQueries, Target
from attacks.gradient.layer import overparameterisation, pruning
from attacks.gradient.layer.flattening import asking, sorting
from attacks.gradient.layer.flattening.asking import Answers
from attacks.gradient.layer.flattening.filtering import Blocks
from attacks.gradient.layer.flattening.wide import WideStudent
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.oracle import Oracle
from attacks.gradient.learning.reading import Reading
from attacks.gradient.learning.students.base import Named, drawn
from attacks.gradient.learning.trainer import Trainer
from attention_core.models.architecture import OUT, POSITIONS, QKV, Architecture
from attention_core.models.layer import LayerModel
from attention_core.models.parts import Parts
from attention_core.numbers.decimals import Floats, rms

__all__ = ["Answers", "ask", "remarks", "start", "suits", "with_usual_units"]

_USUAL_ENTRY = 4.0  # nearly all standard normal ones are smaller


def suits(layer: object, target: Target) -> TypeGuard[Architecture]:
    """Whether it is a deep pre-norm stack whose stream is both its input and its output."""
    if not isinstance(layer, Architecture) or target.version < 3 or target.space.is_encoded:
        return False
    pre_norm = layer.norm != "none" and layer.norm_position == "pre" and layer.residual
    bare = layer.pooling == layer.link == "none" and not (layer.input_dim or layer.outputs)
    deep = layer.layers >= target.recipe.flattening.least_layers and layer.ffn > 0
    return pre_norm and bare and deep


def with_usual_units(target: Target) -> Target:
    """Ordinary probes would fill a wide range of entries, and so flatten the stack themselves."""
    low, high = target.input_range or (0, 0)
    if target.units is None and np.all(low <= -_USUAL_ENTRY) and np.all(high >= _USUAL_ENTRY):
        return replace(target, units=np.ones(target.dim))
    return target


def ask(oracle: Oracle, reading: Reading, layer: object) -> Asking[Answers | None]:
    """Return None if the architecture, the budget or the endpoint's limits rule this route out."""
    target, answers = oracle.target, None
    if suits(layer, target) and not (reading.top_k or reading.loss(target).of_labels):
        with suppress(NoMoreQueries, AttackFailure):
            answers = yield from asking.ask(oracle, layer)
    yield from oracle.read(asking.STEM, lambda _: None)  # no other fit can use such large tokens
    return answers


def remarks(answers: Answers | None, target: Target) -> tuple[str, ...]:
    """Tell the owner of a deep stack which route the attack took, since their defences differ."""
    if answers:
        norm = rms(answers.flat.groups[0][0]) * target.dim**0.5
        return (
            f"The attack flattened the stack with tokens of norm about {norm:,.0f}. "
            "A norm cap near that of real tokens would rule this out, but slower attacks remain.",
        )
    if suits(target.architecture, target):
        return (
            "The stack could not be flattened, which needs very large tokens, precise answers and "
            "enough queries. So the attack descended from random weights.",
        )
    return ()


def start(answers: Answers, layer: Architecture, target: Target, *, exact: bool) -> LayerModel:
    """Return a rough copy, with spare heads and neurons in each layer.

    Unless `layer` is `exact`, its layers, heads and neurons are only upper bounds, and the copy
    has as many layers as the answers show.
    """
    recipe = target.recipe.flattening.for_stack(layer.layers, layer.dim)
    target = replace(target, recipe=replace(target.recipe, flattening=recipe))
    wide = _with_heads(_neurons(layer, answers.singles, target), layer, answers, target)
    wide = sorting.with_depths(wide, answers.flat, answers.bent, target)
    return sorting.stacked(wide, layer, answers, target, exact=exact)


def _neurons(layer: Architecture, singles: Dataset, target: Target) -> WideStudent:
    """On one token, all heads together are an affine map, which the filter hides."""
    recipe = target.recipe.flattening
    wide = overparameterisation.resized(
        layer, 1, math.ceil(recipe.spare * layer.layers * layer.ffn)
    )
    wide = replace(wide, layers=1, final_norm=False)
    size = asking.spread_of(singles) / layer.layers**0.5
    student = WideStudent(wide, _fresh(wide, target), size)
    blocks = Blocks(singles, layer.norm, recipe.neurons.tokens, 3, recipe.high_pass)
    penalty = overparameterisation.lasso(student, wide, recipe.neuron_penalty, recipe.ramp)
    steps = round(recipe.neurons.steps * (recipe.gated if layer.gated else 1))
    schedule = replace(recipe.neurons, steps=steps)
    student = Trainer(target).descend(
        student, blocks, schedule, "flattening/neurons", penalty, student.rates("linear")
    )
    # A spare neuron may have become a polynomial, and so its work is measured through the filter.
    parts, hidden = student.parts(), blocks.filtered(student.hidden)
    given, most = hidden @ parts.down.weight.T, math.ceil(recipe.kept * layer.layers * layer.ffn)
    neurons, fitted = pruning.best_subset(hidden[:, :, None], given, most, constant=False)
    parts.down.weight[:, neurons] = fitted.T
    work = hidden[:, neurons].std(axis=0) * np.linalg.norm(fitted, axis=1)
    student = WideStudent(wide, parts.arrays, size)
    return student.only(np.arange(1), neurons[_busy(work, recipe.idle_neuron)])


def _with_heads(
    neurons: WideStudent, layer: Architecture, answers: Answers, target: Target
) -> WideStudent:
    recipe = target.recipe.flattening
    groups = math.ceil(recipe.spare * layer.layers * layer.kv_heads)
    wide = overparameterisation.resized(neurons.layer, groups, neurons.layer.ffn)
    found = neurons.parts()
    arrays = _fresh(wide, target) | found.up.arrays | found.down.arrays
    student = WideStudent(wide, arrays, neurons.size)
    blocks = Blocks(answers.flat, layer.norm, recipe.heads.tokens, 2, recipe.high_pass)
    penalty = overparameterisation.lasso(student, wide, recipe.head_penalty, recipe.ramp)
    rates = student.rates(QKV, OUT, POSITIONS)
    student = Trainer(target).descend(
        student, blocks, recipe.heads, "flattening/heads", penalty, rates
    )
    work = student.work(answers.flat)[:groups]
    return student.only(np.flatnonzero(_busy(work, recipe.idle_head)), np.arange(wide.ffn))


def _busy(work: Floats, idle: float) -> NDArray[np.bool_]:
    return np.asarray(work >= idle * np.average(work, weights=work + 1e-30))


def _fresh(wide: Architecture, target: Target) -> Named:
    shapes = {name: shape for name, shape in wide.shapes().items() if "norm" not in name}
    parts = Parts(drawn(shapes, target.random(f"flattening/{wide.heads}")))
    for array in (parts.out.weight, parts.down.weight):
        np.multiply(array, target.recipe.flattening.first_outputs, out=array)
    return parts.arrays
