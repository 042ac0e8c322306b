"""An architecture: the shape of a Transformer, without its weights.

One layer's weights have the names and shapes of `torch.nn.TransformerEncoderLayer`'s. With several
layers or a final norm, they are as in `torch.nn.TransformerEncoder`. So those classes load them
wherever they can express the architecture.
"""

import json
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StrictInt

from attention_core.errors import InputError, errors_in, excerpt
from attention_core.io.files import read_text
from attention_core.numbers.links import LINKS
from attention_core.validation import Number, must_be, plain, validated

QKV, OUT, UP, DOWN = "self_attn.in_proj_", "self_attn.out_proj.", "linear1.", "linear2."
NORM1, NORM2, HEAD = "norm1.", "norm2.", "head."  # each, plus "weight" or "bias", names an array
INPUT, POSITIONS, CLS, FINAL_NORM = "input.", "positions.", "cls.", "norm."

MAX_WEIGHTS = 50_000_000
MAX_LAYERS = 128

# A file leaves these out at their defaults, so one of a single layer is as it always was.
_AROUND_A_LAYER = ("layers", "input_dim", "positions", "final_norm")


def _spelled(word: object) -> str:
    return re.sub("[ -]", "_", str(word).strip().lower())


def _number(given: Any) -> Any:
    if isinstance(given, str):
        raise ValueError("a number without quotes")
    number = plain(given)
    return int(number) if isinstance(number, float) and number.is_integer() else number


_SPELLED, _NUMBER = BeforeValidator(_spelled), BeforeValidator(_number)
_Whole = Annotated[StrictInt, Field(ge=0, le=MAX_WEIGHTS)]
_Size = Annotated[
    _Whole, Field(gt=0), must_be(f"a whole number from 1 to {MAX_WEIGHTS:,}"), _NUMBER
]
_SizeOrZero = Annotated[_Whole, must_be(f"a whole number from 0 to {MAX_WEIGHTS:,}"), _NUMBER]
_Positive = Annotated[
    Number, Field(gt=0, lt=1e30), AfterValidator(float), must_be("a positive number"), _NUMBER
]
_Depth = Annotated[
    _Whole, Field(gt=0, le=MAX_LAYERS), must_be(f"a whole number from 1 to {MAX_LAYERS}"), _NUMBER
]
_Positions = Annotated[
    _Size | Annotated[Literal["sinusoidal"], _SPELLED],
    must_be("none, sinusoidal, or the number of learned positions"),
]
_Switch = Annotated[
    bool, BeforeValidator({"true": True, "false": False}.get), _SPELLED, must_be("true or false")
]


@dataclass(frozen=True)
class Architecture:
    """Build one with `Architecture.of`, which checks it and fills in the defaults."""

    dim: _Size
    heads: _Size
    head_dim: _Size
    kv_heads: _Size  # heads in a group share their keys and values
    bias: _Switch = True
    residual: _Switch = False
    causal: _Switch = False
    rotary: _Positive | None = None  # the base; entry i is paired with entry i + head_dim / 2
    ffn: _SizeOrZero = 0
    activation: Annotated[Literal["relu", "gelu", "gelu_tanh", "silu", "swiglu"], _SPELLED] = "relu"
    norm: Annotated[Literal["none", "layer", "rms"], _SPELLED] = "none"
    norm_position: Annotated[Literal["post", "pre"], _SPELLED] = "post"
    norm_eps: _Positive = 1e-5
    pooling: Annotated[Literal["none", "last", "first", "mean", "cls"], _SPELLED] = "none"
    outputs: _Size | None = None  # the width of a linear head
    link: Annotated[Literal[LINKS], _SPELLED] = "none"  # type: ignore[valid-type]
    layers: _Depth = 1
    input_dim: _Size | None = None  # the width that a linear map takes to `dim`
    positions: _Positions | None = None  # they are added after that map, and to the `cls` token too
    final_norm: _Switch = False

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
        with errors_in("the architecture" if inline else source):
            return _checked(_parsed(text))

    def to_json(self) -> dict[str, Any]:
        return {
            key: value
            for key, value in asdict(self).items()
            if key not in _AROUND_A_LAYER or value != getattr(Architecture, key)
        }

    @property
    def token_dim(self) -> int:
        """The width of the tokens that it takes."""
        return self.input_dim or self.dim

    @property
    def max_length(self) -> int | None:
        """The most tokens for which it has learned positions."""
        return self.positions - (self.pooling == "cls") if isinstance(self.positions, int) else None

    @property
    def prefixes(self) -> list[str]:
        """How the names of each layer's arrays begin."""
        is_bare = self.layers == 1 and not self.final_norm
        return [""] if is_bare else [f"layers.{n}." for n in range(self.layers)]

    @property
    def is_one_layer(self) -> bool:
        """Whether tokens go straight into one layer, and from there to any pooling."""
        return self.pooling != "cls" and self.to_json().keys().isdisjoint(_AROUND_A_LAYER)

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
        matrices = {at + stem: shape for at in self.prefixes for stem, shape in matrices.items()}
        if self.input_dim:
            matrices[INPUT] = (d, self.input_dim)
        if self.outputs:
            matrices[HEAD] = (self.outputs, d)
        for stem, shape in matrices.items():
            shapes[stem + "weight"] = shape
            if self.bias:
                shapes[stem + "bias"] = shape[:1]
        norms = [NORM1, NORM2][: (self.norm != "none") * (1 + bool(self.ffn))]
        norms = [at + stem for at in self.prefixes for stem in norms]
        for stem in norms + [FINAL_NORM] * self.final_norm:
            shapes[stem + "weight"] = (d,)
            if self.bias and self.norm == "layer":
                shapes[stem + "bias"] = (d,)
        if isinstance(self.positions, int):
            shapes[POSITIONS + "weight"] = (self.positions, d)
        if self.pooling == "cls":
            shapes[CLS + "weight"] = (1, d)
        return shapes

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def check_length(self, length: int) -> None:
        if self.max_length and length > self.max_length:
            message = f"the model has positions for {self.max_length} tokens, and not for {length}"
            raise InputError(message)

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


def _checked(source: Mapping[str, Any]) -> Architecture:
    names, given = [field.name for field in fields(Architecture)], {}
    for key, value in _by_name(source.items()).items():
        if key not in names:
            hint = " or ".join(get_close_matches(key, names, 2)) or ", ".join(names)
            raise InputError(f"unknown key {excerpt(key)}: use {hint}")
        # "none" stands for the default, but a layer cannot go without these two.
        is_default = _spelled(value) == "none" and key not in ("activation", "norm_position")
        if value is not None and not is_default:
            given[key] = value
    architecture = validated(Architecture, {"head_dim": 1, "kv_heads": 1} | given)
    if "head_dim" not in given:
        if architecture.dim % architecture.heads:
            raise InputError("heads must divide dim, unless head_dim is given")
        architecture = replace(architecture, head_dim=architecture.dim // architecture.heads)
    if "kv_heads" not in given:
        architecture = replace(architecture, kv_heads=architecture.heads)
    _check_together(architecture)
    return architecture


def _check_together(architecture: Architecture) -> None:
    if architecture.heads % architecture.kv_heads:
        raise InputError("kv_heads must divide heads")
    if architecture.rotary and architecture.head_dim % 2:
        raise InputError("rotary needs an even head_dim")
    if architecture.link.endswith("softmax") and architecture.answer_shape(1)[-1] == 1:
        raise InputError("a softmax of one output is constant: use the link sigmoid")
    if architecture.final_norm and architecture.norm == "none":
        raise InputError("final_norm needs a norm: layer or rms")
    if architecture.pooling == "cls" and architecture.causal:
        raise InputError("the cls token comes first, so a causal mask hides every token from it")
    if architecture.max_length == 0:
        raise InputError("the cls token takes the only position: positions must be at least 2")
    if architecture.size > MAX_WEIGHTS:
        raise InputError(f"this model would have more than {MAX_WEIGHTS:,} weights")
