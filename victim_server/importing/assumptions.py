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


def assumed_around_the_layers(architecture: Architecture) -> list[str]:
    """What the `forward` of a user's own module must do, which no file shows."""
    steps = {
        "the input map, with no further scale": architecture.input_dim,
        "the cls token in front": architecture.pooling == "cls",
        "the positions added": architecture.positions,
        "the layers": True,
        "a final norm of the layers' kind and eps": architecture.final_norm,
        "the pooling": architecture.pooling != "none",
        "the head": architecture.outputs,
    }
    taken = [step for step, is_there in steps.items() if is_there]
    return [f"Assumed these steps and no others: {'; '.join(taken)}"] if len(taken) > 1 else []


def _note(assumed: list[str], why: str) -> list[str]:
    return [f"Assumed {', '.join(assumed)}, {why}"] if assumed else []
