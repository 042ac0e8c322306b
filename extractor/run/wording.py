"""A run's conclusion in words, for the terminal and the report. No endpoint is called safe."""

import math
from collections.abc import Mapping
from typing import Any

SHOWS_NOTHING = "This run shows nothing about the endpoint's safety"


def figure(value: float | None) -> str:
    """Two digits of an error."""
    if value is None or math.isinf(value):
        return "no copy"
    if not value or 0.01 <= value < 100:
        return f"{value:.2g}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e")


def share(value: float) -> str:
    """A relative error, in per cent while that is readable."""
    if not 1e-4 <= value < 100:
        return figure(value)
    return f"{value:.0%}" if value >= 0.1 else f"{100 * value:.2g}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def conclusion_in_words(conclusion: str, queries: int, diagnostics: Mapping[str, Any]) -> str:
    judged = diagnostics.get("fidelity")
    judged = judged if isinstance(judged, Mapping) else {}
    if conclusion == "weights":
        return "The weights were stolen."
    if conclusion == "function":
        return (
            "The function was stolen: the weights were not recovered, but the copy is as good as "
            "the service."
        )
    if conclusion == "resisted":
        return (
            f"The endpoint resisted {queries:,} queries of this attack: the copy is still worse "
            "than the service. More queries or a better attack may succeed."
        )
    if judged.get("undecided"):
        return f"{SHOWS_NOTHING}: the copy is too nearly as good as the service to tell."
    return f"{SHOWS_NOTHING}: the attack fell short, and another one may not."


def fidelity_in_words(error: float, diagnostics: Mapping[str, Any]) -> str:
    judged = diagnostics.get("fidelity")
    judged = judged if isinstance(judged, Mapping) else {}
    inputs = "your inputs" if judged.get("own_inputs") else "standard normal inputs"
    service = judged.get("service_error")
    if not isinstance(service, float):
        return f"{share(error)} of the labels differ, on {inputs}"
    return f"{share(error)} on {inputs}; the endpoint's own answers are off by {share(service)}"
