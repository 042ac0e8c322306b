"""Turns rounds into replies: from the store where it can, from the endpoint where it must.

Queries are counted before they are sent, and the count is stored, so no crash or retry can take
a run past its budget.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import NoMoreQueries, Round
from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries
from attention_core.data.space import SEQUENCES, InputSpace
from attention_core.numbers.decimals import Integers
from extractor.endpoints.interface import Account, Endpoint, Manner
from extractor.errors import Stopped
from extractor.run.progress import Progress
from extractor.run.store import Store

_SMALLEST_USEFUL_ROUND = 8


class Collector:
    """Without an endpoint it is offline; without a store it remembers nothing."""

    def __init__(
        self,
        endpoint: Endpoint | None,
        store: Store | None,
        progress: Progress,
        max_queries: int | None = None,
        quota: int | None = None,
        arrays: bool = False,
        space: InputSpace = SEQUENCES,
    ) -> None:
        self._endpoint = endpoint
        self._store = store
        self._arrays, self._space = arrays, space
        self._progress = progress
        self._max_queries = math.inf if max_queries is None else max_queries
        self._quota = math.inf if quota is None else quota
        self.sent = int(store.fact("queries_sent") or 0) if store else 0
        self.used: dict[str, int] = {}  # answers handed out, by round
        self._manner = Manner(**store.fact("manner") or {}) if store else Manner()
        self.labels: list[str] = list(store.fact("labels") or ()) if store else []
        self.found: dict[str, Any] = dict(store.fact("found") or {}) if store else {}
        self._stored_labels, self._is_found = len(self.labels), bool(self.found)

    @property
    def is_online(self) -> bool:
        return self._endpoint is not None

    def meets_a_stranger(self, info: EndpointInfo) -> bool:
        return self._endpoint is not None and self._endpoint.is_a_stranger(info)

    def adopt(self, manner: Manner) -> None:
        """Ask in this manner from now on, also after resuming."""
        self._manner = manner
        if self._store:
            self._store.remember("manner", asdict(manner))

    @property
    def room(self) -> float:
        """How many more queries may be sent."""
        return max(0, min(self._max_queries - self.sent, self._quota))

    def shortage(self, missing: int | None = None) -> Stopped:
        """Why no more can be asked."""
        left = "" if missing is None else f" with {missing:,} queries of this round still to ask"
        if self._endpoint is None and self.room >= _SMALLEST_USEFUL_ROUND:
            return Stopped(
                f"the stored answers end{left}",
                "`extractor collect` on this run",
                CauseCode.ANSWERS_MISSING,
            )
        if self._quota < self._max_queries - self.sent:
            return Stopped(
                f"the endpoint's quota ran out{left}",
                "resuming once it is raised",
                CauseCode.QUOTA_SPENT,
            )
        return Stopped(
            f"the budget of {self._max_queries:,} queries ran out{left}",
            "the same command with a larger --max-queries, which resumes",
            CauseCode.BUDGET_SPENT,
        )

    def prepare(self, proposed: Round, reserve: int = 0) -> Round:
        """The stored round of that name, or else the proposed one, which is then stored."""
        stored = self._store.round(proposed.name) if self._store else None
        if stored:
            return Round(proposed.name, *stored, final=proposed.final)
        queries = proposed.queries
        if proposed.optional:
            room = self.room - reserve if self._endpoint else 0
            if room < min(len(queries), _SMALLEST_USEFUL_ROUND):
                raise NoMoreQueries
            if room < len(queries):
                queries = queries.take(np.arange(int(room)))
        if self._endpoint is None:
            raise self.shortage(len(queries))
        if self._store:
            self._store.add_round(proposed.name, queries, proposed.notes)
        return Round(proposed.name, queries, proposed.notes, final=proposed.final)

    def answers(self, prepared: Round, *, trying: bool = False) -> Answers:
        """All answers to a prepared round, asking only for those that are missing.

        With `trying`, an endpoint that refuses the queries raises `NotTaken`.
        """
        name, size = prepared.name, len(prepared.queries)
        parts: list[tuple[Integers, Answers]] = []
        missing = np.arange(size)
        if self._store:
            known, texts = self._store.answers(name)
            parts.append((known, Answers.from_texts(texts)))
            missing = np.setdiff1d(missing, known, assume_unique=True)
        self.used[name] = size - len(missing)
        wanted = missing[: int(min(len(missing), self.room))] if self._endpoint else missing[:0]

        def keep(positions: Integers, answers: Answers) -> None:
            if self._store:
                self._store.add_answers(name, wanted[positions], answers.texts())
            parts.append((wanted[positions], answers))
            self.used[name] += len(positions)
            self._progress.update(f"sending queries/{name}", self.used[name], size)

        if len(wanted):
            self._progress.update(f"sending queries/{name}", self.used[name], size)
            whole = len(wanted) == size
            manner = replace(self._manner, trying=trying)
            self._send(prepared.queries if whole else prepared.queries.take(wanted), keep, manner)
        if self.used[name] < size:
            raise self.shortage(size - self.used[name])
        return Answers.in_order(parts)

    def ask_unstored(self, queries: Queries, manner: Manner | None = None) -> Answers:
        """Ask within the budget, and keep nothing."""
        if len(queries) > self.room:
            raise self.shortage()
        parts: list[tuple[Integers, Answers]] = []
        self._send(queries, lambda positions, answers: parts.append((positions, answers)), manner)
        return Answers.in_order(parts)

    def _send(
        self,
        queries: Queries,
        keep: Callable[[Integers, Answers], None],
        manner: Manner | None = None,
    ) -> None:
        def kept(positions: Integers, answers: Answers) -> None:
            self._keep_reading()
            self._quota -= len(positions)
            keep(positions, answers)

        assert self._endpoint is not None
        manner = manner or self._manner
        account = Account(
            self._spend, kept, self._arrays, manner, self._space, self.labels, self.found
        )
        self._endpoint.ask(queries, account)

    def _keep_reading(self) -> None:
        """Store how replies are read, since a resumed run must read them in the same way."""
        if self._store and len(self.labels) > self._stored_labels:
            self._store.remember("labels", self.labels)
            self._stored_labels = len(self.labels)
        if self.found and not self._is_found:
            self._is_found = True
            if note := self.found.get("note"):
                self._progress.note(note)
            if self._store:
                self._store.remember("found", self.found)

    def _spend(self, count: int) -> None:
        if self.sent + count > self._max_queries:
            raise self.shortage()
        if self._store:
            self._store.remember("queries_sent", self.sent + count)
        self.sent += count
