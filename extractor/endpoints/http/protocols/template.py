"""The user's request template: any JSON, with a placeholder where the queries go."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import orjson

from attention_core.errors import InputError

BATCH, SEQUENCE, RECORDS, RECORD = _PLACEHOLDERS = "$batch", "$sequence", "$records", "$record"
HIDDEN = "$secret"  # in a stored run, this stands for a value that was left out

_SECRET_NAME = re.compile(
    r"key|token(?!s|i)|secret|pass|pwd|auth|credential|session|cookie|jwt|sig$", re.I
)
_LOOKS_RANDOM = re.compile(r"(?=.*[0-9].*[0-9])(?=.*[A-Za-z])\S{16,}|(Bearer|Basic) .+")
_PUBLIC_NAME = re.compile(r"model(_?(name|id|version))?$", re.I)
_LONG_NUMBER = 10**5  # a smaller one is a setting, whatever its name
_EXAMPLE = """as in --request '{"inputs": "$batch"}'"""


@dataclass(frozen=True)
class Template:
    data: Any
    placeholder: str

    @classmethod
    def parse(cls, given: Any) -> "Template":
        """Read JSON text, or the value itself. No error quotes it, since it may hold a key."""
        if isinstance(given, str) and given.strip() in _PLACEHOLDERS:
            given = json.dumps(given.strip())
        try:
            written = given.lstrip("\ufeff") if isinstance(given, str) else orjson.dumps(given)
            data = orjson.loads(written)
        except orjson.JSONEncodeError as error:
            raise InputError(f"the request template cannot be written as JSON: {error}") from None
        except orjson.JSONDecodeError as error:
            raise InputError(
                f"--request is not JSON: {error.msg} at character {error.pos + 1}. Names and "
                f"placeholders need double quotes, {_EXAMPLE}"
            ) from None
        texts = [text for _, text in _leaves(data)]
        used = set(_PLACEHOLDERS) & set(texts)
        if HIDDEN in texts:
            raise InputError(
                "the run's request had a secret, which is never stored: give --request"
            )
        if len(used) != 1:
            raise InputError(
                f'--request needs either "{BATCH}", "{SEQUENCE}", "{RECORDS}" or "{RECORD}" as a '
                f"value. Put it in single quotes, or the shell removes that word, {_EXAMPLE}"
            )
        return cls(data, used.pop())

    def filled(self, tokens: Any) -> Any:
        return _mapped(self.data, lambda _, leaf: tokens if leaf == self.placeholder else leaf)

    @property
    def secrets(self) -> set[str]:
        return secrets_in(self.data) - {self.placeholder}

    def without(self, secrets: Collection[str]) -> str:
        """Return the template as JSON without its secrets, for a stored run."""
        return json.dumps(without(self.data, secrets))


def secrets_in(data: Any) -> set[str]:
    """These are the values under names like `api_key`, and text that looks like a key."""
    return {str(leaf) for path, leaf in _leaves(data) if _is_secret(path, leaf)} - {""}


def without(data: Any, secrets: Collection[str]) -> Any:
    return _mapped(data, lambda _, leaf: HIDDEN if leaf and str(leaf) in secrets else leaf)


def _is_secret(path: str, leaf: str | int) -> bool:
    if isinstance(leaf, int):
        return leaf >= _LONG_NUMBER and bool(_SECRET_NAME.search(path))
    looks_random = _LOOKS_RANDOM.fullmatch(leaf) and not _PUBLIC_NAME.search(path)
    return bool(_SECRET_NAME.search(path) or looks_random)


def _mapped(data: Any, change: Callable[[str, str | int], Any], path: str = "") -> Any:
    """Each string or whole number replaced by `change(the names that lead to it, itself)`."""
    if path.count(" ") > 100:
        raise InputError("--request is nested too deeply")
    if isinstance(data, dict):
        return {name: _mapped(value, change, f"{path} {name}") for name, value in data.items()}
    if isinstance(data, list):
        return [_mapped(value, change, f" {path}") for value in data]
    return change(path, data) if type(data) in (str, int) else data


def _leaves(data: Any) -> list[tuple[str, str | int]]:
    found: list[tuple[str, str | int]] = []
    _mapped(data, lambda path, leaf: found.append((path, leaf)))
    return found
