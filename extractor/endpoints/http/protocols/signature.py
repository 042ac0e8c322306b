"""A served model's inputs: what its metadata states, and what the user's flags choose."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import orjson

from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.space import ANY, Shape
from attention_core.errors import InputError, excerpt
from extractor.endpoints.http.protocols.datatypes import FLOATS, narrowest
from extractor.endpoints.http.protocols.template import HIDDEN

ExtraInputs = Mapping[str, Any] | Iterable[str]

_MOST_NUMBERS = 10**7  # in a stated shape, which padding and constants must fill


@dataclass(frozen=True)
class Tensors:
    """Which input takes the tokens, what fills the others, and which output is the answer."""

    input_name: str | None = None
    input_type: str | None = None  # a float format, in the spelling of `Precision`
    output_name: str | None = None
    output_index: int | None = None
    extra_inputs: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Spec:
    """One input or output. None means not stated."""

    name: str | None = None
    datatype: str | None = None
    shape: Shape | None = None  # with the batch axis, if there is one
    optional: bool | None = None

    @property
    def is_column(self) -> bool:
        """Whether it may take one cell of each row."""
        return self.shape is None or set(self.shape[1:]) <= {1}


@dataclass(frozen=True)
class Signature:
    given: Tensors
    inputs: tuple[Spec, ...] = ()
    outputs: tuple[Spec, ...] = ()
    max_batch: int | None = None  # Triton's, which implies a batch axis

    @cached_property
    def unfilled(self) -> list[Spec]:
        """The inputs that need a value, and get none from `--extra-input`."""
        unfilled = [x for x in self.inputs if x.name not in self.given.extra_inputs]
        return [x for x in unfilled if not x.optional] or unfilled

    @cached_property
    def main(self) -> Spec | None:
        """The input that takes the tokens. None if the inputs look like a table's columns."""
        if name := self.given.input_name:
            return self.input(name)
        if len(self.unfilled) > 1 and all(x.is_column for x in self.unfilled):
            return None
        return max(self.unfilled, key=_likeness_to_tokens, default=Spec())

    @property
    def output(self) -> Spec:
        """The output that holds the answers, if it is known."""
        matches = [x for x in self.outputs if self.given.output_name in (None, x.name)]
        return matches[0] if len(matches) == 1 else Spec()

    @cached_property
    def has_batch_axis(self) -> bool:
        """[-1, 3] is rows of 3 or else one sequence. Only a batch is an axis of the outputs too."""
        shape = self.main and self.main.shape
        if self.max_batch or not shape or shape[0] == 1:
            return True
        if len(shape) == 1 and shape[0] != ANY:
            return False
        firsts = {x.shape[0] if x.shape else 1 for x in self.outputs if x.shape is not None}
        if len(shape) > 2:
            return not firsts or bool(firsts & {shape[0], ANY}) or shape[0] == ANY
        return shape[0] in (firsts or {ANY})

    def input(self, name: str) -> Spec:
        return next((x for x in self.inputs if x.name == name), Spec(name))

    def info(self, usual_type: str | None) -> EndpointInfo:
        """Say what one input is. `usual_type` is the protocol's, for an input that states none."""
        self._check()
        stated = self.main and self.main.shape
        shape = (stated[1:] if self.has_batch_axis else stated) if stated else ()
        length, dim = shape if len(shape) == 2 else (ANY, ANY)
        types = [x.datatype or usual_type for x in ([self.main] if self.main else self.unfilled)]
        given = self.given.input_type
        return EndpointInfo(
            dim=whole_number(dim),
            length=whole_number(length),
            shape=shape or None,
            input_precision=narrowest(FLOATS[given]) if given else narrowest(*types),
        )

    def _check(self) -> None:
        names = [x.name for x in self.inputs]
        if names and (unknown := [x for x in self.given.extra_inputs if x not in names]):
            raise InputError(
                f"--extra-input names {excerpt(unknown[0])}, but the model's inputs are "
                f"{excerpt(names, 200)}"
            )
        if self.main in self.inputs and self.main and not self.main.is_column:
            # Open Inference cannot mark an input as optional, so --input-name says that it is.
            chosen = self.given.input_name
            others = [x for x in self.unfilled if x != self.main and not x.optional]
            if missing := [x for x in others if x.optional is False or not chosen]:
                raise InputError(
                    f"beside {excerpt(self.main.name)}, the model has inputs that need a value. "
                    f"Fill them with constants, as in {flags_to_fill(missing)}. If another input "
                    "takes the tokens, or one is enough, give --input-name"
                )


def _likeness_to_tokens(spec: Spec) -> tuple[bool, bool, int]:
    is_float = spec.datatype in FLOATS.values()
    return "mask" not in str(spec.name).lower(), is_float, len(spec.shape or ())


def flags_to_fill(missing: list[Spec]) -> str:
    return " ".join(f"--extra-input {excerpt(x.name)[1:-1]}=1" for x in missing[:4])


def whole_number(stated: Any) -> int | None:
    """Read a size in metadata, where -1 stands for any."""
    return int(stated) if re.fullmatch("[1-9][0-9]{0,8}", str(stated)) else None


def stated_shape(sizes: Any) -> Shape | None:
    if not isinstance(sizes, list):
        return None
    shape = tuple(whole_number(size) or ANY for size in sizes)
    if abs(math.prod(shape)) > _MOST_NUMBERS:
        raise InputError(f"the shape {excerpt(list(shape))} is too large to send")
    return shape


def constants(given: ExtraInputs | None) -> dict[str, Any]:
    """Read `--extra-input`. No error quotes a value, since it may be a key."""
    found = {}
    entries = [given] if isinstance(given, str) else given or ()
    try:
        pairs = entries.items() if isinstance(entries, Mapping) else map(_constant, entries)
        for name, value in pairs:
            found[name] = orjson.loads(orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))
            cells = np.array(found[name], dtype=object).ravel().tolist()
            kinds = {*map(type, cells)}
            if not (name and isinstance(name, str) and kinds and kinds <= {bool, int, float, str}):
                raise ValueError
    except (TypeError, ValueError):
        raise InputError(
            "--extra-input is NAME=VALUE, as in mask=1. The value is a number, true, false, text, "
            "or a JSON array of those"
        ) from None
    if any(HIDDEN in json.dumps(value) for value in found.values()):
        raise InputError(
            "the run's --extra-input had a secret, which is never stored: resume with "
            "`extractor attack` and that flag"
        )
    return found


def _constant(entry: Any) -> tuple[str, Any]:
    name, text = (part.strip() for part in str(entry).split("=", 1))
    with suppress(ValueError):
        return name, orjson.loads(text.lower() if text in ("True", "False") else text)
    return name, text or None
