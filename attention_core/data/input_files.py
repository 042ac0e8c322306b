"""A user's own inputs, from a table or an array, as tokens and the space that they lie in."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from attention_core.data import array_files, features, table_files
from attention_core.data.columns import LARGEST_INPUT
from attention_core.data.queries import Queries
from attention_core.data.space import ANY, DIM, SEQUENCES, InputSpace, Shape, spelled
from attention_core.data.table_files import Sampler, Table
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats, Integers, Numbers

_NAMES_OF_TARGETS = ("targets", "target", "labels", "label", "y", "y_test", "y_train")


@dataclass(frozen=True)
class Hints:
    """What is known of the inputs before they are read."""

    shape: Shape | None = None  # of one, as the model takes it
    dim: int | None = None
    sequences: bool = False  # the model takes sequences, so a 2-D array is a single one
    ignored: Sequence[str] | str = ()  # columns
    space: InputSpace | None = None  # of other inputs, which these must be like


@dataclass(frozen=True)
class Inputs:
    queries: Queries
    space: InputSpace = SEQUENCES
    targets: Floats | None = None
    notes: tuple[str, ...] = ()  # on whatever had to be assumed


def _everything(count: int, size: int) -> Integers:
    return np.arange(count)


def read_inputs(
    source: Any,
    hints: Hints | None = None,
    targets: Any = None,
    sample: Sampler = _everything,
    what: str = "inputs",
) -> Inputs:
    """Read a file, a DataFrame, an array or a list. `targets` may also name a table's columns."""
    hints, named = hints or Hints(), list[str]()
    with _errors_in(source, what):
        data = _opened(source, sample)
        if isinstance(data, Queries):
            inputs, kept, count = Inputs(data, hints.space or SEQUENCES), None, len(data)
        elif isinstance(data, Table):
            named = _target_columns(data, targets)
            inputs, kept, count = _of_table(data, hints, named), data.kept, data.count
        elif hints.ignored:
            raise InputError("--ignore-columns needs a table")
        else:
            inputs, kept, count = _of_array(data, hints, sample)
        if named:
            y, twins = _targets_in(data, named)
            return _with_targets(replace(inputs, notes=(*inputs.notes, *twins)), y)
    if targets is None:
        return inputs
    if len(y := read_targets(targets)) != count:
        raise InputError(f"there are {count:,} inputs, but {len(y):,} targets")
    return _with_targets(inputs, y if kept is None else y[kept])


def read_targets(source: Any) -> Floats:
    """Read a row of numbers for each input. A class that is text gets its place in sorted order."""
    with _errors_in(source, "targets"):
        data = _opened(source, _everything)
        if isinstance(data, Table | Mapping):
            names = data.names if isinstance(data, Table) else list(data)
            usual = [name for name in names if str(name).lower() in _NAMES_OF_TARGETS]
            if isinstance(data, Table):
                columns = features.features_of(data, ())[0]
                return _targets_in(data, usual or [str(column.name) for column in columns])[0]
            if len(usual or names) != 1:
                raise InputError(
                    f"it is not clear which of {excerpt(names, 100)} holds the targets: "
                    "name it 'targets'"
                )
            data = data[(usual or names)[0]]
        cells = data.tolist() if hasattr(data, "tolist") else data
        try:
            rows = np.array(cells, dtype=np.float64).reshape(len(cells), -1)
        except (TypeError, ValueError, OverflowError):
            if not (isinstance(cells, list) and set(map(type, cells)) == {str}):
                raise InputError(
                    "expected a class, a number or an array of numbers for each input"
                ) from None
            rows = features.coded(cells, features.described("", cells))[:, None]
        for row, _ in np.argwhere(~(np.abs(rows) < LARGEST_INPUT))[:1]:
            raise InputError(f"target {row} is missing, or is not a finite number")
        return rows


@contextmanager
def _errors_in(source: Any, what: str) -> Iterator[None]:
    place = str(source) if isinstance(source, str | Path) else what
    try:
        yield
    except InputError as error:
        is_named = str(error).startswith((f"{place} is", f"cannot read {place}:"))
        raise InputError(str(error) if is_named else f"{place}: {error}") from None


def _opened(source: Any, sample: Sampler) -> Any:
    if hasattr(source, "columns") and hasattr(source, "iloc"):
        return table_files.from_frame(source, sample)
    if hasattr(source, "iloc"):  # a Series
        return source.tolist()
    if hasattr(source, "toarray"):
        raise InputError("it is sparse: give a sample of its rows, after .toarray()")
    if not isinstance(source, str | Path):
        return source
    path = Path(source).expanduser()
    if path.is_file() and path.suffix.lower() in table_files.CSV_SUFFIXES:
        return table_files.from_csv(path, sample)
    if path.is_file() and path.suffix.lower() in table_files.PARQUET_SUFFIXES:
        return table_files.from_parquet(path, sample)
    return array_files.from_file(path)


def _target_columns(table: Table, targets: Any) -> list[str]:
    if isinstance(targets, list | tuple) and len(targets) < table.count:
        return _listed(targets, table) if {*map(str, targets)} <= {*table.names} else []
    if not isinstance(targets, str | Path):
        return []
    is_file = Path(targets).expanduser().is_file() and str(targets) not in table.names
    return [] if is_file else _listed(str(targets), table)


def _listed(given: Sequence[str] | str, table: Table) -> list[str]:
    """Split at commas, except in a name that has one."""
    texts = [given] if isinstance(given, str) else map(str, given)
    parts = ([text] if text in table.names else text.split(",") for text in texts)
    return [table.named(name) for names in parts for name in names]


def _targets_in(table: Table, names: list[str]) -> tuple[Floats, list[str]]:
    columns, numbers = [], []
    for name in names:
        cells = table.column(name)
        if not (present := [cell for cell in cells if cell is not None]):
            raise InputError(f"the column {excerpt(name)} is empty")
        columns.append(features.described(name, present, features.all_texts(table, name, present)))
        numbers.append(features.coded(cells, columns[-1]))
    return np.column_stack(numbers), features.near_twins(columns)


def _with_targets(inputs: Inputs, targets: Floats) -> Inputs:
    known = np.flatnonzero(~np.isnan(targets).any(axis=1))
    if len(known) == len(targets):
        return replace(inputs, targets=targets)
    note = f"Rows without a target were left out: {len(targets) - len(known):,}."
    return Inputs(inputs.queries.take(known), inputs.space, targets[known], (*inputs.notes, note))


def _of_table(table: Table, hints: Hints, targets: list[str]) -> Inputs:
    if (known := hints.space) and known.names:
        numbers, notes = features.numbers_of(table, known.columns)
        return Inputs(_queries(known.of_columns(numbers)), known, None, (*table.notes, *notes))
    columns, left_out = features.features_of(table, [*_listed(hints.ignored, table), *targets])
    numbers, filled = features.numbers_of(table, columns)
    notes = [*table.notes, *left_out, *filled]
    space = InputSpace((len(columns),), sum(column.width for column in columns), False, (*columns,))
    if space.has_categories:
        space = space.shaped(hints.shape) if hints.shape else space
        return Inputs(_queries(space.tokens(numbers)), space, None, tuple(notes))
    found = _of_array(numbers, hints, _everything)[0]
    if len(found.queries) < len(numbers):  # it is one sequence
        return replace(found, notes=(*notes, *found.notes))
    order = found.space.tokens(np.arange(len(columns))[None]).ravel()
    space = replace(found.space, columns=tuple(columns[n] for n in order))
    return Inputs(found.queries, known or space, None, tuple(notes))


def _of_array(data: Any, hints: Hints, sample: Sampler) -> tuple[Inputs, Integers, int]:
    """Return the inputs, their positions among all, and the count of all."""
    data = array_files.inputs_among(data) if isinstance(data, Mapping) else data
    depth, known = array_files.depth_of(data), hints.space
    if depth < 2:
        found = (
            f"has shape {tuple(data.shape)}" if hasattr(data, "shape") else f"is {excerpt(data)}"
        )
        raise InputError(f"expected an array with a row for each input, or a list, but it {found}")
    shape, dim = (known.shape, known.dim or hints.dim) if known else (hints.shape, hints.dim)
    if known and known.has_categories and (depth, len(data[0])) != (2, len(known.columns)):
        raise InputError(f"expected a table, or rows of {len(known.columns)} numbers and codes")
    whole, notes = (len(data), *_numbers(data[0], 0).shape), []
    if _is_one_input(whole, shape, dim, hints.sequences):
        data = [data]
        notes += [_reading(whole, f"one sequence of {whole[0]:,} tokens", whole[1:])] * (not shape)
    kept = sample(len(data), _numbers(data[0], 0).size)
    taken = array_files.rows_at(data, kept) if hasattr(data, "shape") else [data[n] for n in kept]
    items = [_numbers(item, n) for n, item in zip(kept, taken, strict=True)]
    own = _common_shape(items, kept, shape)
    if known and known.has_categories:
        space = layout = known
        _check_codes(np.stack(items), known)
    else:
        space, layout = _spaces(own, shape, dim)
    if space.shape and not shape and len(own) < 3 and ANY not in own:
        one = f"{len(data):,} inputs of shape {spelled(own)}"
        notes.append(_reading(whole, one + ", features first" * space.transposed, (ANY, whole[-1])))
    batches = [item[None] for item in items] if ANY in own else [np.stack(items)]
    queries = _queries(*(layout.tokens(batch.astype(np.float64)) for batch in batches))
    _check_finite(queries, kept, "input" if layout.shape else "sequence")
    if not known and (len(own) == 1 or items[0].dtype.kind in "iub"):
        space = space.like(queries)
    return Inputs(queries, known or space, None, tuple(notes)), kept, len(data)


def _is_one_input(whole: Shape, shape: Shape | None, dim: int | None, sequences: bool) -> bool:
    if shape:
        return _fits(whole, shape)
    return sequences and len(whole) == 2 and dim in (None, whole[1])


def _fits(actual: Shape, shape: Shape) -> bool:
    pairs = zip(actual, shape, strict=False)
    return len(actual) == len(shape) and all(b in (a, ANY, DIM) for a, b in pairs)


def _reading(whole: Shape, taken: str, other: Shape) -> str:
    example = f", as in {spelled(other)}" if len(whole) == 2 else ""
    return (
        f"The array of shape {whole} was read as {taken}. "
        f"For another reading, give the shape of one input with --input-shape{example}."
    )


def _common_shape(items: list[Any], kept: Integers, shape: Shape | None) -> Shape:
    """Return the inputs' shape. They may differ along their first axis, or the one that is free."""
    first, free = items[0].shape, shape.index(ANY) if shape and ANY in shape[1:] else 0
    own: Shape = first
    for n, item in zip(kept, items, strict=True):
        if item.shape != first:
            own = (*first[:free], ANY, *first[free + 1 :])
            if not _fits(item.shape, own):
                raise InputError(
                    f"input {n} has the shape {item.shape}, and input {kept[0]} has {first}. "
                    "If their last axis is their length, give --input-shape, as in 4,-1"
                )
    return own


def _spaces(own: Shape, shape: Shape | None, dim: int | None) -> tuple[InputSpace, InputSpace]:
    """Return how the model takes an input, and how the file has one."""
    if shape is None:
        is_sequence = len(own) == 2 and (dim != own[0] or dim == own[1])
        return (SEQUENCES if is_sequence else SEQUENCES.shaped(own, dim),) * 2
    if dim is None and len(own) == 2 and (len(shape) == 1 or DIM in shape):
        dim = own[shape.index(DIM) and -1] if DIM in shape and _fits(own, shape) else own[1]
    space = SEQUENCES.shaped(shape, dim)
    if _fits(own, shape):
        return space, space
    size = math.prod(own)
    if size % space.dim or (space.length and size != space.length * space.dim):
        raise InputError(
            f"its inputs have the shape {spelled(own)}, which cannot be made {spelled(shape)}: "
            "check --input-shape, and for a table, --targets and --ignore-columns"
        )
    return space, SEQUENCES.shaped(own, space.dim) if len(own) > 1 else space


def _numbers(item: Any, n: int) -> Any:
    if hasattr(item, "detach"):  # a PyTorch tensor
        item = item.detach().cpu()
        item = item.double() if item.is_floating_point() else item
    try:
        array = np.asarray(item)
        if array.dtype.kind == "V" and array.dtype.name.startswith("void"):
            raise InputError("numpy cannot tell its type, as with float8: save it as float32")
        if array.dtype.kind == "c" or not array.size:
            raise TypeError
        keeps_type = hasattr(item, "dtype") and array.dtype.kind in "iubf"  # JSON has none
        return array if keeps_type else array.astype(np.float64)
    except InputError:
        raise
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"input {n} is not a table of numbers with rows of one length") from None


def _check_codes(rows: Any, space: InputSpace) -> None:
    for column, codes in zip(space.columns, rows.T, strict=True):
        if column.categories and not np.isin(codes, range(column.width)).all():
            raise InputError(
                f"the codes of {excerpt(column.name)} run from 0 to {column.width - 1}"
            )


def _queries(*batches: Floats) -> Queries:
    tokens = np.concatenate([X.reshape(-1, X.shape[2]) for X in batches])
    lengths = np.concatenate([np.full(len(X), X.shape[1]) for X in batches])
    return Queries.from_lengths(Numbers(tokens), np.arange(len(tokens)), lengths)


def _check_finite(queries: Queries, kept: Integers, what: str) -> None:
    values = queries.tokens.values
    for row, entry in np.argwhere(~(np.abs(values) < LARGEST_INPUT))[:1]:
        n, value = queries.offsets.searchsorted(row, "right") - 1, values[row, entry]
        cause = "NaN or missing" if np.isnan(value) else f"{value:g}, which is too large"
        token = row - queries.offsets[n]
        raise InputError(f"{what} {kept[n]}, token {token}, entry {entry} is {cause}")
