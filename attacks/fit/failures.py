"""Why a fit falls short. A solver that is stuck and answers that say too little differ in cure."""

from attacks.causes import CauseCode
from attacks.conversation import AttackFailure, Target
from attacks.solvers.joint import Estimate
from attacks.solvers.search import Found


def not_converged(target: Target, found: Found, where: str = "") -> AttackFailure:
    if found.heads_needed:
        return AttackFailure(
            "fit",
            f"the answers need {found.heads_needed} heads, not {target.heads}",
            f"--heads {found.heads_needed}",
            CauseCode.MORE_HEADS,
        )
    options = "a larger --max-heads, " + (
        "" if target.bias or target.combined else "--bias, --transformer, "
    )
    return AttackFailure(
        "fit",
        f"the solver did not converge{where}: its best model misses the answers by "
        f"{found.misfit:.3g} times their noise",
        f"{options}another --seed, or checking that the endpoint is one attention block",
        CauseCode.NOT_CONVERGED,
    )


def another_head_shows(count: int) -> AttackFailure:
    return AttackFailure(
        "fit",
        f"the solver did not converge: one more head than {count} fits the answers clearly better",
        "a larger --max-heads",
        CauseCode.MORE_HEADS,
    )


def offset_shows(offset: float, sd: float) -> AttackFailure | None:
    """For a model that was said to have none. Float arithmetic alone can leave a tiny one."""
    if abs(offset) <= max(5 * sd, 1e-3):
        return None
    return AttackFailure(
        "fit",
        f"the answers show an offset of about {offset:.2g}",
        "--bias",
        CauseCode.UNDECLARED_BIAS,
    )


def no_signal() -> AttackFailure:
    return AttackFailure(
        "estimate",
        "these answers cannot pin the weights down: nearly all of them round to the same value",
        "more precise answers, or an endpoint with a looser norm cap",
        CauseCode.NO_SIGNAL,
    )


def spare_heads(heads: int, enough: int) -> AttackFailure:
    return AttackFailure(
        "estimate",
        f"these answers cannot pin the weights down: {enough} heads fit them as well as {heads}",
        f"--max-heads {heads}, unless two heads are nearly equal or one is very faint",
        CauseCode.FEWER_HEADS,
    )


def not_pinned(estimate: Estimate, queries: int) -> AttackFailure:
    return AttackFailure(
        "estimate",
        f"these answers cannot pin the weights down: after {queries:,} queries the model fits "
        f"them, but its estimated error is {estimate.error:.2g} ({estimate.relative:.2g} relative)",
        "a larger --max-queries, or more precise answers",
        CauseCode.UNDETERMINED,
    )


def remarks(target: Target, estimate: Estimate, heads: int) -> list[str]:
    said = []
    if target.tolerance and estimate.error > target.tolerance:
        said.append(f"The tolerance of {target.tolerance:g} was not reached.")
    if estimate.relative > 1e-4 or heads < target.heads:
        said.append(
            "A further head would go unseen if it were very faint, or almost equal to another."
        )
    return said
