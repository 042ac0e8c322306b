"""Measuring the answers' error without a model: along a short line, the true f is a cubic."""

from dataclasses import dataclass

import numpy as np

from attacks.conversation import Asking, Reply, Round, Target
from attacks.solvers.probes import Probes, Scale, draw_probes
from attention_core.numbers import Floats, rms
from attention_core.precision import EPSILON

FINE_STEP = 2e-5  # shows noise and float32 arithmetic, and is smooth even to float64
COARSE_STEP = 5e-3  # shows 16-bit arithmetic, which does not move at all over a fine step
_POINTS = 8


@dataclass(frozen=True)
class Roughness:
    excess: float  # the standard deviation of the error beyond the stated rounding
    rounding: float
    size: float  # of the answers


@dataclass(frozen=True)
class Floor:
    """The answers' error at the working scale."""

    rounding: float
    noise: float  # does not depend on the tokens' size
    roundoff: float  # grows with it

    @property
    def excess(self) -> float:
        return float(np.hypot(self.noise, self.roundoff))

    @property
    def total(self) -> float:
        return float(np.hypot(self.rounding, self.excess))

    def sd(self, rounding: Floats) -> Floats:
        """Per answer. Floats near zero are rounded finely, but none is trusted without limit."""
        return np.sqrt(rounding**2 + (0.2 * self.rounding) ** 2 + self.excess**2 + 1e-300)


def inputs_are_fine(target: Target) -> bool:
    return target.input_precision is None or target.input_precision.digits >= 7


def roughness(
    target: Target, scale: Scale, name: str, step: float, lines: int = 3
) -> Asking[Roughness]:
    """What a cubic cannot explain. On a coarse input grid, the lines are plain repeats."""
    rng, inside = target.random(name), Scale(0.9 * scale.u, 0.9 * scale.q)
    starts, ends = (draw_probes(target, inside, lines, rng) for _ in range(2))
    line = np.repeat(np.arange(lines), _POINTS)
    along = np.tile(np.arange(_POINTS), lines)[:, None] * step * inputs_are_fine(target)
    x, q = (
        target.admissible(a[line] + along * (b[line] - a[line]))
        for a, b in ((starts.x, ends.x), (starts.q, ends.q))
    )
    reply: Reply = yield Round(name, Probes(x, q, starts.k[line], starts.m[line]).to_queries())
    y = reply.answers.values.reshape(-1, _POINTS).T
    powers = np.vander(np.linspace(-1, 1, _POINTS), 4)
    moves = y - y[0]
    residuals = moves - powers @ np.linalg.lstsq(powers, moves)[0]
    measured = rms(residuals) * (_POINTS / (_POINTS - 4)) ** 0.5
    rounding = max(rms(reply.rounding), EPSILON * rms(y))
    excess = (measured**2 - rounding**2) ** 0.5 if measured > 1.4 * rounding else 0.0
    return Roughness(excess, rounding, rms(y))
