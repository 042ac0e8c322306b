"""When the next request may leave. All workers share one pacer, so one 429 stops them all."""

import asyncio
import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime

_RATE_MARGIN = 1.05  # requests do not arrive as evenly as they leave


class Pacer:
    def __init__(self) -> None:
        self.rate: float | None = None  # queries a second, if the endpoint states a limit
        self._paused_until = 0.0
        self._next_turn = 0.0

    def pause(self, seconds: float) -> None:
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    async def turn(self, queries: int) -> None:
        """Wait until a request with so many queries is allowed."""
        while (wait := max(self._paused_until, self._next_turn) - time.monotonic()) > 0:
            await asyncio.sleep(wait)
        if self.rate:
            self._next_turn = time.monotonic() + _RATE_MARGIN * queries / self.rate


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that `Retry-After` asks for, whether it holds a number or a date."""
    value = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]*)?", value):
        return float(value)
    until = _timestamp(value)
    if until is None:
        return None
    # The server's clock may differ from ours, and the date is by its clock.
    return max(0.0, until - (_timestamp(headers.get("date", "")) or time.time()))


def _timestamp(text: str) -> float | None:
    try:
        date = parsedate_to_datetime(text)
    except (ValueError, OverflowError):
        return None
    return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
