"""Asking one server: retries, concurrency, and what has been learnt of its limits.

Until a server has answered once, it gets one small request at a time, so wrong flags cost little.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import tenacity

from attention_core.answers import Answers
from attention_core.endpoint_info import EndpointInfo
from attention_core.queries import Queries
from extractor.endpoints.http import faults
from extractor.endpoints.http.batches import Batch, Batches
from extractor.endpoints.http.connection import Connection
from extractor.endpoints.http.pacing import Pacer
from extractor.endpoints.http.protocols.base import MAX_REPLY_BYTES, Protocol
from extractor.endpoints.http.redaction import Redactor
from extractor.endpoints.interface import Account

T = TypeVar("T")

FIRST_BATCH = 4
RETRIES = 10
RETRIES_AT_FIRST = 5  # a server that has never answered is more likely to be the wrong one
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=8, min=0.02)
_INFO_BYTES = 2**20


class Session:
    """All of it runs on one event loop."""

    def __init__(
        self,
        connection: Connection,
        protocol: Protocol,
        pacer: Pacer,
        redact: Redactor,
        *,
        concurrency: int,
        batch_size: int,
        retries: int | None,
    ) -> None:
        self._connection = connection
        self._protocol = protocol
        self._pacer = pacer
        self._redact = redact
        self._concurrency = concurrency
        self._batch_size = batch_size
        self._retries = retries
        self._max_body_bytes: int | None = None
        self.answered = 0  # good replies so far

    async def close(self) -> None:
        await self._connection.close()

    def obey(self, info: EndpointInfo) -> None:
        self._batch_size = min(self._batch_size, info.max_batch or self._batch_size)
        self._max_body_bytes = info.max_body_bytes
        self._pacer.rate = info.rate
        if info.rate:  # well below a second's allowance, so that uneven arrival does no harm
            self._batch_size = min(self._batch_size, max(1, int(info.rate / 4)))

    async def get(self, path: str) -> dict[str, Any]:
        async def attempt() -> dict[str, Any]:
            await self._pacer.turn(0)
            content = await self._connection.exchange(path, None, _INFO_BYTES)
            return self._parsed(content, _json_object)

        return await self._retried(attempt)

    async def ask(self, queries: Queries, account: Account) -> None:
        batches = Batches(queries, self._protocol, self._max_body_bytes)
        while batches and not self.answered:
            await self._send(batches, min(FIRST_BATCH, self._batch_size), account, set())
        failures: list[Exception] = []
        sending: set[asyncio.Task[Any] | None] = set()

        async def work() -> None:
            try:
                while batches and not failures:
                    await self._send(batches, self._batch_size, account, sending, failures)
            except Exception as error:
                failures.append(error)
                # Requests in flight are paid for, so their answers are awaited and kept.
                for worker in set(workers) - sending - {asyncio.current_task()}:
                    assert worker is not None
                    worker.cancel()

        workers = [asyncio.create_task(work()) for _ in range(self._concurrency)]
        await asyncio.gather(*workers, return_exceptions=True)
        if failures:
            raise failures[0]

    async def _send(
        self,
        batches: Batches,
        max_count: int,
        account: Account,
        sending: set[asyncio.Task[Any] | None],
        failures: list[Exception] | None = None,
    ) -> None:
        batch = batches.take(max_count)

        async def attempt() -> Answers:
            await self._pacer.turn(len(batch.positions))
            sending.add(asyncio.current_task())
            try:
                return await self._post(batch, account)
            finally:
                sending.discard(asyncio.current_task())

        try:
            answers = await self._retried(attempt, lambda: bool(failures))
        except faults.TooLarge:
            if len(batch.positions) == 1:
                raise
            self._batch_size = min(self._batch_size, len(batch.positions) // 2)
            batches.put_back(batch.positions)
        else:
            self.answered += 1
            account.keep(batch.positions, answers)

    async def _post(self, batch: Batch, account: Account) -> Answers:
        protocol, count = self._protocol, len(batch.positions)
        content = await self._connection.exchange(
            protocol.query_path,
            batch.body,
            MAX_REPLY_BYTES if account.arrays else protocol.reply_limit(count),
            before_sending=lambda: account.spend(count),
        )
        return self._parsed(
            content, lambda text: protocol.decode(_json_as_text(text), count, account.arrays)
        )

    def _parsed(self, content: bytes, parse: Callable[[bytes], T]) -> T:
        try:
            return parse(content)
        except faults.Garbled as fault:
            kind, problem = type(fault), self._redact(fault)
        except (ValueError, RecursionError):
            kind, problem = faults.Garbled, "not whole JSON"
        shown = self._redact(content[:2000].decode(errors="replace")) or "an empty body"
        raise kind(f"sent an unusable reply ({problem}): {shown}")

    async def _retried(
        self, attempt: Callable[[], Awaitable[T]], abandoned: Callable[[], bool] = lambda: False
    ) -> T:
        answered, excused = self.answered, 0

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal answered, excused
            fault = state.outcome.exception() if state.outcome else None
            # Losing the race for a rate limit to our own other requests is not a failure.
            excused += isinstance(fault, faults.Throttled) and self.answered > answered
            answered = self.answered
            if abandoned() or (isinstance(fault, faults.WrongShape) and not answered):
                return True
            patient = answered or isinstance(fault, faults.Throttled)
            usual = RETRIES if patient else RETRIES_AT_FIRST
            retries = usual if self._retries is None else self._retries
            return state.attempt_number - excused > retries

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(faults.Transient),
            stop=gives_up,
            wait=_BACKOFF,
            reraise=True,
        )
        return await retrying(attempt)


def _json_as_text(content: bytes) -> Any:
    """Numbers stay text, or they would pass through a double."""
    return json.loads(content, parse_float=str, parse_int=str, parse_constant=str)


def _json_object(content: bytes) -> dict[str, Any]:
    data = json.loads(content)
    if not isinstance(data, dict):
        raise faults.WrongShape("not a JSON object")
    return data
