"""KServe's second protocol, which Triton and MLServer speak too.

With its binary tensor extension, a message is JSON and then the tensors' raw bytes. A header gives
the length of the JSON. Triton and kserve take 16-bit floats only in this form.
"""

import json
import math
import re
from typing import Any

import jmespath
import ml_dtypes
import numpy as np

from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Floats
from extractor.endpoints.http.faults import Garbled, WrongShape
from extractor.endpoints.http.message import Message
from extractor.endpoints.http.protocols.base import (
    DATATYPES,
    Protocol,
    Tensors,
    dense,
    flattened,
    list_in,
    narrow,
    to_json,
    whole_number,
)

_FORMATS = {datatype: name for name, datatype in DATATYPES.items()}
_JSON_LENGTH = "inference-header-content-length"
_BYTES = {
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "BOOL": np.dtype(np.bool_),
}


class KServeV2(Protocol):
    """The Open Inference Protocol. The model's metadata fills in what the flags leave open."""

    where_to_look = "--protocol and the URL, which for kserve-v2 ends in /v2/models/NAME/infer"

    def __init__(self, path: str, tensors: Tensors) -> None:
        super().__init__(path, tensors)
        if path.endswith("/infer"):
            self.info_path = path.removesuffix("/infer")
            server = path.rpartition("/models/")[0]
            self.more_pages = {"config": f"{self.info_path}/config", "server": server}
        self._input_name = tensors.input_name or "input-0"
        self._input_type = tensors.input_type or "float32"
        self._binary = False

    def describe(self, stated: dict[str, Any], more: dict[str, dict[str, Any]]) -> EndpointInfo:
        given = self._tensors
        takes = _declared(stated.get("inputs"), given.input_name)
        gives = _declared(stated.get("outputs"), given.output_name)
        self._input_name = given.input_name or str(takes.get("name") or "input-0")
        self._input_type = given.input_type or _FORMATS.get(str(takes.get("datatype")), "float32")
        shape = takes.get("shape")
        batch, length, dim = shape if isinstance(shape, list) and len(shape) == 3 else [None] * 3
        self.max_batch = whole_number(more.get("config", {}).get("max_batch_size"))
        self.max_batch = self.max_batch or whole_number(batch)
        self._binary = "binary_tensor_data" in str(more.get("server", {}).get("extensions"))
        types = f"{self._input_type} {gives.get('datatype')}"
        self.has_other_form = not self._binary and "16" in types  # kserve lists no extension
        return EndpointInfo(
            dim=whole_number(dim),
            length=whole_number(length),
            # FP64 says little: it may be a narrower result, widened. The answers will tell.
            precision=narrow(_FORMATS.get(str(gives.get("datatype")))),
            input_precision=narrow(self._input_type),
        )

    def switch_form(self) -> None:
        self._binary = not self._binary

    def encode(self, batch: Queries) -> Message:
        if not self._binary:
            return super().encode(batch)
        request, tokens = self._request(batch), dense(batch)
        (tensor,) = request["inputs"]
        with np.errstate(over="ignore"):
            data = tokens.astype(_BYTES[tensor["datatype"]]).tobytes()
        del tensor["data"]
        tensor["parameters"] = {"binary_data_size": len(data)}
        request["parameters"] = {"binary_data_output": True}
        for output in request.get("outputs", ()):
            output["parameters"] = {"binary_data": True}
        head = to_json(request)
        headers = {"content-type": "application/octet-stream", "accept": "*/*"}
        return Message(head + data, headers | {_JSON_LENGTH: str(len(head))})

    def _request(self, batch: Queries) -> dict[str, Any]:
        tokens, wanted = dense(batch), self._tensors.output_name
        tensor = {
            "name": self._input_name,
            "shape": tokens.shape,
            "datatype": DATATYPES[self._input_type],
            "data": tokens.ravel(),
        }
        return {"inputs": [tensor]} | ({"outputs": [{"name": wanted}]} if wanted else {})

    def _answers(self, reply: Message, count: int) -> Answers:
        if _JSON_LENGTH not in reply.headers:
            return super()._answers(reply, count)
        start = _size(reply.headers[_JSON_LENGTH])
        head = self._parsed(reply.body[:start])
        outputs = _tensors_in(head)
        for tensor in outputs:
            if "data" not in tensor:
                size = _size(jmespath.search("parameters.binary_data_size", tensor))
                tensor["data"], start = reply.body[start : start + size], start + size
        if start != len(reply.body):
            raise Garbled("binary tensors of another size than the reply states")
        tensor = self._chosen(outputs)
        if not isinstance(tensor["data"], bytes):
            return self._from_rows(self._rows(head, count), count)
        values = _unpacked(tensor["data"], str(tensor.get("datatype")))
        _check_shape(tensor, len(values), count)
        return self._from_doubles(values, np.full(count, len(values) // count))

    def _rows(self, reply: Any, count: int) -> list[Any]:
        tensor = self._chosen(_tensors_in(reply))
        data = flattened(tensor.get("data", []))
        _check_shape(tensor, len(data), count)
        width = len(data) // count
        return [data[start : start + width] for start in range(0, len(data), width)]

    def _chosen(self, outputs: list[dict[str, Any]]) -> Any:
        return self._named({str(tensor.get("name")): tensor for tensor in outputs})


def _declared(tensors: Any, name: str | None) -> dict[str, Any]:
    """The metadata of the named tensor, or of the only one."""
    listed = [x for x in tensors if isinstance(x, dict)] if isinstance(tensors, list) else []
    matches = [x for x in listed if name in (None, x.get("name"))]
    return matches[0] if len(matches) == 1 else {}


def _tensors_in(reply: Any) -> list[dict[str, Any]]:
    outputs = list_in(reply, "outputs")
    if not outputs or not all(isinstance(tensor, dict) for tensor in outputs):
        raise WrongShape("outputs that are not tensors")
    return outputs


def _size(text: Any, of: str = "a binary tensor with no valid size") -> int:
    if not re.fullmatch("[0-9]{1,9}", str(text)):
        raise WrongShape(of)
    return int(text)


def _check_shape(tensor: dict[str, Any], numbers: int, count: int) -> None:
    shape = tensor.get("shape")
    axes = shape if isinstance(shape, list) else [None]
    sizes = [_size(n, "a tensor with no valid shape") for n in axes] or [1]
    if count not in (1, sizes[0]) or not 0 < numbers == math.prod(sizes):
        raise Garbled(f"{numbers} numbers of shape {sizes} for {count} queries")


def _unpacked(data: bytes, datatype: str) -> Floats:
    if datatype not in _BYTES:
        raise WrongShape(f"an output of type {json.dumps(datatype)}; choose one with --output-name")
    if len(data) % _BYTES[datatype].itemsize:
        raise Garbled(f"{len(data)} bytes for a tensor of type {datatype}")
    with np.errstate(invalid="ignore"):
        return np.frombuffer(data, _BYTES[datatype]).astype(np.float64)
