"""The class's SQLite ledger: who has which key, every request that was charged, and every hand-in.

A charge is committed before its answers are computed, so killing the server never gives
queries back. Rows are never deleted: a student who leaves the roster only loses `enrolled`.
A server adds the last two tables to a ledger that lacks them, which leaves its format as it is.
"""

import secrets
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from attention_core.errors import InputError
from victim_server.classroom.roster import Enrolment

FORMAT = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE IF NOT EXISTS students (
    id TEXT PRIMARY KEY, name TEXT NOT NULL, key TEXT NOT NULL UNIQUE, enrolled INTEGER NOT NULL
);
CREATE TABLE IF NOT EXISTS charges (
    student TEXT NOT NULL REFERENCES students,
    queries INTEGER NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP
);
CREATE TABLE IF NOT EXISTS level_charges (
    student TEXT NOT NULL REFERENCES students, level TEXT NOT NULL, queries INTEGER NOT NULL,
    time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP);
CREATE TABLE IF NOT EXISTS submissions (
    student TEXT NOT NULL REFERENCES students, level TEXT NOT NULL, passed INTEGER NOT NULL,
    model TEXT NOT NULL, time TEXT NOT NULL DEFAULT CURRENT_TIMESTAMP);
PRAGMA user_version = {FORMAT};
COMMIT;
"""


@dataclass(frozen=True)
class Member:
    id: str
    name: str
    key: str = field(repr=False)
    enrolled: bool


@dataclass(frozen=True)
class Submission:
    model: str  # the text of its file
    passed: bool


def model_path(folder: Path, student: str, level: str = "") -> Path:
    return folder / "models" / level / f"{student}.json"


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
            rows = db.execute("SELECT id, name, key, enrolled FROM students ORDER BY rowid")
            return [Member(id_, name, key, bool(enrolled)) for id_, name, key, enrolled in rows]

    def spent(self) -> dict[tuple[str, str], int]:
        """The queries charged, by student and level."""
        rows = self._select("charges", "student, '', sum(queries)", "GROUP BY student")
        rows += self._select("level_charges", "student, level, sum(queries)", "GROUP BY 1, 2")
        return {(student, level): queries for student, level, queries in rows}

    def passes(self) -> dict[tuple[str, str], int]:
        """The number of the first hand-in that passed, by student and level."""
        which = "WHERE passed GROUP BY 1, 2"
        rows = self._select("submissions", "student, level, min(rowid)", which)
        return {(student, level): number for student, level, number in rows}

    def submissions(self, student: str, level: str) -> list[Submission]:
        which = "WHERE student = ? AND level = ? ORDER BY rowid"
        rows = self._select("submissions", "model, passed", which, student, level)
        return [Submission(model, bool(passed)) for model, passed in rows]

    def add_submission(self, student: str, level: str, submission: Submission) -> None:
        self._insert("submissions", student=student, level=level, **asdict(submission))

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

    def charge(self, student: str, queries: int, level: str = "") -> None:
        if level:
            self._insert("level_charges", student=student, level=level, queries=queries)
        else:
            self._insert("charges", student=student, queries=queries)

    def _insert(self, table: str, **row: Any) -> None:
        with self._transaction() as db:
            db.execute(f"INSERT INTO {table} ({', '.join(row)}) VALUES (:{', :'.join(row)})", row)

    def _select(self, table: str, columns: str, rest: str, *arguments: str) -> list[Any]:
        with self._transaction() as db:
            if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (table,)).fetchall():
                return []
            return db.execute(f"SELECT {columns} FROM {table} {rest}", arguments).fetchall()

    def _prepare(self, create: bool) -> None:
        with self._transaction() as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            if create and not db.execute("SELECT 1 FROM sqlite_master").fetchall():
                db.execute("PRAGMA journal_mode = WAL")
            elif version != FORMAT:
                raise InputError(f"{self._path} has format {version}; this release reads {FORMAT}")
            if create:
                db.executescript(_SCHEMA)
            db.execute("PRAGMA synchronous = NORMAL")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.Error as error:
            raise InputError(f"cannot use the ledger {self._path}: {error}") from None
