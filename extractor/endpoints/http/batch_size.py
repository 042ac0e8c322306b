"""How many queries one request may hold, if the server does not say.

The size doubles from a small start until a request is refused. So finding a limit wastes about
twice that many queries, where halving from the top would waste hundreds.

An outage looks like a refusal. So a size is first only in doubt, and is given up if it fails again
once a single query has got through.
"""

import math

from extractor.endpoints.http.batches import Batch

FIRST_BATCH = 4


class BatchSize:
    def __init__(self, most: int) -> None:
        self.most = most
        self.known_good = 0
        self._first = FIRST_BATCH
        self._stated = False
        self._doubted = math.inf
        self._most_tokens = 0  # in a request that was answered

    def limit_to(self, most: int, *, stated: bool = False) -> None:
        self.most, self.known_good = min(self.most, most), min(self.known_good, most)
        self._stated |= stated

    def fix(self, size: int) -> None:
        """A smaller batch would be padded, and cost as much."""
        self.limit_to(size, stated=True)
        self._first = size

    @property
    def to_try(self) -> int:
        return min(self.most, max(self._first, 1 << self.known_good.bit_length()))

    def may_be_too_large(self, batch: Batch) -> bool:
        larger = len(batch) > self.known_good or batch.tokens > self._most_tokens
        return larger and len(batch) > 1 and not self._stated

    def doubt(self, batch: Batch) -> None:
        self._doubted = max(2, len(batch) - 1)  # the single query may have been one of them

    def is_in_doubt(self, batch: Batch) -> bool:
        return len(batch) >= self._doubted

    def answered(self, batch: Batch) -> None:
        if self.is_in_doubt(batch):
            self._doubted = math.inf
        good = self.most if self._stated else max(self.known_good, len(batch))
        self.known_good = min(self.most, good)
        self._most_tokens = max(self._most_tokens, batch.tokens)

    def refused(self, batch: Batch) -> None:
        self._doubted = math.inf
        self.limit_to(max(len(batch) // 2, self.known_good * (self.known_good < len(batch))))
