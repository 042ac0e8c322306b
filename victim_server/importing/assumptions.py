"""Telling the user what was assumed."""

from collections.abc import Mapping
from typing import Any

from attention_core.models.architecture import Architecture
from victim_server.importing.settings import Settings

# They bear on every part, and an architecture has no key for them.
_BESIDE_THE_ARCHITECTURE = (
    "model_type",
    "attn_implementation",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
    "add_zero_attn",
)


def assumed_of_the_model(settings: Settings) -> list[str]:
    usual = settings.usual
    assumed = [f"{key} {usual[key]}" for key in _BESIDE_THE_ARCHITECTURE if key in usual]
    return _note(assumed, "which no file settles")


def assumed_of_the_architecture(usual: Mapping[str, Any], given: Architecture | None) -> list[str]:
    if given is None:
        assumed = [f"{key} {value}" for key, value in usual.items()]
        return _note(assumed, "which the weights do not tell; --architecture sets them")
    # A key that has its default may have been forgotten.
    defaults = {key: getattr(Architecture, key) for key in usual}
    assumed = [
        f"{key} {value}" + f" (usually {usual[key]})" * (value != usual[key])
        for key, value in defaults.items()
        if getattr(given, key) == value
    ]
    return _note(assumed, "as in --architecture by default; the weights do not tell")


def _note(assumed: list[str], why: str) -> list[str]:
    return [f"Assumed {', '.join(assumed)}, {why}"] if assumed else []
