"""The JSON files of the papers' models: one object per head, and every digit of each weight."""

import json
from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.models.protocol import Layout
from attention_core.numbers.decimals import Numbers

_MAX_DIM = 100_000


def write_weights(
    header: dict[str, Any], count: int, layout: Layout, weights: dict[str, Numbers]
) -> str:
    texts = {name: array.strings().tolist() for name, array in weights.items()}
    per_head = {name: texts.pop(name) for name in layout.per_head if name in texts}
    heads = ({name: rows[h] for name, rows in per_head.items()} for h in range(count))
    fields = {name: json.dumps(value) for name, value in header.items()}
    fields["heads"] = "[" + ",".join(f"\n    {json.dumps(head)}" for head in heads) + "\n  ]"
    fields |= {name: json.dumps(value) for name, value in texts.items()}
    return "{" + ",".join(f'\n  "{name}": {text}' for name, text in fields.items()) + "\n}\n"


def read_weights(data: dict[str, Any], layout: Layout) -> dict[str, Numbers]:
    top = _fields(data, ["format", "kind", "dim", "heads", *layout.shared], "the model", layout)
    dim = whole_number(top["dim"], "dim")
    if not 1 <= dim <= _MAX_DIM:
        raise InputError(f"dim must be from 1 to {_MAX_DIM}, not {dim}")
    if not isinstance(top["heads"], list):
        raise InputError("heads must be a list with one object per head")
    heads = [
        _fields(head, list(layout.per_head), f"heads[{h}]", layout)
        for h, head in enumerate(top["heads"])
    ]
    per_neuron = next((top[name] for name, axes in layout.shared.items() if axes == "M"), None)
    sizes = {"d": dim, "M": len(per_neuron) if isinstance(per_neuron, list) else 1}

    def read(fields: dict[str, Any], name: str, axes: str, place: str) -> Numbers:
        shape = tuple(sizes[axis] for axis in axes)
        return _array(fields[name], shape, place) if name in fields else Numbers(np.zeros(shape))

    weights = {name: read(top, name, axes, name) for name, axes in layout.shared.items()}
    for name, axes in layout.per_head.items():
        no_heads = Numbers(np.zeros((0, *(sizes[axis] for axis in axes))))
        parts = [read(head, name, axes, f"heads[{h}].{name}")[None] for h, head in enumerate(heads)]
        weights[name] = Numbers.concatenate([no_heads, *parts])
    return weights


def _fields(data: Any, names: list[str], place: str, layout: Layout) -> dict[str, Any]:
    """Match keys in any letter case. An unknown key may be a mistyped weight, so it is refused."""
    if not isinstance(data, dict):
        raise InputError(f"{place} must be an object with {', '.join(names)}")
    spelling = {name.lower(): name for name in names}
    found = {}
    for key, value in data.items():
        if key.strip().lower() not in spelling:
            raise InputError(f"{place} has an unknown field {excerpt(key)}: use {', '.join(names)}")
        if value is not None:
            found[spelling[key.strip().lower()]] = value
    for name in names:
        if name not in found and name not in layout.optional:
            raise InputError(f"{place} lacks the field '{name}'")
    return found


def whole_number(value: Any, place: str) -> int:
    number = float(_array(value, (), place).values)
    if not number.is_integer():
        raise InputError(f"{place} must be a whole number, not {excerpt(value)}")
    return int(number)


def _array(data: Any, shape: tuple[int, ...], place: str) -> Numbers:
    def at(position: int, depth: int = len(shape)) -> str:
        indices = np.unravel_index(position, shape[:depth]) if depth else ()
        return place + "".join(f"[{i}]" for i in indices)

    items = [data]
    for depth, size in enumerate(shape):
        for position, row in enumerate(items):
            if not isinstance(row, list) or len(row) != size:
                found = f"has {len(row)}" if isinstance(row, list) else f"is {excerpt(row)}"
                raise InputError(f"{at(position, depth)} needs {size} entries, but {found}")
        items = [item for row in items for item in row]
    return Numbers.parse(items, at).reshape(*shape)
