"""Asking one server: retries, concurrency, and what has been learnt of its limits.

A request of a size that the server has not yet answered is sent alone, so wrong flags cost little.
Requests of different lengths are never in flight together: a server that batches them would pad
the shorter sequences, and so answer other queries than ours.
"""

import asyncio
import json
import math
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import tenacity

from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries
from extractor.endpoints.http import faults
from extractor.endpoints.http.batch_size import BatchSize
from extractor.endpoints.http.batches import Batch, Batches
from extractor.endpoints.http.complaints import complaint
from extractor.endpoints.http.connection import Connection
from extractor.endpoints.http.message import Message
from extractor.endpoints.http.protocols.base import FORMS, MAX_REPLY_BYTES, Protocol
from extractor.endpoints.interface import Account

T = TypeVar("T")

RETRIES = 10
RETRIES_AT_FIRST = 5  # a server that has never answered is more likely to be the wrong one
_RETRIES_IF_SUSPECT = 2  # enough to tell a refusal of the queries from bad luck
_BACKOFF = tenacity.wait_random_exponential(multiplier=0.1, max=8, min=0.02)
_INFO_BYTES = 2**20
_SHOWN_BYTES = 300
_ERROR_OBJECT = re.compile(rb'\s*\{[^\[]{0,200}?"error"\s*:\s*["{]')  # though the status was 200


@dataclass
class _Crew:
    """The workers that share some batches."""

    sending: set[asyncio.Task[Any] | None] = field(default_factory=set)
    failures: list[Exception] = field(default_factory=list)


@dataclass
class Session:
    """All of it runs on one event loop."""

    connection: Connection
    protocol: Protocol
    size: BatchSize
    concurrency: int
    retries: int | None
    max_body_bytes: int | None = None
    answered: int = 0  # good replies so far

    def obey(self, info: EndpointInfo) -> None:
        if most := info.max_batch or self.protocol.max_batch:
            self.size.limit_to(most, stated=True)
        self.max_body_bytes = info.max_body_bytes
        self.connection.pacer.rate = info.rate
        if info.rate:  # well below a second's allowance, so that uneven arrival does no harm
            self.size.limit_to(max(1, int(info.rate / 4)))

    async def get(
        self, path: str, message: Message | None = None, *, optional: bool = False
    ) -> dict[str, Any]:
        """Fetch a JSON object, such as metadata. Its header `Accept-Post` is among the fields."""

        async def attempt() -> dict[str, Any]:
            await self.connection.pacer.turn(0)
            reply = await self.connection.exchange(path, message, _INFO_BYTES)
            return self._parsed(reply, _json_object) | {FORMS: reply.headers.get(FORMS, "")}

        return await (attempt() if optional else self._retried(attempt))

    async def ask(self, queries: Queries, account: Account) -> None:
        size, manner = self.size, account.manner
        most = manner.batch_size or len(queries)
        kinds = queries.lengths * self.protocol.one_length_per_batch
        for kind in np.unique(kinds):
            positions = np.flatnonzero(kinds == kind)
            batches = Batches(queries, positions, self.protocol, self.max_body_bytes)
            while batches and (wanted := min(most, size.to_try)) > size.known_good:
                if await self._send_alone(batches, wanted, account) in range(1, wanted):
                    break  # no larger batch fits in a request
            await self._send_together(batches, most, account)

    async def _send_alone(self, batches: Batches, max_count: int, account: Account) -> int:
        """Until the first answer, a refusal may be about the form of the request."""
        batch, protocol = batches.take(max_count), self.protocol
        try:
            return await self._send(batch, batches, account, _Crew())
        except faults.Fault as fault:
            if self.answered or not (protocol.has_other_form and fault.may_be_the_queries):
                raise
            protocol.switch_form()
            batches.put_back(batch.positions)
            try:
                return await self._send(batches.take(1), batches, account, _Crew())
            except faults.Fault as other:
                protocol.switch_form()
                if other.said != fault.said:
                    fault.args = (f"{fault}; to binary tensors it {other}",)
                    fault.said += f" {other.said}"
                raise fault from None

    async def _send_together(self, batches: Batches, most: int, account: Account) -> None:
        crew = _Crew()

        async def work() -> None:
            try:
                while batches and not crew.failures:
                    batch = batches.take(min(most, self.size.known_good))
                    await self._send(batch, batches, account, crew)
            except Exception as error:
                crew.failures.append(error)
                # Requests in flight are paid for, so their answers are awaited and kept.
                for worker in set(workers).difference(crew.sending, [asyncio.current_task()]):
                    worker.cancel()

        count = account.manner.in_flight or self.concurrency
        workers = [asyncio.create_task(work()) for _ in range(count)]
        await asyncio.gather(*workers, return_exceptions=True)
        if crew.failures:
            raise crew.failures[0]

    async def _send(self, batch: Batch, batches: Batches, account: Account, crew: _Crew) -> int:
        """How many queries were answered. A batch that was too large is put back."""
        untried, trying = self.size.may_be_too_large(batch), account.manner.trying

        async def attempt() -> Answers:
            await self.connection.pacer.turn(len(batch))
            crew.sending.add(asyncio.current_task())
            try:
                return await self._post(batch, account)
            finally:
                crew.sending.discard(asyncio.current_task())

        def is_about_size(fault: faults.Fault) -> bool:
            cut_short = type(fault) in (faults.Garbled, faults.Stalled)
            return untried and (fault.may_be_the_queries or cut_short)

        def retries_for(fault: faults.Fault) -> float:
            if crew.failures or (trying and isinstance(fault, faults.WrongShape)):
                return 0
            suspect = is_about_size(fault) or (trying and fault.may_be_the_queries)
            return _RETRIES_IF_SUSPECT if suspect else math.inf

        try:
            answers = await self._retried(attempt, retries_for)
        except faults.Fault as fault:
            too_large = is_about_size(fault) or isinstance(fault, faults.TooLarge)
            if len(batch) == 1 or not too_large:
                raise
            self.size.refused(batch)
            batches.put_back(batch.positions)
            return 0
        self.answered += 1
        self.size.answered(batch)
        account.keep(batch.positions, answers)
        return len(batch)

    async def _post(self, batch: Batch, account: Account) -> Answers:
        protocol, count = self.protocol, len(batch)
        reply = await self.connection.exchange(
            protocol.query_path,
            batch.message,
            MAX_REPLY_BYTES if account.arrays else protocol.reply_limit(count),
            before_sending=lambda: account.spend(count),
        )
        return self._parsed(reply, lambda reply: protocol.decode(reply, count, account.arrays))

    def _parsed(self, reply: Message, parse: Callable[[Message], T]) -> T:
        redact = self.connection.redact
        try:
            return parse(reply)
        except faults.Garbled as fault:
            kind, problem = type(fault), redact(fault)
        except (ValueError, RecursionError):
            kind, problem = faults.Garbled, "not whole JSON"
        if kind is faults.WrongShape and _ERROR_OBJECT.match(reply.body):
            said = redact(complaint(reply.body))
            raise faults.Transient(f"answered with an error: {said}", 500, said)
        is_text = b"\0" not in reply.body[:_SHOWN_BYTES] and b"binary_data" not in reply.body
        shown = reply.body[:_SHOWN_BYTES].decode(errors="replace") if is_text else "binary data"
        raise kind(f"sent an unusable reply ({problem}): {redact(shown) or 'an empty body'}")

    async def _retried(
        self,
        attempt: Callable[[], Awaitable[T]],
        retries_for: Callable[[faults.Fault], float] = lambda fault: math.inf,
    ) -> T:
        answered, excused = self.answered, 0

        def gives_up(state: tenacity.RetryCallState) -> bool:
            nonlocal answered, excused
            fault = state.outcome.exception() if state.outcome else None
            assert isinstance(fault, faults.Fault)
            # Losing the race for a rate limit to our own other requests is not a failure.
            excused += isinstance(fault, faults.Throttled) and self.answered > answered
            answered = self.answered
            if isinstance(fault, faults.WrongShape) and not answered:
                return True
            patient = answered or isinstance(fault, faults.Throttled)
            usual = RETRIES if patient else RETRIES_AT_FIRST
            retries = usual if self.retries is None else self.retries
            return state.attempt_number - excused > min(retries, retries_for(fault))

        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(faults.Transient),
            stop=gives_up,
            wait=_BACKOFF,
            reraise=True,
        )
        return await retrying(attempt)


def _json_object(reply: Message) -> dict[str, Any]:
    data = json.loads(reply.body)
    if not isinstance(data, dict):
        raise faults.WrongShape("not a JSON object")
    return data
