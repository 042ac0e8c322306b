"""Choosing the probes' size from labels alone."""

import numpy as np

from attacks.conversation import Asking, Round, Target
from attacks.solvers.probes import SPREAD, Probes, Scale, draw_probes

_CALIBRATION_PROBES = 80
_FAINT = 3.0  # labels show the size of scores only when they are this many times too small


def calibrate(target: Target) -> Asking[Scale]:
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
        elif flips < 0.02 and went >= 0:
            moved, went = Scale(3 * scale.u, scale.q), 1
        else:
            break
        if (moved := moved.within(target)) == scale:
            break
        scale = moved
    return scale if target.bias else Scale(scale.u, scale.q * _FAINT).within(target)
