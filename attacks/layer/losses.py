"""What the answers say about the student's outputs, as residuals for least squares.

An answer puts each output in an interval: a point if it is shown, and everything below the shown
ones if `--top-k` hides it. A residual is the distance from that interval, on a scale where the
answer's error is about even. For a probability p with error e, that scale is asinh(p / 100 e).
It is the logarithm while p is precise, and p itself once p is coarse.

A label only orders the outputs, so its residuals ask for a margin.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from attention_core.models.torch_layer import linked
from attention_core.numbers.decimals import Floats, rms

_KNEE = 100  # times a probability's error: below this it counts as it is, and above by its log
_LEAST_KNEE = 1e-15  # a smaller one overflows float32 in the gradient
_SMALLEST_PROBABILITY = 1e-37


@dataclass(frozen=True)
class Answered:
    """Sequences of one length, their answers in the student's shape, and the errors of those."""

    sequences: Floats
    y: Floats
    sd: Floats


@dataclass(frozen=True)
class Loss(ABC):
    link: str  # that the answers have passed through
    pending: str  # the link that the student leaves to us: the same, or none

    @abstractmethod
    def wanted(self, y: Floats, sd: Floats) -> Floats:
        """All that `residuals` needs of answers `y` with errors `sd`, stacked along axis 1."""

    @abstractmethod
    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor: ...

    def scaled_to(self, answered: list[Answered]) -> Self:
        return self

    def scores(self, outputs: Tensor) -> Tensor:
        """The student's outputs, as they were before any link."""
        if self.pending != "none" or self.link not in ("softmax", "sigmoid"):
            return outputs
        if self.link == "sigmoid":
            return outputs.logit(1e-7)
        return outputs.clamp(min=_SMALLEST_PROBABILITY).log()

    def margins(self, outputs: Tensor) -> Tensor:
        """How far each vector of outputs is from a change of its label."""
        scores = self.scores(outputs)
        if self.link == "sigmoid" or scores.shape[-1] == 1:
            return scores.abs().amin(dim=-1)
        return -scores.topk(2).values.diff()[..., 0]


@dataclass(frozen=True)
class ValueLoss(Loss):
    top_k: int | None
    spread: float = 1.0  # of the answers on the even scale, so that residuals are relative

    def wanted(self, y: Floats, sd: Floats) -> Floats:
        knee = np.maximum(_KNEE * sd, _LEAST_KNEE)
        low, high = y, y
        if self.top_k:
            least = np.where(y == 0, np.inf, y).min(axis=-1, keepdims=True)
            all_shown = np.count_nonzero(y, axis=-1, keepdims=True) >= self.top_k
            ceiling = np.where(all_shown, least, np.minimum(least, 0))  # or one was rounded to 0
            low, high = np.where(y == 0, -np.inf, y), np.where(y == 0, ceiling, y)
            knee = np.where(y == 0, knee.max(axis=-1, keepdims=True), knee)
        ends = (self.evened(torch.tensor(end), torch.tensor(knee)).numpy() for end in (low, high))
        return np.stack([*ends, knee], axis=1)

    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        low, high, knee = wanted.unbind(1)
        evened = self.evened(linked(outputs, self.pending), knee)
        return evened - evened.detach().clamp(low, high)

    def scaled_to(self, answered: list[Answered]) -> Self:
        y, sd = (
            np.vstack([x.reshape(-1, x.shape[-1]) for x in xs])
            for xs in zip(*((part.y, part.sd) for part in answered), strict=True)
        )
        knee = max(_KNEE * sd[y != 0].min(), _LEAST_KNEE)
        rows = self.evened(torch.tensor(y), torch.tensor(knee)).numpy()
        rows = np.where(y == 0, rows[y != 0].min(), rows) if self.top_k else rows
        return replace(self, spread=self.spread * rms(rows - rows.mean(axis=0)) or 1.0)

    def evened(self, y: Tensor, knee: Tensor) -> Tensor:
        if self.link == "softmax":
            y = torch.asinh(y / knee)
        elif self.link == "sigmoid":
            y = torch.asinh(y / knee) - torch.asinh((1 - y) / knee)
        return y / self.spread


@dataclass(frozen=True)
class ClassLoss(Loss):
    """The answers are one-hot."""

    def wanted(self, y: Floats, sd: Floats) -> Floats:
        return y[:, None]

    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        scores, chosen = self.scores(outputs), wanted[:, 0]
        ahead = (scores * chosen).sum(dim=-1, keepdim=True) - scores
        return (1 - chosen) * (1 - ahead).relu()


@dataclass(frozen=True)
class ThresholdLoss(Loss):
    """Each answer says whether its output is above a threshold, as with `label:T`."""

    threshold: float

    def wanted(self, y: Floats, sd: Floats) -> Floats:
        return 2 * y[:, None] - 1

    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        return (1 - wanted[:, 0] * self._above(outputs)).relu()

    def margins(self, outputs: Tensor) -> Tensor:
        return self._above(outputs).abs().amin(dim=-1)

    def _above(self, outputs: Tensor) -> Tensor:
        scores, threshold = self.scores(outputs), torch.tensor(self.threshold)
        if self.link.endswith("softmax"):  # the log-odds of each class against all others
            others = scores[..., None, :] + torch.diag(torch.full(scores.shape[-1:], -torch.inf))
            scores = scores - others.logsumexp(dim=-1)
            threshold = threshold.exp() if self.link == "log_softmax" else threshold
        return scores - (threshold if self.link == "none" else threshold.logit(1e-7))
