"""For a reply that does not fit: its outline, and the JMESPath selectors that would fit it."""

import json
from collections.abc import Collection, Iterator
from typing import Any

from extractor.endpoints.http.protocols import labels

_DEEPEST, _MOST_FIELDS, _MOST_SUGGESTED = 6, 8, 3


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
    return "number" if labels.is_number(data) else "null" if data is None else "text"


def suggestions(data: Any, count: int | None) -> list[str]:
    """List selectors that give `count` answers, or with None a single one, likeliest first."""
    found = [
        ("." not in str(_first_entry(value)), not isinstance(value, list), path or "@")
        for path, value in _answer_parts(data, "", _DEEPEST)
        if count is None or len(rows_in(value, count)) == count
    ]
    return [path for *_, path in sorted(found)[:_MOST_SUGGESTED]]


def rows_in(found: Any, count: int) -> list[Any]:
    """Split what a selector found by query. Servers often squeeze a batch of one's axis away."""
    if isinstance(found, dict) and (rows := labels.by_query(found, count)):
        return rows
    is_batch = isinstance(found, list) and (count > 1 or len(found) == 1)
    return found if is_batch else [found]


def is_answer(data: Any, known: Collection[str] = ()) -> bool:
    """Whether these are numbers, or scores by label. `known` are the labels of earlier answers."""
    return labels.is_number(_first_entry(data)) or labels.scores_in(data, known) is not None


def _answer_parts(data: Any, path: str, depth: int) -> Iterator[tuple[str, Any]]:
    """No part is scores without their labels."""
    if _holds_answers(data):
        yield path, data
    elif depth and isinstance(data, dict):
        fields = labels.is_best_only(data) and labels.fields_of(data)
        for name, value in data.items():
            quoted = name if name.isidentifier() and name.isascii() else json.dumps(name)
            if not (fields and name == fields[1]):
                yield from _answer_parts(value, f"{path}.{quoted}" if path else quoted, depth - 1)
    elif depth and isinstance(data, list) and data:
        for inner, value in _answer_parts(data[0], f"{path}[*]", depth - 1):
            yield inner, [value] * len(data)


def _holds_answers(data: Any) -> bool:
    rows = [data, *data[:1]] if isinstance(data, list) else [data]
    if isinstance(data, dict):  # its lists may each span the batch
        counts = {len(value) for value in data.values() if isinstance(value, list) and value}
        rows += [rows_in(data, count)[0] for count in counts]
    by_label = any(len(labels.scores_in(row) or ()) > 1 for row in rows)
    return by_label or labels.is_number(_first_entry(data))


def _first_entry(data: Any) -> Any:
    while isinstance(data, list) and data:
        data = data[0]
    return data
