"""Quasi-Newton steps on some of a large post-norm student's neurons, while the others stay.

Trained layers have neurons that nearly cancel each other, and smooth ones whose scale barely shows.
Descent crawls along those valleys. Few neurons have them, and steps on these alone are cheap.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.conversation import Target
from attacks.learning.dataset import Dataset
from attacks.learning.students.base import Seen, Student
from attacks.learning.students.layer import LayerStudent
from attacks.learning.trainer import Trainer
from attacks.recipe import Whole
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import feed_forward, normalised
from attention_core.numbers.decimals import Integers


def suspects(student: LayerStudent, dataset: Dataset, count: int, recipe: Whole) -> Integers:
    """Find the neurons that write most along the directions in which the student misses."""
    parts, blame = Parts(student.weights()), torch.zeros(student.layer.ffn)
    down = torch.nn.functional.normalize(parts.down.weight, dim=0)
    for _, misses in student.misses(dataset, min(1.0, _tokens(student, recipe) / len(dataset))):
        blame += (misses[:, 0] / parts.norm2.weight @ down).square().sum(dim=0)
    return blame.topk(count).indices.numpy()


def refitted(
    student: LayerStudent, dataset: Dataset, chosen: Integers, legs: int, target: Target, stage: str
) -> LayerStudent:
    layer, recipe, parts = student.layer, target.recipe.whole, Parts(student.weights())
    others = _part(parts, np.setdiff1d(np.arange(layer.ffn), chosen)).arrays

    def sample(rng: np.random.Generator) -> Dataset:
        """What does not depend on the chosen neurons is computed once for each sample."""
        X, Y = map(torch.tensor, dataset.sample(rng, _tokens(student, recipe)))
        h = normalised(layer, parts.arrays, parts.norm1.stem, X.permute(2, 1, 0), {})
        rest = h + feed_forward(layer, others, h, {}) if len(chosen) < layer.ffn else h
        inputs = torch.cat([x.permute(2, 1, 0) for x in (h, rest)], dim=2)
        wanted = (Y - parts.norm2.bias) / parts.norm2.weight
        return Dataset(dataset.loss, (inputs.numpy(), wanted[:, 0].numpy()))

    start = _part(parts, chosen)
    start.down.bias = parts.down.bias
    few, schedule = _SomeNeurons(layer, start), replace(recipe.refit, legs=legs)
    sections = {start.up.stem: [len(chosen)], start.down.stem: [layer.dim]}
    few = Trainer(target).refine(few, dataset, schedule, stage, sections, sample=sample)
    found, moved = Parts(few.named(few.theta)), student.parts()  # which has no scales on these
    moved.up.weight[chosen], moved.up.bias[chosen] = found.up.weight, found.up.bias
    moved.down.weight[:, chosen], moved.down.bias[:] = found.down.weight, found.down.bias
    return student.changed(moved)


def _tokens(student: LayerStudent, recipe: Whole) -> int:
    return recipe.sample_per_neuron * max(student.layer.ffn, 4 * student.dim)


class _SomeNeurons(Student):
    """Its token is the neurons' input, then what the rest adds. It ends before the last gain."""

    def __init__(self, layer: Architecture, start: Parts[Tensor]) -> None:
        super().__init__({name: w.numpy() for name, w in start.arrays.items()})
        self._layer = layer

    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        h, rest = X[:, 0].T.chunk(2)
        total = rest + feed_forward(self._layer, weights, h, {} if seen is None else seen)
        total = total - total.mean(dim=0)
        return (total * total.square().mean(dim=0).rsqrt()).T


def _part(parts: Parts[Tensor], neurons: Integers) -> Parts[Tensor]:
    part = Parts[Tensor]({})
    part.up.weight, part.up.bias = parts.up.weight[neurons], parts.up.bias[neurons]
    part.down.weight = parts.down.weight[:, neurons]
    return part
