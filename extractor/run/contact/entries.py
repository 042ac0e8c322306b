"""How large a token's entries may be.

Each trial is one query from the corners of a box, which doubles until it holds the wanted entries.
Corners have the largest norms and scores too, so a norm cap or an overflow shows in the same way.
"""

import numpy as np

from attention_core.numbers.decimals import Floats
from extractor.run.contact.asker import START, Asker

Range = tuple[float, float]

_HALVINGS = 2  # between a bound that was taken and one that was refused
_LEAST = START[1] / 4  # the first query, of random entries, was larger than this corner
_JITTER = 1 / 16  # a constant token would divide a norm layer by zero


def widen(asker: Asker, length: int, taken: Range, wanted: Range) -> tuple[Range, bool]:
    """The range that it takes, which grows towards `wanted`; and whether it refused more."""
    bounds, said = list(taken), None
    for side, sign in ((1, 1.0), (0, -1.0)):
        good, bad, halvings = bounds[side], None, 0
        while halvings < _HALVINGS and (bad is not None or sign * good < sign * wanted[side]):
            trial = sign * max(1.0, 2 * abs(good)) if bad is None else (good + bad) / 2
            halvings += bad is not None
            if refusal := asker.refusal_of(_corners(asker, length, trial, bounds[1 - side])):
                bad, said = trial, said or refusal.said
            else:
                good = trial
        if bad is not None and good == START[1]:  # its corner has never been tried
            while good > _LEAST and asker.refusal_of(_corners(asker, length, good, bounds[0])):
                good /= 2
        bounds[side] = good
    if said is not None:
        asker.tell(
            f"The endpoint refused tokens with larger entries ({said}). So they stay between "
            f"{bounds[0]:g} and {bounds[1]:g}; --input-range gives the exact bounds."
        )
    return (bounds[0], bounds[1]), said is not None


def _corners(asker: Asker, length: int, bound: float, other: float) -> Floats:
    """The first token is at `bound`. The rest mix it with the other bound."""
    shape = length, asker.target.dim
    tokens = np.where(asker.rng.random(shape) < 0.5, bound, other)
    tokens[0] = bound
    tokens[:, 1:] *= 1 - _JITTER * asker.rng.integers(2, size=shape)[:, 1:]
    return tokens
