"""Two-token probes: k copies of x = q + u, then m copies of q. For any of them,

f(X) - f([q]) = sum_h (u . v_h) sigmoid(u . (W_h q + b_h) + log(k / m))
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import AttackFailure, Target
from attention_core.numbers import Floats, Integers, Numbers
from attention_core.queries import Queries

SPREAD = 1.7  # the standard deviation of scores at which heads are easiest to tell apart

# With (1, 1) alone, a head and its negative differ only by a linear term.
_COPIES = ((1, 1), (1, 3), (3, 1), (1, 7), (7, 1))


@dataclass(frozen=True)
class Scale:
    """The typical norms of u and of q."""

    u: float
    q: float

    def within(self, target: Target) -> "Scale":
        """The nearest scale that the endpoint allows. It keeps the scores' size if it can."""
        cap, product, root = target.max_norm or 1e100, self.u * self.q, target.dim**0.5
        least = 1e-100
        rounding = target.input_precision
        if rounding and rounding.kind == "decimals":
            least = 1.5 * float(rounding.step(np.array(0.0))) * root
        elif rounding and str(rounding) == "float16":
            least, cap = 1e-4 * root, min(cap, 3e3 * root)
        q = min(max(product / min(self.u, 1.4 * cap), least), cap)
        return Scale(min(max(product / q, least), 1.4 * cap), q)

    def stretched(self, factor: float) -> "Scale":
        """Without biases this keeps every score, and multiplies the signal by `factor`."""
        return Scale(self.u * factor, self.q / factor)


@dataclass(frozen=True)
class Probes:
    x: Floats
    q: Floats
    k: Integers
    m: Integers

    def __len__(self) -> int:
        return len(self.x)

    @property
    def log_odds(self) -> Floats:
        return np.asarray(np.log(self.k / self.m))

    def __getitem__(self, chosen: Any) -> "Probes":
        return Probes(self.x[chosen], self.q[chosen], self.k[chosen], self.m[chosen])

    @classmethod
    def concatenate(cls, parts: Sequence["Probes"]) -> "Probes":
        return cls(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))

    def __add__(self, other: "Probes") -> "Probes":
        return Probes.concatenate([self, other])

    def at(self, x: Floats) -> "Probes":
        return Probes(x, self.q, self.k, self.m)

    def to_queries(self) -> Queries:
        # Runs of probes that share their q share its row of the table.
        starts = np.append(True, (self.q[1:] != self.q[:-1]).any(axis=1))
        tokens = Numbers(np.vstack([self.x, self.q[starts]]))
        last = len(self) + np.cumsum(starts) - 1
        return Queries.two_token(tokens, np.arange(len(self)), last, self.k, self.m)

    @classmethod
    def from_queries(cls, queries: Queries) -> "Probes":
        starts, lengths, tokens = queries.offsets[:-1], queries.lengths, queries.tokens.values
        first = queries.indices[starts]
        k = np.add.reduceat(queries.indices == np.repeat(first, lengths), starts).astype(np.int64)
        return cls(tokens[first], tokens[queries.last], k, lengths - k)


@dataclass(frozen=True)
class Samples:
    """Probes with their values y, and the standard deviation of each value's error."""

    probes: Probes
    y: Floats
    sd: Floats

    def __len__(self) -> int:
        return len(self.y)

    def __add__(self, other: "Samples") -> "Samples":
        y, sd = np.append(self.y, other.y), np.append(self.sd, other.sd)
        return Samples(self.probes + other.probes, y, sd)

    def distinct(self, *, odd: bool) -> "Samples":
        """Without repeats, whose rounding is the same error again. If f is `odd`, -X repeats X."""
        tokens = np.hstack([self.probes.x, self.probes.q])
        if odd:
            leading = tokens[np.arange(len(self)), (tokens != 0).argmax(axis=1)]
            tokens = tokens * np.where(leading < 0, -1, 1)[:, None]
        odds = self.probes.log_odds * (self.probes.x != self.probes.q).any(axis=1)
        kept = np.sort(np.unique(np.column_stack([tokens, odds]) + 0.0, True, axis=0)[1])
        return Samples(self.probes[kept], self.y[kept], self.sd[kept])


def check_limits(target: Target) -> None:
    if (target.max_norm or 1.0) < 1e-30:
        raise AttackFailure(
            "plan",
            "tokens this small leave no trace of W in a double",
            "a looser norm cap",
            CauseCode.ENDPOINT_LIMITS,
        )
    if target.max_length == 1:
        raise AttackFailure(
            "plan",
            "the endpoint takes one token at a time, and such answers do not depend on W",
            "an endpoint that allows at least 2 tokens",
            CauseCode.ENDPOINT_LIMITS,
        )


def draw_copies(target: Target, count: int, rng: np.random.Generator) -> tuple[Integers, Integers]:
    longest = (target.max_length or 8) - 1
    k, m = np.minimum(np.array(_COPIES), longest)[rng.integers(len(_COPIES), size=count)].T
    return k, m


def directions(count: int, dim: int, rng: np.random.Generator) -> Floats:
    drawn = rng.normal(size=(count, dim))
    return np.asarray(drawn / np.linalg.norm(drawn, axis=1, keepdims=True))


def presses_on_cap(target: Target, scale: Scale) -> bool:
    return target.max_norm is not None and scale.u >= target.max_norm


def draw_tokens(target: Target, scale: Scale, q: Floats, rng: np.random.Generator) -> Floats:
    """An x for each q."""
    u = rng.normal(size=q.shape) * scale.u / target.dim**0.5
    return target.admissible(u if presses_on_cap(target, scale) else q + u)


def draw_probes(target: Target, scale: Scale, count: int, rng: np.random.Generator) -> Probes:
    q = target.admissible(directions(count, target.dim, rng) * scale.q)
    return Probes(draw_tokens(target, scale, q, rng), q, *draw_copies(target, count, rng))
