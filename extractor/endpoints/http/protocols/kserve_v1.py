"""KServe's first protocol."""

from typing import Any

from attention_core.queries import Queries
from extractor.endpoints.http.protocols.base import (
    Protocol,
    dense,
    list_in,
)


class KServeV1(Protocol):
    """TensorFlow Serving's row format is the same."""

    url_form = "the whole prediction URL, which ends in /v1/models/NAME:predict"

    def _request(self, batch: Queries) -> dict[str, Any]:
        name, rows = self._tensors.input_name, dense(batch)
        return {"instances": [{name: row} for row in rows] if name else rows}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        if isinstance(reply, dict) and isinstance(reply.get("predictions"), dict):
            reply = {"predictions": self._named(reply["predictions"])}
        return list_in(reply, "predictions")
