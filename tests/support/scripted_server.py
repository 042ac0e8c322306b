"""A server on a real socket that answers as a victim does, unless its script says otherwise.

It is not ASGI, because an ASGI app cannot drop a connection or cut a body short.
"""

import json
import socket
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from attention_core import Refusal


@dataclass
class Seen:
    """One POST, as the server saw it."""

    time: float
    path: str
    headers: dict
    body: bytes
    client_port: int

    @property
    def count(self):
        return len(json.loads(self.body)["sequences"])


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.server.gets.append(self.path)
        self.server.on_get(self)

    def do_POST(self):
        length = int(self.headers["content-length"])
        self.body = self.rfile.read(length)
        if len(self.body) < length:  # the client was killed
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.seen = Seen(time.monotonic(), self.path, headers, self.body, self.client_address[1])
        with self.server.lock:
            self.number = len(self.server.seen)
            self.server.seen.append(self.seen)
        self.server.script(self)

    def outputs(self):
        request = json.loads(self.body, parse_float=str)
        sequences = [[request["tokens"][n] for n in indices] for indices in request["sequences"]]
        with self.server.lock:
            return self.server.victim.answer(sequences).strings().tolist()

    def reply(self, status, body, headers=(), length=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response_only(status)
        for name, value in {"Content-Length": length or len(body), **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, request, address):
        with suppress(OSError):  # clients hang up on purpose here
            raise

    def start(self):
        self.server_activate()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def queries(self):
        return sum(seen.count for seen in self.seen)


def answer(exchange):
    try:
        exchange.reply(200, {"outputs": exchange.outputs()})
    except Refusal as refusal:
        headers = {"Retry-After": 1} if refusal.retry_after else {}
        exchange.reply(refusal.status, {"error": {"message": refusal.message}}, headers)


def describe(exchange):
    if exchange.path.partition("?")[0] == "/v1/info":
        exchange.reply(200, exchange.server.victim.describe().to_json())
    else:
        not_found(exchange)


def not_found(exchange):
    exchange.reply(404, {"detail": "no such page"})


@contextmanager
def scripted_server(victim=None, script=answer, on_get=describe, tls=None, listening=True):
    """Yields the server. Its `victim`, `script` and `on_get` may be changed while it runs.

    If it is not `listening`, it refuses connections until its `start`.
    """
    with ScriptedServer(("127.0.0.1", 0), Exchange, bind_and_activate=False) as server:
        server.server_bind()
        server.victim, server.script, server.on_get = victim, script, on_get
        server.seen, server.gets = [], []
        server.lock, server.closing = threading.Lock(), threading.Event()
        server.url = f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        if listening:
            server.start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def drop(exchange):
    exchange.connection.shutdown(socket.SHUT_RDWR)
    exchange.close_connection = True


def stall(exchange):
    exchange.server.closing.wait(120)
    drop(exchange)


def drip(exchange):
    """Never silent for long, and never done."""
    exchange.reply(200, b"{", length=50_000)
    while not exchange.server.closing.wait(0.02):
        exchange.wfile.write(b" ")
    drop(exchange)


def cut_off(exchange):
    body = json.dumps({"outputs": exchange.outputs()}).encode()
    exchange.reply(200, body[:-20], length=len(body))
    drop(exchange)


def endless(exchange):
    exchange.reply(200, b'{"outputs": [', length=10**12)
    while not exchange.server.closing.is_set():
        exchange.wfile.write(b'"1",' * 10_000)


def _last_output(text):
    def script(exchange):
        wrong = ", ".join(['"7"'] * (exchange.seen.count - 1) + [text])
        exchange.reply(200, f'{{"outputs": [{wrong}]}}'.encode())

    return script


# Where a bad reply holds numbers they are wrong too, so storing any would spoil the model.
FAULTS = {
    "429 with seconds": lambda e: e.reply(429, b"", {"Retry-After": 0}),
    "429 with a date": lambda e: e.reply(429, b"", {"Retry-After": formatdate(usegmt=True)}),
    "500": lambda e: e.reply(500, {"outputs": ["7"] * e.seen.count}),
    "502": lambda e: e.reply(502, b"<html>Bad Gateway</html>"),
    "503": lambda e: e.reply(503, b""),
    "dropped": drop,
    "stall": stall,
    "drip": drip,
    "cut off": cut_off,
    "endless": endless,
    "html": lambda e: e.reply(200, b"<html>Sign in</html>"),
    "empty": lambda e: e.reply(200, b""),
    "half of the JSON": lambda e: e.reply(200, b'{"outputs": ["0.5", "0.'),
    "deep JSON": lambda e: e.reply(200, b"[" * 50_000),
    "too few": lambda e: e.reply(200, {"outputs": ["7"] * (e.seen.count - 1)}),
    "too many": lambda e: e.reply(200, {"outputs": ["7"] * (e.seen.count + 1)}),
    "NaN": _last_output("NaN"),
    "nan as text": _last_output('"nan"'),
    "null": _last_output("null"),
    "huge exponent": _last_output("1e999999999"),
}
