"""Reading an endpoint's precision off its answers, when neither it nor the user states it."""

from decimal import Decimal

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import AttackFailure, Round, Target, probe_centre
from attention_core.data.queries import Queries
from attention_core.numbers.decimals import EXACT, Numbers
from attention_core.numbers.precision import MAX_DIGITS, Precision

SURVEY, LARGE_SURVEY = "survey", "survey/large"
SURVEY_SIZE = 24
_SIZES = {SURVEY: (1, 0.3, 0.03), LARGE_SURVEY: (4, 10, 20)}


def survey_round(target: Target, name: str = SURVEY) -> Round:
    """Answers of several sizes, which tell fixed decimals from significant digits."""
    rng = target.random(name)
    shape = target.length or min(2, target.max_length or 2), target.dim
    centre, unit = probe_centre(target), np.ones(1)
    if target.space.is_bounded and target.profile:
        centre, unit = target.profile.mean, target.profile.scale
    sequences = [
        centre + unit * rng.normal(0, size, shape).round(4)
        for size in np.resize(_SIZES[name], SURVEY_SIZE)
    ]
    notes = {"may_grow": not (target.max_norm or target.input_range)}
    return Round(name, Queries.of(map(target.admissible, sequences)), notes)


def needs_larger_tokens(asked: Round, answers: Numbers) -> bool:
    """Whether the answers are too alike to show a short format. Large tokens are a last resort."""
    sizes = np.abs(answers.values[answers.values != 0])
    is_short = all(len(x.normalize(EXACT).as_tuple().digits) < 7 for x in answers.decimals())
    one_decade = len(set(np.floor(np.log10(sizes)))) <= 1
    return is_short and one_decade and bool(asked.notes.get("may_grow"))


def infer_precision(answers: Numbers, *, classes: bool = False) -> Precision:
    """The coarsest format that holds every answer. `fit` measures any error beyond it.

    With `classes`, an answer of 0s and 1s names a class, and is no comparison with a threshold.
    """
    exact = [x.normalize(EXACT) for x in answers.decimals() if x]
    if classes and all(x == int(x) for x in exact):
        return Precision.parse("decimals:0")
    if all(x == 1 for x in exact):
        raise AttackFailure(
            "survey",
            "every answer was 0 or 1, so the precision cannot be read from them",
            "--precision label:T if they are labels, with the threshold as T",
            CauseCode.UNKNOWN_PRECISION,
        )
    # Decimals that were rounded inside a float32 are printed widened: 0.23 as 0.2300000041...
    if all(_holds(Precision.parse("float32"), x, long=True) for x in exact):
        narrow = [Decimal(str(np.float32(x))).normalize() for x in exact]
        exact = narrow if min(int(x.as_tuple().exponent) for x in narrow) > -6 else exact
    digits = [len(x.as_tuple().digits) for x in exact]
    places = [max(0, -int(x.as_tuple().exponent)) for x in exact]
    if max(places) > 2:
        for name in ("bfloat16", "float16", "float32", "float64"):
            if all(_holds(Precision.parse(name), x, long=max(digits) > 15) for x in exact):
                return Precision.parse(name)
    if places.count(max(places)) > digits.count(max(digits)):
        return Precision.parse(f"decimals:{min(MAX_DIGITS, max(places))}")
    return Precision.parse(f"digits:{min(MAX_DIGITS, max(digits))}")


def _holds(format: Precision, answer: Decimal, *, long: bool) -> bool:
    if str(format) == "float64":
        return long and len(answer.as_tuple().digits) <= 17
    value = Numbers.of([answer]).values
    return len(answer.as_tuple().digits) <= 17 and bool(value % format.step(value) == 0)
