"""Endpoints that take no query that a method needs."""

from attacks.causes import CauseCode
from attacks.conversation import AttackFailure, Target


def beyond_limits(cause: str, advice: str) -> AttackFailure:
    return AttackFailure("plan", cause, advice, CauseCode.ENDPOINT_LIMITS)


def check_limits(target: Target) -> None:
    if (target.max_norm or 1.0) < 1e-30:
        cause = "tokens this small leave no trace of W in a double"
        raise beyond_limits(cause, "a looser norm cap")
    if target.max_length == 1:
        cause = "the endpoint takes one token at a time, and such answers do not depend on W"
        raise beyond_limits(cause, "an endpoint that allows at least 2 tokens")
