"""Finding the heads from a random start.

With a few heads too many, descent rarely sticks. So each attempt adds spare heads, descends, and
then drops the heads that matter least. The number of attempts is fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from attacks.solvers.head_problem import Unknowns
from attacks.solvers.least_squares import damped_solve
from attacks.solvers.sigmoids import SigmoidSum
from attention_core.numbers import rms

AT_THE_FLOOR = 2.5  # a misfit up to this is noise: the floor itself is only an estimate
_ATTEMPTS = 8
_MOST_SIGNS_TO_TRY = 14
_FIRST_LEVEL = 3e-3  # of a signal of 1. Spare heads converge slowly below it, so they go first.


@dataclass(frozen=True)
class Found:
    heads: Unknowns
    misfit: float
    heads_needed: int | None = None  # a larger count that did reach the floor

    @property
    def converged(self) -> bool:
        return self.misfit <= AT_THE_FLOOR


def search(
    problem: SigmoidSum,
    count: int,
    known: bool,
    rng: np.random.Generator,
    start: Unknowns | None = None,
    report: Callable[[int, int], None] = lambda done, total: None,
) -> Found:
    """Fit `count` heads or, unless that count is `known`, as few as the samples need."""
    if problem.s.any():
        return _search(problem, count, known, rng, start, report)
    # On two tokens, negating a head changes only a linear term. Allow any such term, then
    # choose the signs that cancel it.
    own, linear = problem.E.shape[1], problem.P + 2 * problem.B
    relaxed = replace(problem, E=np.hstack([problem.E, linear]))
    start = start and replace(start, t=np.append(start.t, np.zeros(linear.shape[1])))
    found = _search(relaxed, count, known, rng, start, report)
    a, v, t = found.heads.a, found.heads.v, found.heads.t
    if len(v) <= _MOST_SIGNS_TO_TRY:
        choices = np.array(list(product((0, 1), repeat=len(v))))
        flipped = choices[np.linalg.norm(choices @ v + t[own:], axis=1).argmin()]
    else:
        flipped = np.linalg.lstsq(v.T, -t[own:])[0] > 0.5
    signs = (1.0 - 2.0 * flipped)[:, None]
    heads = problem.fitted(Unknowns(a * signs, v * signs, t[:own]), 20, damping=1e-6)
    return replace(found, heads=heads, misfit=problem.misfit(heads))


def _search(
    problem: SigmoidSum,
    count: int,
    known: bool,
    rng: np.random.Generator,
    start: Unknowns | None,
    report: Callable[[int, int], None],
) -> Found:
    best: Unknowns | None = None
    for attempt in range(_ATTEMPTS):
        report(attempt, _ATTEMPTS)
        base = start if attempt == 0 else None if attempt % 3 == 0 else best
        missed = rms(problem.y - problem.predict(base)) if base else 1.0
        level = min(_FIRST_LEVEL, missed / 30)
        eased = problem.with_sd(np.maximum(problem.sd, level))
        spare = 2 + count // 6
        wide = grown(problem, base, spare if base else count + spare, rng, min(missed, 1.0))
        heads = wide = _ease_down(eased, wide, 50, level, damping=1e-2 if base else 1.0)
        while len(heads) > count:
            heads = _ease_down(eased, without_weakest(eased, heads), 6, level)
        heads = _ease_down(eased, heads, 30, level)
        if not known:
            heads = fewest(eased, heads, level)
        heads = problem.fitted(heads, 40, damping=1e-6)
        if best is None or problem.cost(heads) < problem.cost(best):
            best = heads
        if problem.misfit(best) <= AT_THE_FLOOR:
            best = best if known else fewest(problem, best)
            return Found(best, problem.misfit(best))
        if eased.misfit(wide) < 1.2 and eased.misfit(heads) > 3 * AT_THE_FLOOR and attempt >= 2:
            needed = fewest(eased, wide, level)
            if len(needed) > count and problem.misfit(problem.fitted(needed, 20)) <= AT_THE_FLOOR:
                return Found(best, problem.misfit(best), len(needed))
    assert best is not None
    return Found(best, problem.misfit(best))


def grown(
    problem: SigmoidSum,
    base: Unknowns | None,
    count: int,
    rng: np.random.Generator,
    size: float = 1.0,
) -> Unknowns:
    """`base` with `count` more heads, random and faint."""
    a = rng.normal(0, 0.6, (count, problem.F.shape[1]))
    v = rng.normal(0, 0.03 * size, (count, problem.P.shape[1]))
    if base is None:
        return Unknowns(
            a, v, np.asarray(np.linalg.lstsq(problem.E, problem.y)[0], dtype=np.float64)
        )
    return Unknowns(np.vstack([base.a, a]), np.vstack([base.v, v]), base.t)


def without_weakest(problem: SigmoidSum, heads: Unknowns) -> Unknowns:
    """Drop the head whose loss costs least once the other heads' v are solved again."""
    columns = problem.linear_part(heads)
    y, width = problem.y / problem.sd, heads.v.shape[1]
    gram, right = columns.T @ columns, y @ columns
    damping = 1e-13 * float(np.trace(gram)) / len(gram)
    options = []
    for h in range(len(heads)):
        kept = np.delete(np.arange(len(gram)), np.s_[h * width : (h + 1) * width])
        solution = damped_solve(gram[np.ix_(kept, kept)], right[kept], damping)
        v, t = np.split(solution, [(len(heads) - 1) * width])
        options.append(replace(heads, a=np.delete(heads.a, h, 0), v=v.reshape(-1, width), t=t))
    return min(options, key=problem.cost)


def fewest(problem: SigmoidSum, heads: Unknowns, level: float = 0.0) -> Unknowns:
    """Drop heads for as long as the samples cannot tell, or the misfit stays within `level`."""
    while len(heads) > 1:
        fewer = _ease_down(problem, without_weakest(problem, heads), 15, level, damping=1e-5)
        within_level = level >= problem.sd.max() and problem.misfit(fewer) <= 1
        if _worth_a_head(problem, heads, fewer) and not within_level:
            break
        heads = fewer
    return heads


def with_one_more(
    problem: SigmoidSum, heads: Unknowns, rng: np.random.Generator
) -> Unknowns | None:
    """A clearly better fit with another head, if one is found.

    Under heavy noise a wrong model can sit close to the floor; this is the sharper test.
    """
    missed = rms(problem.y - problem.predict(heads))
    wide = problem.fitted(grown(problem, heads, 1, rng, missed), 25, rough=True, damping=1e-5)
    return wide if _worth_a_head(problem, wide, heads) else None


def _worth_a_head(problem: SigmoidSum, more: Unknowns, fewer: Unknowns) -> bool:
    """A head that only fits noise gains about one unit of cost per unknown."""
    by_chance = (3 * (more.size - fewer.size) + 30) * problem.misfit(more) ** 2
    return problem.cost(fewer) - problem.cost(more) > by_chance


def _ease_down(
    eased: SigmoidSum, heads: Unknowns, iterations: int, level: float, damping: float = 1e-3
) -> Unknowns:
    noise_shows = level < eased.sd.max()
    return eased.fitted(
        heads,
        iterations,
        rough=level > 1e-4,
        enough=0.0 if noise_shows else 1.0,
        damping=damping,
    )
