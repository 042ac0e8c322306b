"""The class's SQLite ledger: who has which key, and every request that was charged.

A charge is committed before its answers are computed, so killing the server never gives
queries back. Rows are never deleted: a student who leaves the roster only loses `enrolled`.
"""

import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from attention_core.errors import InputError
from victim_server.classroom.roster import Enrolment

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE students (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL UNIQUE, enrolled INTEGER NOT NULL
);
CREATE TABLE charges (
    student TEXT NOT NULL REFERENCES students,
    queries INTEGER NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Member:
    id: str
    name: str
    key: str = field(repr=False)
    enrolled: bool
    used: int


def model_path(folder: Path, student: str) -> Path:
    return folder / "models" / f"{student}.json"


class Ledger:
    """The ledger of the class in `folder`. It can be read while a server writes to it."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        self._path = folder / "ledger.sqlite"
        if not create and not self._path.is_file():
            raise InputError(f"{folder} is not a class folder: it has no {self._path.name}")
        self._lock = threading.Lock()
        try:
            self._db = sqlite3.connect(self._path, check_same_thread=False)
        except sqlite3.Error as error:
            raise InputError(f"cannot open {self._path}: {error}") from None
        try:
            self._prepare(create)
        except InputError:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def students(self) -> list[Member]:
        """Everybody who was ever enrolled, in the order in which they joined."""
        with self._transaction() as db:
            used = dict(db.execute("SELECT student, sum(queries) FROM charges GROUP BY student"))
            rows = db.execute("SELECT id, name, key, enrolled FROM students ORDER BY rowid")
            return [
                Member(id_, name, key, bool(enrolled), used.get(id_, 0))
                for id_, name, key, enrolled in rows
            ]

    def enrol(self, roster: Sequence[Enrolment]) -> None:
        """Make this the current roster. Students who are already known keep their keys."""
        with self._transaction() as db:
            db.execute("UPDATE students SET enrolled = 0")
            db.executemany(
                "INSERT INTO students VALUES (?, ?, ?, 1) "
                "ON CONFLICT (id) DO UPDATE SET name = excluded.name, enrolled = 1",
                # The prefix keeps spreadsheets from reading a key as a number.
                [(entry.id, entry.name, f"key_{secrets.token_hex(16)}") for entry in roster],
            )

    def charge(self, student: str, queries: int) -> None:
        with self._transaction() as db:
            db.execute("INSERT INTO charges (student, queries) VALUES (?, ?)", (student, queries))

    def _prepare(self, create: bool) -> None:
        with self._transaction() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if create and not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                db.execute("PRAGMA journal_mode = WAL")
                db.executescript(_SCHEMA)
            elif version != FORMAT:
                raise InputError(f"{self._path} has format {version}; this release reads {FORMAT}")
            db.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise InputError(f"cannot use the ledger {self._path}: {error}") from None
