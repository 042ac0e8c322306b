"""The single owner of python-flint's working precision.

That precision is global to the process. All ball arithmetic runs inside `working_bits`, which
holds a lock, so threads never compute at each other's precision. Never yield while inside it.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Any

from flint import arb, ctx

from attention_core.numbers.decimals import MIN_EXPONENT, Numbers

_OWNER = threading.RLock()


def bits_for(digits: float) -> int:
    return math.ceil(digits * math.log2(10))


@contextmanager
def working_bits(bits: int) -> Iterator[None]:
    with _OWNER, ctx.workprec(bits):
        yield


def to_balls(numbers: Numbers) -> list[Any]:
    """Convert the numbers to a flat list of balls, at the working precision."""
    return list(map(arb, numbers.strings().ravel().tolist()))


def from_balls(balls: list[Any], digits: int) -> Numbers:
    """Return the balls' midpoints, cut to `digits` significant digits."""
    return Numbers.parse([_midpoint_text(ball, digits) for ball in balls])


def to_decimal(ball: Any) -> Decimal:
    """Keep a few digits of a figure that may be too small for a double."""
    return Decimal(_midpoint_text(ball, 6)) if ball.is_finite() else Decimal("Infinity")


def _midpoint_text(ball: Any, digits: int) -> str:
    mantissa, _, exponent = ball.mid().mid_rad_10exp(digits)
    text = str(mantissa)
    sign, text = ("-", text[1:]) if text[0] == "-" else ("", text)
    exponent = int(exponent) + len(text) - 1
    if text == "0" or exponent < MIN_EXPONENT:
        return "0"
    return f"{sign}{text[0]}.{text[1:digits].rstrip('0') or '0'}e{exponent}"
