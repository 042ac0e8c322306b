"""The student: the model that is fitted to the answers, with its weights in one vector.

A weight is its entry of `theta` times a fixed scale. The scales carry the sizes of the inputs and
of the outputs, so that the same rates and penalties suit every model.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.conversation import Reply, Target
from attention_core.models.architecture import DOWN, HEAD, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.models.layer import LayerModel
from attention_core.models.module import ModuleModel, tensors_of
from attention_core.models.network import Network
from attention_core.models.torch_layer import layer_outputs
from attention_core.numbers.decimals import Floats, Integers, rms
from attention_core.numbers.links import apparent_link

Named = dict[str, NDArray[Any]]

CHUNK_NUMBERS = 100_000  # in a batch's tokens; so few stay in the processor's cache
_TRIAL_WEIGHTS, _TRIAL_SEQUENCES = 8, 8
_PROBES_OVER_HONEST = 1.8  # in size, on average
_FIRST_SIZE = 0.5  # of a matrix's outputs, over its inputs


class Student(ABC):
    dim: int

    def __init__(self, weights: Named, scales: Mapping[str, Any]) -> None:
        self._shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        self.theta = np.concatenate([w.ravel() for w in weights.values()]).astype(np.float32)
        spread = [np.broadcast_to(scales.get(n, 1.0), s).ravel() for n, s in self._shapes.items()]
        self._scales = torch.tensor(np.concatenate(spread), dtype=torch.float32)

    @abstractmethod
    def outputs(self, theta: Tensor, sequences: Tensor) -> Tensor: ...

    @abstractmethod
    def model(self) -> Network: ...

    @abstractmethod
    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        """The answers' link, and the one that `outputs` leaves to apply, given how they look."""

    def linked_by(self, link: str) -> Self:
        """With a link that its model must apply to `outputs`."""
        return self

    def all_outputs(self, sequences: Floats) -> Tensor:
        theta, batches = torch.tensor(self.theta).float(), torch.tensor(sequences).float()
        with torch.no_grad():
            step = max(1, CHUNK_NUMBERS // sequences[0].size)
            return torch.cat([self.outputs(theta, X) for X in batches.split(step)])

    def answer_shape(self, length: int) -> tuple[int, ...]:
        return tuple(self.all_outputs(np.ones((2, length, self.dim))).shape[1:])

    def at(self, theta: NDArray[Any]) -> Self:
        moved = copy.copy(self)
        moved.theta = np.array(theta)
        return moved

    def named(self, vector: NDArray[Any]) -> Named:
        """Views of a vector like `theta`, in the shapes of the weights."""
        parts = np.split(vector, np.cumsum(self._sizes)[:-1])
        return {n: x.reshape(s) for (n, s), x in zip(self._shapes.items(), parts, strict=True)}

    def weights(self, theta: Tensor) -> dict[str, Tensor]:
        parts = (theta * self._scales).split(self._sizes)
        return {n: x.view(s) for (n, s), x in zip(self._shapes.items(), parts, strict=True)}

    def by_stem(self, values: Mapping[str, float]) -> NDArray[np.float32]:
        """A vector like `theta`: the value of the stem that starts each weight's name, or 1."""
        vector = np.ones(len(self.theta), np.float32)
        for name, part in self.named(vector).items():
            part *= next((value for stem, value in values.items() if name.startswith(stem)), 1.0)
        return vector

    def blocks(self, without: tuple[str, ...] = ()) -> list[Integers]:
        """The positions in `theta` of each matrix, with its bias as one more column."""
        named, blocks = self.named(np.arange(len(self.theta))), []
        for name in list(named):
            if name in named and not name.startswith(without):
                matrix = np.atleast_1d(named.pop(name).squeeze())
                matrix, bias = matrix.reshape(len(matrix), -1), name.removesuffix("weight") + "bias"
                if bias in named and named[bias].shape == matrix.shape[:1]:
                    matrix = np.column_stack([matrix, named.pop(bias)])
                blocks.append(matrix)
        return blocks


def drawn(shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator) -> Named:
    """Fresh weights, from their names and shapes alone."""
    weights: Named = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            weights[name] = rng.normal(0, _FIRST_SIZE / math.prod(shape[1:]) ** 0.5, shape)
        elif name.endswith(("weight", "gain", "gamma", "scale", "temperature")):
            weights[name] = np.ones(shape)
        else:
            weights[name] = np.asarray(rng.normal(0, 0 if name.endswith("bias") else 0.1, shape))
    return weights


@dataclass(frozen=True)
class Sizes:
    features: Floats  # of the tokens
    scores: float  # the outputs, before any link


class LayerStudent(Student):
    def __init__(self, layer: Architecture, weights: Named, sizes: Sizes) -> None:
        super().__init__(weights, _layer_scales(layer, sizes))
        self.layer, self.sizes, self.dim = layer, sizes, layer.dim
        self._unlinked = replace(layer, link="none")

    def outputs(
        self, theta: Tensor, sequences: Tensor, seen: dict[str, Tensor] | None = None
    ) -> Tensor:
        return layer_outputs(self._unlinked, self.weights(theta), sequences, seen)

    def model(self) -> LayerModel:
        weights = self.weights(torch.tensor(self.theta))
        return LayerModel(self.layer, {name: w.numpy() for name, w in weights.items()})

    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        return self.layer.link, self.layer.link

    def changed(self, layer: Architecture, weights: Named) -> "LayerStudent":
        return LayerStudent(layer, weights, self.sizes)


def _layer_scales(layer: Architecture, sizes: Sizes) -> dict[str, Any]:
    """Each matrix takes its inputs from their size to 1, and its outputs to the size they need."""
    pre, post = (layer.norm != "none" and layer.norm_position == at for at in ("pre", "post"))
    last_scales = not (layer.outputs or post)  # the last block itself gives the outputs their size
    added = rms(sizes.features) if layer.residual else 1.0
    if last_scales and (layer.residual or not layer.ffn):
        added = sizes.scores
    stream = 1.0 if post else added
    gives = {OUT: added, DOWN: sizes.scores if last_scales else stream, HEAD: sizes.scores}
    if post and not layer.outputs:
        gives[NORM2 if layer.ffn else NORM1] = sizes.scores
    takes = {QKV: 1.0 if pre else sizes.features, UP: 1.0 if pre else stream, HEAD: stream}
    scales: dict[str, Any] = {}
    for stem in gives.keys() | takes.keys():
        scales[stem + "bias"] = gives.get(stem, 1.0)
        scales[stem + "weight"] = gives.get(stem, 1.0) / takes.get(stem, 1.0)
    return scales


class ModuleStudent(Student):
    def __init__(
        self, blank: ModuleModel, length: int, rng: np.random.Generator, *, one_length: bool
    ) -> None:
        self._rng, self._blank, self.dim, self._link = rng, blank, blank.dim, "none"
        self._length = length
        shapes = {name: tuple(p.shape) for name, p in blank.code.named_parameters()}
        super().__init__(drawn(shapes, rng), {})
        self._is_per_token = False
        if not one_length:  # a last axis that grows with the length is no vector
            shortest, longer = self.answer_shape(1), self.answer_shape(2)
            self._is_per_token = shortest[-1] != longer[-1]

    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        """A link of the module's own shows whatever its weights are."""
        shape = (_TRIAL_SEQUENCES, self._length, self.dim)
        trials = [self.at(self._rng.normal(0, 0.3, len(self.theta))) for _ in range(_TRIAL_WEIGHTS)]
        outputs = torch.cat([trial.all_outputs(self._rng.normal(size=shape)) for trial in trials])
        own = apparent_link(outputs.flatten(0, -2).double().numpy())
        if own != "none":
            return own, "none"
        # Outputs may lie between 0 and 1 by chance, so a sigmoid must be stated.
        link = "none" if apparent == "sigmoid" and not stated else apparent
        return link, link

    def linked_by(self, link: str) -> Self:
        self._link = link
        return self

    def outputs(self, theta: Tensor, sequences: Tensor) -> Tensor:
        weights = self.weights(theta.float())
        outputs: Tensor = torch.func.functional_call(self._blank.code, weights, sequences.float())
        return outputs[..., None] if outputs.dim() == 1 or self._is_per_token else outputs

    def model(self) -> ModuleModel:
        code = copy.deepcopy(self._blank.code)
        torch.nn.utils.vector_to_parameters(torch.tensor(self.theta).float(), code.parameters())
        return ModuleModel(self._blank.dim, tensors_of(code), self._link, code)


def first_student(target: Target, reply: Reply, name: str) -> Student:
    """With fresh weights, and scales that suit the tokens and the answers of `reply`."""
    architecture, rng = target.architecture, target.random(name)
    assert architecture is not None
    if isinstance(architecture, ModuleModel):
        one_length = bool(target.length) or target.max_length == 1
        return ModuleStudent(
            architecture, int(reply.queries.lengths[0]), rng, one_length=one_length
        )
    features = np.sqrt(np.mean(reply.queries.tokens.values**2, axis=0))
    features = np.maximum(features / _PROBES_OVER_HONEST, 1e-12 * features.max() + 1e-30)
    plain = architecture.link == "none" and target.top_k != 1 and target.precision.kind != "label"
    scores = rms(reply.answers.values) / _PROBES_OVER_HONEST if plain else 1.0
    return LayerStudent(
        architecture, drawn(architecture.shapes(), rng), Sizes(features, scores or 1.0)
    )
