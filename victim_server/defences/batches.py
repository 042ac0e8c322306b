"""A guard's batches, as tokens. Only what cannot be read is refused here.

A missing value or an unknown category is replaced here, but reaches the model as it is.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from attention_core.data import features
from attention_core.data.columns import LARGEST_INPUT
from attention_core.data.queries import Queries
from attention_core.data.space import SEQUENCES, InputSpace
from attention_core.errors import InputError, Refusal
from attention_core.numbers.decimals import Floats, Numbers


class Reader:
    """`space` and `dim` are those of honest inputs. Without any, each batch shows its own."""

    def __init__(self, space: InputSpace | None, dim: int | None) -> None:
        self._space, self._dim = space, dim

    def queries(self, batch: Any) -> Queries:
        try:
            X = self._tokens(batch).clip(-LARGEST_INPUT, LARGEST_INPUT)
            X[np.isnan(X)] = 0.0
            if X.ndim != 3 or not X.size or X.shape[2] != (self._dim or X.shape[2]):
                raise ValueError
        except KeyError as error:
            raise Refusal("bad_input", f"the batch has no column {error}") from None
        except (ValueError, TypeError, IndexError, OverflowError):
            message = "this is no batch of inputs: it needs one or more, all of the model's shape"
            raise Refusal("bad_input", message) from None
        tokens, offsets = X.reshape(-1, X.shape[2]), np.arange(len(X) + 1) * X.shape[1]
        return Queries(Numbers(tokens), np.arange(len(tokens)), offsets)

    def like(self, batch: Any, queries: Queries) -> Any:
        """Give a batch of numbers the values that `queries` have."""
        given = np.asarray(batch)
        if given.dtype.kind not in "iuf" or hasattr(batch, "columns"):
            raise InputError("input_precision needs batches that are arrays of numbers")
        X = queries.tokens.values.reshape(len(queries), -1, queries.dim)
        return (self._space or SEQUENCES).arrays(X).reshape(given.shape).astype(given.dtype)

    def _tokens(self, batch: Any) -> Floats:
        space = self._space
        if isinstance(batch, Mapping | str):
            raise ValueError
        if space and space.names and (columns := _by_name(batch, space)) is not None:
            numbers = np.column_stack(list(map(_numbers, columns, space.columns)))
            usual = [column.usual for column in space.columns]
            return space.of_columns(np.where(np.isnan(numbers), usual, numbers))
        try:
            array = np.asarray(batch, dtype=np.float64)
        except (ValueError, TypeError):
            if space:
                raise
            return np.zeros((len(batch), 1, 1))  # with no inputs, only quotas may be wanted
        if array.ndim < 2:
            raise ValueError
        space = space or SEQUENCES.shaped(array.shape[1:])
        size = len(space.columns) if space.has_categories else space.dim * (space.length or 0)
        if space.shape and size not in (0, array[0].size):
            raise ValueError
        return np.asarray(space.tokens(array))


def _by_name(batch: Any, space: InputSpace) -> list[Any] | None:
    """Return the cells of each column, unless the batch is a plain array of numbers."""
    if hasattr(batch, "columns"):
        columns = dict(zip(map(str, batch.columns), batch.to_numpy(na_value=np.nan).T, strict=True))
        return [columns[name] for name in space.names]
    if isinstance(batch, list) and batch and isinstance(batch[0], Mapping):
        return [[row[name] for row in batch] for name in space.names]
    rows = np.asarray(batch, dtype=object if isinstance(batch, list) else None)
    return list(rows.T) if rows.dtype.kind in "OU" and rows.shape[1:] == space.shape else None


def _numbers(cells: Any, column: Any) -> Floats:
    return features.coded(cells, column) if column.categories else np.array(cells, dtype=np.float64)
