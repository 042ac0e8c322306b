"""MLflow's scoring server. Its replies are those of KServe v1."""

from typing import Any

from attention_core.data.queries import Queries
from extractor.endpoints.http.protocols.base import (
    dense,
)
from extractor.endpoints.http.protocols.kserve_v1 import KServeV1


class MLflow(KServeV1):
    where_to_look = "--protocol, --input-name and the URL, which for mlflow ends in /invocations"

    def _request(self, batch: Queries) -> dict[str, Any]:
        name, rows = self._tensors.input_name, dense(batch)
        return {"inputs": {name: rows} if name else rows}
