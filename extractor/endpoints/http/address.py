"""Where requests go and which headers they carry. No error here quotes a URL or a header value."""

import base64
import os
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote_plus

import httpx

from attention_core.errors import InputError, excerpt
from extractor.endpoints.scope import is_loopback

HEADERS_VARIABLE = "ATTENTION_EXTRACTOR_HEADERS"
Headers = Mapping[str, str] | Iterable[str]

_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[\t -~]*")
_OUR_HEADERS = ("user-agent", "content-length", "transfer-encoding", "accept-encoding")
_URL_FORM = "it should look like http://127.0.0.1:8000"


def parse_url(text: str, *, allow_remote: bool) -> httpx.URL:
    """Parse a URL, and check the scope on the very host that a request would go to."""
    text = str(text).strip()
    has_scheme = re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text) is not None
    try:
        url = httpx.URL(text if has_scheme else "http://" + text.removeprefix("//"))
        host = url.host
    except (httpx.InvalidURL, ValueError):
        raise InputError(f"the URL is not valid: {_URL_FORM}") from None
    if url.scheme not in ("http", "https"):
        raise InputError(f"the URL must start with http:// or https://: {_URL_FORM}")
    if not host or not 0 < (80 if url.port is None else url.port) < 65536:
        raise InputError(f"the URL has no valid host and port: {_URL_FORM}")
    if not has_scheme and (host.isdigit() or host in ("http", "https") or host.endswith(".json")):
        raise InputError(
            f"{excerpt(host, 80)} is not a host: the URL {_URL_FORM.removeprefix('it ')}"
        )
    if not (allow_remote or is_loopback(host)):
        raise InputError(
            f"{excerpt(host, 80)} is not localhost or a loopback address. If you run this "
            "endpoint, or are authorised to test it, add --allow-remote"
        )
    # Keys must not leave the machine in plain text just because a scheme was left out.
    if not has_scheme and (url.port == 443 or (url.port is None and not is_loopback(host))):
        url = url.copy_with(scheme="https")
    return url.copy_with(fragment=None)


def public(url: httpx.URL) -> str:
    """The URL without the parts that may hold a secret."""
    return str(url.copy_with(userinfo=b"", query=None))


def path_of(url: httpx.URL, *, as_given: bool = False) -> str:
    """The path as it goes on the wire. Unless `as_given`, it has no trailing slash."""
    path = url.raw_path.decode().partition("?")[0]
    return path if as_given else path.rstrip("/")


def request_headers(url: httpx.URL, given: Headers | None) -> dict[str, str]:
    """Merge the URL's user and password, the environment's headers and `given`. The last wins."""
    headers = {}
    if url.userinfo:
        credentials = base64.b64encode(f"{url.username}:{url.password}".encode())
        headers["authorization"] = f"Basic {credentials.decode()}"
    lines = os.environ.get(HEADERS_VARIABLE, "").lstrip("\ufeff").splitlines()
    headers |= _checked(filter(str.strip, lines), HEADERS_VARIABLE)
    return headers | _checked([given] if isinstance(given, str) else given or {}, "--header")


def secrets_of(url: httpx.URL, headers: Mapping[str, str]) -> set[str]:
    query = [field.split("=", 1)[-1] for field in url.query.decode().split("&")]
    # The key may come back without the word before it, or one cookie without the others.
    keys = [
        re.split("[ =]", part.strip(), maxsplit=1)[-1]
        for value in headers.values()
        for part in value.split(";")
    ]
    return {url.username, url.password, *query, *map(unquote_plus, query), *keys, *headers.values()}


def _checked(given: Headers, source: str) -> dict[str, str]:
    lines = [f"{k}: {v}" for k, v in given.items()] if isinstance(given, Mapping) else given
    headers = {}
    for number, line in enumerate(lines, 1):
        name, colon, value = (part.strip() for part in line.partition(":"))
        if not colon or not _HEADER_NAME.fullmatch(name):
            raise InputError(f"{source}: header {number} is not of the form 'Name: value'")
        if not _HEADER_VALUE.fullmatch(value):
            raise InputError(f"{source}: the value of header {number} must be one line of ASCII")
        if name.lower() in _OUR_HEADERS:
            raise InputError(f"{source}: {name} is set by the client and cannot be replaced")
        headers[name.lower()] = value
    return headers
