"""Quasi-Newton steps on some of a large post-norm student's neurons, while the others stay.

Trained layers have neurons that nearly cancel each other, and smooth ones whose scale barely shows.
Descent crawls along those valleys. Few neurons have them, and steps on these alone are cheap.
"""

import numpy as np
import torch
from torch import Tensor

from attacks.conversation import Target
from attacks.layer.staged.quasi_newton import Named, Problem, solve_on_samples
from attacks.layer.staged.vectors import Vectors
from attacks.layer.student import LayerStudent
from attention_core.models.architecture import DOWN, NORM1, NORM2, UP
from attention_core.models.torch_layer import feed_forward, normalised
from attention_core.numbers.decimals import Integers

_TOKENS_PER_NEURON = 16  # of the whole student, in one sample


def suspects(student: LayerStudent, lessons: Vectors, count: int) -> Integers:
    """The neurons that write most along the directions in which the student misses."""
    theta = torch.tensor(student.theta)
    weights = student.weights(theta)
    down = torch.nn.functional.normalize(weights[DOWN + "weight"], dim=0)
    blame, share = torch.zeros(student.layer.ffn), _sample_size(student) / lessons.counts.sum()
    for X, Y in lessons.chunks(torch.float32, min(1.0, share)):
        misses = (student.outputs(theta, X) - Y)[:, 0] / weights[NORM2 + "weight"]
        blame += (misses @ down).square().sum(dim=0)
    return blame.topk(count).indices.numpy()


def refitted(
    student: LayerStudent, lessons: Vectors, chosen: Integers, legs: int, target: Target, stage: str
) -> LayerStudent:
    def sample(leg: int) -> Problem:
        X, Y = lessons.draw(target.random(f"{stage}/{leg}"), _sample_size(student))
        return _SomeNeurons(student, chosen, X, Y)

    found = solve_on_samples(sample, legs, target, stage, lessons.digest)
    moved = student.at(student.theta)
    weights = moved.named(moved.theta)  # a student of the neurons has no scales on these
    weights[UP + "weight"][chosen] = found[UP + "weight"]
    weights[UP + "bias"][chosen] = found[UP + "bias"]
    weights[DOWN + "weight"][:, chosen] = found[DOWN + "weight"]
    weights[DOWN + "bias"][:] = found[DOWN + "bias"]
    return moved


def _sample_size(student: LayerStudent) -> int:
    return _TOKENS_PER_NEURON * max(student.layer.ffn, 4 * student.dim)


class _SomeNeurons(Problem):
    """Per token: the neurons' input, what the rest adds, and the last norm's own output."""

    def __init__(self, student: LayerStudent, chosen: Integers, X: Tensor, Y: Tensor) -> None:
        self._layer, weights = student.layer, student.weights(torch.tensor(student.theta))
        h = normalised(self._layer, weights, NORM1, X.permute(2, 1, 0))
        others = _part(weights, np.setdiff1d(np.arange(self._layer.ffn), chosen))
        rest = h + feed_forward(self._layer, others, h, {}) if len(chosen) < self._layer.ffn else h
        wanted = (Y[:, 0] - weights[NORM2 + "bias"]) / weights[NORM2 + "weight"]
        start = _part(weights, chosen) | {DOWN + "bias": weights[DOWN + "bias"]}
        super().__init__(
            {name: w.numpy() for name, w in start.items()},
            {UP: [len(chosen)], DOWN: [student.dim]},
            [x.contiguous().numpy() for x in (h[:, 0].T, rest[:, 0].T, wanted)],
        )

    def misses(self, weights: Named, seen: Named, *chunk: Tensor) -> Tensor:
        h, rest, wanted = (x.T for x in chunk)
        total = rest + feed_forward(self._layer, weights, h, seen)
        total = total - total.mean(dim=0)
        outputs = total * total.square().mean(dim=0).rsqrt()
        return torch.div(outputs - wanted, (self._tokens * len(h)) ** 0.5)


def _part(weights: Named, neurons: Integers) -> Named:
    return {
        UP + "weight": weights[UP + "weight"][neurons],
        UP + "bias": weights[UP + "bias"][neurons],
        DOWN + "weight": weights[DOWN + "weight"][:, neurons],
    }
