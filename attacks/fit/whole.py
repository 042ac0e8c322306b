"""Fitting a small model all at once, and asking for more until its error is small enough."""

from dataclasses import dataclass, replace

import numpy as np

from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Asking,
    AttackFailure,
    Conversation,
    NoMoreQueries,
    Recovery,
    Target,
)
from attacks.fit import failures, rounding_steps
from attacks.fit.calibration import Calibration, measured_errors
from attacks.fit.sampling import Guide, Sampler
from attacks.solvers.head_problem import Unknowns
from attacks.solvers.joint import Estimate, Joint, estimate_error, residual_sample
from attacks.solvers.probes import Samples
from attacks.solvers.search import Found, fewest, search, with_one_more, without_weakest
from attacks.solvers.sigmoids import SigmoidSum
from attention_core.models.attention import AttentionModel

_MOST_ROUNDS = 40
_CALIBRATION_QUERIES = 200  # about; the runner cuts a round that is too long anyway
_SEARCH_SAMPLES = 24  # per unknown; beyond that, samples only polish
_NIL = 1e-30  # only a floating format can show that answers of 0 are not merely small
_PRECISE = 1e-5  # with an error or a floor below this, a wrong model cannot hide in the noise


@dataclass(frozen=True)
class _State:
    problem: SigmoidSum
    found: Found
    estimate: Estimate
    guide: Guide
    doubt: AttackFailure | None


def fit_whole(target: Target, calibration: Calibration) -> Conversation:
    joint = Joint(target.dim, calibration.scale, calibration.signal, target.bias, target.bias)
    sampler, unknowns = Sampler(target, calibration), replace(target, rank=None).unknowns
    first = max((4 if target.heads_known else 3) * unknowns, min(1000, 12 * unknowns))
    samples = yield from sampler.plain(first, None)
    while len(samples) < 1.3 * unknowns + 8:  # an earlier, smaller budget cut the round short
        samples += yield from sampler.plain(first - len(samples), None)
    if not samples.y.any():
        if calibration.floor.total > _NIL * joint.scale.u:
            raise failures.no_signal()
        d = target.dim
        return Recovery(AttentionModel(np.zeros((0, d, d)), np.zeros((0, d))), 0.0)
    samples = sampler.independent(samples)
    state, setbacks = _solve(target, joint, samples, None), 0
    for _ in range(_MOST_ROUNDS):
        setbacks += state.doubt is not None
        if (
            setbacks > 2
            or state.found.heads_needed
            or not _worth_more(target, state, sampler.spent)
        ):
            break
        try:
            more = yield from _more(target, calibration, sampler, state)
        except NoMoreQueries:
            break
        known, samples = len(samples), sampler.independent(samples + more)
        if len(samples) - known < len(more) / 50:  # the input grid has no new probes left
            break
        state = _solve(target, joint, samples, state)
    return _conclude(target, calibration, sampler, samples, state)


def _solve(target: Target, joint: Joint, samples: Samples, before: _State | None) -> _State:
    problem, rng = joint.problem(samples), target.random(f"solve/{len(samples)}")
    start, found = before.found.heads if before else None, None
    if before and before.doubt is None and before.estimate.relative < 0.05:
        heads = problem.fitted(before.found.heads, 30, damping=1e-6)
        found = Found(heads, problem.misfit(heads))
    if found is None or not found.converged:
        found = _search(target, problem, start, rng)
    estimate, factor = estimate_error(problem, found.heads, joint.weights, rng)
    doubt = None if found.converged else failures.not_converged(target, found)
    for _ in range(target.heads + 1):
        if doubt or estimate.relative < _PRECISE or estimate.shortfall() > 1:
            break
        wider = with_one_more(problem, found.heads, rng)
        if wider is None:
            break
        if len(wider) > target.heads:
            wider = without_weakest(problem, wider)
        heads = problem.fitted(wider, 30)
        if problem.cost(heads) > problem.cost(found.heads) - 10 * found.misfit**2:
            doubt = failures.another_head_shows(len(found.heads))
            break
        found = Found(heads, problem.misfit(heads))
        estimate, factor = estimate_error(problem, heads, joint.weights, rng)
    return _State(
        problem, found, estimate, Guide(joint, found.heads, factor, estimate.relative), doubt
    )


def _search(
    target: Target, problem: SigmoidSum, start: Unknowns | None, rng: np.random.Generator
) -> Found:
    most = _SEARCH_SAMPLES * target.heads * (problem.F.shape[1] + target.dim)
    order = rng.permutation(len(problem))
    # The most precise samples, though not those that are so only for being near zero.
    best = order[np.argsort(np.maximum(problem.sd, np.median(problem.sd))[order], kind="stable")]
    found = search(
        problem.rows(best[:most]),
        target.heads,
        target.heads_known,
        rng,
        start,
        lambda done, total: target.progress("searching", done, total),
    )
    heads = problem.fitted(found.heads, 12, damping=1e-5) if len(problem) > most else found.heads
    return replace(found, heads=heads, misfit=problem.misfit(heads))


def _worth_more(target: Target, state: _State, spent: int) -> bool:
    if target.budget is None and spent >= OPEN_ENDED_LIMIT:
        return False
    if state.doubt:
        return True
    # Precise answers that leave the weights wide open point to a spare head; more will not help.
    hopeless = np.median(state.problem.sd) < _PRECISE and state.estimate.shortfall() > 30
    return state.estimate.shortfall(target.tolerance) > 1 and not hopeless


def _more(
    target: Target, calibration: Calibration, sampler: Sampler, state: _State
) -> Asking[Samples]:
    """The error falls with the square root of the count, but by half with each bisection step."""
    unknowns, spent = state.found.heads.size, sampler.spent
    shortfall = 1.5 if state.doubt else state.estimate.shortfall(target.tolerance)
    guide = None if state.doubt else state.guide
    left = max(1, (OPEN_ENDED_LIMIT if target.budget is None else target.budget) - spent)
    # Chosen probes are worth about two random ones.
    wanted = int(np.clip(0.6 * (shortfall**2 - 1) + 0.1, 0.3, 4) * spent)
    if guide and sampler.reach(guide) > 1:  # each round lets the next reach further: keep it short
        wanted = min(wanted, max(3 * unknowns, spent // 2))
    precise = np.quantile(state.problem.sd, 0.1) * calibration.signal
    gain = min(shortfall, 300) * calibration.floor.total / precise
    steps = rounding_steps.steps_for(gain, target, calibration)
    if steps and shortfall**2 * spent > 6 * unknowns * (steps + 2):
        lines = min(3 * unknowns, (left - _CALIBRATION_QUERIES) // (steps + 2))
        if lines >= unknowns / 4:
            return (yield from sampler.bisected(lines, guide, steps))
    wanted = max(8, min(wanted, left))
    repeats = max(1, wanted // (4 * unknowns)) if sampler.can_average else 1
    return (yield from sampler.plain(-(-wanted // repeats), guide, repeats))


def _conclude(
    target: Target, calibration: Calibration, sampler: Sampler, samples: Samples, state: _State
) -> Recovery:
    heads, estimate, doubt = state.found.heads, state.estimate, state.doubt
    if doubt is None and estimate.shortfall() > 1:
        doubt = failures.not_pinned(estimate, sampler.spent)
        if np.median(state.problem.sd) < _PRECISE:
            enough = len(fewest(state.problem, heads))
            doubt = failures.spare_heads(len(heads), enough) if enough < len(heads) else doubt
    if doubt is None and not target.bias:
        # Without biases f is odd, so no weight can absorb a constant.
        sd, residuals = state.problem.sd, state.problem.residuals(heads)
        error = float(np.sum(sd**-2.0) ** -0.5)
        offset = float(np.sum(residuals / sd)) * error**2 * calibration.signal
        doubt = failures.offset_shows(offset, error * state.found.misfit * calibration.signal)
    weights = state.guide.joint.weights(heads)
    remarks = failures.remarks(target, estimate, len(heads))
    if target.rank:
        remarks.append("The model is small, so it was fitted without relying on --rank.")
    return estimate.recovery(
        weights,
        calibration.scale,
        doubt=doubt,
        remarks=tuple(remarks),
        diagnostics={
            "residuals": residual_sample(state.problem, heads),
            "misfit": state.found.misfit,
            "tactics": sorted(sampler.tactics),
            **calibration.diagnostics(),
        },
        **measured_errors(
            calibration, weights.to_model(), samples.probes[:200], state.found.misfit
        ),
    )
