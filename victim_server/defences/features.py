"""An input as one standardised vector, by which the alarm and the mark tell near from far."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from attention_core.data.profile import Profile, only_length, without_outliers
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import Floats

_MOST_FEATURES = 4096  # larger inputs are pooled, as ragged ones are
_AT_ONCE = 512
_MOST_COMPONENTS = 64
_FLOOR = 1e-2  # of the mean variance: a fainter component is not blown up any further
_FARTHEST = 1e4  # spreads, so that no input overflows a float32


def in_parts(queries: Queries) -> Iterable[Queries]:
    """Each query meets thousands of cosines or honest inputs, so a large batch goes in parts."""
    if len(queries) <= _AT_ONCE:
        return [queries]
    return map(queries.take, queries.spans(len(queries.indices), _AT_ONCE))


@dataclass(frozen=True)
class Features:
    """`mean` and `scale` have a row per position. With `pooled`, they have one for all."""

    mean: Floats
    scale: Floats
    pooled: bool
    components: Floats  # the principal ones of honest inputs, as columns,
    spreads: Floats  # and the spread along each

    @classmethod
    def of(cls, inputs: Queries) -> Self:
        inputs, length = without_outliers(inputs), only_length(inputs)
        profile, pooled = Profile.of(inputs), not length or length * inputs.dim > _MOST_FEATURES
        mean, scale = (x.mean(0)[None] if pooled else x for x in (profile.mean, profile.scale))
        Z = cls(mean, scale, pooled, np.empty(0), np.empty(0)).standardised(inputs)
        _, sizes, directions = np.linalg.svd(Z / len(Z) ** 0.5, full_matrices=False)
        spreads = np.sqrt(sizes**2 + _FLOOR * np.mean(Z**2) + 1e-12)[:_MOST_COMPONENTS]
        return cls(mean, scale, pooled, directions[:_MOST_COMPONENTS].T, spreads)

    def standardised(self, queries: Queries) -> Floats:
        tokens, starts, lengths = queries.tokens.values, queries.offsets[:-1], queries.lengths
        if self.pooled:
            means = np.add.reduceat(tokens[queries.indices], starts) / lengths[:, None]
            X = np.stack([means, tokens[queries.last]], axis=1)
        else:  # a sequence of another length is stretched to that of honest ones
            places = np.arange(len(self.mean)) * lengths[:, None] // len(self.mean)
            X = tokens[queries.indices[starts[:, None] + places]]
        with np.errstate(over="ignore"):
            Z = ((X - self.mean) / self.scale).reshape(len(X), -1)
        return np.asarray(Z.clip(-_FARTHEST, _FARTHEST))

    def whitened(self, Z: Floats) -> Floats:
        return np.asarray(Z @ self.components / self.spreads)
