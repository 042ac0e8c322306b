"""The queries: random tokens of several sizes, in short sequences.

Three tokens show every weight and cost little. A few sequences are as long as honest ones, since
rotary positions, and a copy that is not exact, behave differently there.
"""

import math

import numpy as np

from attacks.conversation import Target
from attacks.layer.losses import Loss, ValueLoss
from attacks.layer.student import Student
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Floats, Numbers

_SHORT, _SHORT_SHARE = 3, 0.82
_MOST_LENGTHS = 6  # each is a batch of its own
# Times the size of honest tokens. Large tokens make the heads and the neurons bend.
_SMALLEST, _LARGEST = 0.7, 2.8
_CANDIDATES, _CANDIDATES_FOR_LABELS = 4, 30  # drawn for each probe that is chosen
_CHOSEN_AT_ONCE = 1000
_BITS = 10  # after the point, in the inputs' units: such numbers are short on the wire


def units_of(target: Target) -> Floats:
    """The size of each feature of a probe."""
    if target.units is not None:
        return target.units * target.probe_scale
    low, high = target.input_range or (-1.0, 1.0)
    size = max(-low, high) / 2 if target.input_range else 1.0
    return np.full(target.dim, size * target.probe_scale)


def short_length(target: Target) -> int:
    return target.length or min(_SHORT, target.max_length or _SHORT)


def lengths_of(target: Target, count: int, rng: np.random.Generator) -> Floats:
    if target.length or not target.honest_lengths:
        return np.full(count, short_length(target))
    shares = (np.arange(_MOST_LENGTHS) + 0.5) / _MOST_LENGTHS
    honest = np.quantile(target.honest_lengths, shares, method="nearest")
    lengths = np.where(rng.random(count) < _SHORT_SHARE, _SHORT, rng.choice(honest, count))
    return np.asarray(lengths.clip(1, target.max_length))


def draw(target: Target, count: int, rng: np.random.Generator) -> Queries:
    lengths, units = lengths_of(target, count, rng).astype(np.int64), units_of(target)
    sizes = np.repeat(rng.uniform(_SMALLEST, _LARGEST, count), lengths)[:, None]
    tokens = np.rint(sizes * rng.normal(size=(len(sizes), target.dim)) * 2**_BITS) / 2**_BITS
    centre = np.clip(0.0, *target.input_range) if target.input_range else 0.0
    tokens = target.admissible(centre + tokens * units)
    return Queries.from_lengths(Numbers(tokens), np.arange(len(tokens)), lengths)


def near_boundaries(
    target: Target, count: int, rng: np.random.Generator, guide: Student, loss: Loss
) -> Queries:
    """Of many probes, those on which `guide` is least sure of the class."""
    times = _CANDIDATES if isinstance(loss, ValueLoss) else _CANDIDATES_FOR_LABELS
    parts = []
    for start in range(0, count, _CHOSEN_AT_ONCE):
        wanted = min(_CHOSEN_AT_ONCE, count - start)
        candidates, chosen = draw(target, times * wanted, rng), []
        for positions, X in candidates.by_length():
            margins = loss.margins(guide.all_outputs(X)).reshape(len(X), -1).amin(dim=1).numpy()
            chosen.append(positions[margins.argsort(kind="stable")[: math.ceil(len(X) / times)]])
        parts.append(candidates.take(rng.permutation(np.concatenate(chosen))[:wanted]))
    return Queries.concatenate(parts)
