"""Checking data from outside with pydantic, and saying in one line what is wrong with it."""

from collections.abc import Callable, Mapping
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, TypeVar, cast

from pydantic import Field, InstanceOf, StrictInt, TypeAdapter, ValidationError, WrapValidator

from attention_core.errors import InputError, excerpt

T = TypeVar("T")

_adapter: Callable[[type], TypeAdapter[Any]] = cache(TypeAdapter)


def validated(kind: type[T], data: Mapping[str, Any], name: Callable[[str], str] = str) -> T:
    """Build a dataclass from `data`. In an error, `name` spells the key."""
    try:
        return cast(T, _adapter(kind).validate_python(data))
    except ValidationError as error:
        first = error.errors()[0]
    key, cause = name(str(first["loc"][0])), first.get("ctx", {}).get("error")
    if isinstance(cause, InputError):
        raise cause from None
    if first["type"] == "missing":
        raise InputError(f"the key '{key}' is missing")
    rule = f"must be {cause}" if cause else "must " + first["msg"].split("should ")[-1]
    raise InputError(f"{key} {rule}, not {excerpt(first['input'])}")


def must_be(allowed: str) -> WrapValidator:
    """Describe what the constraints before it in `Annotated` allow, for the error message."""

    def check(value: Any, constraints: Callable[[Any], Any]) -> Any:
        try:
            return constraints(value)
        except ValidationError:
            raise ValueError(allowed) from None

    return WrapValidator(check)


def plain(value: Any) -> Any:
    """Turn a numpy scalar into Python's own number, which can be stored as JSON."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


Number = StrictInt | InstanceOf[float]  # 1 stays 1, because stored JSON feeds digests
Count = Annotated[StrictInt, Field(ge=1), must_be("a whole number from 1 up")]
CountOrZero = Annotated[StrictInt, Field(ge=0), must_be("a whole number from 0 up")]
