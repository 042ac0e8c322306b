"""Which lengths of sequence a server takes."""

import re

import numpy as np

from attention_core.data.ordinary_inputs import USUAL_LENGTHS
from attention_core.data.queries import Queries
from extractor.endpoints.interface import NotTaken
from extractor.run.contact.asker import START, Asker

_SHORT = 2
_ROOMY = 8  # if it has to be one length, this one lets tokens repeat in many ratios
_MOST_HINTS = 4
_WHOLE_NUMBER = re.compile(r"(?<![\w.-])[1-9][0-9]{0,2}(?!\w|\.[0-9])")


def find(asker: Asker, inputs: Queries | None) -> tuple[int, int | None, int | None]:
    """A length that it took; its only length, if it has one; and a longest one, if one shows."""
    target = asker.target

    def refusal(length: int) -> NotTaken | None:
        return asker.refusal_of(asker.tokens(length, START))

    cap = target.max_length or np.inf
    usual = int(np.bincount(inputs.lengths).argmax()) if inputs else _SHORT
    taken = target.length or int(min(usual, cap))
    if first := refusal(taken):
        guesses = [] if target.length else _guesses(first.said, taken)
        taken = next((n for n in guesses if n <= cap and not refusal(n)), 0)
        if not taken:
            raise first.error
    if target.length:
        return taken, None, None
    if short := first or (refusal(1) if taken > 1 else None):
        if not (first or inputs) and cap >= _ROOMY and not refusal(_ROOMY):
            taken = _ROOMY
        asker.tell(
            f"The endpoint refused a sequence of another length ({short.said}). "
            f"So every query has {taken} tokens, as with --length {taken}, and the copy is judged "
            "at that length alone."
        )
        return taken, taken, None
    needed = max(*USUAL_LENGTHS, 2 * target.heads + 1, inputs.lengths.max() if inputs else 0)
    longest, too_long = taken, int(min(needed, cap))
    if too_long <= taken or not (long := refusal(too_long)):
        return taken, None, None
    while too_long - longest > 1:
        middle = (longest + too_long) // 2
        longest, too_long = (longest, middle) if refusal(middle) else (middle, too_long)
    asker.tell(
        f"The endpoint refused long sequences ({long.said}). "
        f"So queries have at most {longest} tokens, as with --max-length {longest}."
    )
    return taken, None, longest


def _guesses(said: str, refused: int) -> list[int]:
    """A server that wants one length usually names it, near the end of its message."""
    named = dict.fromkeys(int(n) for n in reversed(_WHOLE_NUMBER.findall(said)))
    hints = [n for n in named if n not in (1, refused)][:_MOST_HINTS]
    return [n for n in dict.fromkeys([*hints, _ROOMY]) if n != refused]
