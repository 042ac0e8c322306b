"""Choosing the probes' size from the answers alone.

The even part of u -> f(q + u, q) is sum_h c_h tanh(s_h / 2) / 2. Per unit of u it triples with u
while the scores are small, and stops growing once they are large, so two rungs of a ladder give
the spread of the scores.
"""

from dataclasses import dataclass

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import Asking, AttackFailure, Round, Target
from attacks.fit.noise import COARSE_STEP, FINE_STEP, Floor, inputs_are_fine, roughness
from attacks.solvers.probes import SPREAD, Probes, Scale, directions
from attacks.solvers.search import AT_THE_FLOOR
from attention_core.models.attention import AttentionModel
from attention_core.numbers import Numbers, rms
from attention_core.precision import EPSILON
from attention_core.queries import Queries

_RAYS = 8
_RUNG = 3.0
_MOST_RUNGS = 14
_FLOAT16_SIGNAL = 1e3  # leaves room for the tails below 65504, its largest number
_WANTED_FLOOR = 1e-5  # of the signal; stretching the probes stops here


@dataclass(frozen=True)
class Calibration:
    scale: Scale
    signal: float  # the size of f(X) - f([q])
    floor: Floor
    noise_is_fresh: bool  # known only on a coarse input grid, where the lines are plain repeats

    def diagnostics(self) -> dict[str, float]:
        return {"u_norm": self.scale.u, "q_norm": self.scale.q, "noise_floor": self.floor.total}


@dataclass(frozen=True)
class _Rung:
    scale: Scale
    even: float  # per unit of u
    odd: float
    clear: bool  # whether the even part stands above the noise
    blur: float  # the answers' error over the signal

    @property
    def gain(self) -> float:
        """The whole signal, per unit of u."""
        return float(np.hypot(self.even, self.odd))


def calibrate(target: Target) -> Asking[Calibration]:
    root = target.dim**0.5
    scale = Scale(SPREAD * root * target.probe_scale, 1.0).within(target)
    first = yield from roughness(target, scale, "calibrate/noise", FINE_STEP)
    if not first.size < 1e100:
        raise AttackFailure(
            "calibrate", "the answers are too large to square", "--method paper", CauseCode.OVERFLOW
        )
    excess = max(first.excess, target.noise)
    # Rounding to fixed decimals and added noise stay the same size when the tokens grow.
    fixed = float(np.hypot(excess, first.rounding * (target.precision.kind == "decimals")))
    # With biases no stretching lifts the signal, and it takes more rays to see it through noise.
    murky = target.bias and fixed > 0.01 * first.size
    ladder = _Ladder(target, excess, _RAYS * (12 if murky else 1))
    rung, spread = yield from ladder.climb(_stretched(target, scale, fixed, first.size / scale.u))
    if target.bias and not murky:
        rung, spread = yield from _past_the_bias(ladder, rung, spread)
    scale = Scale(rung.scale.u * SPREAD / spread, rung.scale.q)
    if not target.bias:  # f([q]) carries nothing about W, so it should not use up the digits
        scale = scale.stretched(max(1.0, SPREAD * root * scale.q / scale.u) ** 0.5)
    scale = _stretched(target, scale.within(target), fixed, rung.gain)
    if str(target.precision) == "float16":
        longest = _FLOAT16_SIGNAL / (rung.gain + 1e-300)
        q = scale.q if target.bias else scale.q * max(1.0, scale.u / longest)
        scale = Scale(min(scale.u, longest), min(q, longest)).within(target)
    floor = yield from _measure_floor(target, scale, rung.gain * scale.u)
    signal = max(rung.gain * scale.u, floor.total, 1e-100)
    return Calibration(scale, signal, floor, noise_is_fresh=first.excess > 0)


def _stretched(target: Target, scale: Scale, fixed_error: float, gain: float) -> Scale:
    """(L u, q / L) has the same scores and L times the signal, unless there are biases."""
    signal = max(gain * scale.u, fixed_error, 1e-300)
    factor = 1.0 if target.bias else max(1.0, fixed_error / (_WANTED_FLOOR * signal))
    if str(target.precision) == "float16":
        factor = min(factor, max(1.0, _FLOAT16_SIGNAL / signal))
    return scale.stretched(factor).within(target)


class _Ladder:
    def __init__(self, target: Target, noise: float, rays: int) -> None:
        self.target = target
        self._noise = noise
        self._asked = 0
        rng = target.random("calibrate/rays")
        self._u, self._q = (directions(rays, target.dim, rng) for _ in range(2))

    def climb(self, scale: Scale) -> Asking[tuple[_Rung, float]]:
        """A rung near the right size, and the spread of its scores."""
        upper = yield from self._rung(scale)
        lower = yield from self._rung(Scale(upper.scale.u / _RUNG, upper.scale.q))
        first, spread, went = upper, _spread(upper, lower), 0
        for _ in range(_MOST_RUNGS):
            if spread < 0.8 and went >= 0:
                larger = self._allowed(Scale(upper.scale.u * _RUNG, upper.scale.q))
                if larger.u * larger.q < 2 * upper.scale.u * upper.scale.q or self._overflows(
                    upper
                ):
                    break
                lower, upper, went = upper, (yield from self._rung(larger)), 1
            elif spread > 4.5 and went <= 0:
                smaller = self._smaller(lower.scale)
                if smaller.u * smaller.q > lower.scale.u * lower.scale.q / 2:
                    break
                upper, lower, went = lower, (yield from self._rung(smaller)), -1
            else:
                break
            spread = _spread(upper, lower)
        else:
            if not upper.clear:  # no even part at any size, as with W = 0, or W and -W
                return first, SPREAD
        return upper, spread

    def _overflows(self, rung: _Rung) -> bool:
        return (
            str(self.target.precision) == "float16" and rung.gain * rung.scale.u > _FLOAT16_SIGNAL
        )

    def _smaller(self, scale: Scale) -> Scale:
        if self.target.bias:
            return self._allowed(Scale(scale.u / _RUNG, scale.q))
        return self._allowed(Scale(scale.u, scale.q / _RUNG))  # keeps the signal up

    def _allowed(self, scale: Scale) -> Scale:
        """Both q + u and q - u must be within the cap."""
        scale, half = scale.within(self.target), (self.target.max_norm or np.inf) / 2
        q = min(scale.q * max(1.0, scale.u / half), half)
        return Scale(min(scale.u * scale.q / q, half), q)

    def _rung(self, scale: Scale) -> Asking[_Rung]:
        scale = self._allowed(scale)
        q = self.target.admissible(self._q * scale.q)
        ahead = self.target.admissible(q + self._u * scale.u)
        tokens = Numbers(np.vstack([q, ahead, self.target.admissible(2 * q - ahead)]))
        rows = np.arange(3 * len(q))
        self._asked += 1
        reply = yield Round(
            f"calibrate/scale/{self._asked}",
            Queries.two_token(tokens, rows, rows % len(q), rows >= len(q), 1),
            {"u": scale.u, "q": scale.q},
        )
        scale = Scale(reply.notes["u"], reply.notes["q"])
        base, plus, minus = y = reply.answers.values.reshape(3, -1)
        error = float(np.hypot(rms(reply.rounding), self._noise)) + 100 * EPSILON * rms(y)
        even = max(0.0, rms((plus + minus) / 2 - base) ** 2 - 1.5 * error**2) ** 0.5
        odd = rms(plus - minus) / 2
        clear = even > max(4 * error * (_RAYS / len(base)) ** 0.25, 1e-4 * odd)
        return _Rung(
            scale, even / scale.u, odd / scale.u, clear, error / (rms(y[1:] - base) + 1e-300)
        )


def _spread(upper: _Rung, lower: _Rung) -> float:
    """The standard deviation of the upper rung's scores, taking them to be normal."""
    if not upper.clear:
        return 0.1
    spreads, z = np.geomspace(20, 0.1, 60), np.linspace(-4, 4, 81)
    ratio = upper.scale.u * upper.scale.q / (lower.scale.u * lower.scale.q)
    high, low = (
        np.sqrt(np.average(np.tanh(np.outer(spreads / r, z) / 2) ** 2, 1, np.exp(-(z**2) / 2)))
        for r in (1, ratio)
    )
    if lower.clear:
        return float(np.interp(upper.even / lower.even, high / low, spreads))
    # The odd part is sum_h c_h / 2, a cruder yardstick: the heads' v may cancel in it.
    return min(4.5, float(np.interp(-upper.even / (upper.odd + 1e-300), -high, spreads)))


def _past_the_bias(ladder: _Ladder, rung: _Rung, spread: float) -> Asking[tuple[_Rung, float]]:
    """Grow q until W q is at least as large as b, or b would hide W."""
    for _ in range(6):
        u = rung.scale.u * SPREAD / spread
        if 8 * rung.scale.q > (ladder.target.max_norm or np.inf):
            break
        longer, longer_spread = yield from ladder.climb(Scale(u / 2, 4 * rung.scale.q))
        # A longer q also makes f([q]) larger, and with it the rounding of a float.
        if (
            not longer.clear
            or longer.blur > 0.02
            or longer.scale.u * SPREAD / longer_spread < u / 2.3
        ):
            break
        rung, spread = longer, longer_spread
    return rung, spread


def _measure_floor(target: Target, scale: Scale, signal: float) -> Asking[Floor]:
    fine = yield from roughness(target, scale, "calibrate/floor", FINE_STEP, lines=6)
    excess = fine.excess
    if inputs_are_fine(target):
        coarse = yield from roughness(target, scale, "calibrate/floor/coarse", COARSE_STEP)
        if coarse.excess > max(1e-5 * signal, 2 * excess):
            excess = coarse.excess
    noise = target.noise
    if excess > 2 * noise:  # undeclared: see whether it shrinks with the tokens
        faint = Scale(scale.u / 100, scale.q / 100).within(target)
        unscaled = yield from roughness(target, faint, "calibrate/floor/faint", FINE_STEP)
        if unscaled.excess > excess / 4:
            noise = rms(np.array([excess, unscaled.excess]))
    # Float arithmetic on an offset looks like faint noise, but still grows with the tokens.
    roundoff = excess if excess > 2 * noise or excess < 2e-6 * signal else 0.0
    if target.compute:
        roundoff = max(roundoff, 10.0**-target.compute.digits * fine.size)
    elif str(target.precision) in ("float32", "float64"):  # most likely computed in that type
        roundoff = 1.5 * max(roundoff, fine.rounding)  # a few lines miss its long tail
    # Our own float64 arithmetic sets a floor too.
    return Floor(fine.rounding, noise, max(roundoff, 2 * EPSILON * max(fine.size, signal)))


def measured_errors(
    calibration: Calibration, copy: AttentionModel, probes: Probes, misfit: float
) -> dict[str, float]:
    """The floor as verification needs it, raised to what the fit's residuals showed."""
    floor, more = calibration.floor, float(np.clip(misfit, 1, AT_THE_FLOOR))
    hidden = floor.rounding * (more**2 - 1) ** 0.5 if more > 1.15 else 0.0
    magnitude = rms(copy.in_floats().magnitude(probes.to_queries())) + 1e-300
    return {"noise": floor.noise * more, "roundoff": (floor.roundoff * more + hidden) / magnitude}
