"""Reading a block, or its whole layer, with all its outputs: as the kind `layer`."""

from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.models.architecture import DOWN, HEAD, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.models.layer import LayerModel
from attention_core.numbers.decimals import Floats
from victim_server.importing.blocks import Place, head_count, listed, score_scale
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layouts import stated_by

_OF_ATTENTION = ("causal", "rotary")


def read_layer(
    checkpoint: Checkpoint,
    place: Place,
    *,
    whole: bool,
    heads: int | None,
    readout: str | None,
    given: Architecture | None,
) -> tuple[LayerModel, list[str]]:
    """Return the model, and notes for the user on how it was read."""
    family, stems = place.family, _stems(place, whole)
    dim = _rows(checkpoint, place, stems[OUT][0])
    if head := _head(checkpoint, place, readout, given, dim):
        stems[HEAD] = [head]
    used = {name for group in stems.values() for stem in group for name in checkpoint.under(stem)}
    notes = place.left_out(checkpoint, used, dim, whole=whole)
    stated, usual = stated_by(checkpoint.config, family), dict(family.usual)
    if not whole:
        stated, usual = ({k: d[k] for k in _OF_ATTENTION if k in d} for d in (stated, usual))
    if given and heads not in (None, given.heads):
        raise InputError(f"--heads is {heads}, but the architecture says {given.heads}")
    width = _rows(checkpoint, place, stems[QKV][0]) if len(stems[QKV]) > 1 else dim
    heads = head_count(checkpoint, given.heads if given else heads, width)
    keys = _rows(checkpoint, place, stems[QKV][1]) if len(stems[QKV]) > 1 else dim
    stated |= {
        "dim": dim,
        "heads": heads,
        "head_dim": width // heads,
        "kv_heads": keys * heads // width,
        "ffn": _rows(checkpoint, place, stems[UP][0]) if whole else 0,
        "outputs": checkpoint.shape(head + "weight")[0] if head else None,
    }
    if any(not name.endswith("weight") for name in used):
        stated["bias"] = True
    if whole and family.model_types:
        stated["residual"] = True
    if given:
        _check_against(given, stated)
    elif assumed := [f"{key} {value}" for key, value in usual.items() if key not in stated]:
        notes.append(
            f"Assumed {', '.join(assumed)}, which the weights do not tell; --architecture sets them"
        )
    layer = given or Architecture.of({"bias": False, "residual": whole} | usual | stated)
    tensors = _tensors(checkpoint, place, stems, layer)
    scale = score_scale(checkpoint, place.prefix, layer.head_dim) * layer.head_dim**0.5
    for name in tensors.keys() & {QKV + "weight", QKV + "bias"}:
        tensors[name][: layer.qkv_rows[0]] *= scale
    return LayerModel(layer, tensors), notes


def read_block(checkpoint: Checkpoint, place: Place, heads: int | None) -> LayerModel:
    """Read the four square projections as they are stored, for folding."""
    if "rotary" in place.family.usual:
        raise InputError(
            "this block's scores depend on the tokens' positions: use --part attention"
        )
    stems = _stems(place, whole=False)
    dim = _rows(checkpoint, place, stems[OUT][0])
    heads = head_count(checkpoint, heads, dim)
    block = Architecture(dim, heads, head_dim=dim // heads, kv_heads=heads)
    return LayerModel(block, _tensors(checkpoint, place, stems, block))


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
    return shape[place.family.transposed]


def _head(
    checkpoint: Checkpoint, place: Place, readout: str | None, given: Architecture | None, dim: int
) -> str | None:
    """The stem of the linear head: the one named, or the only one of the architecture's shape."""
    if readout:
        stem = readout.strip().removesuffix("weight").rstrip(".") + "."
        if len(checkpoint.shape(stem + "weight")) != 2:
            raise InputError(f"--readout {excerpt(readout)} must name a linear layer")
        return stem
    if not (given and given.outputs):
        return None
    found = [
        name.removesuffix("weight")
        for name in sorted(checkpoint.names - place.known(checkpoint))
        if name.endswith(".weight") and checkpoint.shape(name) == (given.outputs, dim)
    ]
    if len(found) != 1:
        raise InputError(
            f"name the head with --readout: the linear layers from {dim} to {given.outputs} "
            f"numbers are {listed(found)}"
        )
    return found[0]


def _check_against(given: Architecture, stated: dict[str, Any]) -> None:
    for key, value in stated.items():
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
