"""Defences. Each is one small object, used unchanged over HTTP and in process.

A request passes every `admit`, then every `check_allowance`, then every `charge`, so a request
that a defence refuses costs its sender nothing.
"""

import hashlib
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import reduce
from typing import Any

import numpy as np
from scipy.special import ndtri

from attention_core.errors import Refusal
from attention_core.numbers import EXACT, Floats
from attention_core.precision import Precision
from attention_core.queries import Queries


class Defence:
    """The shape of every defence. Each hook does nothing unless overridden."""

    def describe(self) -> dict[str, Any]:
        """The fields of `/v1/info` that declare it: no defence here relies on being secret."""
        return {}

    def admit(self, queries: Queries) -> Queries:
        """Refuse the queries, or return them as the model will see them."""
        return queries

    def check_allowance(self, count: int) -> None:
        """Refuse if the sender may not ask `count` more queries now."""

    def charge(self, count: int) -> None:
        """Record that `count` queries were accepted."""

    def noise(self, queries: Queries) -> Floats | None:
        """What to add to the true outputs before they are rounded."""
        return None


@dataclass
class LengthCap(Defence):
    limit: int

    def describe(self) -> dict[str, Any]:
        return {"max_length": self.limit}

    def admit(self, queries: Queries) -> Queries:
        for n in np.flatnonzero(queries.lengths > self.limit)[:1]:
            message = f"sequences[{n}] has {queries.lengths[n]} tokens; the limit is {self.limit}"
            raise Refusal("too_long", message)
        return queries


@dataclass
class NormCap(Defence):
    """Refuses tokens, as sent, whose Euclidean norm is above the limit."""

    limit: float

    def describe(self) -> dict[str, Any]:
        return {"max_norm": self.limit}

    def admit(self, queries: Queries) -> Queries:
        with np.errstate(over="ignore"):
            ratios = np.linalg.norm(queries.tokens.values / self.limit, axis=1)
        limit = Decimal(repr(self.limit))
        # Doubles cannot tell whether (0.6, 0.8) is inside the unit ball; decimals can.
        for row in np.flatnonzero(ratios > 1 - 1e-12):
            squares = (EXACT.multiply(x, x) for x in queries.tokens[row].decimals())
            if reduce(EXACT.add, squares) > EXACT.multiply(limit, limit):
                norm = ratios[row] * self.limit
                message = f"a token has norm {norm:.6g}, above the limit of {self.limit:g}"
                raise Refusal("norm_too_large", message)
        return queries


@dataclass
class InputRounding(Defence):
    precision: Precision

    def describe(self) -> dict[str, Any]:
        return {"input_precision": str(self.precision)}

    def admit(self, queries: Queries) -> Queries:
        return replace(queries, tokens=self.precision.round_numbers(queries.tokens))


@dataclass
class FreshNoise(Defence):
    """Gaussian noise, drawn anew for every answer."""

    sd: float
    rng: np.random.Generator

    def describe(self) -> dict[str, Any]:
        return {"noise": self.sd, "noise_mode": "fresh"}

    def noise(self, queries: Queries) -> Floats:
        return self.rng.normal(0, self.sd, len(queries))


@dataclass
class FixedNoise(Defence):
    """Gaussian noise that is a keyed hash of the input, so that asking again gains nothing."""

    sd: float
    key: bytes

    def describe(self) -> dict[str, Any]:
        return {"noise": self.sd, "noise_mode": "fixed"}

    def noise(self, queries: Queries) -> Floats:
        # Adding 0.0 turns -0.0 into 0.0.
        tokens = [self._hash(row.tobytes(), 16) for row in queries.tokens.values + 0.0]
        hashes = b"".join(
            self._hash(b"".join([tokens[i] for i in sequence]), 8)
            for sequence in queries.index_lists()
        )
        uniform = ((np.frombuffer(hashes, dtype="<u8") >> 12) + 0.5) / 2.0**52
        return np.asarray(self.sd * ndtri(uniform))

    def _hash(self, data: bytes, size: int) -> bytes:
        return hashlib.blake2b(data, digest_size=size, key=self.key).digest()


@dataclass
class Quota(Defence):
    limit: int
    used: int = 0

    def describe(self) -> dict[str, Any]:
        return {"quota": self.limit, "quota_remaining": self._remaining}

    def check_allowance(self, count: int) -> None:
        if count > self._remaining:
            raise Refusal(
                "quota_exceeded",
                f"this request has {count} queries, but {self._remaining} of the quota of "
                f"{self.limit} are left",
                status=403,
            )

    def charge(self, count: int) -> None:
        self.used += count

    @property
    def _remaining(self) -> int:
        return max(0, self.limit - self.used)


class RateLimit(Defence):
    """At most `rate` queries a second, in bursts of up to one second's worth."""

    def __init__(self, rate: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._rate = rate
        self._burst = max(1, math.floor(rate))
        self._clock = clock
        self._full_at = clock()  # when the allowance will be a whole burst again

    def describe(self) -> dict[str, Any]:
        return {"rate": self._rate, "max_batch": self._burst}

    def check_allowance(self, count: int) -> None:
        if count > self._burst:
            message = f"the rate limit allows at most {self._burst} queries in one request"
            raise Refusal("batch_too_large", message, status=413)
        wait = self._full_at - self._clock() - (self._burst - count) / self._rate
        if wait > 0:
            message = f"the limit is {self._rate:g} queries a second"
            raise Refusal("rate_limited", message, status=429, retry_after=wait)

    def charge(self, count: int) -> None:
        self._full_at = max(self._full_at, self._clock()) + count / self._rate
