"""From each query's part of a reply to its numbers."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from attention_core.data.answers import Answers
from attention_core.data.queries import offsets_of
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats, Integers, Numbers
from extractor.endpoints.http.faults import Garbled, NotNumbers, WrongShape
from extractor.endpoints.http.protocols import labels
from extractor.endpoints.http.protocols.signature import Tensors

BEST_ONLY = "only the best label and its score, but the server must score every label"


@dataclass(frozen=True)
class Reader:
    given: Tensors
    labels: list[str]  # the run's

    def from_rows(self, rows: list[Any], count: int) -> Answers:
        if len(rows) != count:
            raise Garbled(f"{len(rows)} outputs for {count} queries")
        sizes = np.ones(count, dtype=np.int64)
        if not set(map(type, rows)) <= {str, labels.Numeral}:
            entries = list(map(self._entries, rows))
            sizes, rows = np.array(list(map(len, entries))), list(chain.from_iterable(entries))
        chosen, offsets = self._chosen_entries(sizes)
        texts = [_as_text(rows[n]) for n in chosen.tolist()]
        try:
            numbers = Numbers.parse(
                texts, lambda n: f"output {offsets.searchsorted(n, 'right') - 1}"
            )
        except InputError as error:
            if all(map(labels.is_class_name, texts)):
                raise WrongShape(
                    f"a class as text, {excerpt(texts[0])}; the server must give its number, or a "
                    "score for every label"
                ) from None
            nested = any(isinstance(text, dict | list) for text in texts)
            raise (WrongShape if nested else NotNumbers)(str(error)) from None
        return Answers(numbers, offsets)

    def from_doubles(self, values: Floats, sizes: Integers) -> Answers:
        chosen, offsets = self._chosen_entries(sizes)
        try:
            return Answers(Numbers.of(values[chosen]), offsets)
        except InputError:
            raise NotNumbers("an output is NaN, infinite or huge") from None

    def named(self, outputs: dict[str, Any]) -> Any:
        """Pick the output that `--output-name` names, or the only one."""
        name = self.given.output_name
        if name is None and len(outputs) == 1:
            return next(iter(outputs.values()))
        if name not in outputs:
            names = excerpt(list(outputs), 100)
            raise WrongShape(f"outputs named {names}; choose one with --output-name")
        return outputs[name]

    def _entries(self, row: Any) -> list[Any]:
        if isinstance(row, dict) and self.given.output_name:
            row = self.named(row)
        elif labels.is_best_only(row):
            raise WrongShape(f"{BEST_ONLY}; if these are outputs, choose one with --output-name")
        scores = labels.scores_in(row, self.labels)
        if scores is None and isinstance(row, dict) and not self.given.output_name:
            scores = labels.scores_in(row := self.named(row), self.labels)
        return flattened(row) if scores is None else labels.in_order(scores, self.labels)

    def _chosen_entries(self, sizes: Integers) -> tuple[Integers, Integers]:
        """Which of all the numbers count, given `--output-index`, and their offsets by answer."""
        offsets, index, fewest = offsets_of(sizes), self.given.output_index, sizes.min()
        if fewest < 1:
            raise WrongShape("an output with no numbers")
        if index is None:
            return np.arange(offsets[-1]), offsets
        if not -fewest <= index < fewest:
            raise WrongShape(f"{fewest} numbers per query, so no --output-index {index}")
        return index + (offsets[1:] if index < 0 else offsets[:-1]), np.arange(len(offsets))


def _as_text(entry: Any) -> Any:
    if isinstance(entry, str):
        return str(entry)
    return repr(+entry) if isinstance(entry, int | float) else entry  # +True is 1


def flattened(nested: Any) -> list[Any]:
    entries = [nested]
    while entries and all(isinstance(entry, list) for entry in entries):
        entries = [item for entry in entries for item in entry]
    return entries
