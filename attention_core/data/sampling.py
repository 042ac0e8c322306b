"""Which of a user's inputs are read, if they are many, and which of those judge a copy."""

import hashlib

import numpy as np

from attention_core.data.ordinary_inputs import pool_size
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.numbers.decimals import Integers
from attention_core.numbers.streams import random_stream

FEW = 16  # with fewer sequences than this, their beginnings count as inputs too
_MOST_INPUTS, _MOST_NUMBERS = 25_000, 8_000_000  # that are read from one file
_LARGEST = 400_000  # numbers in one input
_MOST_TO_SHUFFLE = 5_000_000


def positions_to_read(count: int, size: int) -> Integers:
    """Choose which of so many inputs, of so many numbers each, are worth the time and memory."""
    if size > _LARGEST:
        raise InputError(f"an input has {size:,} numbers, and the limit is {_LARGEST:,}")
    most = min(_MOST_INPUTS, _MOST_NUMBERS // size)
    if count <= most:
        return np.arange(count)
    if count > _MOST_TO_SHUFFLE:
        return random_stream("inputs", 0).choice(count, most, replace=False)
    # In this order, `sample_of` picks the same of them as of all, which stored runs need.
    return _shuffled(count)[:most][np.argsort(_shuffled(most))]


def own_inputs(inputs: Queries, *, sequences: bool) -> Queries:
    """A fixed sample of the user's inputs, in an order that has nothing to do with theirs."""
    if len(inputs) < FEW and sequences:
        arrays = inputs.arrays()
        inputs = Queries.of(X[:end] for X in arrays for end in range(len(X), 0, -1)[: 4 * FEW])
    return inputs.take(sample_of(inputs))


def sample_of(inputs: Queries) -> Integers:
    if (inputs.tokens.values == inputs.tokens.values[0]).all():
        raise InputError("the inputs are all one token, so a copy cannot be judged on them")
    return _shuffled(len(inputs))[: pool_size(inputs.lengths.mean() * inputs.dim)]


def fingerprint(inputs: Queries) -> str:
    """It tells two samples apart, and shows nothing of either."""
    parts = (inputs.tokens.values[inputs.indices].astype("<f8"), inputs.lengths.astype("<i8"))
    digest = hashlib.sha256(b"".join(part.tobytes() for part in parts)).hexdigest()
    return f"{len(inputs):,} sequences (digest {digest[:12]})"


def _shuffled(count: int) -> Integers:
    return random_stream("inputs", 0).permutation(count)
