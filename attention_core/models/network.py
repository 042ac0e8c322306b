"""Models that answer with arrays, and compute in floats: a `layer`, or a user's own `module`.

The papers' models (`heads.Model`) are known by their W and v, to any number of digits. Many
sets of weights give one network, so a network is known only by what it computes.
"""

import hashlib
import json
from abc import abstractmethod
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.errors import InputError, excerpt
from attention_core.models.protocol import AnyModel, Tensors
from attention_core.numbers.decimals import Numbers

_CHUNK_NUMBERS = 2_000_000


class Network(AnyModel):
    gives_arrays = True
    dim: int
    tensors: Tensors

    @classmethod
    def from_json(cls, fields: dict[str, Any], text: str) -> Self:
        try:
            data = {key.strip().lower(): value for key, value in json.loads(text).items()}
        except ValueError as error:  # a number of thousands of digits
            raise InputError(str(error)) from None
        for name in data.keys() - {"format", "kind", "inputs", "architecture", "tensors"}:
            raise InputError(f"the model has an unknown field {excerpt(name)}")
        if not isinstance(data.get("tensors"), dict):
            raise InputError("the field 'tensors' must be an object of arrays")
        tensors = {name: _array(name, nested) for name, nested in data["tensors"].items()}
        return cls.from_file(checked_architecture(data.get("architecture")), tensors)

    def to_json(self, header: dict[str, Any]) -> str:
        head = json.dumps(header | {"architecture": self.described()}, indent=2).removesuffix("\n}")
        lines = (f"    {json.dumps(n)}: {json.dumps(x.tolist())}" for n, x in self.tensors.items())
        return head + ',\n  "tensors": {\n' + ",\n".join(lines) + "\n  }\n}\n"

    @abstractmethod
    def batch_outputs(self, sequences: NDArray[Any]) -> NDArray[Any]:
        """Compute the outputs for (count, length, dim), in the float type of that array."""

    def outputs(self, queries: Queries, dtype: str = "float64") -> Answers:
        parts = []
        for positions, sequences in queries.by_length():
            length = sequences.shape[1]
            numbers = length * (length + max(self.dim, self.hidden_dim)) * (self.heads or 4)
            step = max(1, _CHUNK_NUMBERS // numbers)
            for start in range(0, len(positions), step):
                with np.errstate(all="ignore"):
                    outputs = self.batch_outputs(sequences[start : start + step].astype(dtype))
                numbers = Numbers(outputs.astype(np.float64))
                parts.append((positions[start : start + step], Answers.of(numbers)))
        return Answers.in_order(parts)

    def digest(self) -> bytes:
        parts = [self.tensors[name].astype("<f8").tobytes() for name in sorted(self.tensors)]
        return hashlib.sha256(repr(self.described()).encode() + b"".join(parts)).digest()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} dim={self.dim} weights={self.size}>"


def checked_architecture(architecture: Any) -> dict[str, Any]:
    if not isinstance(architecture, dict):  # a string would be taken for a path
        raise InputError("the field 'architecture' must be an object")
    return architecture


def _array(name: str, nested: Any) -> NDArray[Any]:
    try:
        array = np.array(nested)
        return array if array.dtype.kind in "bif" else array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the tensor {excerpt(name, 100)} is not an array of numbers") from None
