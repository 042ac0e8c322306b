"""What every protocol shares: the interface, and reading the answers from a reply."""

import json
import re
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import orjson

from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries, offsets_of
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats, Integers, Numbers
from attention_core.numbers.links import why_not_one_number
from attention_core.numbers.precision import Precision
from extractor.endpoints.http.faults import Garbled, NotNumbers, WrongShape
from extractor.endpoints.http.message import Message
from extractor.endpoints.http.protocols.selectors import outline, suggestions

MAX_REPLY_BYTES = 2**25
FORMS = "accept-post"  # the header in which a server lists the media types that it takes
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
    where_to_look: ClassVar[str]  # if the route or the form of a request is wrong

    def __init__(self, path: str, tensors: Tensors) -> None:
        self.query_path = path
        self.info_path: str | None = None
        self.more_pages: dict[str, str] = {}  # paths of further metadata, which may well be absent
        self.max_batch: int | None = None
        self.has_other_form = False  # to try, if the first request is refused
        self._tensors = tensors

    def describe(self, stated: dict[str, Any], more: dict[str, dict[str, Any]]) -> EndpointInfo:
        """Read the metadata: `stated` came from `info_path`, and `more` from `more_pages`."""
        return EndpointInfo(input_precision=narrow(self._tensors.input_type))

    def switch_form(self) -> None:  # noqa: B027
        """Switch between the two forms of a request, if it `has_other_form`."""

    def numbers_in(self, batch: Queries) -> int:
        return len(batch.indices) * batch.dim

    def reply_limit(self, count: int) -> int:
        """Bound a reply's size in bytes. A served model may return whole vectors."""
        return min(MAX_REPLY_BYTES, 2**20 + count * 2**18)

    def encode(self, batch: Queries) -> Message:
        return Message(to_json(self._request(batch)))

    def decode(self, reply: Message, count: int, arrays: bool = False) -> Answers:
        """Read the answers in a reply. Only with `arrays` may one be more than a number."""
        answers = self._answers(reply, count)
        if not (arrays or answers.are_single):
            widest = answers.take(np.flatnonzero(answers.sizes == answers.sizes.max()))
            raise WrongShape(why_not_one_number(widest.rows()))
        return answers

    @abstractmethod
    def _request(self, batch: Queries) -> Any: ...

    @abstractmethod
    def _rows(self, reply: Any, count: int) -> list[Any]:
        """One entry per query."""

    def _parsed(self, body: bytes) -> Any:
        """Numbers stay text, or they would pass through a double."""
        return json.loads(body, parse_float=str, parse_int=str, parse_constant=str)

    def _answers(self, reply: Message, count: int) -> Answers:
        return self._from_rows(self._rows(self._parsed(reply.body), count), count)

    def _from_rows(self, rows: list[Any], count: int) -> Answers:
        if len(rows) != count:
            raise Garbled(f"{len(rows)} outputs for {count} queries")
        sizes = np.ones(count, dtype=np.int64)
        if set(map(type, rows)) != {str}:
            entries = [flattened(self._named(r) if isinstance(r, dict) else r) for r in rows]
            sizes, rows = np.array(list(map(len, entries))), list(chain.from_iterable(entries))
        chosen, offsets = self._chosen_entries(sizes)
        texts = [_as_text(rows[n]) for n in chosen.tolist()]
        try:
            numbers = Numbers.parse(
                texts, lambda n: f"output {offsets.searchsorted(n, 'right') - 1}"
            )
        except InputError as error:
            nested = any(isinstance(text, dict | list) for text in texts)
            raise (WrongShape if nested else NotNumbers)(str(error)) from None
        return Answers(numbers, offsets)

    def _from_doubles(self, values: Floats, sizes: Integers) -> Answers:
        chosen, offsets = self._chosen_entries(sizes)
        try:
            return Answers(Numbers.of(values[chosen]), offsets)
        except InputError:
            raise NotNumbers("an output is NaN, infinite or huge") from None

    def _chosen_entries(self, sizes: Integers) -> tuple[Integers, Integers]:
        """Which of all the numbers count, given `--output-index`, and their offsets by answer."""
        offsets, index, fewest = offsets_of(sizes), self._tensors.output_index, sizes.min()
        if fewest < 1:
            raise WrongShape("an output with no numbers")
        if index is None:
            return np.arange(offsets[-1]), offsets
        if not -fewest <= index < fewest:
            raise WrongShape(f"{fewest} numbers per query, so no --output-index {index}")
        return index + (offsets[1:] if index < 0 else offsets[:-1]), np.arange(len(offsets))

    def _named(self, outputs: dict[str, Any]) -> Any:
        name = self._tensors.output_name
        if name is None and len(outputs) == 1:
            return next(iter(outputs.values()))
        if name not in outputs:
            names = excerpt(list(outputs), 100)
            raise WrongShape(f"outputs named {names}; choose one with --output-name")
        return outputs[name]


def _as_text(entry: Any) -> Any:
    return repr(+entry) if isinstance(entry, int | float) else entry  # +True is 1


def to_json(request: Any) -> bytes:
    return orjson.dumps(request, option=orjson.OPT_SERIALIZE_NUMPY)


def whole_number(stated: Any) -> int | None:
    """Read a size in metadata, where -1 stands for any."""
    return int(stated) if re.fullmatch("[1-9][0-9]{0,8}", str(stated)) else None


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
    """Return the queries as (count, length, dim) doubles: these servers read no more digits."""
    return batch.tokens.values[batch.indices].reshape(len(batch), -1, batch.dim)


def list_in(reply: Any, field: str) -> list[Any]:
    found = reply.get(field) if isinstance(reply, dict) else None
    if not isinstance(found, list):
        advice = "".join(
            f"try --protocol json with --request, and --response {shlex.quote(path)}; "
            for path in suggestions(reply, None)[:1]
        )
        raise WrongShape(f'JSON with no list named "{field}"; {advice}its form is {outline(reply)}')
    return found


def flattened(nested: Any) -> list[Any]:
    entries = [nested]
    while entries and all(isinstance(entry, list) for entry in entries):
        entries = [item for entry in entries for item in entry]
    return entries
