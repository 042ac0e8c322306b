"""Finding the cause in a server's error, which may come with a page, a trace or all our data."""

import html
import json
import re
from typing import Any

_FIELDS = ("error", "errors", "detail", "details", "message", "msg", "description", "reason")
_DEEPEST = 5
_FAILED = re.compile(r"error|fail(ed|ure)?|[45][0-9][0-9]|loading|starting|not[ _]ready", re.I)
_FINE = re.compile(r"(none|null|false|no|ok|success|no error|-?[0-9]*[.e][0-9e+-]+|0|)", re.I)
_MARKUP = re.compile(r"<(style|script)\b[^<]*+|<[^<>]*+>", re.IGNORECASE)


def complaint(body: bytes) -> str:
    """Extract the sentences inside the usual error objects, or else the body's text."""
    text = body.decode(errors="replace")
    try:
        return "; ".join(dict.fromkeys(_sentences(json.loads(text), _DEEPEST))) or text
    except (ValueError, RecursionError):
        return html.unescape(_MARKUP.sub(" ", text)) if text.lstrip().startswith("<") else text


def reported_error(data: Any, depth: int = 3, in_list: bool = False) -> str | None:
    """Find the error that a reply reports in spite of its status.

    In a list, a field like `status` may be a prediction, and `error` the name of a class.
    """
    if isinstance(data, list) and depth and data and isinstance(data[0], dict):
        return next(filter(None, (reported_error(x, depth - 1, True) for x in data)), None)
    if not (isinstance(data, dict) and depth):
        return None
    for name, value in data.items():
        field = name.lower()
        failed = field in ("error", "errors") and _is_error(value, in_list)
        if not in_list:
            failed |= field in ("success", "ok") and value is False
            failed |= field in ("status", "status_code") and bool(_FAILED.fullmatch(str(value)))
        if failed:
            return "; ".join(_sentences(data, _DEEPEST)) or f"{name} is {value}"
    return next(filter(None, (reported_error(x, depth - 1, in_list) for x in data.values())), None)


def _is_error(value: Any, in_list: bool, depth: int = 2) -> bool:
    """A fraction is a model's estimate of its error. A whole number is a code."""
    if isinstance(value, dict | list):
        parts = value.values() if isinstance(value, dict) else value
        return bool(depth) and any(_is_error(part, True, depth - 1) for part in parts)
    text = str(value).strip()
    return not (_FINE.fullmatch(text) or (in_list and text == "1"))


def _sentences(data: Any, depth: int) -> list[str]:
    if isinstance(data, str):
        return [data]
    if isinstance(data, list) and depth:
        return [said for entry in data[:3] for said in _sentences(entry, depth - 1)]
    if not (isinstance(data, dict) and depth):
        return []
    found = [said for name in _FIELDS for said in _sentences(data.get(name), depth - 1)]
    if isinstance(place := data.get("loc"), list):  # pydantic names the field apart
        return [f"{'.'.join(map(str, place))}: {said}" for said in found]
    return found
