"""Finding the cause in a server's error, which may come with a page, a trace or all our data."""

import html
import json
import re
from typing import Any

_FIELDS = ("error", "errors", "detail", "details", "message", "msg", "description", "reason")
_DEEPEST = 5
_MARKUP = re.compile(r"<(style|script)\b[^<]*+|<[^<>]*+>", re.IGNORECASE)


def complaint(body: bytes) -> str:
    """Extract the sentences inside the usual error objects, or else the body's text."""
    text = body.decode(errors="replace")
    try:
        return "; ".join(dict.fromkeys(_sentences(json.loads(text), _DEEPEST))) or text
    except (ValueError, RecursionError):
        return html.unescape(_MARKUP.sub(" ", text)) if text.lstrip().startswith("<") else text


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
