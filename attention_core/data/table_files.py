"""A table's cells, from CSV as spreadsheets save it, from Parquet, or from a DataFrame."""

import csv
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from pathlib import Path
from statistics import median_low
from typing import Any

from attention_core.errors import InputError, excerpt
from attention_core.io.files import check_size, read_text
from attention_core.numbers.decimals import Integers

Sampler = Callable[[int, int], Integers]  # the inputs to keep, of so many with so many numbers each

CSV_SUFFIXES, PARQUET_SUFFIXES = (".csv", ".tsv", ".tab"), (".parquet", ".pq")
MOST_CATEGORIES = 256
_LARGEST_CSV, _LARGEST_PARQUET = 64 * 2**20, 128 * 2**20
_DELIMITERS = ";\t|,"  # in this order, since a decimal comma is in every row too
_QUOTED = re.compile('"[^"]*"|["\']')
_TOP = 60  # the header is among so many rows
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "null", "NULL"}
_NO_NUMBER = {"?", "-", "–", "—", ".", "None", "na"}  # among text, these may be categories
_FEW_TEXTS = 16  # such as 1, 2 and 3+
_NUMBERS = {
    mark: re.compile(
        rf"[+−-]?(?=\{mark}?[0-9])([0-9]*|[1-9][0-9]{{0,2}}([{others}'’ \u202f][0-9]{{3}})+)"
        rf"(\{mark}[0-9]*)?([eE][+-]?[0-9]{{1,3}})?"
    )
    for mark, others in (".,", ",.")
}


@dataclass(frozen=True)
class Table:
    """Some of a table's rows, by column. A cell is a number, a bool, text, a date or None."""

    names: list[str]
    column: Callable[[str], list[Any]]  # read on demand, so that an unused one cannot be at fault
    kept: Integers  # the positions of those rows,
    count: int  # among so many
    whole_column: Callable[[str], Iterable[Any]]  # a sample may miss a rare category
    notes: tuple[str, ...] = ()
    orders: Mapping[str, list[Any]] = field(default_factory=dict)  # of categories, where stated

    def named(self, name: str) -> str:
        """Find a column's name, which another file or a flag may write in another case."""
        alike = [own for own in self.names if own.casefold() == name.strip().casefold()]
        if name not in self.names and len(alike) != 1:
            known = excerpt(self.names, 200)
            raise InputError(f"it has no column {excerpt(name)}; its columns are {known}")
        return name if name in self.names else alike[0]


def from_frame(frame: Any, sample: Sampler) -> Table:
    names, kept = _named(map(str, frame.columns)), _sampled(sample, *frame.shape)

    def column(name: str, rows: Any = slice(None)) -> list[Any]:
        values = frame.iloc[rows, names.index(name)]
        return [None if gap else x for x, gap in zip(values.tolist(), values.isna(), strict=True)]

    kinds = zip(names, frame.dtypes, strict=True)
    orders = {name: kind.categories.tolist() for name, kind in kinds if str(kind) == "category"}
    return Table(names, lambda name: column(name, kept), kept, len(frame), column, (), orders)


def from_parquet(path: Path, sample: Sampler) -> Table:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs the extra `tables`: run pip install '.[tables]'") from None
    try:
        file = pyarrow.parquet.ParquetFile(path)
        # Its columns are packed, and take about 8 bytes a cell once they are read.
        size = 8 * file.metadata.num_rows * file.metadata.num_columns
        check_size(max(size, path.stat().st_size), _LARGEST_PARQUET, "a Parquet file, unpacked,")
        table = file.read()
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"it is damaged, or is not Parquet ({error})") from None
    labels = (table.schema.pandas_metadata or {}).get("index_columns", ())  # of pandas's rows
    table = table.rename_columns(_named(table.column_names))
    kept = _sampled(sample, *table.shape)
    names = [name for name in table.column_names if name not in labels]
    coded = (name for name in names if pyarrow.types.is_dictionary(table[name].type))
    orders = {name: table[name].combine_chunks().dictionary.to_pylist() for name in coded}

    def column(name: str) -> list[Any]:
        return [None if x != x else x for x in table[name].take(kept).to_pylist()]

    return Table(
        names, column, kept, len(table), lambda name: table[name].unique().to_pylist(), (), orders
    )


def from_csv(path: Path, sample: Sampler) -> Table:
    check_size(path.stat().st_size, _LARGEST_CSV, "a CSV file")
    text = unicodedata.normalize("NFC", read_text(path)).replace("\xa0", " ")
    delimiter = _delimiter(text)
    top = list(islice(_rows(text, delimiter), _TOP))
    if not top:
        raise InputError("it has no rows")
    # A title fills fewer cells than a row does. The first column may have no name.
    filled = [1 + sum(map(bool, cells[1:])) for _, cells in top]
    start, header = next(r for r, n in zip(top, filled, strict=True) if n >= median_low(filled))
    width, has_header = len(header), _is_header(header, [r for n, r in top if n > start])
    # Below the last row there may be remarks, which are text in the first column alone.
    ends = (n for n, r in _rows(text, delimiter) if width < 3 or any(r[1:]) or _is_number(r[0]))
    end = max(ends, default=start)
    names = _named(header if has_header else map(str, range(width)))

    def body() -> Iterator[tuple[int, list[str]]]:
        for line, cells in _rows(text, delimiter):
            if start <= line <= end and not (has_header and cells == header):
                if any(cells[width:]):
                    raise InputError(f"line {line} has more than the {width} cells of line {start}")
                yield line, cells[:width] + [""] * (width - len(cells))

    count = sum(1 for _ in body())
    if not count:
        raise InputError("it has a header, but no rows")
    kept = _sampled(sample, count, width)
    found: dict[int, Any] = dict.fromkeys(kept.tolist())
    found.update((n, row) for n, row in enumerate(body()) if n in found)
    lines, rows = zip(*found.values(), strict=True)
    mark, doubt = _decimal_mark({cell for row in rows[:2000] for cell in row}, delimiter)
    texts = dict(zip(names, zip(*rows, strict=True), strict=True))

    @cache
    def all_texts() -> dict[str, set[str]]:
        seen: dict[str, set[str]] = {name: set() for name in names}
        for _, row in body():
            for known, cell in zip(seen.values(), row, strict=True):
                if len(known) <= MOST_CATEGORIES and cell not in _MISSING:
                    known.add(cell)
        return seen

    notes = doubt + ("Its first row was read as an input, not as a header.",) * (not has_header)
    first_rows = _QUOTED.sub("x", "".join(islice(_lines(text), start, start + _TOP)))
    if re.search(rf"{re.escape(delimiter)} +[^\W\d]", first_rows):
        notes += ("Spaces around text were removed. If the model needs them, pass a DataFrame.",)
    return Table(
        names,
        lambda name: _typed(name, texts[name], lines, mark),
        kept,
        count,
        lambda name: all_texts()[name],
        notes,
    )


def _sampled(sample: Sampler, rows: int, columns: int) -> Integers:
    return sample(rows, 4 * columns)  # a cell takes the memory of several numbers


def _delimiter(text: str) -> str:
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    lines = [line for line in islice(_lines(text), _TOP) if line.strip()]
    middle = lines[len(lines) // 2 :][:10]  # below any title
    try:  # a quoted cell may hold anything
        return sniffer.sniff(_QUOTED.sub("x", "".join(middle)), _DELIMITERS).delimiter
    except csv.Error:
        return max(_DELIMITERS, key="".join(middle).count)


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in re.finditer(".*\n|.+", text))


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the rows that are not empty, with the numbers of their lines."""
    reader = csv.reader(_lines(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := list(map(str.strip, row))):
                yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"line {reader.line_num}: {error}") from None


def _is_header(cells: list[str], below: list[list[str]]) -> bool:
    """A header has text that its column has nowhere else, or 0, 1, 2 as pandas writes them."""
    numbers = list(filter(_is_number, cells))
    seen = {place for row in below if row != cells for place in enumerate(row)}
    names = [x for n, x in enumerate(cells) if x and not _is_number(x) and (n, x) not in seen]
    return bool(names) or numbers == list(map(str, range(max(2, len(numbers)))))


def _is_number(text: str) -> bool:
    return any(form.fullmatch(text) for form in _NUMBERS.values())


def _named(header: Iterable[str]) -> list[str]:
    names = [name.strip() or f"Unnamed: {n}" for n, name in enumerate(header)]
    if len(set(names)) < len(names):
        twice = next(name for name in names if names.count(name) > 1)
        raise InputError(f"two columns are named {excerpt(twice)}")
    return names


def _decimal_mark(texts: set[str], delimiter: str) -> tuple[str, tuple[str, ...]]:
    """Take the mark under which more cells are numbers. If that cannot tell, give a note."""
    marked = sorted(text for text in texts if "." in text or "," in text)
    by_point, by_comma = (list(filter(form.fullmatch, marked)) for form in _NUMBERS.values())
    if by_point != by_comma or not by_point:
        return max((len(by_point), "."), (len(by_comma), ","))[1], ()
    mark = "," if delimiter == ";" and "," in "".join(by_comma) else "."
    return mark, (f"{by_point[0]} was read as {_number(by_point[0], mark):g}.",)


def _number(text: str, mark: str) -> float | None:
    if not _NUMBERS[mark].fullmatch(text):
        return None
    return float(re.sub(rf"[^0-9eE+\{mark}-]", "", text.replace("−", "-")).replace(",", "."))


def _typed(name: str, texts: tuple[str, ...], lines: tuple[int, ...], mark: str) -> list[Any]:
    present, number = set(texts) - _MISSING, cache(lambda text: _number(text, mark))
    if {text.lower() for text in present} <= {"true", "false"}:
        return [text.lower() == "true" if text in present else None for text in texts]
    words = {text for text in present - _NO_NUMBER if number(text) is None}
    # A zero in front makes a code, such as a postal one.
    is_code = len(present) <= MOST_CATEGORIES and any(
        re.fullmatch("0[0-9]{2,}", x) for x in present
    )
    if not (words or is_code):
        return list(map(number, texts))
    if words and len(present) > _FEW_TEXTS and 2 * len(words) < len(present):
        line, word = min(pair for pair in zip(lines, texts, strict=True) if pair[1] in words)
        raise InputError(
            f"the column {excerpt(name)} has numbers, but {excerpt(word)} on line {line}: "
            "correct that, or leave the column out with --ignore-columns"
        )
    return [text if text in present else None for text in texts]
