"""The methods by name, and how `auto` chooses among them."""

from importlib import import_module

from attacks.conversation import Attack, Target
from attention_core.errors import InputError, excerpt
from extractor.settings import METHODS, Settings

Choice = tuple[str, str]  # a method, and why it was chosen


def choose(settings: Settings, target: Target) -> list[Choice]:
    """The methods to try in turn. `auto` ends with `fit`, the one that assumes least."""
    if settings.method != "auto":
        return [(settings.method, "as asked")]
    if target.precision.kind == "label":
        return [("labels", "the answers are yes/no labels")]
    H, digits = target.heads, target.digits
    answers = f"answers carry about {digits:.0f} digits"
    fallback = ("fit", "the exact method did not recover the model, and `fit` calibrates itself")
    if (target.max_length or 2 * H + 1) < 2 * H + 1:
        return [("fit", f"the exact methods need sequences of {2 * H + 1} tokens")]
    if digits >= 10 * H + 20 and target.input_precision is None and not target.direct:
        return [("lean", f"{answers}, enough for the fewest queries"), fallback]
    if digits >= max(20, 7 * H + 6) and not target.bias:
        return [("paper", f"{answers}, enough for exact decoding"), fallback]
    one_plain_head = H == 1 and target.heads_known and not (target.bias or target.rank)
    if one_plain_head and digits >= 15 and not settings.transformer:
        return [("single", "there is one head, and the answers are precise"), fallback]
    return [("fit", f"{answers}, too few for exact decoding of this model")]


def load(method: str, settings: Settings, target: Target) -> Attack:
    """Import the method only now: each pulls in libraries that the others do not need."""
    check_name(method)
    labels = target.precision.kind == "label"
    if labels != (method == "labels"):
        raise InputError(
            f"the method {method} does not work on {target.precision} answers: use --method auto"
        )
    if labels and settings.transformer:
        raise InputError("no method recovers a Transformer from labels alone")
    attack: Attack = import_module(f"attacks.{method}").attack
    return attack


def check_name(method: str) -> None:
    if method not in METHODS:
        raise InputError(f"unknown method {excerpt(method)}: use {', '.join(METHODS)}")
