"""How each kind of server wants its requests, and where its replies keep the answers. No I/O."""

import re

from attention_core.errors import InputError, excerpt
from extractor.endpoints.http.protocols.base import Protocol
from extractor.endpoints.http.protocols.kserve_v1 import KServeV1
from extractor.endpoints.http.protocols.kserve_v2 import KServeV2
from extractor.endpoints.http.protocols.mlflow import MLflow
from extractor.endpoints.http.protocols.native import Native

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
