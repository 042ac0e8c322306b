"""An architecture: the shape of a Transformer layer, without its weights.

The weights have the names and shapes of `torch.nn.TransformerEncoderLayer`'s, so that class loads
them wherever it can express the architecture.
"""

import json
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from typing import Any

from attention_core.errors import InputError, excerpt
from attention_core.io.files import read_text
from attention_core.numbers.links import LINKS

QKV, OUT, UP, DOWN = "self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2."
NORM1, NORM2, HEAD = "norm1.", "norm2.", "head."  # each, plus "weight" or "bias", names an array

MAX_WEIGHTS = 50_000_000

_CHOICES = {
    "activation": ("relu", "gelu", "gelu_tanh", "silu", "swiglu"),
    "norm": ("none", "layer", "rms"),
    "norm_position": ("post", "pre"),
    "pooling": ("none", "last", "first", "mean"),
    "link": LINKS,
}
_SWITCHES = ("bias", "residual", "causal")
_REALS = ("rotary", "norm_eps")


@dataclass(frozen=True)
class Architecture:
    """Build one with `Architecture.of`, which checks it and fills in the defaults."""

    dim: int
    heads: int
    head_dim: int
    kv_heads: int  # heads in a group share their keys and values
    bias: bool = True
    residual: bool = False
    causal: bool = False
    rotary: float | None = None  # the base; entry i is paired with entry i + head_dim / 2
    ffn: int = 0
    activation: str = "relu"
    norm: str = "none"
    norm_position: str = "post"
    norm_eps: float = 1e-5
    pooling: str = "none"
    outputs: int | None = None  # the width of a linear head
    link: str = "none"

    @classmethod
    def of(cls, source: "Architecture | Mapping[str, Any] | str | Path") -> "Architecture":
        """From a dict, a JSON or TOML file, or JSON text."""
        if isinstance(source, Architecture):
            return source
        if isinstance(source, Mapping):
            return _checked(source)
        if not isinstance(source, str | Path):
            raise InputError(f"an architecture is a file or a dict, not {excerpt(source)}")
        inline = str(source).lstrip().startswith("{")
        text = str(source) if inline else _read(Path(source).expanduser())
        try:
            return _checked(_parsed(text))
        except InputError as error:
            raise InputError(f"{'the architecture' if inline else source}: {error}") from None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def gated(self) -> bool:
        """Whether a neuron has two inputs. The gates are the first half of the rows."""
        return self.activation == "swiglu"

    @property
    def qkv_rows(self) -> list[int]:
        """How many rows of the joint projection make queries, keys and values."""
        return [self.heads * self.head_dim, *[self.kv_heads * self.head_dim] * 2]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        d, shapes = self.dim, dict[str, tuple[int, ...]]()
        matrices = {QKV: (sum(self.qkv_rows), d), OUT: (d, self.qkv_rows[0])}
        if self.ffn:
            matrices |= {UP: (self.ffn * (1 + self.gated), d), DOWN: (d, self.ffn)}
        if self.outputs:
            matrices[HEAD] = (self.outputs, d)
        for stem, shape in matrices.items():
            shapes[stem + "weight"] = shape
            if self.bias:
                shapes[stem + "bias"] = shape[:1]
        for stem in [NORM1, NORM2][: (self.norm != "none") * (1 + bool(self.ffn))]:
            shapes[stem + "weight"] = (d,)
            if self.bias and self.norm == "layer":
                shapes[stem + "bias"] = (d,)
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def answer_shape(self, length: int) -> tuple[int, ...]:
        width = self.outputs or self.dim
        return (length, width) if self.pooling == "none" else (width,)


def _read(path: Path) -> str:
    if path.suffix.lower() == ".safetensors":
        raise InputError(
            f"{path} holds weights, which an attack must not see. "
            "`victim-server architecture` prints the architecture of a model file"
        )
    return read_text(path)


def _parsed(text: str) -> dict[str, Any]:
    is_json = bool(re.search(r'^\s*(\{|\[\s*[{"])', text, re.MULTILINE))
    try:
        data = json.loads(text, object_pairs_hook=_by_name) if is_json else tomllib.loads(text)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(data, dict):
        raise InputError('expected one object, such as {"dim": 16, "heads": 4}')
    if "kind" in data and "format" in data:
        raise InputError("this is a model file: `victim-server architecture` prints a layer's")
    return data


def _by_name(pairs: Any) -> dict[str, Any]:
    named: dict[str, Any] = {}
    for key, value in pairs:
        if _spelled(key) in named:
            raise InputError(f"the key {excerpt(key)} appears twice")
        named[_spelled(key)] = value
    return named


def _spelled(word: object) -> str:
    return re.sub("[ -]", "_", str(word).strip().lower())


def _checked(source: Mapping[str, Any]) -> Architecture:
    names, given = [field.name for field in fields(Architecture)], {}
    for key, value in _by_name(source.items()).items():
        if key not in names:
            hint = " or ".join(get_close_matches(key, names, 2)) or ", ".join(names)
            raise InputError(f"unknown key {excerpt(key)}: use {hint}")
        if value is not None and (key in _CHOICES or _spelled(value) != "none"):
            given[key] = _value(key, value)
    for key in ("dim", "heads"):
        if key not in given:
            raise InputError(f"the key '{key}' is missing")
    if "head_dim" not in given and given["dim"] % given["heads"]:
        raise InputError("heads must divide dim, unless head_dim is given")
    defaults = {"head_dim": given["dim"] // given["heads"], "kv_heads": given["heads"]}
    architecture = Architecture(**defaults | given)
    _check_together(architecture)
    return architecture


def _value(key: str, value: Any) -> Any:
    if key in _CHOICES:
        if _spelled(value) not in _CHOICES[key]:
            raise InputError(f"{key} is one of {', '.join(_CHOICES[key])}, not {excerpt(value)}")
        return _spelled(value)
    if key in _SWITCHES:
        if _spelled(value) not in ("true", "false"):
            raise InputError(f"{key} must be true or false, not {excerpt(value)}")
        return _spelled(value) == "true"
    number = isinstance(value, Real) and not isinstance(value, bool)
    if isinstance(value, str):
        raise InputError(f"{key} must be a number without quotes, not {excerpt(value)}")
    if key in _REALS:
        if not (number and 0 < value < 1e30):
            raise InputError(f"{key} must be a positive number, not {excerpt(value)}")
        return float(value)
    least = int(key != "ffn")
    if not (number and least <= value <= MAX_WEIGHTS and value == int(value)):
        raise InputError(f"{key} must be a whole number from {least} up, not {excerpt(value)}")
    return int(value)


def _check_together(architecture: Architecture) -> None:
    if architecture.heads % architecture.kv_heads:
        raise InputError("kv_heads must divide heads")
    if architecture.rotary and architecture.head_dim % 2:
        raise InputError("rotary needs an even head_dim")
    if architecture.link.endswith("softmax") and architecture.answer_shape(1)[-1] == 1:
        raise InputError("a softmax of one output is constant: use the link sigmoid")
    if architecture.size > MAX_WEIGHTS:
        raise InputError(f"this layer would have more than {MAX_WEIGHTS:,} weights")
