"""`fit` (ours): least squares on two-token probes, for the precision that real endpoints have.

Along the number of repeats, heads look nearly alike; along the probe direction u they do not.
"""

from attacks.conversation import Conversation, Target
from attacks.fit.calibration import calibrate
from attacks.fit.large.fitting import fit_in_blocks
from attacks.fit.large.tiling import saves_queries
from attacks.fit.whole import fit_whole
from attacks.solvers.probes import check_limits

# One joint fit gets most from each answer, but its cost is cubic in the number of unknowns.
MOST_JOINT_UNKNOWNS = 1200


def attack(target: Target) -> Conversation:
    check_limits(target)
    calibration = yield from calibrate(target)
    d = target.dim
    if target.heads * d * (d + 1 + target.bias) > MOST_JOINT_UNKNOWNS or saves_queries(target):
        return (yield from fit_in_blocks(target, calibration))
    return (yield from fit_whole(target, calibration))
