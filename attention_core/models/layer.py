"""The kind `layer`: an architecture with weights."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError, excerpt
from attention_core.evaluation.layers import Activations, run_layer
from attention_core.models.architecture import Architecture
from attention_core.models.network import Network, Tensors
from attention_core.numbers.decimals import Floats


class LayerModel(Network):
    """`tensors` are named as in `nn.TransformerEncoderLayer`, with `head.` for a linear head."""

    kind: ClassVar[str] = "layer"
    heads: int

    def __init__(self, architecture: Architecture | Mapping[str, Any], tensors: Tensors) -> None:
        self.architecture = Architecture.of(architecture)
        self.dim, self.heads = self.architecture.dim, self.architecture.heads
        shapes = self.architecture.shapes()
        for name in sorted(tensors.keys() ^ shapes.keys()):
            problem = "is missing" if name in shapes else "has no place in this architecture"
            raise InputError(f"the tensor {excerpt(name, 100)} {problem}")
        self.tensors = {name: np.array(tensors[name], dtype=np.float64) for name in shapes}
        for name, tensor in self.tensors.items():
            if tensor.shape != shapes[name]:
                raise InputError(f"the tensor {name} has shape {tensor.shape}, not {shapes[name]}")
            if not np.isfinite(tensor).all():
                raise InputError(f"the tensor {name} holds NaN or infinity")

    @classmethod
    def from_file(cls, architecture: Any, tensors: Tensors) -> Self:
        return cls(architecture, tensors)

    def described(self) -> dict[str, Any]:
        return self.architecture.to_json()

    def batch_outputs(self, sequences: NDArray[Any]) -> NDArray[Any]:
        return run_layer(self.architecture, self.tensors, sequences)[0]

    def activations(self, sequences: Floats) -> Activations:
        return run_layer(self.architecture, self.tensors, sequences)[1]

    insides = activations  # its released name
