"""KServe's second protocol, which Triton and MLServer speak too."""

import re
from typing import Any

import numpy as np

from attention_core.endpoint_info import EndpointInfo
from attention_core.queries import Queries
from extractor.endpoints.http.faults import Garbled, WrongShape
from extractor.endpoints.http.protocols.base import (
    DATATYPES,
    Protocol,
    Tensors,
    flattened,
    list_in,
    narrow,
)

_FORMATS = {datatype: name for name, datatype in DATATYPES.items()}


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
            precision=narrow(_FORMATS.get(str(gives.get("datatype")))),
            input_precision=narrow(self._input_type),
        )

    def _request(self, batch: Queries) -> dict[str, Any]:
        tensor = {
            "name": self._input_name,
            "shape": [len(batch), int(batch.lengths[0]), batch.dim],
            "datatype": DATATYPES[self._input_type],
            "data": batch.tokens.values[batch.indices].ravel(),
        }
        return {"inputs": [tensor]}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        outputs = list_in(reply, "outputs")
        if not outputs or not all(isinstance(x, dict) and "data" in x for x in outputs):
            raise WrongShape("outputs that are not tensors")
        tensor = self._named({str(x.get("name")): x for x in outputs})
        data, shape = flattened(tensor["data"]), tensor.get("shape")
        if not isinstance(shape, list) or not all(
            re.fullmatch("[0-9]{1,9}", str(n)) for n in shape
        ):
            raise WrongShape("a tensor with no valid shape")
        sizes = [int(n) for n in shape] or [1]
        if sizes[0] != count or not 0 < len(data) == np.prod(sizes, dtype=float):
            raise Garbled(f"{len(data)} numbers of shape {sizes} for {count} queries")
        width = len(data) // count
        return [data[start : start + width] for start in range(0, len(data), width)]


def _declared(tensors: Any, name: str | None) -> dict[str, Any]:
    """The metadata of the named tensor, or of the only one."""
    listed = [x for x in tensors if isinstance(x, dict)] if isinstance(tensors, list) else []
    matches = [x for x in listed if name in (None, x.get("name"))]
    return matches[0] if len(matches) == 1 else {}
