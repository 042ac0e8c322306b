"""An ONNX file, read into plain steps and arrays."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from attention_core.errors import InputError, excerpt
from attention_core.models.own.onnx_operators import FLOATS, OPERATORS, TYPES


@dataclass
class Step:
    operator: str
    inputs: list[str]  # an empty name stands for one that is left out
    outputs: list[str]
    attributes: dict[str, Any]


class Graph:
    """`constants` has the initializers and the values of Constant nodes alike."""

    def __init__(self, path: Path) -> None:
        graph = onnx.load(path.expanduser(), format="protobuf").graph
        used = {f"{n.domain}.{n.op_type}".removeprefix("ai.onnx.").lstrip(".") for n in graph.node}
        if unknown := sorted(used - {"Constant", *OPERATORS}):
            raise InputError(f"it has operators that are unknown here: {excerpt(unknown, 200)}")
        self.constants = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        inputs = [x for x in graph.input if x.name not in self.constants]
        if len(inputs) != 1 or inputs[0].type.tensor_type.elem_type not in TYPES:
            raise InputError("its input is not one tensor of numbers")
        scores = [x.name for x in graph.output if x.type.tensor_type.elem_type in FLOATS]
        if not scores:
            raise InputError("it returns labels, which have no gradient")
        self.input: str = inputs[0].name
        self.output, stated = scores[0], inputs[0].type.tensor_type
        self.type = TYPES[stated.elem_type]
        self.shape = [axis.dim_value or -1 for axis in stated.shape.dim]  # the batch comes first
        self.steps: list[Step] = []
        for node in graph.node:
            attributes = {x.name: _plain(x) for x in node.attribute}
            self._add(Step(node.op_type, list(node.input), list(node.output), attributes))

    def _add(self, step: Step) -> None:
        if step.operator == "Constant":
            (value,) = step.attributes.values()
            self.constants[step.outputs[0]] = np.asarray(value)
            return
        if step.operator == "Identity" and step.inputs[0] in self.constants:
            # The legacy exporter writes so a tensor that only happens to equal another.
            self.constants[step.outputs[0]] = self.constants[step.inputs[0]]
            return
        if step.operator == "ConstantOfShape" and step.attributes:
            step.attributes["value"] = step.attributes["value"].item()
        if step.operator == "Split":
            step.attributes["num_outputs"] = len(step.outputs)
        if step.operator == "BatchNormalization":  # its statistics are fitted too
            weight, bias, mean, variance = (self.constants[name] for name in step.inputs[1:])
            weight = weight / np.sqrt(variance + step.attributes.get("epsilon", 1e-5))
            step.inputs[1:] = names = [f"{step.outputs[0]}:{x}" for x in ("weight", "bias")]
            self.constants.update(zip(names, (weight, bias - mean * weight), strict=True))
        self.steps.append(step)


def _plain(attribute: Any) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value
