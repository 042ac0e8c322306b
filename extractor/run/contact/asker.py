"""Asking in order to see what happens. A refusal is an answer here."""

import numpy as np

from attacks.conversation import Target
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Floats, Numbers
from extractor.endpoints.interface import Manner, NotTaken
from extractor.run.collector import Collector
from extractor.run.progress import Progress

START = (0.0, 0.25)  # entries that suit pixels, standardised features and most norm caps


class Asker:
    def __init__(self, target: Target, collector: Collector, progress: Progress) -> None:
        self.target = target
        self.rng = target.random("first contact")
        self.remarks: list[str] = []
        self._collector, self._progress = collector, progress
        self._last_taken: Floats | None = None

    def tell(self, remark: str) -> None:
        """At once, and again with the result."""
        self.remarks.append(remark)
        self._progress.note(remark)

    def ask(self, sequences: list[Floats], batch_size: int, in_flight: int | None = 1) -> Numbers:
        queries = Queries.of(map(self.target.admissible, sequences))
        manner = Manner(batch_size, in_flight, trying=True)
        return self._collector.ask_unstored(queries, manner).numbers

    def refusal_of(self, sequence: Floats) -> NotTaken | None:
        refusal = self._try(sequence)
        if refusal and not refusal.plain and self._last_taken is not None:
            # An ordinary query waits out an outage, which must not be kept as a limit.
            known = Queries.of([self.target.admissible(self._last_taken)])
            self._collector.ask_unstored(known, Manner(1, 1))
            refusal = self._try(sequence)
        return refusal

    def _try(self, sequence: Floats) -> NotTaken | None:
        try:
            self.ask([sequence], 1)
        except NotTaken as refusal:
            return refusal
        self._last_taken = sequence
        return None

    def tokens(self, length: int, within: tuple[float, float]) -> Floats:
        """Random entries, within the endpoint's own range if that is known to lie elsewhere."""
        known = self.target.input_range or within
        low, high = max(within[0], known[0]), min(within[1], known[1])
        low, high = (low, high) if low < high else known
        shares = self.rng.integers(1, 64, (length, self.target.dim)) / 64
        return np.asarray(low + shares * (high - low))
