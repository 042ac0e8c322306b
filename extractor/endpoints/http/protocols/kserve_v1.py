"""KServe's first protocol."""

from dataclasses import replace
from typing import Any

import jmespath

from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries
from extractor.endpoints.http.protocols.base import (
    Protocol,
    Tensors,
    dense,
    list_in,
    whole_number,
)

# Where TensorFlow Serving states the shapes of a model's inputs.
_SHAPES = "metadata.signature_def.signature_def.serving_default.inputs.*.tensor_shape.dim[*].size"


class KServeV1(Protocol):
    """TensorFlow Serving's row format is the same."""

    where_to_look = "--protocol and the URL, which for kserve-v1 ends in /v1/models/NAME:predict"

    def __init__(self, path: str, tensors: Tensors) -> None:
        super().__init__(path, tensors)
        if path.endswith(":predict"):
            self.more_pages = {"signature": path.removesuffix(":predict") + "/metadata"}

    def describe(self, stated: dict[str, Any], more: dict[str, dict[str, Any]]) -> EndpointInfo:
        shapes = jmespath.search(_SHAPES, more.get("signature", {})) or [None]
        is_one = len(shapes) == 1 and isinstance(shapes[0], list) and len(shapes[0]) == 3
        _, length, dim = map(whole_number, shapes[0] if is_one else [None] * 3)
        return replace(super().describe(stated, more), dim=dim, length=length)

    def _request(self, batch: Queries) -> dict[str, Any]:
        name, rows = self._tensors.input_name, dense(batch)
        return {"instances": [{name: row} for row in rows] if name else rows}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        found = reply.get("predictions") if isinstance(reply, dict) else None
        if isinstance(found, dict):
            reply = {"predictions": (found := self._named(found))}
        if count == 1 and isinstance(found, str):
            return [found]  # the axis of a batch of one was squeezed away
        rows = list_in(reply, "predictions")
        return [rows] if count == 1 and len(rows) > 1 else rows
