"""Reading all the layers of a model, with the parts around them."""

import math
from typing import Any

from attention_core.errors import InputError
from attention_core.models.architecture import FINAL_NORM, HEAD, MAX_WEIGHTS, Architecture
from attention_core.models.layer import LayerModel
from attention_core.models.surroundings import (
    ROLES,
    TABLES,
    find_surroundings,
    holds_sinusoids,
    squeezed,
)
from victim_server.importing.altered import check_plain, refuse_altered
from victim_server.importing.assumptions import assumed_around_the_layers
from victim_server.importing.blocks import all_blocks
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layers import Reader, named_head
from victim_server.importing.messages import AUDIT_INSTEAD, listed
from victim_server.importing.settings import Settings
from victim_server.importing.stacks import Stack


def read_model(
    checkpoint: Checkpoint,
    stack: Stack,
    settings: Settings,
    *,
    chosen: bool,
    heads: int | None,
    readout: str | None,
    given: Architecture | None,
) -> tuple[LayerModel, list[str]]:
    """Return the model, and notes for the user. Beside a `chosen` stack, tensors may be left."""
    settings.check_depth(len(stack.places))
    reader = Reader(checkpoint, stack.places, settings, whole=True)
    embeddings = {name for name in checkpoint.names if stack.family.is_embedding(name)}
    free = checkpoint.names.difference(
        embeddings, *(place.known(checkpoint) for place in all_blocks(checkpoint))
    )
    roles = _known_roles(checkpoint, stack, readout)
    stated, usual = _of_the_ends(stack, FINAL_NORM in roles, given)
    if HEAD in roles:
        stated["outputs"] = checkpoint.shape(roles[HEAD])[0]
    if given:
        reader.architecture(heads, given, stated)  # a wrong size is the first thing to name
        roles = _declared_roles(checkpoint, free, given, roles)
    tables = {role: name for role, name in roles.items() if role in TABLES}
    reader.around = {r: name.removesuffix("weight") for r, name in roles.items() if r not in TABLES}

    used = reader.used | set(tables.values())
    if given and given.positions == "sinusoidal":
        used |= {name for name in free - used if _is_sinusoids(checkpoint, name, given.dim)}
    for place in stack.places:
        place.check_explained(checkpoint, used, whole=True)
        used |= place.known(checkpoint)
    left = sorted(checkpoint.names - used - embeddings)
    # What follows the last hidden states matters only to a model that goes on from there.
    if left and not chosen and (HEAD in roles or not stack.family.embeddings):
        refuse_altered(left)
        raise _unexplained(left, stack)

    architecture, assumed = reader.architecture(heads, given, stated, usual)
    tensors = reader.tensors(architecture)
    for role, name in tables.items():
        table = checkpoint.tensor(name, *checkpoint.shape(name))
        tensors[role + "weight"] = table.reshape(-1, architecture.dim)
    notes = [f"Read {stack}"]
    notes += [f"The {ROLES[r]} is {listed([x.removesuffix('.weight')])}" for r, x in roles.items()]
    notes += _on_the_ends(stack, architecture)
    notes += [f"Left out: {listed(sorted(names))}" for names in (embeddings, left) if names]
    return LayerModel(architecture, tensors), notes + assumed


def _known_roles(checkpoint: Checkpoint, stack: Stack, readout: str | None) -> dict[str, str]:
    """The weights that need no architecture: the family's final norm, and a head that is named."""
    roles, norm = {}, stack.final_norm
    is_required = stack.family.embeddings and stack.family.final_norm
    if is_required and not norm:
        raise InputError("its layers are not where a whole model has them: use --part layer")
    if norm and (is_required or checkpoint.under(norm)):
        check_plain(checkpoint, norm[:-1])
        roles[FINAL_NORM] = norm + "weight"
    return roles | ({HEAD: named_head(checkpoint, readout) + "weight"} if readout else {})


def _declared_roles(
    checkpoint: Checkpoint, free: set[str], given: Architecture, known: dict[str, str]
) -> dict[str, str]:
    if any(role + "weight" in given.shapes() for role in ROLES.keys() - known.keys()):
        refuse_altered(sorted(free))  # or else another tensor of its shape would take its role
    advice = (
        "Name the head with --readout" if given.outputs and HEAD not in known else AUDIT_INSTEAD
    )
    roles = find_surroundings(given, {name: checkpoint.shape(name) for name in free}, known, advice)
    for name in roles.values():
        check_plain(checkpoint, name.removesuffix(".weight"))
    return roles


def _is_sinusoids(checkpoint: Checkpoint, name: str, dim: int) -> bool:
    shape = checkpoint.shape(name)
    suits = squeezed(shape)[1:] == (dim,) and 0 < math.prod(shape) <= MAX_WEIGHTS
    return suits and holds_sinusoids(checkpoint.tensor(name, *shape), dim)


def _of_the_ends(
    stack: Stack, has_norm: bool, given: Architecture | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stated and the usual keys for what comes before the layers and after them."""
    if not stack.family.embeddings:
        # Sinusoids and a norm without gains leave no trace in a state dict.
        usual = {"positions": None, "pooling": "none"}
        return ({"final_norm": True}, usual) if has_norm else ({}, usual | {"final_norm": False})
    if given and (given.input_dim or given.positions or given.pooling == "cls"):
        raise InputError(
            f"{stack.family.name} is imported from the output of its embedding stage, so its "
            "architecture has no input_dim, positions or cls token. The pooling `first` takes "
            "the first token's output"
        )
    return {"final_norm": has_norm}, {}


def _on_the_ends(stack: Stack, architecture: Architecture) -> list[str]:
    if not stack.family.embeddings:
        return assumed_around_the_layers(architecture)
    note = "Its inputs are the output of the embedding stage, hidden_states[0] in `transformers`"
    if (architecture.pooling, architecture.outputs, architecture.link) == ("none", None, "none"):
        note += ", and its outputs the last hidden states"
    return [note]


def _unexplained(names: list[str], stack: Stack) -> InputError:
    way_out = f"--layer {stack.prefix.rstrip('.')} leaves them out. " if stack.prefix else ""
    return InputError(
        f"the architecture has no place for {listed(names)}, so it would compute something else. "
        "--architecture can declare input_dim, positions, the pooling cls, final_norm and "
        f"outputs. {way_out}{AUDIT_INSTEAD}"
    )
