"""The queries of the staged route, and the attention block's own part of their answers.

Tokens are in the probes' units here, in which they are isotropic.
"""

from dataclasses import dataclass, replace

import numpy as np

from attacks.conversation import Asking, Round, Target
from attacks.layer.probes import units_of
from attacks.layer.staged.values import Pairs
from attention_core.data.queries import Queries
from attention_core.models.architecture import Architecture
from attention_core.numbers.decimals import Floats, Numbers, rms

_SPAN = 3  # times a head's size: few directions of δ give less noise, and these tell heads apart
_DELTA, _DELTA_IF_CAPPED = 0.1, 0.3  # over t: δᵀWδ favours one token whatever the query is
_RUNG, _RUNG_QUERIES, _RUNGS = 2**0.5, 4, 24
_LEANING = 0.5  # of |u| over |Mδ|, at which the scores are of size 1
_DECIDED = 8  # times that size, at which a head picks one token
_SIZES = (0.17, 0.4)  # likewise, for long sequences: heads differ in how soon they saturate
_LEAST_OF_CAP = 0.6
_BELOW_CAP = 0.95


@dataclass(frozen=True)
class Observed:
    X: Floats  # (queries, length, dim)
    Y: Floats  # the same shape
    error: Floats  # of each sequence's answers, RMS

    def __add__(self, other: "Observed") -> "Observed":
        return Observed(
            *map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True))
        )


class Prober:
    def __init__(self, target: Target, layer: Architecture, noise: float) -> None:
        self.target, self.layer, self._noise = target, layer, noise
        self.units, self.asked = units_of(target), 0
        if layer.norm != "none":  # a norm mixes the features, so they must share one unit
            self.units = np.full(layer.dim, rms(self.units))
        self._subtracts = layer.residual and layer.norm == "none"
        self.largest = _BELOW_CAP * (target.max_norm or np.inf) / np.linalg.norm(self.units)
        self.span = min(layer.dim, _SPAN * layer.head_dim)

    def ask(self, name: str, X: Floats) -> Asking[Observed]:
        count, length, d = X.shape
        short = (X.reshape(-1, d) * self.units).astype(np.float32)  # half the bytes on the wire
        tokens = Numbers(self.target.admissible(short.astype(np.float64)))
        queries = Queries.from_lengths(tokens, np.arange(len(short)), np.full(count, length))
        reply = yield Round(name, queries)
        self.asked += len(reply.queries)
        ((_, X),) = reply.queries.by_length()
        Y, rounding = (x.reshape(X.shape) for x in (reply.answers.values, reply.rounding))
        error = np.sqrt(np.mean(rounding**2, axis=(1, 2)) + self._noise**2)
        return Observed(X / self.units, Y - X if self._subtracts else Y, error)

    def sphere(self, name: str, *shape: int) -> Floats:
        """Random tokens of size 1."""
        return _of_size_one(self.target.random(name).normal(size=(*shape, self.layer.dim)))

    def steps(self, name: str, count: int) -> Floats:
        """Random δ of size 1, within one subspace."""
        axes = np.linalg.qr(self.sphere("directions", self.span).T)[0]
        return _of_size_one(self.sphere(f"{name}/delta", count) @ axes @ axes.T)

    def pairs(self, name: str, count: int, size: float, ratio: float) -> Asking[Observed]:
        t, delta = self.sphere(name, count), ratio * self.steps(name, count)
        X = np.stack([t + delta, t - delta], axis=1)
        return (yield from self.ask(name, size / np.hypot(1, ratio) * X))

    def sequences(self, name: str, count: int, length: int, size: float) -> Asking[Observed]:
        high = min(_SIZES[1] * size, self.largest)
        low = min(_SIZES[0] * size, _LEAST_OF_CAP * high)
        sizes = np.exp(
            self.target.random(f"{name}/sizes").uniform(np.log(low), np.log(high), count)
        )
        return (yield from self.ask(name, sizes[:, None, None] * self.sphere(name, count, length)))


def _of_size_one(tokens: Floats) -> Floats:
    return np.asarray(tokens / np.sqrt(np.mean(tokens**2, axis=-1, keepdims=True)))


@dataclass(frozen=True)
class OneToken:
    """With one token there is nothing to attend to, and the block is y = Mx + c."""

    M: Floats
    c: Floats

    @classmethod
    def fitted(cls, x: Floats, y: Floats) -> "OneToken":
        solution = np.linalg.lstsq(np.column_stack([x, np.ones(len(x))]), y)[0]
        return cls(solution[:-1].T, solution[-1])

    def pairs(self, answered: Observed, span: int, *, decided: bool = False) -> Pairs:
        first, second = answered.X[:, 0], answered.X[:, 1]
        u = answered.Y[:, 1] - self.c - (first + second) / 2 @ self.M.T
        return Pairs((first - second) / 2, span, u, decided)


def one_token(prober: Prober) -> Asking[OneToken]:
    d = prober.layer.dim
    axes = np.linalg.qr(prober.sphere("one token", d))[0] * d**0.5 * min(1.0, prober.largest)
    answered = yield from prober.ask("one token", np.vstack([axes, np.zeros(d)])[:, None])
    return OneToken.fitted(answered.X[:, 0], answered.Y[:, 0])


def size_of_scores(prober: Prober, linear: OneToken) -> Asking[float]:
    """The size of tokens at which the heads begin to prefer one of a pair. It may exceed a cap."""
    size, way = min(1.0, prober.largest), 0
    for rung in range(_RUNGS):
        answered = yield from prober.pairs(f"size/{rung}", _RUNG_QUERIES, size, _DELTA)
        pairs = linear.pairs(answered, prober.span)
        leaning = rms(pairs.u) / (rms(pairs.delta @ linear.M.T) + 1e-300)
        wanted = 1 if leaning < _LEANING else -1
        if way == -wanted or (wanted > 0 and size * _RUNG > prober.largest):
            return float(size * (_LEANING / max(leaning, 0.01)) ** 0.5)
        size, way = size * _RUNG**wanted, wanted
    return size


def heads_apart(prober: Prober, linear: OneToken, size: float, count: int) -> Asking[Pairs]:
    decided = prober.largest >= _DECIDED * size / 2
    size, ratio = min(_DECIDED * size, prober.largest), _DELTA if decided else _DELTA_IF_CAPPED
    answered = yield from prober.pairs("pairs", count, size, ratio)
    return replace(linear.pairs(answered, prober.span), decided=decided)
