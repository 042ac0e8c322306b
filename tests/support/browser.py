"""Pages in a real Chromium, which is driven through its DevTools protocol on a pair of pipes."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager

import pytest

_FLAGS = (
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--hide-scrollbars", "--remote-debugging-pipe"),
)
_ON_PIPES = ("sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null', "sh")  # it uses 3 and 4


class Tab:
    def __init__(self, process):
        self._process, self._unread, self._events, self._session = process, b"", [], {}
        target = self.send("Target.createTarget", url="about:blank")
        self._session = self.send("Target.attachToTarget", **target, flatten=True)
        self.send("Page.enable")

    def send(self, method, **params):
        """Call a method of the protocol, and return its result."""
        call = {"id": 1, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(call).encode() + b"\0")
        self._process.stdin.flush()
        while "id" not in (reply := self._receive()):
            pass
        assert "error" not in reply, reply
        return reply["result"]

    def open(self, url, width=1920, height=1080, media="screen"):
        """Load a page afresh in a window of this size. `media` may be "print"."""
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.send("Emulation.setDeviceMetricsOverride", **size)
        self.send("Emulation.setEmulatedMedia", media=media)
        self._events.clear()
        loading = self.send("Page.navigate", url=url)
        assert "errorText" not in loading, f"{url}: {loading['errorText']}"
        while "loaderId" in loading and "Page.loadEventFired" not in self._events:
            self._receive()

    def evaluate(self, script):
        """Return the value of a JavaScript expression on the open page."""
        found = self.send("Runtime.evaluate", expression=script, returnByValue=True)
        assert "exceptionDetails" not in found, found
        return found["result"].get("value")

    def _receive(self):
        while b"\0" not in self._unread:
            more = self._process.stdout.read1(1 << 20)
            assert more, "Chromium has ended"
            self._unread += more
        text, _, self._unread = self._unread.partition(b"\0")
        message = json.loads(text)
        self._events.append(message.get("method"))
        return message


@contextmanager
def browser():
    """Start Chromium, and yield a tab of it."""
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    flags = [*_FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)]
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
        subprocess.Popen(
            [*_ON_PIPES, program, *flags, f"--user-data-dir={profile}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        ) as process,  # Chromium ends when its pipes are closed
    ):
        yield Tab(process)


def rendered(url):
    """The document after Chromium has loaded it and run any scripts."""
    with browser() as tab:
        tab.open(url)
        return tab.evaluate("document.documentElement.outerHTML")
