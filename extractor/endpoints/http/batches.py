"""Cutting a round into requests, one at a time, so that only those in flight take memory."""

from dataclasses import dataclass

import numpy as np

from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Integers
from extractor.endpoints.http.message import Message
from extractor.endpoints.http.protocols.base import Protocol

_MAX_TOKENS = 100_000
_MAX_NUMBERS = 400_000
_MAX_BODY_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Batch:
    positions: Integers  # in the round
    tokens: int
    message: Message
    sent: int  # queries, with those that pad a fixed batch

    def __len__(self) -> int:
        return len(self.positions)


class Batches:
    """What is left to send of some of a round's queries."""

    def __init__(
        self, queries: Queries, positions: Integers, protocol: Protocol, max_body_bytes: int | None
    ) -> None:
        self._queries = queries
        self._lengths = queries.lengths
        self._protocol = protocol
        self._max_bytes = min(_MAX_BODY_BYTES, max_body_bytes or _MAX_BODY_BYTES)
        self._fits = len(queries)  # a guess from the last batch, which saves encoding twice
        self._left = positions

    def __bool__(self) -> bool:
        return len(self._left) > 0

    def take(self, max_count: int) -> Batch:
        """Take the next batch. One query is sent even above the limits: the server decides."""
        group = self._left
        if fixed := self._protocol.fixed_batch:
            count = min(max_count, fixed)
            chosen = self._queries.take(np.resize(group[:count], fixed))
            self._left = group[count:]
            return Batch(group[:count], len(chosen.indices), self._protocol.encode(chosen), fixed)
        ends = np.cumsum(self._lengths[group[: min(max_count, self._fits)]])
        count = max(1, int(np.searchsorted(ends, _MAX_TOKENS, "right")))
        while True:
            chosen = self._queries.take(group[:count])
            fullness = self._protocol.numbers_in(chosen) / _MAX_NUMBERS
            if fullness <= 1 or count == 1:
                message = self._protocol.encode(chosen)
                fullness = max(fullness, len(message.body) / self._max_bytes)
            self._fits = max(1, int(0.9 * count / fullness))
            if fullness <= 1 or count == 1:
                self._left = group[count:]
                return Batch(group[:count], len(chosen.indices), message, count)
            count = self._fits

    def put_back(self, positions: Integers) -> None:
        self._left = np.concatenate([positions, self._left])
