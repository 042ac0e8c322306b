"""Reading a block, or its whole layer, with all its outputs: as the kind `layer`."""

import math
from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.models.architecture import (
    DOWN,
    HEAD,
    MAX_WEIGHTS,
    NORM1,
    NORM2,
    OUT,
    QKV,
    UP,
    Architecture,
)
from attention_core.models.layer import LayerModel
from attention_core.numbers.decimals import Floats
from victim_server.importing.altered import check_plain, unwrapped
from victim_server.importing.assumptions import assumed_of_the_architecture
from victim_server.importing.blocks import Place
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.folding import check_foldable
from victim_server.importing.messages import listed
from victim_server.importing.settings import Settings

_OF_ATTENTION = ("causal", "rotary")
_OF_LAYER = (*_OF_ATTENTION, "residual", "norm", "norm_position", "norm_eps", "activation")


def read_layer(
    checkpoint: Checkpoint,
    place: Place,
    settings: Settings,
    *,
    whole: bool,
    heads: int | None,
    readout: str | None,
    given: Architecture | None,
) -> tuple[LayerModel, list[str]]:
    """Return the model, and notes for the user on how it was read."""
    stems = _stems(place, whole)
    if head := _head(checkpoint, place, readout, given):
        stems[HEAD] = [head]
    used = {name for group in stems.values() for stem in group for name in checkpoint.under(stem)}
    place.check_explained(checkpoint, used, whole=whole)
    if given and heads not in (None, given.heads):
        raise InputError(f"--heads is {heads}, but the architecture says {given.heads}")
    stated, usual = settings.of_architecture(_OF_LAYER if whole else _OF_ATTENTION)
    stated |= {"ffn": 0} | _sizes(
        checkpoint, place, settings, stems, given.heads if given else heads
    )
    stated["outputs"] = checkpoint.shape(head + "weight")[0] if head else None
    if any(not name.endswith("weight") for name in used):
        stated["bias"] = True
    if given:
        _check_against(given, stated)
    layer = given or Architecture.of({"bias": False} | usual | stated)
    tensors = _tensors(checkpoint, place, stems, layer)
    scale = settings.score_scale(place.prefix, layer.head_dim) * layer.head_dim**0.5
    for name in tensors.keys() & {QKV + "weight", QKV + "bias"}:
        tensors[name][: layer.qkv_rows[0]] *= scale
    notes = [f"The head is {listed([head])}"] if head else []
    notes += place.left_out(checkpoint, used, whole=whole)
    return LayerModel(layer, tensors), notes + assumed_of_the_architecture(usual, given)


def read_block(
    checkpoint: Checkpoint, place: Place, settings: Settings, heads: int | None
) -> LayerModel:
    """Read the four square projections as they are stored, for folding."""
    if "rotary" in place.family.keys:
        raise InputError(
            "this block's scores depend on the tokens' positions: use --part attention"
        )
    stems = _stems(place, whole=False)
    sizes = _sizes(checkpoint, place, settings, stems, heads)
    block = Architecture.of({"dim": sizes["dim"], "heads": sizes["heads"]})
    check_foldable(block)
    return LayerModel(block, _tensors(checkpoint, place, stems, block))


def _sizes(
    checkpoint: Checkpoint,
    place: Place,
    settings: Settings,
    stems: dict[str, list[str]],
    heads: int | None,
) -> dict[str, int]:
    """These come from the file's header, so limits can be checked before a tensor is read."""
    dim = width = keys = _rows(checkpoint, place, stems[OUT][0])
    if len(stems[QKV]) > 1:
        width, keys = (_rows(checkpoint, place, stem) for stem in stems[QKV][:2])
    heads = settings.head_count(heads, width)
    sizes = {"dim": dim, "heads": heads, "head_dim": width // heads}
    sizes["kv_heads"] = keys * heads // width
    if UP in stems:
        sizes["ffn"] = _rows(checkpoint, place, stems[UP][0])
    settings.check_sizes(sizes)
    return sizes


def _stems(place: Place, whole: bool) -> dict[str, list[str]]:
    """For each stem of ours, theirs: several if we keep them in one matrix."""
    family, outer = place.family, place.layer_prefix
    *inputs, output = (place.prefix + stem for stem in family.attention)
    stems = {QKV: inputs, OUT: [output]}
    if not whole:
        return stems
    if outer is None:
        raise InputError("this attention block is in no layer that is known: use --part attention")
    rest = {NORM1: family.norms[:1], NORM2: family.norms[1:], UP: family.up, DOWN: (family.down,)}
    return stems | {ours: [outer + stem for stem in theirs] for ours, theirs in rest.items()}


def _rows(checkpoint: Checkpoint, place: Place, stem: str) -> int:
    shape = checkpoint.shape(stem + "weight")
    if len(shape) != 2 or 0 in shape:
        raise InputError(f"the tensor {excerpt(stem + 'weight', 100)} is not a matrix")
    if math.prod(shape) > MAX_WEIGHTS:
        raise InputError(
            f"the tensor {excerpt(stem + 'weight', 100)} has shape {shape}, "
            f"and the limit for a layer is {MAX_WEIGHTS:,} weights"
        )
    return shape[place.family.transposed]


def _head(
    checkpoint: Checkpoint, place: Place, readout: str | None, given: Architecture | None
) -> str | None:
    """The stem of the linear head: the one named, or the only one of the architecture's shape."""
    if readout:
        stem = readout.strip().removesuffix("weight").rstrip(".") + "."
        check_plain(checkpoint, stem[:-1])
        if len(checkpoint.shape(stem + "weight")) != 2:
            raise InputError(f"--readout {excerpt(readout)} must name a linear layer")
        return stem
    if not (given and given.outputs):
        return None
    # An altered layer counts too, or else another of its shape would be taken for the head.
    found = sorted(
        {
            unwrapped(name).rpartition(".weight")[0]
            for name in checkpoint.names - place.known(checkpoint)
            if ".weight" in name and checkpoint.shape(name) == (given.outputs, given.dim)
        }
    )
    if len(found) != 1:
        raise InputError(
            f"name the head with --readout: the linear layers from {given.dim} to {given.outputs} "
            f"numbers are {listed(found)}"
        )
    check_plain(checkpoint, found[0])
    return found[0] + "."


def _check_against(given: Architecture, stated: dict[str, Any]) -> None:
    for key, value in sorted(stated.items()):
        if getattr(given, key) != value:
            raise InputError(
                f"the architecture's {key} is {getattr(given, key)}, but this model's is {value}"
            )


def _tensors(
    checkpoint: Checkpoint, place: Place, stems: dict[str, list[str]], layer: Architecture
) -> dict[str, Floats]:
    shapes, tensors = layer.shapes(), {}
    for ours, theirs in stems.items():
        if ours + "weight" not in shapes:
            raise InputError(
                f"the architecture has no place for {excerpt(theirs[0] + 'weight', 100)}"
            )
        rows, *columns = shapes[ours + "weight"]
        sizes = layer.qkv_rows if len(theirs) == 3 else [rows // len(theirs)] * len(theirs)
        order = -1 if place.family.transposed and ours != HEAD else 1
        parts = list(zip(theirs, sizes, strict=True))
        weights = [checkpoint.tensor(s + "weight", *(n, *columns)[::order]) for s, n in parts]
        tensors[ours + "weight"] = np.concatenate([W.T if order < 0 else W for W in weights])
        bias = np.concatenate([checkpoint.bias(stem + "bias", size) for stem, size in parts])
        if ours + "bias" in shapes or bias.any():
            tensors[ours + "bias"] = bias
    return tensors
