"""An ONNX graph as a PyTorch module, which an attacker can train like any other."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from attention_core.models.own.onnx_graph import Graph, Step
from attention_core.models.own.onnx_operators import OPERATORS
from attention_core.models.own.onnx_roles import FIXED, SHOWN, Roles, is_uniform


class _Program:
    """The graph without its weights. `fixed` has its scalars, shapes and boolean masks."""

    def __init__(self, graph: Graph) -> None:
        self._input, self._output, self._type = graph.input, graph.output, graph.type
        self._batch, *self._shape = graph.shape or [-1]
        self.steps: list[Step] = []
        self.fixed: dict[str, Tensor] = {}

    def __call__(self, tensors: dict[str, Tensor], X: Tensor) -> Tensor:
        count, size, X = len(X), self._batch, X.to(self._type)
        if self._shape and self._shape.count(-1) < 2:
            X = X.reshape(count, *self._shape)
        if size == -1:
            return self._run(tensors, X)
        # The example's batch size is written into the graph's shapes, so it runs on such batches.
        filled = torch.cat([X, X[:1].expand(-count % size, *X.shape[1:])]).unflatten(0, (-1, size))
        outputs: Tensor = torch.vmap(partial(self._run, tensors))(filled)
        return outputs.flatten(0, 1)[:count]

    def _run(self, tensors: dict[str, Tensor], X: Tensor) -> Tensor:
        device = X.device
        values = {name: x.to(device) for name, x in self.fixed.items()} | tensors | {self._input: X}
        for step in self.steps:
            inputs = (values[name] if name else None for name in step.inputs)
            made = OPERATORS[step.operator](*inputs, **step.attributes)
            outputs = [made.to(device)] if isinstance(made, Tensor) else made
            values.update(zip(step.outputs, outputs, strict=True))
        return values[self._output]


class OnnxModule(nn.Module):
    """It keeps neither the file nor its path, so its parameters are all that needs wiping."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        graph = Graph(path)
        roles, self.program = Roles(graph), _Program(graph)
        self._taken: set[str] = {graph.input, *roles.makers}
        stems = {name: f"layer{n}" for n, step in enumerate(graph.steps) for name in step.outputs}
        held: dict[str, str] = {}
        for step in graph.steps:
            inputs = list(step.inputs)
            for slot, name in enumerate(step.inputs):
                if (value := graph.constants.get(name)) is None:
                    continue
                # Exporters merge equal tensors, such as two norms' ones. Others are truly shared.
                if name not in held or is_uniform(value):
                    role, stem = roles.of(step, slot), stems[step.outputs[0]]
                    if step.operator == "Add":  # a bias is named after the product before it
                        stem = stems.get(step.inputs[1 - slot], stem)
                    label = name if role in (FIXED, SHOWN) else f"{stem}_{role}"
                    held[name] = self._hold(self._new(label), value, role, step, slot)
                inputs[slot] = held[name]
            self.program.steps.append(replace(step, inputs=inputs))
        del self._taken

    def forward(self, X: Tensor) -> Tensor:
        return self.program(dict(self.named_parameters()) | dict(self.named_buffers()), X)

    def _new(self, name: str) -> str:
        name = re.sub(r"\W+", "_", name)
        while name in self._taken or hasattr(self, name):
            name = f"_{name}"
        self._taken.add(name)
        return name

    def _hold(self, name: str, value: NDArray[Any], role: str, step: Step, slot: int) -> str:
        """Store a constant, and return the name under which steps find it in the file's layout."""
        types: dict[str, Any] = {"b": np.bool_, "i": np.int64, "u": np.int64}
        tensor = torch.tensor(value.astype(types.get(value.dtype.kind, np.float32)))
        if role == FIXED:
            self.program.fixed[name] = tensor
            return name
        if role == SHOWN:
            self.register_buffer(name, tensor)
            return name
        # Fresh weights are drawn for PyTorch's layout: vectors are flat, and a row is an output.
        back = None
        is_product = step.operator in ("MatMul", "Gemm") and slot == 1
        if is_product and tensor.ndim == 2 and not step.attributes.get("transB"):
            tensor, back = tensor.T.contiguous(), Step("Transpose", [name], [], {})
        elif role in ("bias", "scale") and tensor.ndim != 1:
            tensor, back = tensor.flatten(), Step("Reshape", [name], [], {"shape": value.shape})
        self.register_parameter(name, nn.Parameter(tensor))
        if back is None:
            return name
        self.program.steps.append(replace(back, outputs=[laid_out := self._new(name)]))
        return laid_out
