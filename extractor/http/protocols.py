"""How each kind of server wants its requests, and where its replies keep the answers. No I/O."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import orjson

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, excerpt
from attention_core.numbers import MAX_CHARACTERS, Numbers
from attention_core.precision import Precision
from attention_core.queries import Queries
from extractor.http.faults import Garbled, WrongShape

_DATATYPES = {"float64": "FP64", "float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_FORMATS = {datatype: name for name, datatype in _DATATYPES.items()}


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
        return EndpointInfo(input_precision=_narrow(self._tensors.input_type))

    def numbers_in(self, batch: Queries) -> int:
        return len(batch.indices) * batch.dim

    def reply_limit(self, count: int) -> int:
        """In bytes. A served model may return whole vectors."""
        return min(2**25, 2**20 + count * 2**18)

    def encode(self, batch: Queries) -> bytes:
        return orjson.dumps(self._request(batch), option=orjson.OPT_SERIALIZE_NUMPY)

    def decode(self, reply: Any, count: int) -> Numbers:
        """`reply` is JSON whose numbers are still text."""
        rows = self._rows(reply, count)
        if len(rows) != count:
            raise Garbled(f"{len(rows)} outputs for {count} queries")
        if set(map(type, rows)) != {str}:
            rows = [self._scalar(row) for row in rows]
        try:
            return Numbers.parse(rows, lambda n: f"output {n}")
        except InputError as error:
            raise Garbled(str(error)) from None

    @abstractmethod
    def _request(self, batch: Queries) -> dict[str, Any]: ...

    @abstractmethod
    def _rows(self, reply: Any, count: int) -> list[Any]:
        """One entry per query."""

    def _scalar(self, row: Any) -> Any:
        entries = _flattened(self._named(row) if isinstance(row, dict) else row)
        index = self._tensors.output_index
        if index is None and len(entries) != 1:
            raise WrongShape(f"{len(entries)} numbers per query; choose one with --output-index")
        if not -len(entries) <= (index or 0) < len(entries):
            raise WrongShape(f"{len(entries)} numbers per query, so no --output-index {index}")
        entry = entries[index or 0]
        return str(int(entry)) if isinstance(entry, bool) else entry

    def _named(self, outputs: dict[str, Any]) -> Any:
        name = self._tensors.output_name
        if name is None and len(outputs) == 1:
            return next(iter(outputs.values()))
        if name not in outputs:
            names = excerpt(list(outputs), 100)
            raise WrongShape(f"outputs named {names}; choose one with --output-name")
        return outputs[name]


class Native(Protocol):
    one_length_per_batch = False
    usual_batch = 1024
    url_form = "the server's root, such as http://127.0.0.1:8000"

    def __init__(self, path: str, tensors: Tensors) -> None:
        if tensors != Tensors():
            raise InputError("the flags for a model's inputs and outputs need another --protocol")
        root = re.sub("/(v1(/query|/info)?|docs|healthz)$", "", path)
        super().__init__(f"{root}/v1/query", tensors)
        self.info_path = f"{root}/v1/info"

    def describe(self, stated: dict[str, Any]) -> EndpointInfo:
        return EndpointInfo.from_json(stated)

    def numbers_in(self, batch: Queries) -> int:
        return batch.tokens.values.size + len(batch.indices)

    def reply_limit(self, count: int) -> int:
        return 2**16 + count * (MAX_CHARACTERS + 100)

    def _request(self, batch: Queries) -> dict[str, Any]:
        # orjson prints a double's shortest form, which is the decimal that it stands for.
        text = batch.tokens.text
        tokens = np.ascontiguousarray(batch.tokens.values) if text is None else text.tolist()
        return {"tokens": tokens, "sequences": batch.index_lists()}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        return _list_in(reply, "outputs")

    def _scalar(self, row: Any) -> Any:
        if isinstance(row, list | dict):
            raise WrongShape("an output that is not one number")
        return row


class KServeV1(Protocol):
    """TensorFlow Serving's row format is the same."""

    url_form = "the whole prediction URL, which ends in /v1/models/NAME:predict"

    def _request(self, batch: Queries) -> dict[str, Any]:
        name, rows = self._tensors.input_name, _dense(batch)
        return {"instances": [{name: row} for row in rows] if name else rows}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        if isinstance(reply, dict) and isinstance(reply.get("predictions"), dict):
            reply = {"predictions": self._named(reply["predictions"])}
        return _list_in(reply, "predictions")


class MLflow(KServeV1):
    url_form = "the whole prediction URL, which ends in /invocations"

    def _request(self, batch: Queries) -> dict[str, Any]:
        name, rows = self._tensors.input_name, _dense(batch)
        return {"inputs": {name: rows} if name else rows}


class KServeV2(Protocol):
    """The Open Inference Protocol. The model's metadata fills in what the flags leave open."""

    url_form = "the whole prediction URL, which ends in /v2/models/NAME/infer"

    def __init__(self, path: str, tensors: Tensors) -> None:
        super().__init__(path, tensors)
        self.info_path = path.removesuffix("/infer") if path.endswith("/infer") else None
        self._input_name = tensors.input_name or "input-0"
        self._input_type = tensors.input_type or "float32"

    def describe(self, stated: dict[str, Any]) -> EndpointInfo:
        given = self._tensors
        takes = _declared(stated.get("inputs"), given.input_name)
        gives = _declared(stated.get("outputs"), given.output_name)
        self._input_name = given.input_name or str(takes.get("name") or "input-0")
        self._input_type = given.input_type or _FORMATS.get(str(takes.get("datatype")), "float32")
        shape = takes.get("shape")
        dim = shape[2] if isinstance(shape, list) and len(shape) == 3 else None
        return EndpointInfo(
            dim=dim if type(dim) is int and dim > 0 else None,
            # FP64 says little: it may be a narrower result, widened. The answers will tell.
            precision=_narrow(_FORMATS.get(str(gives.get("datatype")))),
            input_precision=_narrow(self._input_type),
        )

    def _request(self, batch: Queries) -> dict[str, Any]:
        tensor = {
            "name": self._input_name,
            "shape": [len(batch), int(batch.lengths[0]), batch.dim],
            "datatype": _DATATYPES[self._input_type],
            "data": batch.tokens.values[batch.indices].ravel(),
        }
        return {"inputs": [tensor]}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        outputs = _list_in(reply, "outputs")
        if not outputs or not all(isinstance(x, dict) and "data" in x for x in outputs):
            raise WrongShape("outputs that are not tensors")
        tensor = self._named({str(x.get("name")): x for x in outputs})
        data, shape = _flattened(tensor["data"]), tensor.get("shape")
        if not isinstance(shape, list) or not all(
            re.fullmatch("[0-9]{1,9}", str(n)) for n in shape
        ):
            raise WrongShape("a tensor with no valid shape")
        sizes = [int(n) for n in shape] or [1]
        if sizes[0] != count or not 0 < len(data) == np.prod(sizes, dtype=float):
            raise Garbled(f"{len(data)} numbers of shape {sizes} for {count} queries")
        width = len(data) // count
        return [data[start : start + width] for start in range(0, len(data), width)]


PROTOCOLS: dict[str, type[Protocol]] = {
    "native": Native,
    "kserve-v1": KServeV1,
    "kserve-v2": KServeV2,
    "mlflow": MLflow,
}


def protocol_name(text: str) -> str:
    name = re.sub("[ _]", "-", str(text).strip().lower())
    if name not in PROTOCOLS:
        raise InputError(f"unknown protocol {excerpt(text)}: use {', '.join(PROTOCOLS)}")
    return name


def float_format(text: str) -> str:
    try:
        name = str(Precision.parse(text))
    except InputError:
        name = ""
    if name not in _DATATYPES:
        raise InputError(f"--input-type must be FP64, FP32, FP16 or BF16, not {excerpt(text)}")
    return name


def _narrow(name: str | None) -> str | None:
    return None if name == "float64" else name


def _dense(batch: Queries) -> Any:
    """(count, length, dim) doubles: these servers read nothing longer."""
    return batch.tokens.values[batch.indices].reshape(len(batch), -1, batch.dim)


def _declared(tensors: Any, name: str | None) -> dict[str, Any]:
    """The metadata of the named tensor, or of the only one."""
    listed = [x for x in tensors if isinstance(x, dict)] if isinstance(tensors, list) else []
    matches = [x for x in listed if name in (None, x.get("name"))]
    return matches[0] if len(matches) == 1 else {}


def _list_in(reply: Any, field: str) -> list[Any]:
    found = reply.get(field) if isinstance(reply, dict) else None
    if not isinstance(found, list):
        raise WrongShape(f'JSON with no list named "{field}"')
    return found


def _flattened(nested: Any) -> list[Any]:
    entries = [nested]
    while entries and all(isinstance(entry, list) for entry in entries):
        entries = [item for entry in entries for item in entry]
    return entries
