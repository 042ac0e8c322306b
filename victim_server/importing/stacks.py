"""Finding a model's layers among a checkpoint's tensors, in the order in which they run."""

import re
from collections import defaultdict
from dataclasses import dataclass
from itertools import count

from attention_core.errors import InputError, excerpt
from victim_server.importing.blocks import Place, all_blocks, check_supported
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layouts import Family
from victim_server.importing.messages import AUDIT_INSTEAD, listed


@dataclass(frozen=True)
class Stack:
    """Layers whose names are `prefix` and a number, or one layer whose name is `prefix`."""

    prefix: str
    places: list[Place]

    def __str__(self) -> str:
        first, last = ((self.places[n].layer_prefix or "").rstrip(".") for n in (0, -1))
        if len(self.places) == 1:
            return f"the {self.family.layer_name} layer {first}".strip()
        return f"the {len(self.places)} {self.family.layer_name} layers {first} to {last}"

    @property
    def family(self) -> Family:
        return self.places[0].family

    @property
    def final_norm(self) -> str | None:
        """The stem at which its family keeps a norm after the last layer."""
        if not self.family.final_norm:
            return None
        name, norm = self.family.final_norm
        inside = f".{self.prefix}".endswith(f".{name}")
        return self.prefix.removesuffix(name) + norm if inside else None


def find_stack(checkpoint: Checkpoint, layer: str | None) -> Stack:
    """`layer` chooses among several stacks, by whole parts of their names."""
    numbered = defaultdict[str, dict[int, Place]](dict)
    for place in all_blocks(checkpoint):
        if (outer := place.layer_prefix) is not None:
            found = re.fullmatch(r"(|.*\.)(0|[1-9][0-9]{0,5})\.", outer)
            numbered[found[1] if found else outer][int(found[2]) if found else 0] = place
    if not numbered:
        raise InputError("its attention blocks are in no layer that is known: use --part attention")
    wanted = (layer or "").strip().strip(".")
    matches = [prefix for prefix in numbered if prefix.rstrip(".") == wanted and wanted] or [
        prefix for prefix in numbered if not wanted or f".{wanted}." in f".{prefix}"
    ]
    if not matches:
        raise InputError(
            f"with --part model, --layer names a whole stack of layers, and {excerpt(layer, 100)} "
            f"matches none of {listed(list(numbered))}"
        )
    if len(matches) > 1:
        raise InputError(
            f"choose one of {len(matches)} stacks of layers with --layer: {listed(matches)}"
        )
    places = numbered[matches[0]]
    stack = Stack(matches[0], [places[number] for number in sorted(places)])
    # In an nn.Sequential, an input map and positions may have the first numbers.
    inside = (name for name in checkpoint.names if name.startswith(stack.prefix))
    taken = {name.removeprefix(stack.prefix).partition(".")[0] for name in inside}
    start = next(n for n in count() if n in places or str(n) not in taken)
    for number, place in enumerate(stack.places, start):
        if number not in places or place.family is not stack.family:
            raise InputError(
                f"{listed([f'{stack.prefix}{number}'])} is missing, or is no layer like the "
                f"others. {AUDIT_INSTEAD}"
            )
        check_supported(checkpoint, place.prefix)
    return stack
