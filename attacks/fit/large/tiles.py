"""One tile of a large fit: a single attention query q, and a block of directions for u.

Tiles are fitted one after another, each given the ones before it. So that the final error counts
every inherited one, each result carries a few draws of its own error, which later tiles pass on.
"""

from dataclasses import dataclass

import numpy as np

from attacks.solvers.head_problem import Unknowns
from attacks.solvers.least_squares import damped_solve
from attacks.solvers.search import AT_THE_FLOOR
from attacks.solvers.sigmoids import SigmoidSum
from attention_core.numbers import Floats

DRAWS = 9
VALUE_UNIT = 4.0  # makes v of order 1 over the square root of a block's width
_RESTARTS = 12


@dataclass(frozen=True)
class TileSamples:
    """`u` is in units of the probes' norm: the anchor's directions, then any block's."""

    u: Floats
    log_odds: Floats
    y: Floats
    sd: Floats

    def __add__(self, other: "TileSamples") -> "TileSamples":
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        return TileSamples(*map(np.concatenate, pairs))


@dataclass(frozen=True)
class Given:
    """Entries that earlier tiles found: (1 + DRAWS, H, count), the value and then its errors."""

    a: Floats  # along the leading directions of u
    v: Floats


def tile_problem(samples: TileSamples, given: Given) -> SigmoidSum:
    u, known_a, known_v = samples.u, given.a.shape[2], given.v.shape[2]
    P = VALUE_UNIT * u[:, known_v:]
    return SigmoidSum(
        y=samples.y,
        sd=samples.sd,
        F=u[:, known_a:],
        s=samples.log_odds[:, None] + u[:, :known_a] @ given.a[0].T,
        P=P,
        c=VALUE_UNIT * u[:, :known_v] @ given.v[0].T,
        B=0 * P,
        E=np.ones((len(u), 1)),  # f([q]) is one more unknown
    )


def fit_tile(
    problem: SigmoidSum, start: Unknowns, floor: float, rng: np.random.Generator
) -> Unknowns:
    """Descend from `start`, and from points near it while the misfit stays above the floor."""
    eased = problem.with_sd(np.maximum(problem.sd, 1e-3))
    start = Unknowns(start.a, start.v, start.t + np.mean(problem.y - problem.predict(start)))
    best = start
    for attempt in range(_RESTARTS):
        origin = best if attempt % 2 else start
        shaken = rng.random((len(start), 1)) < (0.3 if attempt % 2 else 1.0)
        a = origin.a + shaken * rng.normal(0, min(attempt, 4) / 4, start.a.shape)
        heads = eased.fitted(
            Unknowns(a, origin.v, origin.t), 40, rough=True, enough=1.0, damping=0.03
        )
        heads = problem.fitted(heads, 25, damping=1e-7)
        best = min(best, heads, key=problem.cost)
        if problem.misfit(best) <= AT_THE_FLOOR * floor:
            break
    return best


def with_error_draws(
    problem: SigmoidSum,
    samples: TileSamples,
    given: Given,
    heads: Unknowns,
    rng: np.random.Generator,
) -> tuple[Floats, Floats, Floats]:
    """a, v and t, each stacked on draws of its error: the answers' own, and the inherited."""
    gates, values = problem.gates_and_values(heads)
    score_shifts = samples.u[:, : given.a.shape[2]] @ given.a[1:].transpose(0, 2, 1)
    value_shifts = VALUE_UNIT * samples.u[:, : given.v.shape[2]] @ given.v[1:].transpose(0, 2, 1)
    inherited = (gates * (values * (1 - gates) * score_shifts + value_shifts)).sum(axis=2)
    J = problem.jacobian(heads)
    information = J.T @ J
    damping = 1e-15 * float(np.trace(information)) + 1e-12
    noise = rng.normal(size=inherited.shape) * problem.misfit(heads)
    right = (noise - inherited / problem.sd + problem.residuals(heads)) @ J
    # This keeps a direction without information from looking exact.
    right += rng.normal(size=right.shape) * damping**0.5 * problem.misfit(heads)
    errors = damped_solve(information, right.T, damping).T
    stacked = [heads, *map(heads.shaped_like, errors if errors.any() else errors + 1e6)]
    a, v, t = (np.stack([getattr(h, name) for h in stacked]) for name in ("a", "v", "t"))
    return a, v, t
