"""Models that answer with arrays, and compute in floats: a `layer`, or a user's own `module`.

The papers' models (`protocol.Model`) are known by their W and v, to any number of digits. Many
sets of weights give one network, so a network is known only by what it computes.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Numbers

_CHUNK_NUMBERS = 2_000_000

Tensors = Mapping[str, NDArray[Any]]


class Network(ABC):
    kind: ClassVar[str]
    dim: int
    heads: int | None  # None if only the user's code knows
    tensors: Tensors  # the state dict

    @classmethod
    @abstractmethod
    def from_file(cls, architecture: Any, tensors: Tensors) -> Self:
        """From what a model file holds, which may be anything."""

    @abstractmethod
    def described(self) -> dict[str, Any]:
        """What a model file holds as its architecture."""

    @abstractmethod
    def batch_outputs(self, sequences: NDArray[Any]) -> NDArray[Any]:
        """For (count, length, dim), computed in the float type of that array."""

    def outputs(self, queries: Queries, dtype: str = "float64") -> Answers:
        """Not finite where the arithmetic overflowed."""
        parts = []
        for positions, sequences in queries.by_length():
            length = sequences.shape[1]
            step = max(1, _CHUNK_NUMBERS // (length * (length + self.dim) * (self.heads or 4)))
            for start in range(0, len(positions), step):
                with np.errstate(all="ignore"):
                    outputs = self.batch_outputs(sequences[start : start + step].astype(dtype))
                numbers = Numbers(outputs.astype(np.float64))
                parts.append((positions[start : start + step], Answers.of(numbers)))
        return Answers.in_order(parts)

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())

    def digest(self) -> bytes:
        """It changes whenever the weights or the architecture do."""
        parts = [self.tensors[name].astype("<f8").tobytes() for name in sorted(self.tensors)]
        return hashlib.sha256(repr(self.described()).encode() + b"".join(parts)).digest()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} dim={self.dim} weights={self.size}>"
