"""An audit's directory, format 1: audit.json, attempts.jsonl, result.json and the report.

As in a sweep, attempts are only appended, and a line counts once its newline is written.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TypeVar

from pydantic import TypeAdapter, ValidationError

from attention_core.errors import InputError
from attention_core.io.files import read_text, write_atomically
from attention_core.io.locks import locked
from extractor.lab.audit.records import FORMAT, Attempt, Order, Subject
from extractor.lab.audit.result import Audit
from extractor.lab.sweep.journal import Journal

T = TypeVar("T")

_RESULTS = ("result.json", "report.html")
_NOT_OURS = ("run.json", "sweep.json", "attempts.jsonl", *_RESULTS)
_CHANGES = {
    "model_digest": "of a model with other weights",
    "inputs": "with other inputs",
    "classifier": "that judged by another measure (--classifier)",
    "fidelity": "with another --fidelity",
    "seed": "with another --seed",
}


class AuditDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.attempts: Journal[Attempt] = Journal(path / "attempts.jsonl", TypeAdapter(Attempt))

    @contextmanager
    def held(self, subject: Subject) -> Iterator[dict[Order, Attempt]]:
        """Lock it, and yield the attempts so far. They serve any question about this subject."""
        with locked(self.path, "an audit"):
            if (self.path / "audit.json").exists():
                self._check(self._read("audit.json", Subject), subject)
            elif found := [name for name in _NOT_OURS if (self.path / name).exists()]:
                raise InputError(
                    f"{self.path} has {found[0]} but no audit.json: give another --out"
                )
            attempts = {attempt.order: attempt for attempt in self.attempts.read()}
            self.attempts.drop_unfinished_line()
            self._write("audit.json", {"format": FORMAT, **asdict(subject)})
            for name in _RESULTS:  # they may answer another question
                (self.path / name).unlink(missing_ok=True)
            yield attempts

    def write_result(self, audit: Audit) -> None:
        self._write("result.json", audit.to_json())

    def read_result(self) -> Audit:
        if not (self.path / "result.json").exists():
            raise InputError(f"the audit in {self.path} is unfinished: run its command again")
        return self._read("result.json", Audit)

    def _check(self, stored: Subject, asked: Subject) -> None:
        for name, change in _CHANGES.items():
            if getattr(stored, name) != getattr(asked, name) and self.attempts.read():
                raise InputError(f"{self.path} holds an audit {change}: give another --out")

    def _write(self, name: str, record: object) -> None:
        write_atomically(self.path / name, json.dumps(record, indent=1) + "\n")

    def _read(self, name: str, kind: type[T]) -> T:
        path = self.path / name
        try:
            data = json.loads(read_text(path))
            if data["format"] != FORMAT:
                raise InputError(f"{path} has format {data['format']}; this release reads {FORMAT}")
            return TypeAdapter(kind).validate_python(data)
        except (ValidationError, json.JSONDecodeError, RecursionError, KeyError, TypeError):
            raise InputError(f"{path} is damaged: give another --out") from None
