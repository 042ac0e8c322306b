"""An event loop on a thread of its own.

It outlives a round, so connections do too, and it leaves alone any loop that the caller runs.
"""

import asyncio
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future, wait
from contextlib import ExitStack
from typing import Any, TypeVar

from anyio import CancelScope
from anyio.from_thread import start_blocking_portal

T = TypeVar("T")


class BackgroundLoop:
    def __init__(self) -> None:
        stack = ExitStack()
        self._portal = stack.enter_context(start_blocking_portal(name="extractor-http"))
        self.close = weakref.finalize(self, stack.close)  # a portal left open would hang the exit

    def run(self, work: Awaitable[T]) -> T:
        """Wait for the result. After Ctrl-C the work has ended too, so it writes nothing more."""
        scope, running = self._portal.call(CancelScope), asyncio.Lock()

        async def start() -> Any:
            with scope:
                async with running:
                    return await work

        try:
            future: Future[T] = self._portal.start_task_soon(start)
            while not wait([future], 0.2).done:  # Windows does not interrupt an endless wait
                pass
        except BaseException:
            self._portal.call(scope.cancel)
            self._portal.call(running.acquire)
            raise
        return future.result()
