"""For a reply that does not fit: its outline, and the JMESPath selectors that would fit it."""

import json
import re
from collections.abc import Iterator
from typing import Any

_DEEPEST, _MOST_FIELDS, _MOST_SUGGESTED = 6, 8, 3
_NUMBER = re.compile(r"-?[0-9.]+([eE][+-]?[0-9]+)?")


def outline(data: Any, depth: int = _DEEPEST) -> str:
    """Sketch the shape of a reply, as in {"scores": [4 x [3 x number]], "model": text}."""
    if isinstance(data, dict | list) and not depth:
        return "..."
    if isinstance(data, dict):
        fields = list(data.items())[:_MOST_FIELDS]
        shown = [f"{json.dumps(name)}: {outline(value, depth - 1)}" for name, value in fields]
        return "{" + ", ".join(shown + ["..."] * (len(data) > _MOST_FIELDS)) + "}"
    if isinstance(data, list):
        return f"[{len(data)} x {outline(data[0], depth - 1)}]" if data else "[]"
    return "number" if _is_number(data) else "null" if data is None else "text"


def suggestions(data: Any, count: int | None) -> list[str]:
    """List selectors that give `count` answers, or with None a single one, likeliest first."""
    found = [
        ("." not in str(_first_entry(value)), not isinstance(value, list), path or "@")
        for path, value in _numeric_parts(data, "", _DEEPEST)
        if count is None or (isinstance(value, list) and len(value) == count)
    ]
    return [path for *_, path in sorted(found)[:_MOST_SUGGESTED]]


def is_numeric(data: Any) -> bool:
    return _is_number(_first_entry(data))


def _numeric_parts(data: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    if is_numeric(data):
        yield path, data
    elif depth and isinstance(data, dict):
        for name, value in data.items():
            quoted = name if name.isidentifier() and name.isascii() else json.dumps(name)
            yield from _numeric_parts(value, f"{path}.{quoted}" if path else quoted, depth - 1)
    elif depth and isinstance(data, list) and data:
        for inner, value in _numeric_parts(data[0], f"{path}[*]", depth - 1):
            yield inner, [value] * len(data)


def _first_entry(data: Any) -> Any:
    while isinstance(data, list) and data:
        data = data[0]
    return data


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or bool(
        isinstance(value, str) and _NUMBER.fullmatch(value[:100])
    )
