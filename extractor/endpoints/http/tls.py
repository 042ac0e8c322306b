"""Whom the client trusts over https, and the certificate that it shows."""

import ssl
from pathlib import Path

import httpx

from attention_core.errors import InputError
from attention_core.io.files import read_text


def tls_context(
    url: httpx.URL, ca_bundle: str | None, client_cert: str | None, client_key: str | None
) -> ssl.SSLContext:
    if client_key and not client_cert:
        raise InputError("--client-key needs --client-cert")
    if client_cert and url.scheme != "https":
        raise InputError("--client-cert needs a URL that starts with https://")
    context = _trusting(url, ca_bundle)
    if client_cert:
        _show(context, client_cert, client_key)
    return context


def _trusting(url: httpx.URL, ca_bundle: str | None) -> ssl.SSLContext:
    if ca_bundle is None and url.scheme == "https":  # loading the usual authorities is slow
        return httpx.create_ssl_context(trust_env=False)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_bundle is not None:
        # Bundles have comments in any language, and `ssl` reads only ASCII.
        text = read_text(Path(ca_bundle)).encode("ascii", "ignore").decode()
        try:
            context.load_verify_locations(cadata="\n".join(map(str.strip, text.splitlines())))
        except (ssl.SSLError, ValueError):
            raise InputError(f"the CA bundle {ca_bundle} holds no PEM certificates") from None
    return context


def _show(context: ssl.SSLContext, certificate: str, key: str | None) -> None:
    def no_password() -> str:  # or else OpenSSL would wait for one on the terminal
        raise InputError(
            f"the key in {key or certificate} is encrypted: decrypt a copy with `openssl pkey`"
        )

    if "CERTIFICATE-----" not in read_text(Path(certificate)):
        raise InputError(f"{certificate} holds no PEM certificate")
    if "PRIVATE KEY-----" not in read_text(Path(key or certificate)):
        raise InputError(f"{key or certificate} holds no private key: give one with --client-key")
    try:
        context.load_cert_chain(certificate, key, no_password)
    except ssl.SSLError as error:
        cause = (error.reason or "it is not plain PEM").lower().replace("_", " ")
        raise InputError(f"cannot use {certificate} with that key: {cause}") from None
