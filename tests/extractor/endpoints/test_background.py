import asyncio
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from extractor.endpoints.http.background import BackgroundLoop


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_after_ctrl_c_every_worker_has_ended_and_the_loop_still_works(ctrl_c):
    ended = []

    async def worker(number):
        try:
            if number == 2:
                ctrl_c()
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            ended.append(number)
            raise

    async def work():
        await asyncio.gather(*map(worker, range(3)), return_exceptions=True)

    with closing(BackgroundLoop()) as loop:
        with pytest.raises(KeyboardInterrupt):
            loop.run(work())
        assert sorted(ended) == [0, 1, 2]
        assert loop.run(asyncio.sleep(0, "again")) == "again"


@pytest.mark.slow
def test_a_loop_that_is_left_open_does_not_hold_up_the_exit():
    script = f"from {BackgroundLoop.__module__} import BackgroundLoop; loop = BackgroundLoop()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, b"")
