"""The answers so far, grouped by length, as tensors that a student can be fitted to."""

import hashlib
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from attacks.layer.losses import Answered, Loss, ValueLoss
from attacks.layer.student import CHUNK_NUMBERS, Student
from attention_core.numbers.decimals import Floats, rms

Batch = tuple[Tensor, Tensor]  # sequences of one length, and what the loss wants of them

_BATCH_TOKENS, _POOLED_BATCH_TOKENS = 768, 2400
_COARSE = 3e-3  # answers whose own error is above this share of their spread
_FEWEST_SEQUENCES = 32


class Lessons:
    def __init__(self, answered: list[Answered], loss: Loss) -> None:
        self.loss = loss
        self._groups: list[Batch] = []
        errors, digest = [], hashlib.sha256()
        for length in sorted({part.sequences.shape[1] for part in answered}):
            alike = [vars(part) for part in answered if part.sequences.shape[1] == length]
            X, y, sd = (
                np.concatenate([part[n] for part in alike]) for n in ("sequences", "y", "sd")
            )
            wanted = loss.wanted(y, sd)
            self._groups.append((torch.tensor(X).float(), torch.tensor(wanted)))
            digest.update(X.tobytes() + wanted.tobytes())
            if isinstance(loss, ValueLoss):
                moved = loss.evened(torch.tensor(y + sd), torch.tensor(wanted[:, 2])).numpy()
                errors.append(np.where(np.isinf(wanted[:, 0]), 0, moved - wanted[:, 1]).ravel())
        self.pooled = answered[0].y.ndim == 2  # one vector per sequence, which tells far less
        self.counts = np.array([len(X) for X, _ in self._groups])
        self.numbers = sum(wanted[:, 0].numel() for _, wanted in self._groups)
        self.labels = self.numbers // answered[0].y.shape[-1]  # one for each vector
        self.floor = rms(np.concatenate(errors)) if errors else 0.0  # the true model's misfit
        self.digest = digest.hexdigest()[:16]

    @property
    def are_coarse(self) -> bool:
        return not isinstance(self.loss, ValueLoss) or self.floor > _COARSE

    @property
    def are_coarse_classes(self) -> bool:
        """Rounding leaves little of a probability that is near 0 or 1."""
        classes = self.loss.link in ("softmax", "sigmoid") or not isinstance(self.loss, ValueLoss)
        return classes and self.are_coarse

    def sample(self, rng: np.random.Generator) -> Batch:
        """A batch for one step, of one length."""
        tokens = _POOLED_BATCH_TOKENS if self.pooled else _BATCH_TOKENS
        group = np.searchsorted(self.counts.cumsum(), rng.integers(self.counts.sum()), "right")
        X, wanted = self._groups[group]
        chosen = torch.from_numpy(
            rng.integers(len(X), size=max(_FEWEST_SEQUENCES, tokens // X.shape[1]))
        )
        return X[chosen], wanted[chosen].float()

    def chunks(self, dtype: torch.dtype, share: float = 1.0) -> Iterator[Batch]:
        """That share of all the answers. Above 1, some come several times."""
        for X, wanted in self._groups:
            chosen = torch.arange(max(1, round(share * len(X)))) * max(1, int(1 / share)) % len(X)
            for part in chosen.split(max(1, CHUNK_NUMBERS // X[0].numel())):
                yield X[part].to(dtype), wanted[part].to(dtype)

    def residuals(self, student: Student, share: float = 1.0) -> Floats:
        theta = torch.tensor(student.theta)
        with torch.no_grad():
            parts = [
                self.of(student)(theta, *batch).flatten()
                for batch in self.chunks(theta.dtype, share)
            ]
        return torch.cat(parts).double().nan_to_num(1e6, 1e6, -1e6).numpy()

    def misfit(self, student: Student, share: float = 1.0) -> float:
        return rms(self.residuals(student, share))

    def of(self, student: Student) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        """The residuals on a batch, as a function of the weights."""
        return lambda theta, X, wanted: self.loss.residuals(student.outputs(theta, X), wanted)
