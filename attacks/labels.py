"""`labels`: extraction from "is f(X) above T?" alone.

Both papers bisect to points where f equals T; fitting the model to such points is ours. Labels
cannot tell f - T from a positive multiple of it, so that multiple is what is fitted, with a free
constant t. A known T other than 0 then gives the factor away.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Asking,
    AttackFailure,
    Conversation,
    NoMoreQueries,
    Recovery,
    Round,
    Target,
)
from attacks.numeric import bisection
from attacks.numeric.joint import Estimate, Joint, Weights, estimate_error, residual_sample
from attacks.numeric.probes import (
    SPREAD,
    Probes,
    Samples,
    Scale,
    check_two_tokens_fit,
    draw_probes,
    draw_tokens,
    rms,
)
from attacks.numeric.search import AT_THE_FLOOR, fewest, grown, without_weakest
from attacks.numeric.sigmoids import Heads, SigmoidSum, descend
from attention_core.errors import InputError

_STEPS = 22
_POINTS = 4  # on the boundary, per unknown
_MOST_UNKNOWNS = 1500
_MOST_ROUNDS = 12
_ATTEMPTS = 6
_CALIBRATION_PROBES = 80
_FAINT = 4.0  # calibration looks for scores this many times too small, where labels show their size


@dataclass(frozen=True)
class _Fit:
    heads: Heads
    problem: SigmoidSum
    misfit: float  # of the boundary points, as a multiple of what bisection leaves


def attack(target: Target) -> Conversation:
    check_two_tokens_fit(target)
    unknowns = replace(target, rank=None).unknowns
    if unknowns > _MOST_UNKNOWNS:
        raise InputError(f"`labels` handles up to {_MOST_UNKNOWNS:,} unknowns, not {unknowns:,}")
    scale = yield from _calibrate(target)
    joint = Joint(
        target.dim, scale, 1.0, target.bias, target.bias or target.precision.threshold != 0
    )
    steps = min(_STEPS, bisection.most_steps(target, scale, scale.u))
    wanted, spent, failures = _POINTS * unknowns + 16, 0, 0
    labelled: Samples | None = None
    boundary: Samples | None = None
    outcome: tuple[_Fit, Estimate] | None = None
    for number in range(1, _MOST_ROUNDS + 1):
        limit = OPEN_ENDED_LIMIT if target.budget is None else target.budget
        # About half of the lines cross the boundary.
        lines = max(8, min(2 * wanted, (limit - spent - 500) // (2 + steps // 2)))
        try:
            ends, crossings, cost = yield from _cross(target, scale, number, lines, steps)
        except NoMoreQueries:
            if outcome is None:
                raise
            break
        spent += cost
        labelled = labelled + ends if labelled else ends
        boundary = boundary + crossings if boundary else crossings
        if len(boundary) < 2 * unknowns + 4:
            wanted = _POINTS * unknowns + 16 - len(boundary)
            continue
        fit = _solve(target, joint, labelled, boundary, outcome[0] if outcome else None)
        weights = partial(_weights, target, joint)
        estimate = estimate_error(fit.problem, fit.heads, weights, target.random("estimate"))[0]
        outcome, failures = (fit, estimate), failures + (fit.misfit > AT_THE_FLOOR)
        # Sharp points that leave the weights wide open point to a spare head; more will not help.
        hopeless = fit.misfit <= AT_THE_FLOOR and number > 1 and estimate.shortfall() > 100
        done = fit.misfit <= AT_THE_FLOOR and estimate.shortfall(target.tolerance) <= 1
        if done or hopeless or failures > 1 or (target.budget is None and spent > 0.9 * limit):
            break
        wanted, steps = len(boundary), min(steps + 6, bisection.most_steps(target, scale, scale.u))
    if outcome is None:
        raise AttackFailure(
            "bisect",
            "almost every query gets the same label, so too few boundary points were found",
            "checking the threshold in --precision label:T, or an endpoint with a looser norm cap",
        )
    return _conclude(target, joint, *outcome)


def _calibrate(target: Target) -> Asking[Scale]:
    """Grow u until f often passes the threshold, then size q by how often its sign matters."""
    scale = Scale(SPREAD * target.dim**0.5 * target.probe_scale, 1.0)
    if not target.bias:  # a short q keeps f([q]) out of the labels, and a long u drowns noise
        stretch = max(8.0, 1e5 * target.noise * (target.precision.threshold == 0))
        scale = Scale(scale.u, 1 / _FAINT).stretched(stretch)
    scale, went = scale.within(target), 0
    for number in range(1, 6 if target.bias else 17):
        probes = draw_probes(target, scale, _CALIBRATION_PROBES, target.random("calibrate"))
        mirrored = Probes(target.admissible(probes.x - 2 * probes.q), -probes.q, probes.k, probes.m)
        negated = Probes(-probes.x, -probes.q, probes.k, probes.m)
        queries = (probes + mirrored + negated).to_queries()
        reply = yield Round(f"calibrate/{number}", queries, vars(scale))
        scale, labels = Scale(**reply.notes), reply.answers.values.reshape(3, -1)
        flips = np.mean(labels[0] != labels[1])  # 0.15 at a spread of 0.5, and 0.32 at 1.6
        # Without biases f is odd, so X and -X get the same label only if |f| is below |T|.
        one_sided = np.mean(labels[0] == labels[2]) > 0.4
        if abs(labels.mean() - 0.5) > 0.4 if target.bias else one_sided:
            moved = Scale(4 * scale.u, scale.q / (1 if target.bias else 4))
        elif target.bias:
            return scale
        elif scale.u < 8 * scale.q:  # then flips say little about the scores
            break
        elif flips > 0.16 and went <= 0:
            moved, went = Scale(scale.u, scale.q / 3), -1
        elif flips < 0.05 and went >= 0:
            moved, went = Scale(3 * scale.u, scale.q), 1
        else:
            break
        if (moved := moved.within(target)) == scale:
            break
        scale = moved
    return scale if target.bias else Scale(scale.u, scale.q * _FAINT).within(target)


def _cross(
    target: Target, scale: Scale, number: int, lines: int, steps: int
) -> Asking[tuple[Samples, Samples, int]]:
    """The lines' ends with their labels as +-1, the boundary points, and the queries used."""
    rng = target.random(f"lines/{number}")
    starts = draw_probes(target, scale, lines, rng)
    ends = bisection.line_ends(starts, draw_tokens(target, scale, starts.q, rng))
    reply = yield Round(f"lines/{number}", ends.to_queries(), {"steps": steps}, optional=True)
    steps, y = reply.notes["steps"], reply.answers.values
    crossings = yield from bisection.bisect(target, f"bisect/{number}", reply, steps)
    return (
        Samples(Probes.from_queries(reply.queries), 2 * y - 1, np.ones(len(y))),
        Samples(crossings.probes, 0 * crossings.width, crossings.width + 1e-15),
        len(y) + steps * len(crossings.width),
    )


def _solve(
    target: Target, joint: Joint, labelled: Samples, boundary: Samples, earlier: _Fit | None
) -> _Fit:
    """Regress on the labels while the boundary points weigh more and more, then on those alone."""
    rng, H = target.random(f"solve/{len(boundary)}"), target.heads
    some = slice(0, max(200, len(boundary) // 2))
    labels = Samples(labelled.probes[some], labelled.y[some], labelled.sd[some])
    both = joint.problem(labels + boundary)

    def weighted(sd: float) -> SigmoidSum:
        return both.with_sd(np.append(labels.sd, np.maximum(boundary.sd, sd)))

    fits = [_polish(target, joint, labels, boundary, earlier.heads)] if earlier else []
    for attempt in range(_ATTEMPTS):
        if fits and min(fit.misfit for fit in fits) <= AT_THE_FLOOR:
            break
        target.progress("searching", attempt, _ATTEMPTS)
        base = min(fits, key=lambda fit: fit.misfit).heads if attempt % 2 else None
        heads = grown(both, base, 2 if base else H + 2, rng)
        for sd in (0.3, 0.08, 0.02):
            heads = descend(weighted(sd), heads, 25, rough=True, damping=0.3 * sd)
        heads = descend(weighted(4e-3), heads, 10, rough=True)
        while len(heads) > H:
            heads = descend(weighted(4e-3), without_weakest(weighted(4e-3), heads), 10, rough=True)
        if not target.heads_known:
            heads = fewest(weighted(4e-3), heads)
        fits.append(_polish(target, joint, labels, boundary, heads))
    return min(fits, key=lambda fit: fit.misfit)


def _polish(target: Target, joint: Joint, labels: Samples, boundary: Samples, heads: Heads) -> _Fit:
    """Fit the boundary points alone. One labelled point is held, or all of v would shrink to 0."""
    on_labels = joint.problem(labels)
    heads = _normalised(on_labels, heads)
    outputs = on_labels.predict(heads)
    held = np.argsort(np.abs(outputs))[-len(outputs) // 10 :][:1]
    noise = target.noise * np.linalg.norm(joint.weights(heads).v)
    noise /= np.linalg.norm(_weights(target, joint, heads).v) + 1e-300
    sd = np.hypot(
        boundary.sd, max(noise, 10 * 10.0**-target.compute.digits if target.compute else 0)
    )
    anchor = Samples(labels.probes[held], outputs[held], sd.min(keepdims=True))
    problem = joint.problem(anchor + replace(boundary, sd=sd))
    heads = descend(problem, heads, 30, damping=1e-5)
    outputs = on_labels.predict(heads)
    misfit = problem.misfit(heads) / (min(1.0, rms(outputs)) + 1e-300)
    explains_labels = np.mean((outputs * labels.y > 0) | (np.abs(outputs) < 5 * noise)) > 0.99
    return _Fit(heads, problem, misfit if explains_labels else max(misfit, 100.0))


def _normalised(on_labels: SigmoidSum, heads: Heads) -> Heads:
    size = rms(on_labels.predict(heads)) + 1e-300
    return Heads(heads.a, heads.v / size, heads.t / size)


def _weights(target: Target, joint: Joint, heads: Heads) -> Weights:
    """Undo the free factor: by T if that is possible, and otherwise by setting |v| = 1."""
    fitted, T = joint.weights(heads), target.precision.threshold
    if T != 0 and not target.bias:
        return Weights(fitted.scores, fitted.v * abs(T / (fitted.offset or 1e-300)), 0.0)
    size = float(np.linalg.norm(fitted.v)) + 1e-300
    return Weights(fitted.scores, fitted.v / size, (fitted.offset / size + T) * target.bias)


def _conclude(target: Target, joint: Joint, fit: _Fit, estimate: Estimate) -> Recovery:
    T, doubt = target.precision.threshold, None
    unscaled = "These labels fix v only up to a positive factor; the copy has |v| = 1."
    if fit.misfit > AT_THE_FLOOR:
        doubt = AttackFailure(
            "fit",
            f"the solver did not converge: its best model misses the boundary points by "
            f"{fit.misfit:.3g} times their error",
            "a larger --max-heads, --bias if the model has biases, or another --seed",
        )
    elif T != 0 and target.bias:
        doubt = AttackFailure(
            "estimate",
            "with an unknown offset, labels cannot give the size of v, though the copy gives "
            "the same labels and has the right W and b",
            "an endpoint that returns numbers",
        )
    return estimate.recovery(
        _weights(target, joint, fit.heads),
        joint.scale,
        doubt=doubt,
        remarks=(unscaled,) if T == 0 or target.bias else (),
        diagnostics={"residuals": residual_sample(fit.problem, fit.heads), "misfit": fit.misfit},
    )
