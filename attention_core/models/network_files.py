"""The body of a network's model file: its architecture, and its state dict."""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError, excerpt
from attention_core.models.network import Network, Tensors


def to_json(model: Network, header: dict[str, Any]) -> str:
    """One line per tensor."""
    head = json.dumps(header | {"architecture": model.described()}, indent=2).removesuffix("\n}")
    lines = (f"    {json.dumps(n)}: {json.dumps(x.tolist())}" for n, x in model.tensors.items())
    return head + ',\n  "tensors": {\n' + ",\n".join(lines) + "\n  }\n}\n"


def from_json(kind: type[Network], text: str) -> Network:
    try:
        data = {key.strip().lower(): value for key, value in json.loads(text).items()}
    except ValueError as error:  # a number of thousands of digits
        raise InputError(str(error)) from None
    for name in data.keys() - {"format", "kind", "architecture", "tensors"}:
        raise InputError(f"the model has an unknown field {excerpt(name)}")
    if not isinstance(data.get("tensors"), dict):
        raise InputError("the field 'tensors' must be an object of arrays")
    tensors = {name: _array(name, nested) for name, nested in data["tensors"].items()}
    return _built(kind, data.get("architecture"), tensors)


def from_safetensors(kind: type[Network], header: dict[str, str], tensors: Tensors) -> Network:
    try:
        architecture = json.loads(header.get("architecture", "null"))
    except (ValueError, RecursionError):
        architecture = None
    return _built(kind, architecture, tensors)


def _built(kind: type[Network], architecture: Any, tensors: Tensors) -> Network:
    if not isinstance(architecture, dict):  # a string would be taken for a path
        raise InputError("the field 'architecture' must be an object")
    return kind.from_file(architecture, tensors)


def _array(name: str, nested: Any) -> NDArray[Any]:
    try:
        array = np.array(nested)
        return array if array.dtype.kind in "bif" else array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"the tensor {excerpt(name, 100)} is not an array of numbers") from None
