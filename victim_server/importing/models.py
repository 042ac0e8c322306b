"""Reading all the layers of a model, with the parts around them."""

from typing import Any

from attention_core.errors import InputError
from attention_core.models.architecture import CLS, FINAL_NORM, HEAD, Architecture
from attention_core.models.layer import LayerModel
from victim_server.importing.altered import check_plain, refuse_altered
from victim_server.importing.assumptions import assumed_around_the_layers
from victim_server.importing.blocks import all_blocks
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layers import Reader, named_head
from victim_server.importing.messages import AUDIT_INSTEAD, listed
from victim_server.importing.settings import Settings
from victim_server.importing.stacks import Stack
from victim_server.importing.surroundings import ROLES, TABLES, find_surroundings, stored_sinusoids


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
    of_words = bool(stack.family.embeddings)
    embeddings = {name for name in checkpoint.names if stack.family.is_embedding(name)}
    free = _beside_all_layers(checkpoint) - embeddings
    roles = {HEAD: named_head(checkpoint, readout) + "weight"} if readout else {}
    if of_words and stack.family.final_norm and not stack.final_norm:
        raise InputError(f"{stack} cannot be a whole model: the final norm is not beside them")
    if (norm := stack.final_norm) and (of_words or checkpoint.under(norm)):
        check_plain(checkpoint, norm[:-1])
        roles[FINAL_NORM] = norm + "weight"
    stated, usual = _of_the_ends(stack, FINAL_NORM in roles, given)
    if readout:
        stated["outputs"] = checkpoint.shape(roles[HEAD])[0]
    if given:
        reader.architecture(heads, given, stated)  # a wrong size is the first thing to name
        roles = find_surroundings(checkpoint, free, given, roles)
    tables = {role: name for role, name in roles.items() if role in TABLES}
    reader.around = {r: name.removesuffix("weight") for r, name in roles.items() if r not in TABLES}
    used = reader.used | set(tables.values())
    if given and given.positions == "sinusoidal":
        used |= stored_sinusoids(checkpoint, free - used, given.dim)
    for place in stack.places:
        place.check_explained(checkpoint, used, whole=True)
        used |= place.known(checkpoint)
    left = sorted(checkpoint.names - used - embeddings)
    if left and not chosen and (HEAD in roles or not of_words):
        refuse_altered(left)
        raise _unexplained(left, stack)

    architecture, assumed = reader.architecture(heads, given, stated, usual)
    tensors = reader.tensors(architecture)
    for role, name in tables.items():
        table = checkpoint.tensor(name, *checkpoint.shape(name))
        tensors[role + "weight"] = table.reshape(-1, architecture.dim)
    notes = [f"Read {stack}"]
    notes += [f"The {ROLES[r]} is {listed([x.removesuffix('.weight')])}" for r, x in roles.items()]
    if of_words:
        notes.append(
            "Its inputs are the output of the embedding stage, hidden_states[0] in `transformers`"
            + ", and its outputs the last hidden states" * _gives_hidden_states(architecture)
        )
    else:
        assumed += assumed_around_the_layers(architecture)
    notes += [f"Left out: {listed(sorted(names))}" for names in (embeddings, left) if names]
    return LayerModel(architecture, tensors), notes + assumed


def _beside_all_layers(checkpoint: Checkpoint) -> set[str]:
    places = all_blocks(checkpoint)
    return checkpoint.names.difference(*(place.known(checkpoint) for place in places))


def _of_the_ends(
    stack: Stack, has_norm: bool, given: Architecture | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The stated and the usual keys for what comes before the layers and after them."""
    if not stack.family.embeddings:
        # Sinusoids and a norm without gains leave no trace in a state dict.
        usual = {"positions": None, "pooling": "none"}
        return ({"final_norm": True}, usual) if has_norm else ({}, usual | {"final_norm": False})
    if given and (given.input_dim or given.positions or CLS + "weight" in given.shapes()):
        raise InputError(
            f"{stack.family.name} is imported from the output of its embedding stage, so its "
            "architecture has no input_dim, positions or cls token. The pooling `first` takes "
            "the first token's output"
        )
    return {"final_norm": has_norm}, {}


def _gives_hidden_states(architecture: Architecture) -> bool:
    return (architecture.pooling, architecture.outputs, architecture.link) == ("none", None, "none")


def _unexplained(names: list[str], stack: Stack) -> InputError:
    way_out = f"--layer {stack.prefix.rstrip('.')} leaves them out. " if stack.prefix else ""
    return InputError(
        f"the architecture has no place for {listed(names)}, so it would compute something else. "
        "--architecture can declare input_dim, positions, the pooling cls, final_norm and "
        f"outputs. {way_out}{AUDIT_INSTEAD}"
    )
