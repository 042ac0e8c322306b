"""TOML as people write it."""

import re
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from attention_core.errors import InputError
from attention_core.io.files import read_text

# Strings and comments come first, so that nothing inside them is touched.
_PIECES = re.compile(
    r"""(?P<kept>"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|\#.*)"""
    r"""|[“”„‘’](?P<quoted>[^“”‘’"\n]*)[“”‘’]"""
    r"""|(?P<end>;(?=[ \t]*(?:\#.*)?$))|(?P<semicolon>;)"""
    r"""|(?P<space>[\u00a0\u202f])|\b(?P<truth>true|false)\b""",
    re.IGNORECASE | re.MULTILINE,
)


def read_toml(path: Path, is_setting: Callable[[str], bool]) -> dict[str, Any]:
    """Parse TOML, forgiving a title line, code fences, curly quotes, semicolons and `True`."""
    lines = [re.sub(r"^\s*```\w*\s*$", "", line) for line in read_text(path).split("\n")]
    first = next((n for n, line in enumerate(lines) if line.strip()), 0)
    words = re.findall(r"\w+", lines[first])
    title = None
    # A first line such as `models 50` is a mistyped setting, and must not pass for a title.
    if words and not re.search(r"[=\[#]", lines[first]) and not is_setting(words[0]):
        title, lines[first] = lines[first].strip(), ""
    try:
        data = tomllib.loads(_PIECES.sub(_repaired, "\n".join(lines)))
    except tomllib.TOMLDecodeError as error:
        hint = '. Text needs quotes, as in "float32"' if "Invalid value" in str(error) else ""
        raise InputError(f"{path}: not valid TOML: {error}{hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}: a value is too long or nested too deeply") from None
    if data and title and "title" not in (key.strip().lower() for key in data):
        data["title"] = title
    return data


def _repaired(piece: re.Match[str]) -> str:
    if piece.lastgroup == "quoted":
        return f'"{piece["quoted"]}"'
    fixed = {"end": "", "semicolon": ",", "space": " ", "truth": piece[0].lower()}
    if piece.lastgroup == "end" and _inside_array(piece.string[: piece.start()]):
        return ","
    return fixed.get(piece.lastgroup or "", piece[0])


def _inside_array(before: str) -> bool:
    bare = _PIECES.sub("", before) if len(before) < 100_000 else ""
    return bare.count("[") > bare.count("]")
