"""What the rest of the project may ask of any model, whatever its kind."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.data.space import SEQUENCES, InputSpace
from attention_core.numbers.decimals import Floats

if TYPE_CHECKING:
    import torch

Tensors = Mapping[str, NDArray[Any]]
Code = str | Path | Callable[..., Any]  # FILE.py:FUNCTION, a module, or a function


@dataclass(frozen=True)
class Layout:
    """A kind's weights by name, which are also its constructor's arguments.

    A shape has a letter per axis: d for a token's features, and M for the neurons.
    """

    per_head: Mapping[str, str]  # these arrays have one more axis in front, for the heads
    shared: Mapping[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # zero where a file leaves them out


@dataclass(frozen=True)
class Intake:
    """What a model takes. Both lengths are None if it takes any."""

    dim: int
    length: int | None = None
    max_length: int | None = None


@dataclass(frozen=True)
class Activations:
    """What layers compute on their way, which all of their equivalent weights agree on."""

    attention: NDArray[Any]  # (count, heads, length, length)
    neurons: NDArray[Any]  # their inputs, (count, length, neurons); with SwiGLU, two for each
    layers: int = 1  # the heads of so many layers follow each other, and so do their neurons

    @classmethod
    def of_layers(cls, layers: list[Self]) -> Self:
        attention = np.concatenate([layer.attention for layer in layers], axis=1)
        return cls(attention, np.concatenate([x.neurons for x in layers], axis=2), len(layers))

    def by_layer(self) -> list["Activations"]:
        heads, neurons = (
            np.split(self.attention, self.layers, 1),
            np.split(self.neurons, self.layers, 2),
        )
        return list(map(Activations, heads, neurons))


class AnyModel(ABC):
    """A function of sequences of `dim`-vectors, with weights that a file can hold."""

    kind: ClassVar[str]
    gives_arrays: ClassVar[bool]  # or else one number for each sequence
    compute: ClassVar[str | None] = None  # the only float type that it computes in, if any
    space: InputSpace = SEQUENCES  # the form in which its users have their inputs

    if TYPE_CHECKING:  # each may be an attribute or a property

        @property
        def dim(self) -> int: ...
        @property
        def heads(self) -> int | None: ...  # None if it has none, or only the user's code knows
        @property
        def tensors(self) -> Tensors: ...  # the state dict

    @classmethod
    @abstractmethod
    def from_file(cls, architecture: dict[str, Any], tensors: Tensors) -> Self:
        """Build the model from what a file holds, which may be anything."""

    @classmethod
    @abstractmethod
    def from_json(cls, fields: dict[str, Any], text: str) -> Self:
        """Build the model from a JSON file. `fields` is its `text`, with numbers as strings."""

    @abstractmethod
    def to_json(self, header: dict[str, Any]) -> str:
        """Return the text of a JSON file that starts with the fields of `header`."""

    @abstractmethod
    def outputs(self, queries: Queries, dtype: str = "float64") -> Answers:
        """Compute the answers in floats. They are not finite where the arithmetic overflowed."""

    @abstractmethod
    def digest(self) -> bytes:
        """Return a hash that changes whenever the weights or the architecture do."""

    @abstractmethod
    def disclosed(self) -> dict[str, Any]:
        """Return what an attacker is told of the model, as arguments of `extractor.attack`."""

    @abstractmethod
    def to_torch(self) -> "torch.nn.Module":
        """Return a new PyTorch module from (count, length, dim) to the outputs."""

    def described(self) -> dict[str, Any]:
        """Return what a file must hold besides the tensors, as its architecture."""
        return {}

    def canonical(self) -> Self:
        """Return the same function in the form in which its weights are compared."""
        return self

    def with_code(self, source: Code) -> Self:
        """Return the model ready to compute. Only a kind whose file lacks code uses `source`."""
        return self

    def taking(self, space: InputSpace) -> Self:
        """Return the same model, for users whose inputs lie in this space."""
        model = copy.copy(self)
        model.space = space
        return model

    def activations(self, sequences: Floats) -> Activations | None:
        """Return the attention weights and the neurons' inputs, if the kind shows them."""
        return None

    @property
    def remarks(self) -> tuple[str, ...]:
        """What its owner should know of how an attacker meets it."""
        return ()

    @property
    def intake(self) -> Intake:
        return Intake(self.dim)

    @property
    def layers(self) -> int:
        """How many layers of `heads` heads it is known to have."""
        return 1

    @property
    def hidden_dim(self) -> int:
        """The width of a token inside, after any input map."""
        return self.dim

    @property
    def size(self) -> int:
        return sum(tensor.size for tensor in self.tensors.values())
