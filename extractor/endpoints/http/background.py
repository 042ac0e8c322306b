"""An event loop on a thread of its own.

It outlives a round, so connections do too, and it leaves alone any loop that the caller runs.
"""

import asyncio
import threading
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="extractor-http", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Wait for the result. After Ctrl-C the work has ended too, so it writes nothing more."""
        try:
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
            done = threading.Event()
            future.add_done_callback(lambda _: done.set())
            while not done.wait(0.2):  # Windows does not interrupt an endless wait
                pass
        except BaseException:
            asyncio.run_coroutine_threadsafe(_cancel_the_rest(), self._loop).result()
            raise
        return future.result()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()

    def _serve(self) -> None:
        try:
            self._loop.run_forever()
            self._loop.run_until_complete(self._loop.shutdown_asyncgens())
        finally:
            self._loop.close()


async def _cancel_the_rest() -> None:
    # A cancellation can be lost inside a library's own cancel scope, so it is repeated.
    while others := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in others:
            task.cancel()
        await asyncio.wait(others, timeout=0.2)
