"""A guard's state folder, format 1: `key`, and `state.sqlite` with the accounts and the log.

Every change is one SQLite transaction, so any number of threads and processes may share a folder,
and a crash loses no charge. Without a folder, the same is kept in memory.
"""

import hashlib
import json
import logging
import os
import secrets
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakSet

from filelock import FileLock

from attention_core.errors import InputError

FORMAT = 1
KEY, DATABASE = "key", "state.sqlite"
_MADE = ".made"  # it outlasts `rm *`, after which a new key must not be made
_KEY_BYTES = 32
_WAIT = 60  # seconds, for another process's transaction
_SCHEMA = f"""
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE totals (used INTEGER NOT NULL, logged INTEGER NOT NULL, bar REAL NOT NULL);
INSERT INTO totals VALUES (0, 0, 1e300);
CREATE TABLE accounts (
    client TEXT PRIMARY KEY, used INTEGER NOT NULL, alarmed_at INTEGER, seen BLOB NOT NULL);
CREATE TABLE log (
    id INTEGER PRIMARY KEY, digest INTEGER UNIQUE NOT NULL, client TEXT NOT NULL,
    rank REAL NOT NULL, strange INTEGER NOT NULL, tokens BLOB NOT NULL, answer BLOB NOT NULL);
PRAGMA user_version = {FORMAT};
"""

logger = logging.getLogger("victim_server.guard")
_LOCK, _IN_FOLDERS = threading.RLock(), WeakSet[Any]()


@dataclass
class Account:
    used_by_all: int
    used: int = 0
    alarmed_at: int | None = None  # the client's queries until the alarm rang
    seen: bytes = b""  # the alarm's memory


class State:
    """`key` is only for a state in memory, so that an experiment can be repeated."""

    def __init__(self, folder: str | Path | None, key: bytes | None = None, *, create: bool = True):
        self.folder = None if folder is None else Path(folder).expanduser().absolute()
        self._db: sqlite3.Connection | None = None
        if self.folder is None:
            self.key = key or secrets.token_bytes(_KEY_BYTES)
            self._connection().executescript(_SCHEMA)
            return
        if not (create or self.folder.is_dir()):
            raise InputError(f"there is no state folder {self.folder}")
        with _LOCK:
            _IN_FOLDERS.add(self)
        with self._explained():
            self.folder.mkdir(0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / ".lock", timeout=_WAIT):
                names = {x.name for x in self.folder.iterdir()} - {"lost+found"}
                if create and _MADE not in names and all(x.startswith(".") for x in names):
                    _create(self.folder)
                self.key = self._checked_key(self.folder)

    def __repr__(self) -> str:
        return f"<State {self.folder or 'in memory'}>"

    @property
    def key_hash(self) -> str:
        return hashlib.sha256(self.key).hexdigest()

    def secret(self, purpose: str) -> bytes:
        """Derive a key for another use, which tells nothing of the mark."""
        return hashlib.blake2b(purpose.encode(), key=self.key, digest_size=_KEY_BYTES).digest()

    def fact(self, name: str) -> Any:
        rows = self.select("SELECT value FROM facts WHERE name = ?", name)
        with self._explained():
            return json.loads(rows[0][0]) if rows else None

    def remember(self, name: str, value: Any, *, replace: bool = True) -> None:
        with self.transaction() as db:
            verb = "REPLACE" if replace else "INSERT OR IGNORE"
            db.execute(f"{verb} INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def select(self, query: str, *arguments: Any) -> list[Any]:
        with _LOCK, self._explained():
            return self._connection().execute(query, arguments).fetchall()

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        with _LOCK, self._explained(), self._connection() as db:
            db.execute("BEGIN IMMEDIATE")
            yield db

    @contextmanager
    def account(self, client: str) -> Iterator[Account]:
        """Hold a client's account. Its changes are saved, unless an exception is raised."""
        with self.transaction() as db:
            (total,) = db.execute("SELECT used FROM totals").fetchone()
            query = "SELECT used, alarmed_at, seen FROM accounts WHERE client = ?"
            yield (account := Account(total, *db.execute(query, (client,)).fetchone() or ()))
            db.execute("UPDATE totals SET used = ?", (account.used_by_all,))
            row = client, account.used, account.alarmed_at, account.seen
            db.execute("REPLACE INTO accounts VALUES (?, ?, ?, ?)", row)

    def alarms(self) -> dict[str, int]:
        query = "SELECT client, alarmed_at FROM accounts WHERE alarmed_at ORDER BY client"
        return dict(self.select(query))

    def close(self) -> None:
        """Let go of a folder's database, until it is needed again."""
        with _LOCK:
            if self._db and self.folder:
                self._db.close()
                self._db = None

    def damaged(self, cause: str) -> InputError:
        return InputError(
            f"the state folder {self.folder} is damaged, or is none: {cause}. Nothing in it was "
            "changed. Restore a backup; a new folder gets a new key, and cannot trace old copies"
        )

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            place = f"{(self.folder / DATABASE).as_uri()}?mode=rw" if self.folder else ":memory:"
            self._db = sqlite3.connect(
                place, _WAIT, uri=True, isolation_level=None, check_same_thread=False
            )
            self._db.execute("PRAGMA synchronous = NORMAL")
        return self._db

    def _checked_key(self, folder: Path) -> bytes:
        for name in (KEY, DATABASE):
            if not (folder / name).is_file() or not (folder / name).stat().st_size:
                raise self.damaged(f"its file {name} is missing or empty")
        ((version,),) = self.select("PRAGMA user_version")
        if version > FORMAT:
            raise InputError(f"{folder} has format {version}, which needs a newer release")
        if self.select("PRAGMA quick_check(1)") != [("ok",)]:
            raise self.damaged(f"{DATABASE} fails SQLite's integrity check")
        key = (folder / KEY).read_bytes()
        if hashlib.sha256(key).hexdigest() != self.fact("key hash"):
            raise self.damaged(f"its {KEY} is not the one that {DATABASE} was made with")
        return key

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot use {self.folder}: {error.strerror or error}") from None
        except (sqlite3.Error, json.JSONDecodeError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code in (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise self.damaged(f"{DATABASE}: {error}") from None
            raise InputError(f"cannot use {self.folder}: {error}") from None


def _before_a_fork() -> None:
    """SQLite loses writes if a connection, or a transaction, is carried into a child."""
    _LOCK.acquire()
    for state in _IN_FOLDERS:
        state.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_a_fork, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


def _create(folder: Path) -> None:
    """Both files are written under hidden names first, so a crash meanwhile leaves no half."""
    key = secrets.token_bytes(_KEY_BYTES)
    digest, drafts = hashlib.sha256(key).hexdigest(), {x: folder / f".{x}" for x in (KEY, DATABASE)}
    for draft in drafts.values():
        draft.unlink(missing_ok=True)
        draft.touch(0o600)
    with drafts[KEY].open("wb") as file:
        file.write(key)
        file.flush()
        os.fsync(file.fileno())
    with closing(sqlite3.connect(drafts[DATABASE], isolation_level=None)) as db:
        db.executescript(_SCHEMA)
        db.execute("INSERT INTO facts VALUES ('key hash', ?)", (json.dumps(digest),))
        db.execute("PRAGMA journal_mode = WAL")
    for name, draft in drafts.items():
        draft.rename(folder / name)
    (folder / _MADE).touch()
    logger.warning("Made a new key in %s. Back that up, and publish its hash: %s", folder, digest)
