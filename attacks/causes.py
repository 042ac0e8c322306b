"""Why a run ended without the weights. The names are stable, so programs may match on them."""

from enum import StrEnum


class CauseCode(StrEnum):
    # The queries ran out, or the run was cut off.
    BUDGET_SPENT = "budget_spent"
    QUOTA_SPENT = "quota_spent"
    ANSWERS_MISSING = "answers_missing"  # offline, the stored answers end
    ENDPOINT_FAILED = "endpoint_failed"
    VICTIM_CHANGED = "victim_changed"
    CANNOT_SAVE = "cannot_save"

    # The method does not suit the endpoint.
    ENDPOINT_LIMITS = "endpoint_limits"  # it takes no query that the method needs
    UNKNOWN_PRECISION = "unknown_precision"
    TOO_COARSE = "too_coarse"  # for this method; another may cope
    OVERFLOW = "overflow"

    # The assumed model does not explain the answers.
    NOT_CONVERGED = "not_converged"
    WRONG_MODEL = "wrong_model"
    MORE_HEADS = "more_heads"
    FEWER_HEADS = "fewer_heads"
    HIDDEN_HEAD = "hidden_head"
    WRONG_RANK = "wrong_rank"
    UNDECLARED_BIAS = "undeclared_bias"
    VERIFICATION_FAILED = "verification_failed"

    # It explains them, and so would other weights.
    NO_SIGNAL = "no_signal"  # nearly all answers are the same
    UNDETERMINED = "undetermined"  # more answers would narrow it down
    AMBIGUOUS = "ambiguous"  # no number of answers would

    ATTACK_FAILED = "attack_failed"  # a user's own attack gave no code


OUT_OF_QUERIES = (CauseCode.BUDGET_SPENT, CauseCode.QUOTA_SPENT)
WRONG_ASSUMPTIONS = (
    CauseCode.NOT_CONVERGED,
    CauseCode.WRONG_MODEL,
    CauseCode.MORE_HEADS,
    CauseCode.HIDDEN_HEAD,
    CauseCode.WRONG_RANK,
    CauseCode.UNDECLARED_BIAS,
    CauseCode.VERIFICATION_FAILED,
)
