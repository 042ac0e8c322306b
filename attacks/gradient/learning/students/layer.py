"""A student that is a Transformer of a declared architecture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from attacks.conversation import Reply, Target
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.students.base import CopyStudent, Named, Seen, drawn
from attention_core.models.architecture import CLS, POSITIONS, Architecture
from attention_core.models.layer import LayerModel
from attention_core.models.parts import Part, Parts
from attention_core.models.torch_layer import ATTENTION, RESULT, layer_outputs
from attention_core.numbers.decimals import Floats, rms

# Weights, for a sketch of 1.8 GB. One wide layer does well by descent alone, and far sooner.
_MOST_IF_DEEP = 15_000
_MOST_IN_BLOCKS = 500_000_000  # entries, which take 2 GB


@dataclass(frozen=True)
class Sizes:
    features: Floats  # of the tokens
    scores: float  # the outputs, before any link


class Activations(NamedTuple):
    """Each has a row per token."""

    pooled: Floats  # (heads, dim): each head's average of its tokens, in `theta`'s units
    features: Floats  # what the neurons read, in the same units
    inputs: Floats  # the neurons' inputs
    hidden: Floats  # the neurons' outputs


class LayerStudent(CopyStudent):
    def __init__(self, layer: Architecture, weights: Named, sizes: Sizes) -> None:
        super().__init__(weights, _scales(layer, sizes))
        self.layer, self.sizes, self.dim = layer, sizes, layer.token_dim
        if layer.layers > 1:
            self.is_small = layer.size <= _MOST_IF_DEEP
        self._unlinked = replace(layer, link="none")

    @property
    def block_width(self) -> int:
        layers = self.layer.layers
        pair = 2 * len(self.theta) // layers
        fits = layers > 1 and layers * pair**2 <= _MOST_IN_BLOCKS
        return pair if fits and not self.is_small else 0

    @classmethod
    def fresh(cls, target: Target, reply: Reply, rng: np.random.Generator) -> Self:
        layer = target.architecture
        assert isinstance(layer, Architecture)
        features = np.sqrt(np.mean(reply.queries.tokens.values**2, axis=0))
        larger = target.recipe.probes.over_benign
        features = np.maximum(features / larger, 1e-12 * features.max() + 1e-30)
        plain = layer.link == "none" and target.top_k != 1 and target.precision.kind != "label"
        scores = rms(reply.answers.values) / larger if plain else 1.0
        return cls(layer, drawn(layer.shapes(), rng), Sizes(features, scores or 1.0))

    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        return layer_outputs(self._unlinked, weights, X, seen)

    def gradients(self, total: Tensor, seen: Seen) -> Tensor:
        """Differentiate a sum over sequences in `theta`, with a row for each.

        A weight's gradient is its input times its result's, so one backward pass gives all.
        """
        stems = [name.removesuffix("weight") for name in self._shapes if name.endswith("weight")]
        results, found = torch.autograd.grad(total, [seen[stem + RESULT] for stem in stems]), {}
        for stem, result in zip(stems, results, strict=True):
            shape, g = self._shapes[stem + "weight"], _by_sequence(result)
            if stem in (POSITIONS, CLS):  # these are added to the tokens
                found[stem + "weight"] = functional.pad(g, (0, 0, 0, shape[0] - g.shape[1]))
            else:
                x = _by_sequence(seen[stem].detach())
                found[stem + "weight"] = g.mT @ x if len(shape) == 2 else (g * x).sum(dim=1)
                found[stem + "bias"] = g.sum(dim=1)
        return torch.cat([found[name].flatten(1) for name in self._shapes], 1).mul_(self._scales)

    def model(self) -> LayerModel:
        return LayerModel(self.layer, {name: w.numpy() for name, w in self.weights().items()})

    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        return self.layer.link, self.layer.link

    def parts(self) -> Parts[Floats]:
        """Return a copy of `theta`, as the layer's matrices and norms. `changed` takes it back."""
        return Parts(self.named(self.theta.astype(np.float64)))

    def changed(self, parts: Parts[Floats], layer: Architecture | None = None) -> "LayerStudent":
        student = LayerStudent(layer or self.layer, parts.arrays, self.sizes)
        student.is_small = self.is_small  # the declared size decides, and spare units do not
        return student

    def holding(self, model: LayerModel) -> "LayerStudent":
        """Return a student like this one, with the architecture and the weights of `model`."""
        scales = _scales(model.architecture, self.sizes)
        arrays = {name: x / scales.get(name, 1.0) for name, x in model.tensors.items()}
        return self.changed(Parts(arrays), model.architecture)

    def activations(self, dataset: Dataset, queries: int, at: str = "") -> Activations:
        """Compute those of one layer, on about so many of the dataset's queries."""
        chunks = self._activations(dataset, min(1.0, queries / len(dataset)), at)
        return Activations(*(torch.cat(x).double().numpy() for x in zip(*chunks, strict=True)))

    def _activations(self, dataset: Dataset, share: float, at: str) -> Iterator[tuple[Tensor, ...]]:
        parts = Parts(self.weights(torch.tensor(self.theta).float()), at)
        names = (parts.up.stem, parts.up.stem + RESULT, parts.down.stem)
        scales = Parts(_scales(self.layer, self.sizes), at)
        for X, *_ in dataset.chunks(share):
            seen: Seen = {}
            self.forward(parts.arrays, torch.tensor(X), seen)
            tokens = seen[parts.qkv.stem]
            pooled = torch.einsum("hijn,djn->inhd", seen[at + ATTENTION], tokens).flatten(0, 1)
            features, *rest = (seen.get(name, tokens[:0]).flatten(1).T for name in names)
            yield pooled * torch.tensor(scales.qkv.weight), features * scales.up.weight, *rest


def _by_sequence(x: Tensor) -> Tensor:
    """(count, length, features). After pooling, the length is 1."""
    return x.reshape(len(x), -1, x.shape[-1]).permute(2, 1, 0).contiguous()


def _scales(layer: Architecture, sizes: Sizes) -> dict[str, Any]:
    """Each matrix takes its inputs from their size to 1, and its outputs to the size they need."""
    pre, post = (layer.norm != "none" and layer.norm_position == at for at in ("pre", "post"))
    unscaled = not (layer.outputs or post or layer.final_norm)  # the blocks give the outputs' size
    stream: Any = 1.0 if layer.input_dim else sizes.features
    scales = Parts[Any]({})
    takes_and_gives: list[tuple[Part[Any], Any, Any]] = [(scales.input, sizes.features, 1.0)]
    takes_and_gives += [(scales.positions, 1.0, stream), (scales.cls, 1.0, stream)]
    for at in layer.prefixes:
        scales, taken = Parts(scales.arrays, at), stream
        reaches = unscaled and (layer.residual or at == layer.prefixes[-1])
        added = rms(np.asarray(taken)) if layer.residual else 1.0
        if reaches and (layer.residual or not layer.ffn):
            added = sizes.scores
        stream = 1.0 if post else added
        takes_and_gives += [
            (scales.qkv, 1.0 if pre else taken, 1.0),
            (scales.out, 1.0, added),
            (scales.up, 1.0 if pre else stream, 1.0),
            (scales.down, 1.0, sizes.scores if reaches else stream),
        ]
    if layer.outputs:
        takes_and_gives.append((scales.head, 1.0 if layer.final_norm else stream, sizes.scores))
    elif not unscaled:
        last = scales.norm2 if layer.ffn else scales.norm1
        takes_and_gives.append((scales.final_norm if layer.final_norm else last, 1.0, sizes.scores))
    for part, takes, gives in takes_and_gives:
        part.weight, part.bias = gives / takes, gives
    return scales.arrays
