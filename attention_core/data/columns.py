"""A table's columns: what kind each is, and which values a valid row may have in it.

In a token, a number takes one entry, and a category takes one entry for each of its choices.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np

from attention_core.numbers.decimals import Floats

LARGEST_INPUT = 1e100  # a product of three such numbers still fits a double
_FEW_VALUES = 16  # a column with no more may be a code or a grade, and have nothing in between,
_REPEATS = 4  # if it shows each about so often


@dataclass(frozen=True)
class Column:
    """A category is written as its place in `categories`, its code, wherever numbers are needed."""

    name: str | None  # an array's columns have none
    kind: Literal["real", "whole", "categorical"] = "real"
    usual: float = 0.0  # the median or the commonest code, which fills an empty cell
    bounds: tuple[float, float] | None = None
    values: tuple[float, ...] = ()  # all that it may have, if they are few
    categories: tuple[bool | str, ...] = ()

    @classmethod
    def of_numbers(cls, name: str | None, numbers: Floats) -> Self:
        seen = np.unique(numbers)
        is_whole = bool((seen == np.rint(seen)).all() and np.abs(seen).max() < 2**53)
        are_few = len(seen) <= min(_FEW_VALUES, len(numbers) / _REPEATS)
        return cls(
            name,
            "whole" if is_whole else "real",
            float(np.quantile(numbers, 0.5, method="lower")),
            (float(seen[0]), float(seen[-1])),
            tuple(seen.tolist()) if are_few else (),
        )

    @property
    def width(self) -> int:
        return len(self.categories) or 1

    @property
    def is_discrete(self) -> bool:
        return self.kind != "real" or bool(self.values)

    def nearest(self, numbers: Floats) -> Floats:
        """Move each number to the nearest that this column may have."""
        if self.values:
            values = np.array(self.values)
            return values[np.searchsorted((values[1:] + values[:-1]) / 2, numbers)]
        numbers = np.rint(numbers) + 0.0 if self.kind == "whole" else numbers
        return numbers.clip(*self.bounds) if self.bounds else numbers

    def cells(self, numbers: Floats) -> Sequence[Any]:
        """Write numbers as Python's floats, whole numbers or categories."""
        plain: list[Any] = (numbers if self.kind == "real" else numbers.astype(np.int64)).tolist()
        return [self.categories[code] for code in plain] if self.categories else plain
