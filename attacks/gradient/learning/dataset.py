"""Queries with what their answers want of a student, and the loss that measures its misses."""

import hashlib
import math
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from attacks.gradient.learning.losses import Answered, Loss
from attention_core.numbers.decimals import Integers, rms

Batch = tuple[NDArray[Any], ...]  # sequences of one length, and then what the loss wants of them

CHUNK_NUMBERS = 100_000  # in a chunk's tokens; so few stay in the processor's cache
_COARSE = 3e-3  # answers whose own error is above this share of their spread


class Dataset:
    """It is kept in groups of sequences of one length. `floor` is the true model's RMS residual."""

    def __init__(self, loss: Loss, *groups: Batch, floor: float = 0.0) -> None:
        self.loss, self.floor, self.digest = loss, floor, b""
        self.groups: list[Batch] = []
        for group in groups:
            self.add(*group)

    @classmethod
    def of(cls, answered: list[Answered], loss: Loss) -> Self:
        groups, errors = [], []
        for length in sorted({part.sequences.shape[1] for part in answered}):
            alike = [vars(part).values() for part in answered if part.sequences.shape[1] == length]
            X, y, sd = map(np.concatenate, zip(*alike, strict=True))
            groups.append((X, *loss.wanted(y, sd)))
            errors.append(loss.errors(y, sd).ravel())
        return cls(loss, *groups, floor=rms(np.concatenate(errors)))

    def add(self, X: NDArray[Any], *wanted: NDArray[Any]) -> None:
        self.groups.append((X.astype(np.float32, copy=False), *wanted))
        # The last rows tell two datasets apart, and all of them may be gigabytes.
        ends = b"".join(part[-64:].tobytes() for part in self.groups[-1])
        self.digest = hashlib.sha256(self.digest + str(X.shape).encode() + ends).digest()

    def __len__(self) -> int:
        return int(self._counts.sum())

    @property
    def _counts(self) -> Integers:
        return np.array([len(X) for X, *_ in self.groups])

    @property
    def tokens(self) -> int:
        return sum(X[..., 0].size for X, *_ in self.groups)

    @property
    def numbers(self) -> int:
        """The count of numbers in all answers."""
        return sum(y.size for _, y, *_ in self.groups)

    @property
    def labels(self) -> int:
        """The count of vectors in all answers, each of which may have a label."""
        return self.numbers // int(self.groups[0][1].shape[-1])

    @property
    def is_pooled(self) -> bool:
        """Whether an answer is one vector per sequence, which tells far less."""
        return self.groups[0][1].ndim == 2

    @property
    def is_coarse(self) -> bool:
        return self.loss.of_labels or self.floor > _COARSE

    @property
    def has_coarse_classes(self) -> bool:
        """Rounding leaves little of a probability that is near 0 or 1."""
        return self.is_coarse and (self.loss.of_labels or self.loss.link in ("softmax", "sigmoid"))

    def excess(self, rms_residual: float) -> float:
        """Return how much of an RMS residual lies beyond the answers' own error."""
        return math.sqrt(max(0.0, rms_residual**2 - self.floor**2))

    def batch(self, rng: np.random.Generator, tokens: int, fewest: int) -> Batch:
        """Draw sequences of one length, with so many tokens in all."""
        ends = self._counts.cumsum()
        group = self.groups[np.searchsorted(ends, rng.integers(ends[-1]), "right")]
        chosen = rng.integers(len(group[0]), size=max(fewest, tokens // group[0].shape[1]))
        return tuple(part[chosen] for part in group)

    def thinned(self, numbers: int) -> "Dataset":
        """Keep evenly spaced queries, whose answers hold about so many numbers."""
        step = max(1, round(self.numbers / numbers))
        groups = (tuple(part[::step] for part in group) for group in self.groups)
        return Dataset(self.loss, *groups, floor=self.floor)

    def chunks(self, share: float = 1.0, numbers: int = CHUNK_NUMBERS) -> Iterator[Batch]:
        """Go through that share of all the queries. Above 1, some come several times."""
        for group in self.groups:
            count, step = len(group[0]), max(1, numbers // group[0][0].size)
            chosen = np.arange(max(1, round(share * count))) * max(1, int(1 / share)) % count
            for start in range(0, len(chosen), step):
                rows = slice(start, start + step)
                yield tuple(part[rows if share == 1 else chosen[rows]] for part in group)
