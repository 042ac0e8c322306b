"""Where queries come from. A source is called with a count and a generator, and draws them."""

import math
from dataclasses import dataclass

import numpy as np

from attacks.conversation import Target
from attacks.learning.losses import Loss
from attacks.learning.oracle import Source
from attacks.learning.students.base import Student
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Floats, Integers, Numbers

_CHOSEN_AT_ONCE = 1000
_BITS = 10  # after the point, in the inputs' units: such numbers are short on the wire


def units_of(target: Target) -> Floats:
    """Return the size of each feature of a probe."""
    if target.units is not None:
        return target.units * target.probe_scale
    low, high = target.input_range or (-1.0, 1.0)
    size = max(-low, high) / 2 if target.input_range else 1.0
    return np.full(target.dim, size * target.probe_scale)


def as_queries(tokens: Floats, lengths: Integers, target: Target) -> Queries:
    """Cut a list of tokens into sequences that the endpoint takes."""
    return Queries.from_lengths(Numbers(target.admissible(tokens)), np.arange(len(tokens)), lengths)


@dataclass(frozen=True)
class RandomProbes:
    """Random tokens of several sizes, mostly in short sequences.

    A few sequences are as long as honest ones, since rotary positions, and a copy that is not
    exact, behave differently there.
    """

    target: Target

    def __call__(self, count: int, rng: np.random.Generator) -> Queries:
        target, lengths = self.target, self._lengths(count, rng)
        sizes = np.repeat(rng.uniform(*target.recipe.probes.sizes, count), lengths)[:, None]
        tokens = np.rint(sizes * rng.normal(size=(len(sizes), target.dim)) * 2**_BITS) / 2**_BITS
        centre = np.clip(0.0, *target.input_range) if target.input_range else 0.0
        return as_queries(centre + tokens * units_of(target), lengths, target)

    def _lengths(self, count: int, rng: np.random.Generator) -> Integers:
        target, recipe = self.target, self.target.recipe.probes
        lengths = np.full(count, target.length or recipe.length)
        if target.honest_lengths and not target.length:
            shares = (np.arange(recipe.lengths) + 0.5) / recipe.lengths
            honest = np.quantile(target.honest_lengths, shares, method="nearest")
            short = rng.random(count) < recipe.short_share
            lengths = np.where(short, lengths, rng.choice(honest, count))
        return lengths.clip(1, target.max_length)


@dataclass(frozen=True)
class NearBoundaries:
    """Of `times` as many queries from another source, those that `guide` is least sure about."""

    source: Source
    guide: Student
    loss: Loss
    times: int

    def __call__(self, count: int, rng: np.random.Generator) -> Queries:
        starts = range(0, count, _CHOSEN_AT_ONCE)
        sizes = (min(_CHOSEN_AT_ONCE, count - start) for start in starts)
        return Queries.concatenate([self._chosen(size, rng) for size in sizes])

    def _chosen(self, count: int, rng: np.random.Generator) -> Queries:
        candidates, chosen = self.source(self.times * count, rng), []
        for positions, X in candidates.by_length():
            margins = self.loss.margins(self.guide.all_outputs(X)).reshape(len(X), -1)
            order = margins.amin(dim=1).numpy().argsort(kind="stable")
            chosen.append(positions[order[: math.ceil(len(X) / self.times)]])
        return candidates.take(rng.permutation(np.concatenate(chosen))[:count])
