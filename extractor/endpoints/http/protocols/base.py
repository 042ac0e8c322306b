"""What every protocol shares: the interface, and reading the answers from a reply."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import orjson

from attention_core.answers import Answers
from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, excerpt
from attention_core.links import why_not_one_number
from attention_core.numbers import Numbers
from attention_core.precision import Precision
from attention_core.queries import Queries, offsets_of
from extractor.endpoints.http.faults import Garbled, WrongShape

MAX_REPLY_BYTES = 2**25
DATATYPES = {"float64": "FP64", "float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}


@dataclass(frozen=True)
class Tensors:
    """Which input of a served model takes the tokens, and which output is the answer."""

    input_name: str | None = None
    input_type: str | None = None  # a float format, in the spelling of `Precision`
    output_name: str | None = None
    output_index: int | None = None


class Protocol(ABC):
    one_length_per_batch: ClassVar[bool] = True
    usual_batch: ClassVar[int] = 256
    url_form: ClassVar[str]

    def __init__(self, path: str, tensors: Tensors) -> None:
        self.query_path = path
        self.info_path: str | None = None
        self._tensors = tensors

    def describe(self, stated: dict[str, Any]) -> EndpointInfo:
        """`stated` is the reply at `info_path`, or empty."""
        return EndpointInfo(input_precision=narrow(self._tensors.input_type))

    def numbers_in(self, batch: Queries) -> int:
        return len(batch.indices) * batch.dim

    def reply_limit(self, count: int) -> int:
        """In bytes. A served model may return whole vectors."""
        return min(MAX_REPLY_BYTES, 2**20 + count * 2**18)

    def encode(self, batch: Queries) -> bytes:
        return orjson.dumps(self._request(batch), option=orjson.OPT_SERIALIZE_NUMPY)

    def decode(self, reply: Any, count: int, arrays: bool = False) -> Answers:
        """`reply` is JSON whose numbers are still text. Only with `arrays` may answers be such."""
        rows = self._rows(reply, count)
        if len(rows) != count:
            raise Garbled(f"{len(rows)} outputs for {count} queries")
        offsets = np.arange(count + 1)
        if set(map(type, rows)) != {str} or self._tensors.output_index:
            entries = [self._entries(row) for row in rows]
            offsets, rows = offsets_of(list(map(len, entries))), list(chain.from_iterable(entries))
        try:
            numbers = Numbers.parse(
                rows, lambda n: f"output {offsets.searchsorted(n, 'right') - 1}"
            )
        except InputError as error:
            raise Garbled(str(error)) from None
        answers = Answers(numbers, offsets)
        if not (arrays or answers.are_single):
            raise WrongShape(
                why_not_one_number(
                    answers.take(np.flatnonzero(answers.sizes == answers.sizes.max())).rows()
                )
            )
        return answers

    @abstractmethod
    def _request(self, batch: Queries) -> dict[str, Any]: ...

    @abstractmethod
    def _rows(self, reply: Any, count: int) -> list[Any]:
        """One entry per query."""

    def _entries(self, row: Any) -> list[Any]:
        entries = flattened(self._named(row) if isinstance(row, dict) else row)
        index = self._tensors.output_index
        if not entries:
            raise WrongShape("an output with no numbers")
        if index is not None:
            if not -len(entries) <= index < len(entries):
                raise WrongShape(f"{len(entries)} numbers per query, so no --output-index {index}")
            entries = [entries[index]]
        return [str(int(entry)) if isinstance(entry, bool) else entry for entry in entries]

    def _named(self, outputs: dict[str, Any]) -> Any:
        name = self._tensors.output_name
        if name is None and len(outputs) == 1:
            return next(iter(outputs.values()))
        if name not in outputs:
            names = excerpt(list(outputs), 100)
            raise WrongShape(f"outputs named {names}; choose one with --output-name")
        return outputs[name]


def float_format(text: str) -> str:
    try:
        name = str(Precision.parse(text))
    except InputError:
        name = ""
    if name not in DATATYPES:
        raise InputError(f"--input-type must be FP64, FP32, FP16 or BF16, not {excerpt(text)}")
    return name


def narrow(name: str | None) -> str | None:
    return None if name == "float64" else name


def dense(batch: Queries) -> Any:
    """(count, length, dim) doubles: these servers read nothing longer."""
    return batch.tokens.values[batch.indices].reshape(len(batch), -1, batch.dim)


def list_in(reply: Any, field: str) -> list[Any]:
    found = reply.get(field) if isinstance(reply, dict) else None
    if not isinstance(found, list):
        raise WrongShape(f'JSON with no list named "{field}"')
    return found


def flattened(nested: Any) -> list[Any]:
    entries = [nested]
    while entries and all(isinstance(entry, list) for entry in entries):
        entries = [item for entry in entries for item in entry]
    return entries
