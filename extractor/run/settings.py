"""What the user claims about the model and asks of the attack."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

from attacks.methods import AUTO, METHODS, reads_arrays
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.errors import InputError, excerpt
from attention_core.io.console import flag
from attention_core.models.architecture import Architecture
from extractor.run.linking import Link

MAX_HEADS = 128

_OVERRIDES = (
    "dim",
    "precision",
    "max_length",
    "max_norm",
    "input_precision",
    "compute",
    "noise",
    "top_k",
)
_LEAST = {"heads": 1, "max_heads": 1, "rank": 1, "max_queries": 0, "seed": 0, "length": 1}
_WITHOUT_ARCHITECTURE = ("heads", "max_heads", "rank", "bias", "transformer", "direct")
_MAY_CHANGE_ON_RESUMING = ("max_queries", "tolerance", "fidelity", *_OVERRIDES)


@dataclass(frozen=True)
class Settings:
    """The keyword arguments of `extractor.attack`, named as the command's flags."""

    heads: int | None = None
    max_heads: int | None = None
    method: str = AUTO
    rank: int | None = None
    bias: bool = False
    transformer: bool = False
    seed: int = 0
    max_queries: int | None = None
    tolerance: float | None = None
    direct: bool = False
    probe_scale: float = 1.0
    weight_bound: float | None = None
    inputs: str | None = None  # their fingerprint; the store has a sample of them
    fidelity: float | None = None
    architecture: dict[str, Any] | None = None  # of a module, only a fingerprint and its intake
    link: str | None = None
    length: int | None = None
    input_range: tuple[float, float] | None = None
    # These supply or override what the endpoint says of itself.
    dim: int | None = None
    precision: str | None = None
    max_length: int | None = None
    max_norm: float | None = None
    input_precision: str | None = None
    compute: str | None = None
    noise: float | None = None
    top_k: int | None = None

    @classmethod
    def checked(cls, **given: Any) -> "Settings":
        """Build settings from outside; None stands for the default."""
        names = [f.name for f in fields(cls)]
        for name in given.keys() - names:
            raise InputError(
                f"unknown setting {excerpt(name)}: use {', '.join(names)}; "
                "connection flags go to HttpEndpoint"
            )
        given = {name: _plain(value) for name, value in given.items() if value is not None}
        for name in given.keys() & _READERS:
            given[name] = _READERS[name](given[name])
        overrides = EndpointInfo.from_json({name: given.get(name) for name in _OVERRIDES})
        settings = cls(**given | overrides.to_json())
        settings._check()
        return settings

    @property
    def own_module(self) -> bool:
        return "module" in (self.architecture or {})

    @property
    def reads_arrays(self) -> bool:
        return bool(self.architecture or self.link)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def applied_to(self, info: EndpointInfo) -> EndpointInfo:
        given = {name: getattr(self, name) for name in _OVERRIDES}
        if self.architecture and not (self.dim or info.dim):
            given["dim"] = self.architecture["dim"]
        return replace(info, **{name: value for name, value in given.items() if value is not None})

    def differences(self, stored: "Settings") -> list[str]:
        """The changes that make this another run. Overrides are compared as endpoint facts."""
        return [
            f"{flag(name)} was {value}, and is now {getattr(self, name)}"
            for name, value in asdict(stored).items()
            if name not in _MAY_CHANGE_ON_RESUMING and value != getattr(self, name)
        ]

    def _check(self) -> None:
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < least):
                raise InputError(f"{flag(name)} must be a whole number from {least} up: {value!r}")
        for name in ("tolerance", "probe_scale", "weight_bound"):
            value = getattr(self, name)
            if value is not None and not (type(value) in (int, float) and 0 < value < math.inf):
                raise InputError(f"{flag(name)} must be a positive number, not {value!r}")
        check_fidelity(self.fidelity)
        if not 1e-12 <= self.probe_scale <= 1e12:
            raise InputError("--probe-scale must be between 1e-12 and 1e12")
        if self.heads and self.max_heads:
            raise InputError("give either --heads or --max-heads, not both")
        if self.architecture:
            for name in _WITHOUT_ARCHITECTURE:
                if getattr(self, name):
                    raise InputError(f"--architecture describes the whole model: drop {flag(name)}")
        elif reads_arrays(self.method):
            raise InputError("the method layer needs --architecture")
        elif not (self.heads or self.max_heads):
            raise InputError(
                "give the number of heads with --heads, or a bound with --max-heads, "
                "or the whole model's shape with --architecture"
            )
        if (self.heads or self.max_heads or 0) > MAX_HEADS:
            raise InputError(f"at most {MAX_HEADS} heads are supported")
        for owner, method in METHODS.items():
            for option in method.options:
                if getattr(self, option) and self.method not in (AUTO, owner):
                    raise InputError(
                        f"{flag(option)} is a variant of `{owner}`, not of `{self.method}`"
                    )
        if self.bias and self.transformer:
            raise InputError("a Transformer has no biases: drop --bias or --transformer")


def check_fidelity(bar: Any) -> None:
    if bar is not None and not (type(bar) is float and 0 < bar < 1):
        raise InputError(f"--fidelity must be between 0 and 1, as in 0.02 or 2%, not {bar!r}")


def _plain(value: Any) -> Any:
    """numpy scalars as Python's own, so that they can be stored as JSON."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def _architecture(given: Any) -> dict[str, Any]:
    if not isinstance(given, dict):  # a stored name must never be opened
        raise InputError(f"the architecture must be an object, not {excerpt(given)}")
    if "module" not in given:
        return Architecture.of(given).to_json()
    if type(given.get("dim")) is not int:
        raise InputError("the module's dimension is missing")
    return given


def _input_range(given: Any) -> tuple[float, float]:
    try:
        low, high = map(float, given.split(",") if isinstance(given, str) else given)
    except (TypeError, ValueError):
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise InputError(f"--input-range takes LO,HI with LO below HI, as in 0,1: {excerpt(given)}")
    return low, high


_READERS: dict[str, Callable[[Any], Any]] = {
    "architecture": _architecture,
    "link": lambda given: str(Link.parse(given)),
    "input_range": _input_range,
}
