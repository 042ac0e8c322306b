"""One process at a time in the directory of a run, a sweep or a class."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from attention_core.errors import InputError


@contextmanager
def locked(
    folder: Path, purpose: str, *, holder: str = "process", mode: int = 0o777
) -> Iterator[None]:
    """Create the folder and hold it. The system drops the lock if the process dies."""
    try:
        folder.mkdir(mode, parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock", timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"another {holder} is using {folder}; wait for it to end") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} for {purpose}: {error.strerror}") from None
    try:
        yield
    finally:
        lock.release()
