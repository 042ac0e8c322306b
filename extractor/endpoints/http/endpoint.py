"""`HttpEndpoint`: its settings, and what a failed request means for the run."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, excerpt
from attention_core.queries import Queries
from extractor.endpoints.http import address, faults
from extractor.endpoints.http.background import BackgroundLoop
from extractor.endpoints.http.connection import Connection, tls_context
from extractor.endpoints.http.pacing import Pacer
from extractor.endpoints.http.protocols import PROTOCOLS, protocol_name
from extractor.endpoints.http.protocols.base import Tensors, float_format
from extractor.endpoints.http.redaction import Redactor
from extractor.endpoints.http.session import Session
from extractor.endpoints.interface import Account, Endpoint
from extractor.errors import Stopped
from extractor.run.settings import flag

_RANGES = {
    "concurrency": (1, 256),
    "batch_size": (1, 1_000_000),
    "retries": (0, 1_000_000),
    "output_index": (-(10**9), 10**9),
}
_RESUME = "the same command again, which resumes"


class HttpEndpoint(Endpoint):
    """A model behind a URL. The arguments are the flags of `extractor attack`.

    `headers` is a mapping, or lines like `Name: value`. They add to those in the environment
    variable ATTENTION_EXTRACTOR_HEADERS. `timeout` is for one whole request, in seconds.
    """

    def __init__(
        self,
        url: str,
        *,
        protocol: str = "native",
        headers: address.Headers | None = None,
        allow_remote: bool = False,
        concurrency: int = 4,
        batch_size: int | None = None,
        retries: int | None = None,
        timeout: float = 60.0,
        ca_bundle: str | Path | None = None,
        input_name: str | None = None,
        input_type: str | None = None,
        output_name: str | None = None,
        output_index: int | None = None,
    ) -> None:
        self._url = address.parse_url(url, allow_remote=allow_remote)
        self._headers = address.request_headers(self._url, headers)
        self._redact = Redactor(address.secrets_of(self._url, self._headers))
        tensors = Tensors(
            input_name, input_type and float_format(input_type), output_name, output_index
        )
        self._options: dict[str, Any] = {
            "protocol": protocol_name(protocol),
            "concurrency": concurrency,
            "batch_size": batch_size,
            "retries": retries,
            "timeout": timeout,
            "ca_bundle": None if ca_bundle is None else str(Path(ca_bundle).absolute()),
            **asdict(tensors),
        }
        _check_numbers(self._options)
        self._protocol = PROTOCOLS[self._options["protocol"]](address.path_of(self._url), tensors)
        self._tls = tls_context(self._url, self._options["ca_bundle"])
        self._pacer = Pacer()
        self._open: tuple[BackgroundLoop, Session] | None = None

    def __repr__(self) -> str:
        return f"<HttpEndpoint {address.public(self._url)} ({self._options['protocol']})>"

    def record(self) -> dict[str, Any]:
        url_is_whole = not (self._url.userinfo or self._url.query)
        return {"url": address.public(self._url), "url_is_whole": url_is_whole, **self._options}

    @classmethod
    def from_record(cls, record: dict[str, Any], **changes: Any) -> "HttpEndpoint":
        """Headers and `allow_remote` are never recorded, so they must be among the `changes`."""
        stored = dict(record)
        if not stored.pop("url_is_whole", True) and "url" not in changes:
            raise InputError(
                "the run's URL had a password or a query string, which is never stored: "
                "give the whole URL again with --url"
            )
        stored["allow_remote"] = False
        try:
            return cls(**stored | changes)
        except TypeError as error:
            raise InputError(f"the endpoint in run.json is damaged: {error}") from None

    def describe(self) -> EndpointInfo:
        loop, session = self._opened()
        path, stated = self._protocol.info_path, {}
        self.why_undescribed = None
        if path is not None:
            try:
                stated = loop.run(session.get(path))
            except faults.Fault as fault:
                # A server need not have this page. But if it is down, nothing may be concluded.
                absent = isinstance(fault, faults.Rejected) and fault.status not in (None, 401, 429)
                if not (absent or isinstance(fault, faults.Garbled)):
                    raise self._explained(fault, path, first=True) from None
                self.why_undescribed = self._sentence(fault, path)
        try:
            info = self._protocol.describe(stated)
        except InputError as error:
            raise InputError(f"{self._place(path or '')}: {self._redact(error)}") from None
        session.obey(info)
        return info

    def ask(self, queries: Queries, account: Account) -> None:
        loop, session = self._opened()
        try:
            loop.run(session.ask(queries, account))
        except faults.Fault as fault:
            path = self._protocol.query_path
            raise self._explained(fault, path, first=not session.answered) from None

    def close(self) -> None:
        if self._open is not None:
            (loop, session), self._open = self._open, None
            try:
                loop.run(session.close())
            finally:
                loop.close()

    def _opened(self) -> tuple[BackgroundLoop, Session]:
        if self._open is None:
            options, pacer, redact = self._options, self._pacer, self._redact
            session = Session(
                Connection(self._url, self._headers, self._tls, options["timeout"], pacer, redact),
                self._protocol,
                pacer,
                redact,
                concurrency=options["concurrency"],
                batch_size=options["batch_size"] or self._protocol.usual_batch,
                retries=options["retries"],
            )
            self._open = BackgroundLoop(), session
        return self._open

    def _explained(self, fault: faults.Fault, path: str, *, first: bool) -> Exception:
        """What goes wrong before any good answer is likely the user's mistake; later it is not."""
        cause, status = self._sentence(fault, path), fault.status
        flags = (
            f"--dim, --protocol and the URL; for {self._options['protocol']} "
            f"it is {self._protocol.url_form}"
        )
        if status in (401, 403):
            return Stopped(cause, f"checking the key in --header and its quota, then {_RESUME}")
        if status == 429:
            return Stopped(cause, f"waiting, then {_RESUME}")
        if isinstance(fault, faults.TooLarge):
            return Stopped(f"{cause}, even to one query", "a new run with a smaller --max-length")
        if isinstance(fault, faults.Stalled):
            return Stopped(cause, "resuming with a larger --timeout or a smaller --batch-size")
        if isinstance(fault, faults.Rejected) and status is None:
            return Stopped(cause, "--ca-bundle with the certificate of the server's authority")
        if first and isinstance(fault, faults.Rejected | faults.WrongShape):
            return InputError(f"{cause}\nCheck {flags}.")
        if isinstance(fault, faults.Rejected):
            limits = "if the server limits its inputs, a new run with --max-length or --max-norm"
            return Stopped(cause, f"resuming once that is mended; or, {limits}")
        # Many servers meet tokens of the wrong shape with a 500, and a wrong path with a page.
        if first and (status == 500 or isinstance(fault, faults.Garbled)):
            return Stopped(cause, f"the server's log, or checking {flags}")
        if "WRONG_VERSION_NUMBER" in cause:
            return Stopped(cause, "http:// in the URL, since this server does not speak TLS")
        return Stopped(cause, f"checking that the server is up, then {_RESUME}")

    def _sentence(self, fault: faults.Fault, path: str) -> str:
        return f"{self._place(path)} {fault}"

    def _place(self, path: str) -> str:
        return f"{self._url.scheme}://{self._url.netloc.decode()}{path}"


def _check_numbers(options: dict[str, Any]) -> None:
    for name, (least, most) in _RANGES.items():
        value = options[name]
        if value is None and name != "concurrency":
            continue
        if type(value) is not int or not least <= value <= most:
            wanted = f"a whole number from {least:,} to {most:,}"
            raise InputError(f"{flag(name)} must be {wanted}, not {excerpt(value)}")
    timeout = options["timeout"]
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise InputError(f"--timeout must be a positive number of seconds, not {excerpt(timeout)}")
