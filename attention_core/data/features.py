"""From a table's cells to numbers: which columns are features, and what fills an empty cell."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from datetime import date, time, timedelta
from numbers import Number
from typing import Any

import numpy as np

from attention_core.data.columns import LARGEST_INPUT, Column
from attention_core.data.table_files import MOST_CATEGORIES, Table
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats

_DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Z][a-z]{2})[-/. ]\d{2,4})([ T].*)?"
)
_NAME_OF_AN_ID = re.compile(r"(?i:(.*[ _.-])?id|index|row|unnamed: \d+)|.*[a-z]I[Dd]")
_FEWEST_TO_TELL = 20  # rows; in fewer, any text may be different in each


def features_of(table: Table, ignored: Collection[str]) -> tuple[list[Column], list[str]]:
    """Describe the columns that can be features, and give notes on the others."""
    columns, left_out = [], []
    for name in (name for name in table.names if name not in ignored):
        present = [cell for cell in table.column(name) if cell is not None]
        if why := _why_no_feature(name, present):
            left_out += [f"{excerpt(name)} ({why})"] if present or "Unnamed" not in name else []
        else:
            columns.append(
                described(name, present, all_texts(table, name, present), table.orders.get(name))
            )
    notes = [f"Left out of the table: {', '.join(left_out)}."] if left_out else []
    if not columns:
        raise InputError(" ".join(["none of its columns can be a feature.", *notes]))
    return columns, notes + near_twins(columns)


def described(
    name: str,
    present: Sequence[Any],
    more: Collection[str] = (),
    order: Sequence[Any] | None = None,
) -> Column:
    """Without an `order`, categories are sorted, as scikit-learn and pandas sort them."""
    if _are_numbers(present):
        return Column.of_numbers(name, _finite(name, present))
    if all(isinstance(cell, bool) for cell in present):
        usual = 2 * sum(present) > len(present)
        return Column(name, "categorical", float(usual), categories=(False, True))
    texts, counts = np.unique(list(map(_text, present)), return_counts=True)
    categories = tuple(map(_text, order) if order else sorted({*texts.tolist(), *more}))
    usual_code = categories.index(texts[counts.argmax()])
    return Column(name, "categorical", float(usual_code), categories=categories)


def numbers_of(table: Table, columns: Sequence[Column]) -> tuple[Floats, list[str]]:
    """Return a number for each row and column, and a note on any that were filled in."""
    numbers = np.column_stack([coded(table.column(table.named(str(c.name))), c) for c in columns])
    gaps = np.isnan(numbers)
    counts = [f"{n:,} in {excerpt(c.name)}" for c, n in zip(columns, gaps.sum(0), strict=True) if n]
    note = (
        "Empty cells and unknown categories got their column's median or commonest value: "
        f"{', '.join(counts[:8])}{', and more' * (len(counts) > 8)}."
    )
    return np.where(gaps, [column.usual for column in columns], numbers), [note] if counts else []


def coded(cells: Sequence[Any], column: Column) -> Floats:
    """Return NaN for an empty cell, and for a category that the column does not have."""
    if column.categories:
        codes = {str(category): code for code, category in enumerate(column.categories)}
        codes |= {"0": 0, "1": 1} if column.categories == (False, True) else {}
        texts = map(_text, cells)
        return np.array([codes.get(text, np.nan) for text in texts], dtype=np.float64)
    for cell in cells:
        if not (cell is None or isinstance(cell, Number)):
            raise InputError(f"the column {excerpt(column.name)} needs numbers: {excerpt(cell)}")
    return _finite(str(column.name), cells)


def near_twins(columns: Sequence[Column]) -> list[str]:
    """Warn of categories that may be one, typed in two ways. Each shifts the codes after it."""
    notes = []
    for column in columns:
        first: dict[str, str] = {}
        for text in map(str, column.categories):
            plain = unicodedata.normalize("NFKC", text).casefold().strip(".")
            if (twin := first.setdefault(plain, text)) != text:
                pair = f"{excerpt(twin)} and {excerpt(text)}"
                notes.append(f"In the column {excerpt(column.name)}, {pair} count as different.")
    return notes[:3]


def _why_no_feature(name: str, present: Sequence[Any]) -> str | None:
    if not present:
        return "empty"
    if isinstance(present[0], date | time | timedelta):
        return "dates"
    if not isinstance(present[0], Number | str):
        return "neither numbers nor text"
    different = set(present)
    if _are_numbers(present):
        is_whole = all(float(cell).is_integer() for cell in different)
        is_id = _NAME_OF_AN_ID.fullmatch(name) and is_whole and 2 * len(different) > len(present)
        return "an id" if is_id else None
    if all(_DATE.fullmatch(str(cell)) for cell in different):
        return "dates"
    if len(different) > min(MOST_CATEGORIES, max(_FEWEST_TO_TELL, len(present) / 2)):
        return f"{len(different):,} different texts, such as {excerpt(present[0], 20)}"
    return None


def all_texts(table: Table, name: str, present: Sequence[Any]) -> set[str]:
    """Return the categories in the rows that a sample has left out, since they shift the codes."""
    if len(table.kept) == table.count or not isinstance(present[0], str):
        return set()
    return {cell for cell in table.whole_column(name) if isinstance(cell, str)}


def _text(cell: Any) -> str:
    """In another file, a column of 1, 2 and 3+ may have only numbers."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)


def _are_numbers(cells: Sequence[Any]) -> bool:
    kinds = set(map(type, cells))
    return bool not in kinds and all(issubclass(kind, Number) for kind in kinds)


def _finite(name: str, cells: Sequence[Any]) -> Floats:
    try:
        numbers = np.array(cells, dtype=np.float64)
    except (TypeError, OverflowError):
        raise InputError(f"the column {excerpt(name)} has numbers that are not real") from None
    for value in numbers[np.abs(numbers) >= LARGEST_INPUT][:1]:
        raise InputError(f"the column {excerpt(name)} has {value:g}, which is too large")
    return numbers
