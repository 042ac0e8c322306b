"""The binary form of the native protocol: safetensors, for queries and answers that are floats.

A request holds `tokens` (count, dim), `indices` and `lengths`, as `Queries` does. A reply holds
`outputs`, all answers flattened in turn, and `sizes`, how many numbers each answer has.
"""

from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats

MEDIA_TYPE = "application/x-safetensors"

_FLOATS, _INTEGERS = {"F32": "<f4", "F64": "<f8"}, {"I32": "<i4", "I64": "<i8"}
_LONGEST_HEADER = 4096  # bytes. The library would parse up to 100 MB of JSON.
# Each tensor's types, and its number of axes.
QUERIES = {"tokens": (_FLOATS, 2), "indices": (_INTEGERS, 1), "lengths": (_INTEGERS, 1)}
ANSWERS = {"outputs": (_FLOATS, 1), "sizes": (_INTEGERS, 1)}


def narrowed(values: Floats) -> NDArray[Any]:
    """Convert the values to float32, if that loses nothing."""
    with np.errstate(over="ignore"):
        narrow = values.astype(np.float32)
    return narrow if np.array_equal(narrow, values) else np.ascontiguousarray(values)


def pack_queries(queries: Queries) -> bytes:
    indices, lengths = queries.indices.astype(np.int32), queries.lengths.astype(np.int32)
    tensors = {"tokens": narrowed(queries.tokens.values), "indices": indices, "lengths": lengths}
    return bytes(safetensors.numpy.save(tensors))


def pack_answers(answers: Answers) -> bytes:
    tensors = {"outputs": narrowed(answers.numbers.values), "sizes": answers.sizes.astype(np.int32)}
    return bytes(safetensors.numpy.save(tensors))


def unpack(body: bytes, form: dict[str, tuple[dict[str, str], int]]) -> list[NDArray[Any]]:
    """Read the tensors of `QUERIES` or `ANSWERS`, in that order. Their values are not checked."""
    if int.from_bytes(body[:8], "little") > _LONGEST_HEADER:
        raise InputError(f"it does not start with a header of at most {_LONGEST_HEADER} bytes")
    try:
        found = dict(safetensors.deserialize(body))
    except safetensors.SafetensorError as error:
        raise InputError(f"it is not safetensors: {excerpt(str(error), 100)}") from None
    if found.keys() != form.keys():
        raise InputError(f"it has the tensors {excerpt(sorted(found))}, not {', '.join(form)}")
    arrays = []
    for name, (types, axes) in form.items():
        tensor = found[name]
        if tensor["dtype"] not in types or len(tensor["shape"]) != axes or not tensor["data"]:
            raise InputError(f"{name} must be {' or '.join(types)}, {axes}-dimensional, not empty")
        arrays.append(
            np.frombuffer(tensor["data"], types[tensor["dtype"]]).reshape(tensor["shape"])
        )
    return arrays
