"""Which of a graph's constants may have been learned, and as what.

A file does not say, so this goes by how each is used. In doubt it is a parameter, since the
attacker gets everything else.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError
from attention_core.models.own.onnx_graph import Graph, Step
from attention_core.models.own.onnx_operators import FLOATS

FIXED, SHOWN = "fixed", "shown"  # no parameters; the report names those that are shown

_NORMS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization")
_LAYERS = ("Conv", "Gemm", "MatMul", "PRelu", *_NORMS)
_VIEWS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_PARTS = ("Gather", "Slice", "Split")
_MASKING = ("Cast", "Equal", "Trilu", "Where")
_LEARNED_NAMES = ("weight", "bias", "gain", "gamma", "beta", "scale", "temperature")
_SHUT = -1e4  # a score this low gets no attention
_HUGE = 1e9  # only masks have such entries, and no training would reach them


class Roles:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.makers = {name: step for step in graph.steps for name in step.outputs}
        self._users = {name: step for step in graph.steps[::-1] for name in step.inputs}

    def of(self, step: Step, slot: int) -> str:
        """Return FIXED, SHOWN, or the end of a parameter's name, which decides how it starts."""
        name = step.inputs[slot]
        value, first = self._graph.constants[name], step.operator
        step, slot = self._use(step, slot)
        if value.dtype.kind in "iub":
            to_floats = any(x.attributes.get("to") in FLOATS for x in self._copies(name))
            if to_floats and value.size > 1 and value.dtype.kind != "b":
                raise InputError("it holds weights as whole numbers")
            return FIXED
        operator, other = step.operator, step.inputs[0 if slot else -1]
        is_vector = value.squeeze().ndim <= 1
        if operator in ("Sub", "Div") and slot and is_vector and self._is_input(other, operator):
            return SHOWN if value.size > 1 else FIXED
        if value.size <= 1:
            is_bias = operator == "Add" and self._maker(other) in ("MatMul", "Einsum")
            if not (is_bias or operator in _LAYERS or name.endswith(_LEARNED_NAMES)):
                return FIXED
        elif operator not in _LAYERS and _is_mask(value, first):
            return SHOWN
        if not (np.abs(value.astype(float)) < _HUGE).all():
            raise InputError("its exporter has merged a mask with weights")
        if operator in _LAYERS and operator != "PRelu":
            return "bias" if slot == 2 else "weight"
        if operator in ("Add", "Sub") and is_vector:
            return "bias"
        return "scale" if operator == "Div" or (operator == "Mul" and is_vector) else "values"

    def _maker(self, name: str) -> str:
        return self.makers[name].operator if name in self.makers else ""

    def _use(self, step: Step, slot: int) -> tuple[Step, int]:
        """Look past the steps that only lay a constant out."""
        while step.operator in _VIEWS and not slot and step.outputs[0] in self._users:
            name = step.outputs[0]
            step, slot = self._users[name], self._users[name].inputs.index(name)
        return step, slot

    def _copies(self, name: str) -> list[Step]:
        """Return the steps that pass on a tensor's own entries."""
        steps = [x for x in self._graph.steps if x.inputs[0] == name]
        steps = [x for x in steps if x.operator in _VIEWS + _PARTS]
        return steps + [y for x in steps for y in self._copies(x.outputs[0])]

    def _is_input(self, name: str, operator: str) -> bool:
        """Whether this is the input, or a part of it. Before a division it may be centred."""
        step = self.makers.get(name)
        if step is None:
            return name == self._graph.input
        if step.operator == "Sub" and operator == "Div":
            return self._is_input(step.inputs[0], "Sub")
        return step.operator in _VIEWS + _PARTS and self._is_input(step.inputs[0], operator)


def is_uniform(value: NDArray[Any]) -> bool:
    return len(np.unique(value)) <= 1


def _is_mask(value: NDArray[Any], operator: str) -> bool:
    if is_uniform(value):
        return operator in _MASKING
    is_added = ((value == 0) | (value <= _SHUT)).all() and (value == 0).any()
    return bool(is_added or (np.isin(value, (0, 1)).all() and operator in ("Mul", *_MASKING)))
