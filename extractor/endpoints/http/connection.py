"""One attempt at one request: it gives a JSON value or raises a `Fault`.

It uses httpx's transport and not its client. The transport follows no redirect, reads no proxy
from the environment and logs no URL.
"""

import asyncio
import json
import os
import ssl
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import httpx

from attention_core.errors import InputError
from attention_core.files import read_text
from extractor.endpoints.http import faults
from extractor.endpoints.http.pacing import Pacer, retry_after
from extractor.endpoints.http.redaction import Redactor

LONGEST_PAUSE = 600.0  # seconds; for a longer one, the run stops and can be resumed
_PAUSE_IF_UNSTATED = 1.0
_ERROR_BYTES = 2**16
_NEVER_BETTER = (501, 505)


class Connection:
    """A pool of connections to the host of `url`."""

    def __init__(
        self,
        url: httpx.URL,
        headers: dict[str, str],
        tls: ssl.SSLContext,
        timeout: float,
        pacer: Pacer,
        redact: Redactor,
    ) -> None:
        self._url = url.copy_with(userinfo=b"")
        self._headers = {
            "user-agent": f"attention-extractor/{version('attention-extractor')}",
            "accept": "application/json",
            "accept-encoding": "identity",  # a compressed reply has no bound on its size
            "content-type": "application/json",
            **headers,
        }
        # Idle connections are dropped before the 5 seconds after which most servers do it.
        limits = httpx.Limits(max_connections=None, keepalive_expiry=4.0)
        self._transport = httpx.AsyncHTTPTransport(verify=tls, trust_env=False, limits=limits)
        self._timeout = timeout
        self._pacer = pacer
        self._redact = redact

    async def close(self) -> None:
        await self._transport.aclose()

    async def exchange(
        self,
        path: str,
        body: bytes | None,
        reply_limit: int,
        before_sending: Callable[[], None] = lambda: None,
    ) -> bytes:
        """GET, or POST if there is a body. `before_sending` runs once a connection is open."""

        async def trace(event: str, _: object) -> None:
            if event.endswith("send_request_headers.started"):
                before_sending()

        query = b"?" + self._url.query if self._url.query else b""
        request = httpx.Request(
            "GET" if body is None else "POST",
            self._url.copy_with(raw_path=(path or "/").encode() + query),
            headers=self._headers,
            content=body,
            extensions={"trace": trace},
        )
        try:
            async with asyncio.timeout(self._timeout):
                response = await self._transport.handle_async_request(request)
                try:
                    if not response.is_success:
                        raise await self._refusal(response)
                    content = await _read(response, reply_limit)
                finally:
                    await response.aclose()
        except TimeoutError:
            raise faults.Stalled(f"gave no whole reply within {self._timeout:g} s") from None
        except (httpx.TransportError, OSError) as error:
            raise self._broken(error) from None
        if len(content) > reply_limit:
            raise faults.Garbled(f"sent more than the {reply_limit:,} bytes that a reply may have")
        return content

    async def _refusal(self, response: httpx.Response) -> faults.Fault:
        status = response.status_code
        text = f"answered {status} {httpx.codes.get_reason_phrase(status)}".strip()
        if 300 <= status < 400:
            place = self._redact(response.headers.get("location", "").partition("?")[0])
            return faults.Rejected(f"{text} to {place!r}, and redirects are not followed", status)
        pause = retry_after(response.headers) if status in (413, 429) or status >= 500 else None
        if status == 429 and pause is None:
            pause = _PAUSE_IF_UNSTATED
        if pause is not None and pause <= LONGEST_PAUSE:
            self._pacer.pause(pause)
        try:
            said = self._redact(_message(await _read(response, _ERROR_BYTES)))
        except httpx.TransportError:  # the status is what counts
            said = ""
        text += f": {said.rstrip('.')}" if said else ""
        if pause is not None and pause > LONGEST_PAUSE:
            return faults.Rejected(f"{text}, and asks for a pause of {pause:,.0f} s", 429)
        if status == 413:
            return faults.TooLarge(text, status)
        if pause is not None:
            return faults.Throttled(text, status)
        if status in (408, 425) or (status >= 500 and status not in _NEVER_BETTER):
            return faults.Transient(text, status)
        return faults.Rejected(text, status)

    def _broken(self, error: Exception) -> faults.Fault:
        causes: list[BaseException] = [error]
        while (deeper := causes[-1].__cause__ or causes[-1].__context__) and len(causes) < 10:
            causes.append(deeper)
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                return faults.Rejected(f"has an untrusted certificate ({cause.verify_message})")
        root = next((c for c in reversed(causes) if isinstance(c, OSError)), error)
        known = isinstance(root, ConnectionError) and root.errno
        detail = self._redact(os.strerror(known) if known else root) or type(error).__name__
        if isinstance(error, httpx.LocalProtocolError | httpx.UnsupportedProtocol):
            return faults.Rejected(f"cannot be asked in this way ({detail})")
        if isinstance(error, httpx.ConnectError):
            return faults.Transient(f"cannot be reached ({detail})")
        return faults.Transient(f"broke the connection ({detail.rstrip('.')})")


def tls_context(url: httpx.URL, ca_bundle: str | None) -> ssl.SSLContext:
    if ca_bundle is not None:
        # Bundles have comments in any language, and `ssl` reads only ASCII.
        text = read_text(Path(ca_bundle)).encode("ascii", "ignore").decode()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            context.load_verify_locations(cadata="\n".join(map(str.strip, text.splitlines())))
        except (ssl.SSLError, ValueError):
            raise InputError(f"the CA bundle {ca_bundle} holds no PEM certificates") from None
        return context
    if url.scheme == "http":  # never used, and loading the usual authorities is slow
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return httpx.create_ssl_context(trust_env=False)


async def _read(response: httpx.Response, limit: int) -> bytes:
    """The body, or a start of it that is longer than `limit`."""
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > limit:
            break
    return bytes(content)


def _message(body: bytes) -> str:
    """The sentence inside the usual error objects, or else the body itself."""
    text = body.decode(errors="replace")
    try:
        data: Any = json.loads(text)
    except (ValueError, RecursionError):
        return text
    for name in ("error", "detail", "message"):
        if isinstance(data, dict) and name in data:
            data = data[name]
    return data if isinstance(data, str) else text
