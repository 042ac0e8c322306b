"""The input space: how a model takes its inputs, and which of them are valid.

Attacks, the store and the judge see every input as a sequence of tokens. Only at the edge, where a
model or a server is asked, does the space turn those into the user's own form:

    the user's input         tokens
    a row of n numbers       one of n entries; a category has an entry for each of its choices
    (length, dim)            the same
    (dim, length)            transposed
    (height, width, 3)       one for each step along the first axis
    length * dim numbers     cut into tokens, if the dimension is known
"""

import math
import re
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import accumulate
from types import ModuleType
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.data.columns import Column
from attention_core.data.queries import Queries
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats
from attention_core.validation import validated

Array = Any  # of numpy or of PyTorch; `xp` is its library
Shape = tuple[int, ...]

ANY = -1  # an axis of any length
DIM = 0  # in `--input-shape`, the word `dim`: the axis of a token's entries
MOST_TOKENS = 2048  # in one input to a network, whose attention grows with their square
NO_NORMS = "inputs with whole numbers or categories cannot be scaled down, so drop --max-norm"
_MOST_COLUMNS = 4096


def parse_shape(given: Any) -> Shape:
    """Read `--input-shape`, as in 3,24 or 4,-1 or dim,4."""
    text = ",".join(map(str, given)) if isinstance(given, list | tuple) else str(given)
    words = re.split(r"\s*[,x×\s]\s*", text.lower().strip("()[], "))
    if all(re.fullmatch("[1-9][0-9]{0,8}|-1|none|dim", word) for word in words):
        shape = tuple(int({"dim": DIM, "none": ANY}.get(word, word)) for word in words)
        if shape.count(ANY) <= 1 and DIM not in shape[1:-1] and shape.count(DIM) <= 1:
            return shape
    raise InputError(
        "--input-shape is the shape of one input, as in 3,24, with -1 for one axis of any length; "
        f"not {excerpt(given)}"
    )


def check_lengths(inputs: Queries) -> None:
    if (longest := int(inputs.lengths.max())) > MOST_TOKENS:
        raise InputError(
            f"an input has {longest:,} tokens, and the limit is {MOST_TOKENS:,}: cut the inputs "
            "into windows, or if each row is one input, say so with --input-shape"
        )


def spelled(shape: Shape) -> str:
    return ",".join("dim" if size == DIM else str(size) for size in shape)


@dataclass(frozen=True)
class InputSpace:
    """By default, an input is a (length, dim) array of any real numbers."""

    shape: Shape | None = None  # of one input, as the model takes it
    dim: int = 0  # of a token, if there is a shape or there are columns
    transposed: bool = False
    columns: tuple[Column, ...] = ()  # one for each number in an input's tokens, or else in a token

    def shaped(self, shape: Shape, dim: int | None = None) -> Self:
        """Lay tokens out in this shape. Without `dim`, the shape decides what a token is."""
        sizes = tuple(dim or DIM if size == DIM else size for size in shape)
        if DIM in sizes:
            raise InputError("--input-shape names the dimension: give it with --dim")
        if self.has_categories:
            if sizes not in (self.shape, (ANY,)):
                raise InputError(f"rows with text cannot be given the shape {spelled(shape)}")
            return self
        axes = [size for size in sizes if size != 1] if len(sizes) > 2 else sizes
        fixed = math.prod(size for size in sizes if size != ANY)
        if dim is None:
            dim = fixed if ANY in sizes or len(axes) < 2 else fixed // axes[0]
        if sizes != (ANY,) and (fixed != dim if ANY in sizes else fixed % dim):
            raise InputError(
                f"an input of shape {spelled(sizes)} is not made of tokens of {dim} entries: "
                "check --dim and --input-shape"
            )
        first = len(axes) > 1 and (shape[0] == DIM or axes[-1] == ANY or axes[0] == dim != axes[-1])
        return replace(self, shape=sizes, dim=dim, transposed=first)

    def like(self, inputs: Queries) -> Self:
        """Give the entries of an array the kinds and the ranges that they have in these inputs."""
        one_length = not np.ptp(inputs.lengths)
        size = inputs.dim * int(inputs.lengths[0])
        width = size if one_length and size <= _MOST_COLUMNS else inputs.dim
        numbers = inputs.tokens.values[inputs.indices].reshape(-1, width)
        columns = tuple(Column.of_numbers(None, x) for x in numbers.T)
        return replace(self, dim=inputs.dim, columns=columns)

    def of_any_numbers(self) -> Self:
        """Drop the kinds and the ranges, for a model that is known to take any real tokens."""
        if self.has_categories:
            text = next(column.name for column in self.columns if column.categories)
            raise InputError(f"this model takes numbers, but the column {excerpt(text)} has text")
        columns = tuple(Column(name) for name in self.names)
        return replace(self, dim=self.dim * bool(self.shape), columns=columns)

    @property
    def length(self) -> int | None:
        """The only number of tokens that an input can have."""
        if self.has_categories:
            return 1
        if self.shape and ANY not in self.shape:
            return math.prod(self.shape) // self.dim
        return len(self.columns) // self.dim if len(self.columns) > self.dim else None

    @cached_property
    def names(self) -> list[str]:
        """Those of a table's columns."""
        return [column.name for column in self.columns if column.name is not None]

    @cached_property
    def has_categories(self) -> bool:
        return any(column.categories for column in self.columns)

    @cached_property
    def is_bounded(self) -> bool:
        """Whether some tokens are not valid."""
        return any(column.bounds or column.categories for column in self.columns)

    @property
    def has_norms(self) -> bool:
        """Whether a token stays valid if it is scaled down, as a norm cap asks."""
        return not any(column.is_discrete for column in self.columns)

    def example(self, count: int, length: int, dim: int) -> Floats:
        """Make up valid inputs that differ, as (count, length, dim), to try a model on."""
        X = np.random.default_rng(0).normal(size=(count, length, dim))
        if self.is_bounded:
            ends = [c.bounds or (0, 1) for c in self.columns for _ in range(c.width)]
            low, high = np.transpose(ends)
            X = (low + (high - low) * (0.5 + X.reshape(-1, len(ends)) / 4)).reshape(X.shape)
        return self.valid(X)

    def valid(self, tokens: Floats) -> Floats:
        """Move the tokens of whole inputs to the nearest that are valid."""
        if not self.is_bounded:
            return tokens
        numbers = self._numbers(tokens, np).T
        nearest = [column.nearest(x) for column, x in zip(self.columns, numbers, strict=True)]
        return np.asarray(self._entries(np.stack(nearest, axis=1), np).reshape(tokens.shape))

    def arrays(self, X: Array, xp: ModuleType = np) -> Array:
        """Turn (count, length, dim) tokens into a batch of numbers, as the model takes it."""
        if self.has_categories:
            return self._numbers(X, xp)
        X = X.swapaxes(1, 2) if self.transposed else X
        return X.reshape(len(X), *self.shape) if self.shape else X

    def tokens(self, batch: Array, xp: ModuleType = np) -> Array:
        """Undo `arrays`."""
        if self.has_categories:
            return self._entries(batch, xp)[:, None]
        # A batch may hold the tokens already, if only the server wants them transposed.
        if self.transposed and not (batch.ndim == 3 and batch.shape[1] != self.dim):
            return batch.reshape(len(batch), self.dim, -1).swapaxes(1, 2)
        return batch.reshape(len(batch), -1, self.dim) if self.shape else batch

    def cells(self, X: Floats) -> NDArray[Any]:
        """Do as `arrays`, but with Python's whole numbers and text in the columns that have any."""
        if all(column.kind == "real" for column in self.columns):
            return np.ascontiguousarray(self.arrays(X))
        cells = self._rows(X)
        return cells if self.has_categories else np.asarray(self.arrays(cells.reshape(X.shape)))

    def records(self, X: Floats) -> list[dict[str, Any]]:
        """Write each row of a table as an object of named columns."""
        if not self.names:
            raise InputError("named columns need a table as --inputs, with a header")
        return [dict(zip(self.names, row, strict=True)) for row in self._rows(X).tolist()]

    def of_columns(self, numbers: Floats) -> Floats:
        """Turn rows with a number for each of `columns` into (count, length, dim) tokens."""
        return np.asarray(self._entries(numbers, np).reshape(len(numbers), -1, self.dim))

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: Any) -> "InputSpace":
        if not isinstance(data, dict):
            raise InputError(f"the input space must be an object, not {excerpt(data)}")
        space = validated(cls, data)
        if (space.shape or space.columns) and space.dim < 1:
            raise InputError("the input space has no dimension")
        return space

    def _rows(self, X: Floats) -> NDArray[np.object_]:
        numbers = self._numbers(X, np)
        rows = np.empty(numbers.shape, dtype=object)
        for n, column in enumerate(self.columns):
            rows[:, n] = column.cells(numbers[:, n])
        return rows

    def _numbers(self, tokens: Array, xp: ModuleType) -> Array:
        """Return a number for each column: of a category, its code."""
        ends = list(accumulate(column.width for column in self.columns))
        entries = tokens.reshape(-1, ends[-1])
        if not self.has_categories:
            return entries
        numbers = [
            entries[:, end - column.width : end].argmax(1) + 0 * entries[:, 0]  # in their type
            if column.categories
            else entries[:, end - 1]
            for column, end in zip(self.columns, ends, strict=True)
        ]
        return xp.stack(numbers, 1)

    def _entries(self, numbers: Array, xp: ModuleType) -> Array:
        if not self.has_categories:
            return numbers
        entries = [
            (x == code) + 0 * x if column.categories else x
            for column, x in zip(self.columns, numbers.T, strict=True)
            for code in range(column.width)
        ]
        return xp.stack(entries, 1)


SEQUENCES = InputSpace()
