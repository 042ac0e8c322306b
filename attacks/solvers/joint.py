"""The whole model as one least-squares problem, and the error that its solution may have."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from attacks.conversation import Recovery
from attacks.solvers.head_problem import Unknowns
from attacks.solvers.least_squares import error_factor
from attacks.solvers.probes import Probes, Samples, Scale
from attacks.solvers.sigmoids import SigmoidSum
from attention_core.closeness import relative, shortfall
from attention_core.models.attention import AttentionModel
from attention_core.numbers import Floats

_DRAWS = 200
_TINY = 1e-300


@dataclass(frozen=True)
class Weights:
    """Doubles: `scores` is W (H, d, d), with b as one more column if there are biases."""

    scores: Floats
    v: Floats
    offset: float

    def __sub__(self, other: "Weights") -> "Weights":
        return Weights(self.scores - other.scores, self.v - other.v, self.offset - other.offset)

    def sizes(self) -> Floats:
        """The largest entry of the scores and of the values, then their Frobenius norms."""
        parts = (self.scores.ravel(), np.append(self.v, self.offset))
        return np.array([*(np.abs(p).max() for p in parts), *map(np.linalg.norm, parts)])

    def separation(self) -> float:
        """The distance between the two heads whose scores are most alike."""
        gaps = (float(np.abs(a - b).max()) for a, b in combinations(self.scores, 2))
        return min(gaps, default=np.inf)

    def to_model(self) -> AttentionModel:
        d = self.v.shape[1]
        scores, v, offset = (
            np.clip(np.nan_to_num(p), -1e99, 1e99)
            for p in (self.scores, self.v, np.array(self.offset))
        )
        b = scores[:, :, d] if scores.shape[2] > d else None
        return AttentionModel(scores[:, :, :d], v, b, offset)


@dataclass(frozen=True)
class Estimate:
    """Medians, over draws of the error, and how far above them the error could still be."""

    scores: float
    values: float
    relative: float
    margin: float

    @classmethod
    def from_draws(cls, weights: Weights, draws: Floats) -> "Estimate":
        """Each row of `draws` holds the `sizes` of one possible error."""
        draws = np.nan_to_num(draws, nan=1e99, posinf=1e99)
        norms = np.nan_to_num(weights.sizes()[2:])
        ratios = np.minimum([float(max(map(relative, draw[2:], norms))) for draw in draws], 1e99)
        worst = np.maximum(draws[:, :2].max(axis=1), ratios)
        scores, values = np.median(draws[:, :2], axis=0)
        margin = max(2.0, 1.4 * worst.max() / (np.median(worst) + _TINY))
        estimate = cls(float(scores), float(values), float(np.median(ratios)), float(margin))
        blur = scores * margin / (weights.separation() + _TINY)
        if estimate.shortfall() <= 1 and blur > 1 / 4:
            # How two heads share their v is inverse to their distance, so it is only as well
            # known as that distance. A linear estimate misses this.
            return replace(estimate, values=max(values, min(1, blur) * np.abs(weights.v).max()))
        return estimate

    @property
    def error(self) -> float:
        return max(self.scores, self.values)

    def shortfall(self, tolerance: float | None = None) -> float:
        """By what factor the error must still fall. At 1 or less it is good enough."""
        unpinned = shortfall(max(self.error, self.relative), self.margin)
        return min(1e12, max(unpinned, self.error / (tolerance or np.inf)))

    def recovery(self, weights: Weights, scale: Scale, **more: Any) -> Recovery:
        return Recovery(
            weights.to_model(),
            self.error,
            score_error=self.scores,
            value_error=self.values,
            relative_error=self.relative,
            margin=self.margin,
            scale=(max(scale.u, scale.q), scale.q),
            **more,
        )


@dataclass(frozen=True)
class Joint:
    """The units in which the unknowns are of order 1. `signal` is the size of f(X) - f([q])."""

    dim: int
    scale: Scale
    signal: float
    bias: bool
    offset: bool

    def problem(self, samples: Samples) -> SigmoidSum:
        probes, n, root = samples.probes, len(samples), self.dim**0.5
        u, q = (probes.x - probes.q) / self.scale.u, probes.q / self.scale.q
        ones = np.ones((n, 1))
        extended = np.hstack([q, ones]) if self.bias else q
        B, E = probes.q * root / self.scale.u, ones[:, : int(self.offset)]
        if self.scale.q > 2 * self.scale.u:  # q . v_sum would swamp all else, so it is set free
            B, E = 0 * B, np.hstack([q, E])
        return SigmoidSum(
            y=samples.y / self.signal,
            sd=samples.sd / self.signal,
            F=(u[:, :, None] * extended[:, None]).reshape(n, -1),
            s=probes.log_odds[:, None],
            P=u * root,
            c=0 * ones,
            B=B,
            E=E,
        )

    def unanswered(self, probes: Probes) -> SigmoidSum:
        return self.problem(
            Samples(probes, np.zeros(len(probes)), np.full(len(probes), self.signal))
        )

    def weights(self, heads: Unknowns) -> Weights:
        scores = heads.a.reshape(len(heads), self.dim, -1) / self.scale.u
        scores[:, :, : self.dim] /= self.scale.q
        v = heads.v * self.signal * self.dim**0.5 / self.scale.u
        return Weights(scores, v, float(heads.t[-1]) * self.signal if self.offset else 0.0)


def estimate_error(
    problem: SigmoidSum,
    heads: Unknowns,
    weights: Callable[[Unknowns], Weights],
    rng: np.random.Generator,
) -> tuple[Estimate, Floats]:
    """Draw from N(0, s^2 (J^T J)^-1) and map to the weights. Also returns that matrix's factor."""
    information, gradient = problem.normal_equations(heads)
    factor = error_factor(information)
    noise = rng.normal(size=(_DRAWS, heads.size)) * max(problem.misfit(heads), 1e-9)
    # A descent that stalled in a flat valley is off by the step that it failed to take, too.
    steps = (noise + gradient @ factor) @ factor.T
    # Steps of a size at which `weights` is linear, and its own rounding does not show.
    shrink = 1e-8 / (np.abs(steps).max() + _TINY)
    centre = weights(heads)
    draws = np.array([(weights(heads.moved(step * shrink)) - centre).sizes() for step in steps])
    return Estimate.from_draws(centre, draws / shrink), factor


def residual_sample(problem: SigmoidSum, heads: Unknowns) -> list[float]:
    """For the report."""
    spaced = problem.rows(slice(None, None, len(problem) // 1000 + 1))
    return list(np.nan_to_num(spaced.residuals(heads)).round(3).tolist())
