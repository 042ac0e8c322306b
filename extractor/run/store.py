"""The answer store, format 1: each round as it was sent, and each answer as it arrived.

Answers are TEXT, because SQLite turns digit strings in other columns into doubles. Every row
carries a checksum, so that damage is reported rather than decoded. An array is one row, with commas
between its numbers. The table of checkpoints exists only once a long fit has saved one.
"""

import io
import json
import sqlite3
import zlib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import Checkpoints
from attention_core.data.binary_form import narrowed
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.models.protocol import Tensors
from attention_core.numbers.decimals import Integers, Numbers
from extractor.errors import Stopped

FORMAT = 1
_PART_BYTES = 1 << 24  # SQLite limits the size of one value, and copies it whole
_SCHEMA = f"""
BEGIN;
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE rounds (
    id INTEGER PRIMARY KEY, name TEXT UNIQUE NOT NULL, size INTEGER NOT NULL,
    notes TEXT NOT NULL, checksum INTEGER NOT NULL);
CREATE TABLE query_parts (
    round INTEGER NOT NULL, part INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (round, part));
CREATE TABLE answers (
    round INTEGER NOT NULL, position INTEGER NOT NULL, answer TEXT NOT NULL,
    checksum INTEGER NOT NULL, PRIMARY KEY (round, position)) WITHOUT ROWID;
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_CHECKPOINTS = "CREATE TABLE IF NOT EXISTS checkpoints (name TEXT PRIMARY KEY, data BLOB NOT NULL)"
_ROUND_ID = "(SELECT id FROM rounds WHERE name = ?)"


class Store(Checkpoints):
    """One run's `answers.sqlite`. Every method is one transaction."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with self._explained():
            # The HTTP client calls from a thread of its own, but never at the same time.
            self._db = sqlite3.connect(path, check_same_thread=False)
        try:
            self._prepare()
        except BaseException:
            self._db.close()
            raise

    def close(self) -> None:
        self._db.close()

    def fact(self, name: str) -> Any:
        """A remembered value, or None."""
        rows = self._select("SELECT value FROM facts WHERE name = ?", name)
        with self._explained():
            return json.loads(rows[0][0]) if rows else None

    def remember(self, name: str, value: Any) -> None:
        with self._explained(), self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def round_names(self) -> list[str]:
        return [name for (name,) in self._select("SELECT name FROM rounds ORDER BY id")]

    def answered_rounds(self) -> list[str]:
        """The names of the rounds that have an answer, oldest first."""
        query = "SELECT name FROM rounds WHERE EXISTS (SELECT 1 FROM answers WHERE round = id)"
        return [name for (name,) in self._select(query + " ORDER BY id")]

    def add_round(self, name: str, queries: Queries, notes: Mapping[str, Any]) -> None:
        data, text = _pack(queries), json.dumps(notes)
        with self._explained(), self._db:
            row = (name, len(queries), text, zlib.crc32(data, zlib.crc32(text.encode())))
            number = self._db.execute("INSERT INTO rounds VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
            self._db.executemany(
                "INSERT INTO query_parts VALUES (?, ?, ?)",
                (
                    (number, part, data[start : start + _PART_BYTES])
                    for part, start in enumerate(range(0, len(data), _PART_BYTES))
                ),
            )

    def round(self, name: str) -> tuple[Queries, dict[str, Any]] | None:
        """A stored round's queries and notes."""
        rows = self._select("SELECT id, notes, checksum FROM rounds WHERE name = ?", name)
        if not rows:
            return None
        number, text, checksum = rows[0]
        parts = self._select("SELECT data FROM query_parts WHERE round = ? ORDER BY part", number)
        with self._explained():
            data = b"".join(part for (part,) in parts)
            if zlib.crc32(data, zlib.crc32(text.encode())) != checksum:
                raise damaged(self._path, f"the queries of round {name} fail their checksum")
            return _unpack(data), json.loads(text)

    def add_answers(self, name: str, positions: Integers, texts: list[str]) -> None:
        with self._explained(), self._db:
            (number,) = self._db.execute(f"SELECT {_ROUND_ID}", (name,)).fetchone()
            self._db.executemany(
                "INSERT INTO answers VALUES (?, ?, ?, ?)",
                (
                    (number, position, text, zlib.crc32(text.encode(), position))
                    for position, text in zip(positions.tolist(), texts, strict=True)
                ),
            )

    def answers(self, name: str, limit: int = -1) -> tuple[Integers, list[str]]:
        """The positions in a round that have been answered, and their answers."""
        rows = self._select(
            f"SELECT position, answer, checksum FROM answers WHERE round = {_ROUND_ID} "
            "ORDER BY position LIMIT ?",
            name,
            limit,
        )
        with self._explained():
            for position, text, checksum in rows:
                if zlib.crc32(text.encode(), position) != checksum:
                    raise damaged(
                        self._path, f"answer {position} of round {name} fails its checksum"
                    )
        return np.array([row[0] for row in rows], dtype=np.int64), [row[1] for row in rows]

    def set_rounds_aside(self, keep: Collection[str]) -> None:
        """Rename all other rounds, so that an attack starts afresh. Their answers stay."""
        names = [(name,) for name in self.round_names() if name not in keep]
        with self._explained(), self._db:
            self._db.executemany("UPDATE rounds SET name = 'unused/' || id WHERE name = ?", names)
            self._db.execute("DROP TABLE IF EXISTS checkpoints")

    def read(self, name: str) -> Tensors | None:
        """A checkpoint. A damaged one is simply computed again."""
        if self._select("SELECT 1 FROM sqlite_master WHERE name = 'checkpoints'"):
            for (data,) in self._select("SELECT data FROM checkpoints WHERE name = ?", name):
                with suppress(Exception), np.load(io.BytesIO(data), allow_pickle=False) as arrays:
                    return dict(arrays)
        return None

    def write(self, name: str, state: Tensors) -> None:
        buffer = io.BytesIO()
        np.savez(buffer, **dict[str, Any](state))
        with self._explained(), self._db:
            self._db.execute(_CHECKPOINTS)
            self._db.execute("REPLACE INTO checkpoints VALUES (?, ?)", (name, buffer.getbuffer()))

    def _prepare(self) -> None:
        ((version,),) = self._select("PRAGMA user_version")
        empty = not self._select("SELECT name FROM sqlite_master")
        if version > FORMAT:
            raise InputError(f"{self._path} has format {version}, which needs a newer release")
        if not empty and (version != FORMAT or self._select("PRAGMA quick_check(1)") != [("ok",)]):
            raise damaged(
                self._path, "it fails SQLite's integrity check, or is not an answer store"
            )
        with self._explained():
            if empty:
                self._db.execute("PRAGMA journal_mode = WAL")
                self._db.executescript(_SCHEMA)
            self._db.execute("PRAGMA synchronous = NORMAL")

    def _select(self, query: str, *arguments: Any) -> list[Any]:
        with self._explained():
            return self._db.execute(query, arguments).fetchall()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (sqlite3.Error, TypeError, AttributeError, ValueError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR):
                raise Stopped(
                    f"cannot write to {self._path} ({error}): the disk may be full",
                    "freeing some space; the stored answers are kept, and the same command resumes",
                    CauseCode.CANNOT_SAVE,
                ) from None
            if code in (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY, sqlite3.SQLITE_BUSY):
                raise InputError(f"cannot use {self._path}: {error}") from None
            raise damaged(self._path, str(error)) from None


def damaged(path: Path, detail: str) -> InputError:
    return InputError(
        f"{path} is damaged ({detail}). It was left as it is: restore a copy, "
        "or start again with --fresh, which keeps the old run aside"
    )


def _pack(queries: Queries) -> memoryview:
    text = "" if queries.tokens.text is None else ",".join(queries.tokens.text.ravel())
    buffer = io.BytesIO()
    np.savez(
        buffer,
        tokens=narrowed(queries.tokens.values),
        text=np.frombuffer(text.encode(), dtype=np.uint8),
        indices=queries.indices.astype(np.int32),
        lengths=queries.lengths.astype(np.int32),
    )
    return buffer.getbuffer()


def _unpack(data: bytes) -> Queries:
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        tokens, text = Numbers(arrays["tokens"].astype(np.float64)), arrays["text"].tobytes()
        if text:
            tokens = Numbers.parse(text.decode().split(",")).reshape(*tokens.shape)
        return Queries.from_lengths(tokens, arrays["indices"], arrays["lengths"])
