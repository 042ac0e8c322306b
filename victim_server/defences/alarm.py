"""The alarm (ours): it rings when 12 of a client's last 20 queries are unlike honest ones.

Half of the honest inputs stand for the data. The other half show how far an honest input can be
from those, by each of a few measures. A query is strange if it is beyond that by any of them, or if
it is a tiny step from one of the client's last queries. A plain repeat never is.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from attention_core.data.profile import positions_among, without_outliers
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.numbers.decimals import Floats
from victim_server.defences.features import Features, in_parts

WINDOW, RINGS_AT = 20, 12
FEWEST_INPUTS = 100
_TAIL, _MARGIN = 0.02, 1.1  # of honest inputs beyond each bound, before it is widened by this much
_MOST_NUMBERS, _MOST_INPUTS = 100_000, 1000  # that each query is compared with
_SKETCH = 8  # numbers that are kept of each of the last queries
_TINY_STEP, _NO_STEP = 0.25, 1e-6  # of the distance between close honest inputs


class TooFewInputs(InputError):
    """With so few, the bounds would be a matter of luck."""


@dataclass(frozen=True)
class Seen:
    """Queries, as the alarm remembers them: a sketch of each, and then 1 if it was strange."""

    rows: Floats = field(default_factory=lambda: np.zeros((0, _SKETCH + 1)))

    @classmethod
    def from_bytes(cls, data: bytes) -> "Seen":
        return cls(np.frombuffer(data, "<f8").reshape(-1, _SKETCH + 1))

    def to_bytes(self) -> bytes:
        return self.rows[-WINDOW:].astype("<f8").tobytes()

    @property
    def strange(self) -> NDArray[np.bool_]:
        return self.rows[:, -1] > 0


class Alarm:
    def __init__(self, inputs: Queries) -> None:
        rng, inputs = np.random.default_rng(0), without_outliers(inputs)
        different = rng.permutation(np.unique(positions_among(inputs, inputs)))
        if len(different) < FEWEST_INPUTS:
            raise TooFewInputs(
                f"the alarm needs {FEWEST_INPUTS} different honest inputs, and has {len(different)}"
            )
        data, others = map(inputs.take, np.array_split(different[: 2 * _MOST_INPUTS], 2))
        self._features = Features.of(data)
        Z = self._features.standardised(data)
        self._data = Z[: max(FEWEST_INPUTS, _MOST_NUMBERS // Z.shape[1])]
        self._squares = np.sum(self._data**2, axis=1)
        self._projection = rng.normal(size=(Z.shape[1], _SKETCH))
        measures = self._measures(others, Z := self._features.standardised(others))
        self._low = np.quantile(measures, _TAIL, axis=0, method="lower") / _MARGIN
        self._high = np.quantile(measures, 1 - _TAIL, axis=0, method="higher") * _MARGIN
        self._low[0] = 0  # to be near an honest input is not strange
        sketches = Z @ self._projection
        self._close = float(np.quantile(_nearest_of_last(sketches, 1), _TAIL)) + 1e-12

    def seen(self, queries: Queries) -> Seen:
        """Judge each query by itself."""
        rows = []
        for part in in_parts(queries):
            measures = self._measures(part, Z := self._features.standardised(part))
            strange = ((measures < self._low) | (measures > self._high)).any(axis=1)
            rows.append(np.column_stack([Z @ self._projection, strange]))
        return Seen(np.vstack(rows))

    def follow(self, before: Seen, new: Seen) -> tuple[Seen, int | None]:
        """Judge new queries by the client's last ones too. Say how many it takes to ring."""
        rows, start = np.vstack([before.rows, new.rows]), len(before.rows)
        steps = _nearest_of_last(rows[:, :-1], start) / self._close
        rows[start:, -1] = (new.strange | (steps < _TINY_STEP)) & (steps > _NO_STEP)
        totals = np.concatenate([np.zeros(WINDOW), rows[:, -1].cumsum()])
        ringing = np.flatnonzero((totals[WINDOW:] - totals[:-WINDOW])[start:] >= RINGS_AT)
        return Seen(rows), int(ringing[0]) + 1 if len(ringing) else None

    def _measures(self, queries: Queries, Z: Floats) -> Floats:
        squares = np.sum(Z**2, axis=1) + (self._squares - 2 * Z @ self._data.T).min(axis=1)
        tokens, starts, lengths = (
            queries.tokens.values[queries.indices],
            queries.offsets[:-1],
            queries.lengths,
        )
        changes = np.append(True, (tokens[1:] != tokens[:-1]).any(axis=1))
        changes[starts] = True
        return np.column_stack(
            [
                np.sqrt(squares.clip(0)),  # from the nearest honest input
                np.linalg.norm(self._features.whitened(Z), axis=1),  # Mahalanobis's, from the mean
                lengths,
                np.add.reduceat(changes, starts)
                / lengths,  # the share of tokens that are no repeats
            ]
        )


def _nearest_of_last(sketches: Floats, start: int) -> Floats:
    """For each from `start` on, measure the distance to the nearest in the window before it."""
    earlier = np.arange(start, len(sketches))[:, None] - np.arange(1, WINDOW + 1)
    squares = ((sketches[earlier % len(sketches)] - sketches[start:, None]) ** 2).sum(axis=2)
    return np.asarray(np.sqrt(squares.min(axis=1, where=earlier >= 0, initial=np.inf)))
