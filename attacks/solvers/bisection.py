"""Exact values from coarse answers: where an answer changes, f is exactly on a known boundary.

All lines take each step together, so a step is one round.
"""

from dataclasses import dataclass

import numpy as np

from attacks.conversation import Asking, NoMoreQueries, Reply, Round, Target
from attacks.solvers.probes import Probes, Samples, Scale
from attention_core.numbers import Floats, Integers


@dataclass(frozen=True)
class Crossings:
    """Points where the answer rises above `below`."""

    probes: Probes
    line: Integers  # which of the lines each is on
    below: Floats
    rise: Floats  # of the answer along the whole line
    width: Floats  # of the final bracket, as a share of its line


def line_ends(starts: Probes, ends: Floats) -> Probes:
    """Both ends of each line, in turn, so that a round cut short still holds whole lines."""
    count = len(starts)
    return (starts + starts.at(ends))[np.arange(2 * count).reshape(2, count).T.ravel()]


def most_steps(target: Target, scale: Scale, length: float) -> int:
    """How often a line of this length can be halved before the inputs' rounding stops it."""
    rounding = target.input_precision or target.compute
    size = np.array(max(scale.u, scale.q) / target.dim**0.5)
    step = float(rounding.step(size)) if rounding else 0.0
    return int(np.log2(length / target.dim**0.5 / max(step, 1e-13 * float(size)) + 1))


def bisect(target: Target, name: str, ends: Reply, steps: int) -> Asking[Crossings]:
    """Halve each line of `line_ends` whose two answers differ, until the queries run out."""
    pairs = np.arange(len(ends.queries) // 2 * 2).reshape(-1, 2)
    y = ends.answers.values
    pairs = pairs[y[pairs[:, 0]] != y[pairs[:, 1]]]
    lower, upper = np.take_along_axis(pairs, np.argsort(y[pairs], axis=1), axis=1).T
    probes = Probes.from_queries(ends.queries)
    lines, low, high = probes[lower], probes.x[lower], probes.x[upper]
    length = np.linalg.norm(high - low, axis=1)
    for step in range(steps if len(lines) else 0):
        middles = lines.at(target.admissible((low + high) / 2)).to_queries()
        try:
            reply = yield Round(f"{name}/{step + 1}", middles, optional=True)
        except NoMoreQueries:
            break
        asked = np.arange(len(reply.queries))
        middle, above = Probes.from_queries(reply.queries).x, reply.answers.values > y[lower[asked]]
        high[asked[above]], low[asked[~above]] = middle[above], middle[~above]
    width = np.linalg.norm(high - low, axis=1) / np.maximum(length, 1e-300)
    return Crossings(lines.at((low + high) / 2), lower // 2, y[lower], y[upper] - y[lower], width)


def rounding_boundaries(target: Target, crossings: Crossings, noise: float) -> Samples:
    """The true values at the crossings: halfway to the next number of the format."""
    below = crossings.below
    # Going up from -1, say, the step is that of the numbers just above.
    step = target.precision.step(below + target.precision.step(below) / 100)
    bracket = (crossings.rise + np.median(np.append(crossings.rise, 0))) * crossings.width / 12**0.5
    return Samples(crossings.probes, below + step / 2, np.hypot(bracket, noise))
