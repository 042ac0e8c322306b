"""What an endpoint says about itself: the body of `/v1/info`. It never describes the weights."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any

from attention_core.errors import InputError, excerpt
from attention_core.numbers.precision import Precision

_FORMATS = ("precision", "input_precision", "compute")
_REALS = ("max_norm", "noise", "rate")


@dataclass(frozen=True)
class EndpointInfo:
    """None means not stated. Formats are kept in their standard spelling."""

    dim: int | None = None
    precision: str | None = None
    max_batch: int | None = None
    max_length: int | None = None
    max_body_bytes: int | None = None
    max_norm: float | None = None
    input_precision: str | None = None
    compute: str | None = None
    noise: float | None = None
    noise_mode: str | None = None  # "fresh" or "fixed"
    quota: int | None = None
    quota_remaining: int | None = None
    rate: float | None = None  # queries per second
    top_k: int | None = None  # of a vector, only so many entries are shown
    length: int | None = None  # the only one that it takes

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "EndpointInfo":
        """Check the fields that we know, and ignore the others."""
        known = {f.name: data[f.name] for f in fields(cls) if data.get(f.name) is not None}
        return cls(**{name: _checked(name, value) for name, value in known.items()})

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in _FORMATS:
        return str(Precision.parse(value))
    if name == "noise_mode":
        valid, wanted = value in ("fresh", "fixed"), "fresh or fixed"
    elif name in _REALS:
        valid = isinstance(value, int | float) and 0 <= value < 1e300 and math.isfinite(value)
        valid, wanted = valid and (value > 0 or name == "noise"), "a positive number"
    else:
        least = 0 if name.startswith("quota") else 1
        valid, wanted = isinstance(value, int) and value >= least, f"a whole number from {least} up"
    if not valid or isinstance(value, bool):
        raise InputError(f"{name} must be {wanted}, not {excerpt(value)}")
    return value
