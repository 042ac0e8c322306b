"""The client stays on loopback unless told otherwise, names itself, and keeps secrets."""

import base64
import json
import logging
import socket
import ssl
from urllib.parse import quote

import pytest
import trustme

from attention_core import InputError
from extractor import HttpEndpoint
from extractor.endpoints.http.address import HEADERS_VARIABLE
from extractor.endpoints.http.redaction import Redactor
from tests.support.client import PAPER, extractor, files_in, no_backoff, small_victim
from tests.support.scripted_server import answer, scripted_server

KEY = "k3y/Zq81+Xw47&Vt90"


@pytest.fixture
def network_calls(monkeypatch):
    """Replaces lookups and connections, so that none can happen, and lists the attempts."""
    calls = []

    def refuse(*args, **_):
        calls.append(args)
        raise OSError("this test has no network")

    for name in ("getaddrinfo", "gethostbyname"):
        monkeypatch.setattr(socket, name, refuse)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, refuse)
    return calls


@pytest.mark.parametrize(
    "url",
    [
        "http://model.invalid",
        "model.invalid:8000",
        "http://192.0.2.1",
        "http://[2001:db8::1]",
        "http://[::ffff:192.0.2.1]",
        "http://localhost.model.invalid",
        "http://127.0.0.1.model.invalid",
        "http://127.0.0.1@model.invalid",
        "http://model.invalid#@127.0.0.1",
        "http://model.invalid/127.0.0.1",
    ],
)
def test_another_host_is_refused_before_any_lookup(url, network_calls, tmp_path):
    for command in ("attack", "plan"):
        outcome = extractor(command, url, "--run", tmp_path / "run", *PAPER)
        assert outcome.status == 2
        assert "--allow-remote" in outcome.err
    assert not network_calls
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://LocalHost:8000/ ", "http://localhost:8000/"),
        ("127.8.0.1:1", "http://127.8.0.1:1"),
        ("[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_loopback_needs_no_flag(typed, meant, network_calls):
    assert HttpEndpoint(typed).record()["url"] == meant


def test_another_host_without_a_scheme_or_port_gets_https(network_calls):
    assert HttpEndpoint("m.invalid/x", allow_remote=True).record()["url"] == "https://m.invalid/x"


def test_allow_remote_is_needed_each_time(tmp_path, monkeypatch):
    look_up = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: look_up("127.0.0.1", *a, **k))
    with scripted_server(small_victim()) as server:
        url = f"http://model.invalid:{server.server_port}"
        assert extractor("plan", url, "--run", tmp_path, *PAPER, "--allow-remote").status == 0
        record = json.loads((tmp_path / "run.json").read_text())
        record["endpoint"]["allow_remote"] = True  # a run from somebody else cannot grant it
        (tmp_path / "run.json").write_text(json.dumps(record))
        assert "--allow-remote" in extractor("collect", tmp_path).err
        assert not server.seen
        assert extractor("collect", tmp_path, "--allow-remote").status == 0


@pytest.mark.parametrize("status", [301, 302, 307, 308])
def test_redirects_are_not_followed(status, tmp_path):
    with scripted_server(small_victim()) as other, scripted_server(small_victim()) as server:
        server.script = lambda e: e.reply(status, b"", {"Location": f"{other.url}/v1/query"})
        server.on_get = lambda e: e.reply(status, b"", {"Location": f"{other.url}/v1/info"})
        outcome = extractor("attack", server.url, "--run", tmp_path, *PAPER, "--dim", 3)
    assert outcome.status == 2
    assert f"{other.url}/v1/query', and redirects are not followed" in outcome.err
    assert not other.seen + other.gets


def test_it_names_itself_and_uses_no_proxy(tmp_path, monkeypatch):
    with scripted_server(small_victim()) as proxy, scripted_server(small_victim()) as server:
        for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
            monkeypatch.setenv(name, proxy.url)
        for name in ("NO_PROXY", "no_proxy"):
            monkeypatch.delenv(name, raising=False)
        assert extractor("attack", server.url, "--run", tmp_path, *PAPER).status == 0
    assert not proxy.seen + proxy.gets
    assert all(s.headers["user-agent"].startswith("attention-extractor/") for s in server.seen)
    with pytest.raises(InputError, match="cannot be replaced"):
        HttpEndpoint(server.url, headers={"User-Agent": "a browser"})


def _echo(exchange):
    return f"you sent {exchange.path} with {exchange.seen.headers}, so {KEY[:12]}... is wrong"


ECHOES = {
    "no error": answer,
    "refusal": lambda e: e.reply(401, {"error": {"message": _echo(e)[-280:]}}),
    "server error": lambda e: e.reply(500, {"trace": _echo(e)[:250]}),
    "page": lambda e: e.reply(200, _echo(e)[-280:].encode()),
    "outputs": lambda e: e.reply(200, {"outputs": [KEY] * e.seen.count}),
    "redirect": lambda e: e.reply(302, b"", {"Location": f"/login/{quote(KEY)}"}),
    "status line": lambda e: e.wfile.write(f"{KEY}\r\n\r\n".encode()),
}


@pytest.mark.parametrize("echo", ECHOES)
@pytest.mark.parametrize("place", ["header", "environment", "password", "query"])
def test_a_secret_is_sent_and_goes_nowhere_else(place, echo, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    basic = base64.b64encode(f"me:{KEY}".encode()).decode()

    def script(exchange):
        (ECHOES[echo] if exchange.number else answer)(exchange)

    with scripted_server(small_victim(), script) as server, no_backoff():
        url, flags, encoded = server.url, ["--retries", 0], quote(KEY, safe="")
        if place == "header":
            flags += ["--header", f"Authorization: Bearer {KEY}"]
        elif place == "environment":
            monkeypatch.setenv(HEADERS_VARIABLE, f"X-A: b\r\n\r\n authorization : Bearer {KEY} \n")
        else:
            url = url.replace("//", f"//me:{encoded}@") if place == "password" else url
            url += f"/?key={encoded}" if place == "query" else ""
        outcome = extractor("attack", url, "--run", tmp_path, *PAPER, *flags)
    assert outcome.status == (0 if echo == "no error" else 3)
    sent = server.seen[0].headers.get("authorization", server.seen[0].path)
    assert sent in (f"Bearer {KEY}", f"Basic {basic}", f"/v1/query?key={encoded}")
    everything = (outcome.text + caplog.text).encode() + b"".join(files_in(tmp_path).values())
    for piece in ("Zq81", "Xw47", "Vt90", basic[4:12]):
        assert piece.encode() not in everything


@pytest.mark.parametrize(
    "flags",
    [
        ["--header", "Bearer Zq81"],
        ["--header", "Bearer Zq81: x"],
        ["--header", "X-Key: Zq81\nX-Other: 1"],
        ["--header", "X-Key: Zq81é"],
        ["--header", "Authorization:", "Bearer", "Zq81"],
    ],
)
def test_a_bad_header_is_refused_without_being_quoted(flags, network_calls, tmp_path):
    outcome = extractor("attack", "localhost:1", "--run", tmp_path, *PAPER, *flags)
    assert outcome.status == 2
    assert "--header" in outcome.err
    assert "Zq81" not in outcome.text


def test_short_secrets_are_hidden_only_as_whole_words():
    assert Redactor(["ab", ""])("key ab is about\nwrong") == "key *** is about wrong"


def test_collect_asks_again_for_a_url_that_held_a_secret(tmp_path):
    with scripted_server(small_victim()) as server:
        url = f"{server.url}?key=Zq81"
        assert extractor("plan", url, "--run", tmp_path, *PAPER).status == 0
        assert "--url" in extractor("collect", tmp_path).err
        assert extractor("collect", tmp_path, "--url", url, "--header", "A: b").status == 0
    assert {(s.path, s.headers["a"]) for s in server.seen} == {("/v1/query?key=Zq81", "b")}


def test_https_needs_the_right_authority(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    as_windows_saves_it = "# Tanúsítvány\n" + authority.cert_pem.bytes().decode()
    (tmp_path / "right.pem").write_text(as_windows_saves_it, "utf-16", newline="\r\n")
    trustme.CA().cert_pem.write_to_path(tmp_path / "wrong.pem")
    (tmp_path / "junk.pem").write_text("junk")
    with scripted_server(small_victim(), tls=tls) as server:
        command = ("attack", server.url, "--run", tmp_path / "run", *PAPER)
        for flags in ([], ["--ca-bundle", tmp_path / "wrong.pem"]):
            outcome = extractor(*command, *flags)
            assert outcome.status == 3
            assert "untrusted certificate" in outcome.out
        for name in ("junk.pem", "absent.pem"):
            outcome = extractor(*command, "--ca-bundle", tmp_path / name)
            assert (outcome.status, name in outcome.err) == (2, True)
        assert not server.seen + server.gets
        assert extractor(*command, "--ca-bundle", tmp_path / "right.pem").status == 0
        assert extractor("collect", tmp_path / "run").status == 0
