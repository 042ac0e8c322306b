"""A student that is a Transformer layer of a declared architecture."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from attacks.conversation import Reply, Target
from attacks.learning.dataset import Dataset
from attacks.learning.students.base import CopyStudent, Named, Seen, drawn
from attention_core.models.architecture import Architecture
from attention_core.models.layer import LayerModel
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import ATTENTION, layer_outputs
from attention_core.numbers.decimals import Floats, rms

_PROBES_OVER_HONEST = 1.8  # in size, on average


@dataclass(frozen=True)
class Sizes:
    features: Floats  # of the tokens
    scores: float  # the outputs, before any link


class Activations(NamedTuple):
    """Each has a row per token."""

    pooled: Floats  # (heads, dim): each head's average of the tokens that it reads
    features: Floats  # what the neurons read
    hidden: Floats  # the neurons' outputs


class LayerStudent(CopyStudent):
    def __init__(self, layer: Architecture, weights: Named, sizes: Sizes) -> None:
        super().__init__(weights, _scales(layer, sizes))
        self.layer, self.sizes, self.dim = layer, sizes, layer.dim
        self._unlinked = replace(layer, link="none")

    @classmethod
    def fresh(cls, target: Target, reply: Reply, rng: np.random.Generator) -> Self:
        layer = target.architecture
        assert isinstance(layer, Architecture)
        features = np.sqrt(np.mean(reply.queries.tokens.values**2, axis=0))
        features = np.maximum(features / _PROBES_OVER_HONEST, 1e-12 * features.max() + 1e-30)
        plain = layer.link == "none" and target.top_k != 1 and target.precision.kind != "label"
        scores = rms(reply.answers.values) / _PROBES_OVER_HONEST if plain else 1.0
        return cls(layer, drawn(layer.shapes(), rng), Sizes(features, scores or 1.0))

    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        return layer_outputs(self._unlinked, weights, X, seen)

    def model(self) -> LayerModel:
        return LayerModel(self.layer, {name: w.numpy() for name, w in self.weights().items()})

    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        return self.layer.link, self.layer.link

    def parts(self) -> Parts[Floats]:
        """Return a copy of `theta`, as the layer's matrices and norms. `changed` takes it back."""
        return Parts(self.named(self.theta.astype(np.float64)))

    def changed(self, parts: Parts[Floats], layer: Architecture | None = None) -> "LayerStudent":
        return LayerStudent(layer or self.layer, parts.arrays, self.sizes)

    def activations(self, dataset: Dataset, queries: int) -> Activations:
        """Compute them on about so many of the dataset's queries."""
        chunks = self._activations(dataset, min(1.0, queries / len(dataset)))
        return Activations(*(torch.cat(x).double().numpy() for x in zip(*chunks, strict=True)))

    def _activations(self, dataset: Dataset, share: float) -> Iterator[tuple[Tensor, ...]]:
        parts = Parts(self.weights(torch.tensor(self.theta).float()))
        for X, *_ in dataset.chunks(share):
            seen: Seen = {}
            self.forward(parts.arrays, torch.tensor(X), seen)
            tokens = seen[parts.qkv.stem]
            pooled = torch.einsum("hijn,djn->inhd", seen[ATTENTION], tokens).flatten(0, 1)
            inputs = (seen.get(part.stem, tokens[:0]) for part in (parts.up, parts.down))
            yield pooled, *(x.flatten(1).T for x in inputs)


def _scales(layer: Architecture, sizes: Sizes) -> dict[str, Any]:
    """Each matrix takes its inputs from their size to 1, and its outputs to the size they need."""
    pre, post = (layer.norm != "none" and layer.norm_position == at for at in ("pre", "post"))
    last_scales = not (layer.outputs or post)  # the last block itself gives the outputs their size
    added = rms(sizes.features) if layer.residual else 1.0
    if last_scales and (layer.residual or not layer.ffn):
        added = sizes.scores
    stream, scales = 1.0 if post else added, Parts[Any]({})
    takes_and_gives = [
        (scales.qkv, 1.0 if pre else sizes.features, 1.0),
        (scales.out, 1.0, added),
        (scales.up, 1.0 if pre else stream, 1.0),
        (scales.down, 1.0, sizes.scores if last_scales else stream),
        (scales.head, stream, sizes.scores),
    ]
    if post and not layer.outputs:
        takes_and_gives.append((scales.norm2 if layer.ffn else scales.norm1, 1.0, sizes.scores))
    for part, takes, gives in takes_and_gives:
        part.weight, part.bias = gives / takes, gives
    return scales.arrays
