"""A student keeps its weights in one vector, `theta`, and computes its outputs in PyTorch.

A weight is its entry of `theta` times a fixed scale. The scales carry the sizes of the inputs and
of the outputs, so that the same rates and penalties suit every model.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.conversation import Reply, Target
from attacks.gradient.learning.dataset import CHUNK_NUMBERS, Dataset
from attention_core.models.network import Network
from attention_core.numbers.decimals import Floats, Integers, rms

Named = dict[str, NDArray[Any]]
Seen = dict[str, Tensor]  # what a student computes on its way; see `torch_layer.layer_outputs`
Vector = TypeVar("Vector", NDArray[Any], Tensor)

_FIRST_SIZE = 0.5  # of a matrix's outputs, over its inputs
_MOST_FOR_SKETCH = 6000  # weights; a sketch then takes 300 MB and half a minute


class Student(ABC):
    def __init__(self, weights: Named, scales: Mapping[str, Any] = {}) -> None:
        self._shapes = {name: array.shape for name, array in weights.items()}
        self._sizes = [array.size for array in weights.values()]
        self.theta = np.concatenate([w.ravel() for w in weights.values()]).astype(np.float32)
        spread = [np.broadcast_to(scales.get(n, 1.0), s).ravel() for n, s in self._shapes.items()]
        self._scales = torch.tensor(np.concatenate(spread), dtype=torch.float32)
        self.is_small = len(self.theta) <= _MOST_FOR_SKETCH  # enough to sketch its whole curvature

    @abstractmethod
    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        """Compute the outputs for sequences of one length, (count, length, dim)."""

    def at(self, theta: NDArray[Any]) -> Self:
        """Return a copy of the student, with a copy of these weights."""
        moved = copy.copy(self)
        moved.theta = np.array(theta)
        return moved

    def to(self, device: torch.device) -> Self:
        """Return a student that computes on `device`. Its `theta` stays where numpy can use it."""
        moved = copy.copy(self)
        for name, value in vars(self).items():
            if isinstance(value, Tensor | torch.nn.Module):
                setattr(moved, name, copy.deepcopy(value).to(device))
        return moved

    def named(self, vector: Vector) -> dict[str, Vector]:
        """Return views of a vector like `theta`, in the shapes of the weights."""
        spans = zip(self._shapes.items(), self._sizes, accumulate(self._sizes), strict=True)
        return {name: vector[end - n : end].reshape(shape) for (name, shape), n, end in spans}

    def weights(self, theta: Tensor | None = None) -> dict[str, Tensor]:
        """Apply the scales to `theta`, which by default is the student's own."""
        theta = torch.tensor(self.theta) if theta is None else theta
        parts = (theta * self._scales).split(self._sizes)
        return {n: x.view(s) for (n, s), x in zip(self._shapes.items(), parts, strict=True)}

    def blocks(self) -> list[Integers]:
        """Return the positions in `theta` of each matrix, with its bias as one more column."""
        named, blocks = self.named(np.arange(len(self.theta))), []
        for name in list(named):
            if name in named:
                matrix = np.atleast_1d(named.pop(name).squeeze())
                matrix, bias = matrix.reshape(len(matrix), -1), name.removesuffix("weight") + "bias"
                if bias in named and named[bias].shape == matrix.shape[:1]:
                    matrix = np.column_stack([matrix, named.pop(bias)])
                blocks.append(matrix)
        return blocks

    def all_outputs(self, sequences: Floats) -> Tensor:
        weights, X = self.weights(torch.tensor(self.theta).float()), torch.tensor(sequences).float()
        step = max(1, CHUNK_NUMBERS // sequences[0].size)
        return torch.cat([self.forward(weights, chunk) for chunk in X.split(step)])

    def misses(self, dataset: Dataset, share: float = 1.0) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield chunks of that share of the queries, with their residuals, in `theta`'s type."""
        theta = torch.tensor(self.theta)
        weights = self.weights(theta)
        for chunk in dataset.chunks(share):
            X, *wanted = (torch.tensor(part, dtype=theta.dtype) for part in chunk)
            yield X, dataset.loss.residuals(self.forward(weights, X), *wanted)

    def residuals(self, dataset: Dataset, share: float = 1.0) -> Floats:
        parts = [misses.flatten() for _, misses in self.misses(dataset, share)]
        return torch.cat(parts).double().nan_to_num_(1e6, 1e6, -1e6).numpy()

    def rms_residual(self, dataset: Dataset, share: float = 1.0) -> float:
        return rms(self.residuals(dataset, share))


class CopyStudent(Student):
    """A student of the whole endpoint, and not of one stage of it. Its model is the copy."""

    dim: int

    @property
    def block_width(self) -> int:
        """If its curvature is to be sketched in overlapping blocks, their width, and else 0."""
        return 0

    @classmethod
    @abstractmethod
    def fresh(cls, target: Target, reply: Reply, rng: np.random.Generator) -> Self:
        """Draw new weights, with scales that suit the tokens and the answers of `reply`."""

    @abstractmethod
    def model(self) -> Network: ...

    @abstractmethod
    def links(self, apparent: str, *, stated: bool) -> tuple[str, str]:
        """Name the answers' link, and the one that `forward` leaves to apply."""

    def linked_by(self, link: str) -> Self:
        """Set the link that its model must apply to `forward`."""
        return self

    def answer_shape(self, length: int) -> tuple[int, ...]:
        return tuple(self.all_outputs(np.ones((2, length, self.dim))).shape[1:])


def drawn(shapes: Mapping[str, tuple[int, ...]], rng: np.random.Generator) -> Named:
    """Draw fresh weights, from their names and shapes alone."""
    weights: Named = {}
    for name, shape in shapes.items():
        if len(shape) > 1:
            weights[name] = rng.normal(0, _FIRST_SIZE / math.prod(shape[1:]) ** 0.5, shape)
        elif name.endswith(("weight", "gain", "gamma", "scale", "temperature")):
            weights[name] = np.ones(shape)
        else:
            weights[name] = np.asarray(rng.normal(0, 0 if name.endswith("bias") else 0.1, shape))
    return weights
