"""New neurons for a stack that lacks only a few, or holds them in the wrong form.

A random spare neuron seldom finds a faint true one. So each layer's spares are chosen from many
candidates, by how much of the misses they could explain. The candidates are random neurons, and
those of the layers beside it. A SwiGLU neuron may also get a twin, with gate and value swapped.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.students.base import Seen
from attacks.gradient.learning.students.layer import LayerStudent
from attention_core.models.architecture import DOWN, UP, Architecture
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import RESULT, activated
from attention_core.numbers.decimals import unit_rows

_TOKENS = 10_000
_RANDOM = 200  # candidates in each layer
_SWAPPED = 8.0  # standard errors, by which the misses must favour a twin
_SAME = 0.97  # the cosine of two directions


def with_chosen_spares(
    wide: LayerStudent, own: int, dataset: Dataset, rng: np.random.Generator
) -> LayerStudent:
    """Set the inputs of each layer's neurons beyond the first `own`, whose outputs are faint."""
    if not own:  # a search for the architecture may find that the stack has no neurons
        return wide
    layer, arrays = wide.layer, wide.parts().arrays
    features, inputs, slopes = signals(wide, dataset, _TOKENS)
    inputs = inputs.unflatten(1, (-1, layer.ffn))[:, :, :own]
    for n, at in enumerate(layer.prefixes):
        parts, block = Parts(arrays, at), _Block(layer, features[n], inputs[n], slopes[n])
        beside = [inputs[m] for m in (n - 1, n + 1) if 0 <= m < layer.layers]
        new = block.best(beside, layer.ffn - own, rng)
        down = parts.down.weight
        if layer.gated and (swapped := block.swapped(torch.tensor(down[:, :own]).float())):
            # Descent is slow to move work between twins. From equal shares, the right one wins.
            neuron, new[:, -1] = swapped
            down[:, -1] = down[:, neuron] = down[:, neuron] / 2
        for array, columns in zip(parts.up.arrays.values(), new.split(layer.dim, -1), strict=True):
            array.reshape(len(new), layer.ffn, -1)[:, own:] = columns
    return wide.changed(Parts(arrays))


def has_new_neurons(student: LayerStudent, before: LayerStudent) -> bool:
    """Whether any neuron reads a direction that none of its layer read before."""
    both = [(x.parts().arrays, x.layer.ffn) for x in (student, before)]
    for at in student.layer.prefixes if student.layer.ffn else ():
        new, old = (unit_rows(Parts(arrays, at).up.weight[:ffn] + 1e-30) for arrays, ffn in both)
        if (new @ old.T).max(axis=1).min() < _SAME:
            return True
    return False


def signals(student: LayerStudent, dataset: Dataset, tokens: int) -> list[Tensor]:
    """Return what each layer's neurons read, their inputs, and the loss's slope in their sum."""
    chunks = []
    prefixes, weights = student.layer.prefixes, student.weights(torch.tensor(student.theta).float())
    for chunk in dataset.chunks(min(1.0, tokens / dataset.tokens)):
        X, *wanted = (torch.tensor(part).float() for part in chunk)
        seen: Seen = {}
        misses = dataset.loss.residuals(student.forward(weights, X.requires_grad_(), seen), *wanted)
        loss = misses.norm(dim=-1).sum()  # not squared, so that a few steep tokens do not decide
        slopes = torch.autograd.grad(loss, [seen[at + DOWN + RESULT] for at in prefixes])
        parts = [[seen[at + name] for at in prefixes] for name in (UP, UP + RESULT)]
        chunks.append([torch.stack(list(x)).detach().flatten(2) for x in (*parts, slopes)])
    return [torch.cat(x, dim=-1) for x in zip(*chunks, strict=True)]


class _Block:
    """One layer's neurons. Weights and inputs are (gate and any value, neurons, last axis)."""

    def __init__(
        self, layer: Architecture, features: Tensor, inputs: Tensor, slopes: Tensor
    ) -> None:
        ones = torch.ones_like(features[:1])
        self._layer, self._slopes = layer, slopes
        self._X = torch.cat([features, ones]) if layer.bias else features
        self._inverse = torch.linalg.pinv(self._X.double(), rtol=1e-3).float()
        self._weights, self._outputs = inputs @ self._inverse, self._activated(inputs)
        self._basis = torch.linalg.qr(torch.cat([self._outputs, ones]).T).Q

    def best(self, beside: list[Tensor], count: int, rng: np.random.Generator) -> Tensor:
        """Choose greedily the candidates that explain the most of the slopes."""
        drawn = self._X.new_tensor(rng.normal(size=(len(self._weights), _RANDOM, len(self._X))))
        drawn = self._weights.norm(dim=2).median() * functional.normalize(drawn, dim=2)
        pool = torch.cat([*(inputs @ self._inverse for inputs in beside), drawn], dim=1)
        rest, chosen = self._novel(pool), []
        least = 1e-3 * rest.square().sum(1).median()
        for _ in range(count):
            gains = (rest @ self._slopes.T).square().sum(1) / (rest.square().sum(1) + least)
            chosen.append(int(gains.argmax()))
            unit = functional.normalize(rest[chosen[-1]], dim=0)
            rest = rest.addr(rest @ unit, unit, alpha=-1)
        return pool[:, chosen]

    def swapped(self, down: Tensor) -> tuple[int, Tensor] | None:
        """Find the neuron whose twin the misses favour most. A strong one is never swapped."""
        sizes = self._weights.norm(dim=2, keepdim=True)
        twins = sizes * functional.normalize(self._weights.flip(0), dim=2)
        twins = torch.cat([twins, -twins], dim=1)
        pulls = -self._novel(twins) * (down.T @ self._slopes).repeat(2, 1)
        work = self._outputs.std(dim=1) * down.norm(dim=0)
        favour = pulls.sum(1) / (pulls.norm(dim=1) + 1e-30) * (work <= work.median()).repeat(2)
        best = int(favour.argmax())
        return (best % len(work), twins[:, best]) if favour[best] > _SWAPPED else None

    def _activated(self, inputs: Tensor) -> Tensor:
        return activated(replace(self._layer, ffn=inputs.shape[1]), {}, inputs.flatten(0, 1), {})

    def _novel(self, weights: Tensor) -> Tensor:
        """Return the part of these neurons' outputs that the layer's own cannot give."""
        outputs = self._activated(weights @ self._X)
        return outputs.addmm(outputs @ self._basis, self._basis.T, alpha=-1)
