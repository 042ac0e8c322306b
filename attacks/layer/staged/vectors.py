"""Lessons for a whole layer of pretrained size: plain vectors, and very many of them."""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from attacks.layer.lessons import Batch, Lessons
from attacks.layer.losses import Loss
from attention_core.numbers.decimals import Floats

_ROUND_NUMBERS = 8_000_000
_BATCH_TOKENS = 1024


class _Plain(Loss):
    def wanted(self, y: Floats, sd: Floats) -> Floats:
        return y

    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        return outputs - wanted


class Vectors(Lessons):
    """They are kept in float32, with no errors beside them."""

    def __init__(self) -> None:
        self.loss, self._groups, self.digest = _Plain("none", "none"), [], ""

    def add(self, X: Floats, Y: Floats) -> None:
        self._groups.append((torch.tensor(X).float(), torch.tensor(Y).float()))
        self.digest = hashlib.sha256(self.digest.encode() + Y[-1].tobytes()).hexdigest()[:16]
        self.counts = np.array([len(X) for X, _ in self._groups])

    def sample(self, rng: np.random.Generator) -> Batch:
        X, Y = self._groups[rng.choice(len(self.counts), p=self.counts / self.counts.sum())]
        chosen = torch.from_numpy(rng.integers(len(X), size=_BATCH_TOKENS // X.shape[1]))
        return X[chosen], Y[chosen]

    def draw(self, rng: np.random.Generator, count: int) -> Batch:
        """A sample from all rounds, which must have one length."""
        counts = rng.multinomial(count, self.counts / self.counts.sum())
        chosen = [rng.integers(size, size=n) for size, n in zip(self.counts, counts, strict=True)]
        X, Y = (
            torch.cat([part[rows] for part, rows in zip(parts, chosen, strict=True)])
            for parts in zip(*self._groups, strict=True)
        )
        return X, Y

    @property
    def some_outputs(self) -> Floats:
        return self._groups[0][1].flatten(0, 1).double().numpy()


def round_sizes(count: int, numbers_each: int) -> Iterator[int]:
    """A reply is held in float64 until it is added, so rounds are kept small."""
    most = _ROUND_NUMBERS // numbers_each
    return (min(most, count - start) for start in range(0, count, most))
