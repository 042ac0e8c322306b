"""Getting samples for the joint fit: plainly, by averaging repeats, or by bisection."""

from dataclasses import dataclass

import numpy as np

from attacks.conversation import Asking, Reply, Round, Target
from attacks.fit import rounding_steps
from attacks.fit.calibration import Calibration
from attacks.fit.noise import inputs_are_fine
from attacks.solvers import bisection
from attacks.solvers.head_problem import Unknowns
from attacks.solvers.joint import Joint
from attacks.solvers.probes import Probes, Samples, directions, draw_probes, presses_on_cap
from attention_core.numbers import Floats

_POOL = 6  # candidates for each probe that is chosen
_MOST_REACH = 300.0


@dataclass(frozen=True)
class Guide:
    """The fit so far, and the factor of its covariance."""

    joint: Joint
    heads: Unknowns
    factor: Floats
    relative_error: float


class Sampler:
    """Every round is named `samples/N`; its notes say how to read it."""

    def __init__(self, target: Target, calibration: Calibration) -> None:
        self._target = target
        self._calibration = calibration
        self._rounds = 0
        self.spent = 0
        self.tactics: set[str] = set()

    @property
    def can_average(self) -> bool:
        """Whether noise dominates, and a slightly moved repeat draws it anew."""
        floor = self._calibration.floor
        audible = floor.noise > max(2 * floor.rounding, 1e-4 * self._calibration.signal)
        return audible and (inputs_are_fine(self._target) or self._calibration.noise_is_fresh)

    def independent(self, samples: Samples) -> Samples:
        """On a coarse input grid probes recur, and only fresh noise then tells anything new."""
        calibration = self._calibration
        renewed = (
            calibration.noise_is_fresh and calibration.floor.noise > calibration.floor.rounding
        )
        if inputs_are_fine(self._target) or renewed:
            return samples
        return samples.distinct(odd=not self._target.bias)

    def plain(self, count: int, guide: Guide | None, repeats: int = 1) -> Asking[Samples]:
        rng = self._next_stream()
        probes = self._choose(count, guide, rng)[np.repeat(np.arange(count), repeats)]
        if repeats > 1 and inputs_are_fine(self._target):
            # Noise that is fixed per input is new for an input that differs in the last digits.
            nudged = probes.x * (1 - 2e-6 * rng.random(probes.x.shape))
            probes = probes.at(self._target.admissible(nudged))
        return (yield from self._ask(probes, {"repeats": repeats}))

    def bisected(self, count: int, guide: Guide | None, steps: int) -> Asking[Samples]:
        rng = self._next_stream()
        starts = self._choose(count, guide, rng)
        ends = starts.x + directions(count, self._target.dim, rng) * rounding_steps.line_length(
            self._calibration
        )
        lines = bisection.line_ends(starts, self._target.admissible(ends))
        return (yield from self._ask(lines, {"steps": steps}))

    def _next_stream(self) -> np.random.Generator:
        self._rounds += 1
        return self._target.random(f"samples/{self._rounds}")

    def _ask(self, probes: Probes, notes: dict[str, int]) -> Asking[Samples]:
        name = f"samples/{self._rounds}"
        reply = yield Round(name, probes.to_queries(), notes, optional=True)
        self.spent += len(reply.queries)
        samples = self._averaged(reply, reply.notes.get("repeats", 1))
        if "steps" in reply.notes:
            steps = reply.notes["steps"]
            crossings = yield from bisection.bisect(
                self._target, f"bisect/{self._rounds}", reply, steps
            )
            if len(crossings.probes):
                self.spent += steps * len(crossings.probes)
                self.tactics.add(rounding_steps.TACTIC)
                excess = self._calibration.floor.excess
                return bisection.rounding_boundaries(self._target, crossings, excess)
        return samples

    def _averaged(self, reply: Reply, repeats: int) -> Samples:
        if repeats > 1:
            self.tactics.add("averaging repeats")
        starts = np.arange(0, len(reply.queries), repeats)
        counts = np.diff(starts, append=len(reply.queries))
        y = np.add.reduceat(reply.answers.values, starts) / counts
        sd = self._calibration.floor.sd(reply.rounding[starts]) / np.sqrt(counts)
        return Samples(Probes.from_queries(reply.queries)[starts], y, sd)

    def _choose(self, count: int, guide: Guide | None, rng: np.random.Generator) -> Probes:
        """Random probes or, given a fit, the ones about whose answers it is least sure."""
        target, scale = self._target, self._calibration.scale
        if guide is None:
            return draw_probes(target, scale, count, rng)
        chosen = []
        for start in range(0, count, 1000):
            pool = draw_probes(target, scale, _POOL * min(1000, count - start), rng)
            if presses_on_cap(target, scale):
                pool = self._steered(pool, guide, rng)
            elif (reach := self.reach(guide)) > 1:
                pool = self._lengthened(pool, guide, reach, rng)
            problem = guide.joint.unanswered(pool)
            expected = problem.predict(guide.heads) * guide.joint.signal
            sd = self._calibration.floor.sd(target.precision.step(expected) / 12**0.5)
            doubt = np.linalg.norm(problem.jacobian(guide.heads) @ guide.factor, axis=1) / sd
            chosen.append(pool[rng.permutation(np.argsort(-doubt)[: len(pool) // _POOL])])
        return Probes.concatenate(chosen)

    def _steered(self, pool: Probes, guide: Guide, rng: np.random.Generator) -> Probes:
        """Under a cap, scores are small unless u is long and points along some W_h q."""
        d, cap = self._target.dim, self._target.max_norm or 1.0
        W = guide.joint.weights(guide.heads).scores[:, :, :d]
        a = (W[rng.integers(len(W), size=len(pool))] @ pool.q[:, :, None])[:, :, 0]
        a /= np.linalg.norm(a, axis=1, keepdims=True) + 1e-300
        x = pool.x + rng.normal(0, cap, (len(pool), 1)) * a - rng.random((len(pool), 1)) * pool.q
        x *= cap / (np.linalg.norm(x, axis=1, keepdims=True) + 1e-300)
        return pool.at(self._target.admissible(np.nan_to_num(x)))

    def reach(self, guide: Guide) -> float:
        """How many times longer u may be, given how well the scores' directions are known."""
        target, calibration = self._target, self._calibration
        fixed_error = calibration.floor.noise > calibration.floor.rounding
        if not (target.bias and (fixed_error or target.precision.kind == "decimals")):
            return 1.0
        limits = [_MOST_REACH, 0.5 / (guide.relative_error + 1e-300)]
        if target.max_norm:
            limits.append(0.5 * target.max_norm / calibration.scale.u)
        if "float16" in (str(target.precision), str(target.input_precision)):
            limits.append(1e3 / max(calibration.signal, calibration.scale.u))
        return min(limits)

    def _lengthened(
        self, pool: Probes, guide: Guide, reach: float, rng: np.random.Generator
    ) -> Probes:
        """Biases rule out stretching, but u keeps a head's score as it grows across W q + b."""
        self.tactics.add("long probes across a head's scores")
        scores = guide.joint.weights(guide.heads).scores
        extended = np.hstack([pool.q, np.ones((len(pool), 1))])[:, :, None]
        a = (scores[rng.integers(len(scores), size=len(pool))] @ extended)[:, :, 0]
        across = directions(len(pool), self._target.dim, rng) * self._calibration.scale.u * reach
        across -= a * ((across * a).sum(axis=1) / ((a * a).sum(axis=1) + 1e-300))[:, None]
        return pool.at(self._target.admissible(pool.x + across))
