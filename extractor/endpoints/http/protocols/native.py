"""The protocol of our own victim."""

import re
from typing import Any

import numpy as np

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError
from attention_core.numbers import MAX_CHARACTERS
from attention_core.queries import Queries
from extractor.endpoints.http.protocols.base import (
    Protocol,
    Tensors,
    list_in,
)


class Native(Protocol):
    one_length_per_batch = False
    usual_batch = 1024
    url_form = "the server's root, such as http://127.0.0.1:8000"

    def __init__(self, path: str, tensors: Tensors) -> None:
        if tensors != Tensors(output_index=tensors.output_index):
            raise InputError("the flags for a model's inputs and outputs need another --protocol")
        root = re.sub("/(v1(/query|/info)?|docs|healthz)$", "", path)
        super().__init__(f"{root}/v1/query", tensors)
        self.info_path = f"{root}/v1/info"

    def describe(self, stated: dict[str, Any]) -> EndpointInfo:
        return EndpointInfo.from_json(stated)

    def numbers_in(self, batch: Queries) -> int:
        return batch.tokens.values.size + len(batch.indices)

    def reply_limit(self, count: int) -> int:
        if self._tensors.output_index is not None:  # the number is picked from an array
            return super().reply_limit(count)
        return 2**16 + count * (MAX_CHARACTERS + 100)

    def _request(self, batch: Queries) -> dict[str, Any]:
        # orjson prints a double's shortest form, which is the decimal that it stands for.
        text = batch.tokens.text
        tokens = np.ascontiguousarray(batch.tokens.values) if text is None else text.tolist()
        return {"tokens": tokens, "sequences": batch.index_lists()}

    def _rows(self, reply: Any, count: int) -> list[Any]:
        return list_in(reply, "outputs")
