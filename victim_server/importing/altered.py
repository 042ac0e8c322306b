"""Telling when a weight is not stored as it is used: pruned, normed, quantised or adapted."""

import re

from attention_core.errors import InputError
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.messages import listed

_SUFFIX = re.compile(r"_(orig|mask|[guv]|scale\w*|zero_point|packed|lora\w*)")
_MARK = re.compile(
    rf"(weight|bias){_SUFFIX.pattern}$|_orig$|\.(qweight|scales|zero_point|SCB)$|(^|[._])lora_[A-Z]"
    r"|(^|\.)(parametrizations|base_layer|original_module|modules_to_save)\."
)


def unwrapped(name: str) -> str:
    """The name without what PyTorch and PEFT put between a module and its weight."""
    return re.sub(r"(^|(?<=\.))(parametrizations|base_layer)\.", "", name)


def refuse_altered(names: list[str]) -> None:
    if altered := [name for name in names if _MARK.search(name)]:
        raise _refusal(altered)


def check_plain(checkpoint: Checkpoint, name: str) -> None:
    """Refuse a read-out or a head that has more to it than a weight and a bias."""
    own = {name} & checkpoint.names | checkpoint.under(f"{name}.")
    refuse_altered(sorted(own))
    others = sorted(checkpoint.names - own)
    if companions := [n for n in others if _SUFFIX.fullmatch(_after(name, n))]:
        raise _refusal(companions)
    if inner := [n for n in others if _after(name, n).startswith(".")]:
        refuse_altered(inner)
        raise InputError(f"{listed([name])} is no plain linear layer: it has {listed(inner)}")


def _after(start: str, name: str) -> str:
    plain = unwrapped(name)
    return plain.removeprefix(start) if plain.startswith(start) else ""


def _refusal(names: list[str]) -> InputError:
    return InputError(
        f"{listed(names)} must come from pruning, a parametrization, quantisation or an adapter. "
        "Merge that into plain weights and save them again"
    )
