"""The body of a request or a reply, with the headers that say how to read it."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field

from extractor.endpoints.http.faults import Garbled

_GZIP_START = b"\x1f\x8b"


@dataclass(frozen=True)
class Message:
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)  # their names are in lower case


def unpacked(body: bytes, encoding: str, limit: int) -> bytes:
    """Undo any compression. It stops after `limit` bytes, since a small body can grow hugely."""
    encoding = "gzip" if body.startswith(_GZIP_START) and not encoding else encoding.lower()
    if encoding in ("", "identity") or len(body) > limit:
        return body
    import urllib3  # httpx's own decoders have no limit

    reader = urllib3.HTTPResponse(
        io.BytesIO(body), {"content-encoding": encoding}, preload_content=False
    )
    if not {name.strip() for name in encoding.split(",")} <= set(reader.CONTENT_DECODERS):
        raise Garbled("sent a reply in an encoding other than gzip, deflate, br or zstd")
    try:
        return reader.read(limit + 1, decode_content=True)
    except urllib3.exceptions.HTTPError:
        raise Garbled("sent a compressed reply that cannot be unpacked") from None
