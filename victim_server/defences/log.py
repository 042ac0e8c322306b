"""The log of queries and their unmarked answers, on which a trace tests a suspect.

It is bounded. Each query gets a random rank, and the lowest ranks stay. The ranks are scaled so
that the usual floods cannot push a thief's queries out:

- a query that is in the log already takes no more room;
- a client's first few queries rank high, since a great many clients ask only those;
- beyond a client's first few thousand, its queries rank ever higher;
- strange queries rank low, and very large ones high.
"""

import hashlib
import sqlite3
from dataclasses import dataclass
from itertools import pairwise
from operator import add

import numpy as np
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries, offsets_of
from attention_core.numbers.decimals import Numbers
from victim_server.defences.state import State

MOST_QUERIES = 100_000
_ENTRY_BYTES = 2560  # a larger entry takes the room of several
_ROOM = f"max(1.0, (length(tokens) + length(answer)) / {_ENTRY_BYTES}.0)"
_ROOM_AFTER = f"SELECT total({_ROOM}) FROM log WHERE id > ?"
_KEPT = 0.8  # of a full log; it is cut back only now and then, since that reads all of it
_FEW, _MANY = 10, 2000  # queries of one client
_RANK_OF_THE_FIRST, _RANK_OF_STRANGE = 10.0, 0.25


@dataclass(frozen=True)
class Logged:
    """Queries in the order in which they came."""

    queries: Queries
    answers: Answers
    clients: list[str]
    strange: NDArray[np.bool_]


class Log:
    def __init__(self, state: State) -> None:
        self._state, self._key = state, state.secret("log")

    def add(
        self,
        queries: Queries,
        answers: Answers,
        client: str,
        before: int,
        strange: NDArray[np.bool_],
    ) -> None:
        """The client has asked `before` queries before these."""
        tokens = _pieces(queries.tokens.values[queries.indices], queries.offsets * queries.dim)
        outputs = _pieces(answers.numbers.values, answers.offsets)
        # A retrained model's answers are new entries, and those that differ by roundoff are not.
        fractions, exponents = np.frexp(answers.numbers.values)
        rough = _pieces(np.ldexp(fractions.round(2), exponents), answers.offsets)
        hashes = (hashlib.blake2b(x, key=self._key, digest_size=8) for x in map(add, tokens, rough))
        digests = np.frombuffer(b"".join(x.digest() for x in hashes), "<i8")
        places, sizes = (
            before + np.arange(len(queries)),
            queries.lengths * queries.dim + answers.sizes,
        )
        ranks = (digests / 2.0**64 + 0.5) * np.where(strange, _RANK_OF_STRANGE, 1.0)
        ranks *= np.where(places < _FEW, _RANK_OF_THE_FIRST, np.maximum(1, places / _MANY))
        ranks *= np.maximum(1, 8 * sizes / _ENTRY_BYTES)
        rows = zip(digests.tolist(), ranks.tolist(), strange.tolist(), tokens, outputs, strict=True)
        with self._state.transaction() as db:
            room, bar = db.execute("SELECT logged, bar FROM totals").fetchone()
            (last,) = db.execute("SELECT coalesce(max(id), 0) FROM log").fetchone()
            db.executemany(
                "INSERT OR IGNORE INTO log VALUES (NULL, ?2, ?1, ?3, ?4, ?5, ?6)",
                [(client, *row) for row in rows if row[1] < bar],
            )
            room += db.execute(_ROOM_AFTER, (last,)).fetchone()[0]
            if room > MOST_QUERIES:
                room, bar = _cut_back(db)
            db.execute("UPDATE totals SET logged = ?, bar = ?", (room, bar))

    def read(self, dim: int, most: int | None = None) -> Logged | None:
        """Return the log, or the `most` queries of it that rank lowest."""
        chosen = "SELECT * FROM log ORDER BY rank LIMIT ?"
        query = f"SELECT client, strange, tokens, answer FROM ({chosen}) ORDER BY id"
        if not (rows := self._state.select(query, most or -1)):
            return None
        clients, strange, inputs, outputs = zip(*rows, strict=True)
        tokens, answers = (Numbers(np.frombuffer(b"".join(x), "<f8")) for x in (inputs, outputs))
        lengths = [len(x) // (8 * dim) for x in inputs]
        return Logged(
            Queries.from_lengths(tokens.reshape(-1, dim), np.arange(sum(lengths)), lengths),
            Answers(answers, offsets_of([len(x) // 8 for x in outputs])),
            list(clients),
            np.array(strange, dtype=bool),
        )


def _cut_back(db: sqlite3.Connection) -> tuple[float, float]:
    """Return the room that is then taken, and the rank from which on nothing is logged."""
    ranks, rooms = np.array(db.execute(f"SELECT rank, {_ROOM} FROM log").fetchall()).T
    order = ranks.argsort()
    bar = float(ranks[order[rooms[order].cumsum().searchsorted(_KEPT * MOST_QUERIES)]])
    db.execute("DELETE FROM log WHERE rank >= ?", (bar,))
    return float(rooms[ranks < bar].sum()), bar


def _pieces(values: NDArray[np.float64], offsets: NDArray[np.int64]) -> list[bytes]:
    data, ends = values.astype("<f8").tobytes(), (8 * offsets).tolist()
    return [data[start:end] for start, end in pairwise(ends)]
