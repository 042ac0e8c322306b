"""Servers echo requests in their errors, so all that they say passes through here first."""

import html
import json
import re
from collections.abc import Iterable
from urllib.parse import quote, quote_plus

from attention_core.io.console import printable

_TELLING_LENGTH = 6  # this much of a secret is hidden wherever it stands, so a cut-off echo is too
_READ_CHARACTERS = 2000  # at each end
_SHOWN_START, _SHOWN_END = 250, 400  # a long message or a trace has its cause at the end
_ECHOED_DATA = re.compile(r"(?:-?[0-9][0-9.eE+-]{0,30}+[\s,\[\]]{1,60}+){8,}+")


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in secrets if secret for form in _spellings(secret)}
        patterns = {
            re.escape(form[start : start + _TELLING_LENGTH])
            for form in forms
            for start in range(len(form) - _TELLING_LENGTH + 1)
        }
        patterns |= {
            f"(?<![a-z0-9]){re.escape(form)}(?![a-z0-9])"
            for form in forms
            if len(form) < _TELLING_LENGTH
        }
        self._pattern = "|".join(sorted(patterns, key=len, reverse=True)) or "(?!)"

    def __call__(self, foreign: object) -> str:
        """One short, printable line with `***` in place of each secret."""
        text = _ECHOED_DATA.sub("...] ", str(foreign)).replace("\0", " ")
        text = _ends(text, _READ_CHARACTERS, _READ_CHARACTERS)
        characters = list(text)
        for match in re.finditer(f"(?=({self._pattern}))", text, re.IGNORECASE):
            characters[match.start(1) : match.end(1)] = "\0" * len(match[1])
        line = printable(" ".join(re.sub("\0+", "***", "".join(characters)).split()))
        return _ends(line, _SHOWN_START, _SHOWN_END)


def _ends(text: str, start: int, end: int) -> str:
    return text if len(text) <= start + end else f"{text[:start]} ... {text[-end:]}"


def _spellings(secret: str) -> set[str]:
    in_json = json.dumps(secret)[1:-1]
    escaped = (in_json, in_json.replace("/", "\\/"), html.escape(secret), ascii(secret)[1:-1])
    return {secret, quote(secret), quote_plus(secret), *escaped}
