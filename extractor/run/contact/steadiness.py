"""Whether a query's answer stays the same: in time, in a batch, and beside other requests."""

from contextlib import suppress

import numpy as np

from attacks.conversation import AttackFailure
from attention_core.numbers.decimals import Floats, Numbers, rms
from attention_core.numbers.precision import Precision
from extractor.endpoints.interface import Manner, NotTaken
from extractor.run.contact.asker import Asker
from extractor.run.survey import infer_precision

_QUERIES = 4
_ENTRIES = (-1.0, 1.0)
# Of the answers' size. Kernels add up in another order for another batch, which is harmless.
_ROUNDOFF, _ROUNDOFF_IN_16_BITS = 1e-4, 2e-2
_BEYOND_SCATTER = 8  # so few answers may understate their scatter several times


def check(asker: Asker, length: int, taken: tuple[float, float] | None) -> Manner | None:
    """How to ask, if the usual way would change the answers. Entries stay within `taken`."""
    target, (low, high) = asker.target, np.clip(_ENTRIES, *taken or _ENTRIES)
    # The longer ones would be padded by a server that takes several lengths in one request.
    other = target.length or min(length + 3, target.max_length or length + 3)
    sequences = [asker.tokens(n, (low, high)) for n in (length, other) * (_QUERIES // 2)]
    try:
        alone, again = (asker.ask(sequences, 1) for _ in range(2))
    except NotTaken as refusal:
        raise refusal.error from None
    size, slack = rms(alone.values), _harmless(asker, alone)
    scatter = _apart(alone.values, again.values)
    if scatter > slack and not target.noise:
        asker.tell(
            f"The answers vary: asked twice, a query's answers differ by about {scatter:.2g}, "
            f"where they are of size {size:.2g}. If that is no defence, dropout may be left on: "
            "call .eval() on the model. The attack treats it as noise, and needs far more queries."
        )

    def differs(batch_size: int, in_flight: int | None) -> bool:
        try:
            answers = asker.ask(sequences, batch_size, in_flight)
        except NotTaken:
            return True
        allowed = slack + _BEYOND_SCATTER * max(scatter, target.noise)
        return _apart(answers.values, alone.values) > allowed

    if differs(_QUERIES, 1):
        asker.tell(
            "An answer depends on the other queries in its batch, as with padding that is not "
            "masked, or batch normalisation in training mode. So queries go one at a time."
        )
        return Manner(batch_size=1, in_flight=1)
    if differs(1, None):
        asker.tell(
            "An answer depends on the other requests in flight. So requests go one at a time, "
            "as with --concurrency 1. Other clients of this server may still disturb the answers."
        )
        return Manner(in_flight=1)
    return None


def _apart(a: Floats, b: Floats) -> float:
    return rms(a - b) if a.shape == b.shape else np.inf


def _harmless(asker: Asker, answers: Numbers) -> float:
    target, precision = asker.target, Precision.parse("float64")
    with suppress(AttackFailure):
        precision = infer_precision(answers)
    formats = (precision, target.precision, target.input_precision, target.compute)
    narrow = any(str(format).endswith("float16") for format in formats)
    step = rms(precision.step(answers.values))  # roundoff may tip an answer over to the next
    return (_ROUNDOFF_IN_16_BITS if narrow else _ROUNDOFF) * rms(answers.values) + step
