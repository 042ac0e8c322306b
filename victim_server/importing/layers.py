"""Reading a block, or its whole layer, with all its outputs: as the kind `layer`."""

import math
from collections.abc import Mapping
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


class Reader:
    """Reads the blocks at some places, or their `whole` layers, as one model."""

    def __init__(
        self, checkpoint: Checkpoint, places: list[Place], settings: Settings, *, whole: bool
    ) -> None:
        self._checkpoint, self._settings, self._whole = checkpoint, settings, whole
        self._places, self._stems = places, [_stems(place, whole) for place in places]
        self.around: dict[str, str] = {}  # for each of our stems outside the layers, theirs

    @property
    def used(self) -> set[str]:
        stems = [stem for layer in self._stems for group in layer.values() for stem in group]
        return set().union(*map(self._checkpoint.under, [*stems, *self.around.values()]))

    def architecture(
        self,
        heads: int | None,
        given: Architecture | None,
        stated: Mapping[str, Any],
        usual: Mapping[str, Any] | None = None,
    ) -> tuple[Architecture, list[str]]:
        """Add the layers' own keys to those that are `stated` or `usual`. Note what is assumed."""
        if given and heads not in (None, given.heads):
            raise InputError(f"--heads is {heads}, but the architecture says {given.heads}")
        heads, first = given.heads if given else heads, self._places[0]
        facts, guesses = self._settings.of_architecture(_OF_LAYER if self._whole else _OF_ATTENTION)
        facts |= {"ffn": 0, "layers": len(self._places), **stated}
        facts |= _sizes(self._checkpoint, first, self._settings, self._stems[0], heads)
        guesses |= usual or {}
        if any(not name.endswith("weight") for name in self.used):
            facts["bias"] = True
        if given:
            _check_against(given, facts)
        architecture = given or Architecture.of({"bias": False} | guesses | facts)
        return architecture, assumed_of_the_architecture(guesses, given)

    def tensors(self, architecture: Architecture) -> dict[str, Floats]:
        stems = {ours: [theirs] for ours, theirs in self.around.items()}
        for at, layer in zip(architecture.prefixes, self._stems, strict=True):
            stems |= {at + ours: theirs for ours, theirs in layer.items()}
        tensors = _tensors(self._checkpoint, self._places[0], stems, architecture)
        width, size = architecture.qkv_rows[0], architecture.head_dim
        for at, place in zip(architecture.prefixes, self._places, strict=True):
            scale = self._settings.score_scale(place.prefix, size) * size**0.5
            for name in tensors.keys() & {at + QKV + "weight", at + QKV + "bias"}:
                tensors[name][:width] *= scale
        return tensors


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
    if given and not given.is_one_layer:
        raise InputError("this architecture has more than one layer's parts: use --part model")
    reader = Reader(checkpoint, [place], settings, whole=whole)
    if head := named_head(checkpoint, readout) if readout else _only_head(checkpoint, place, given):
        reader.around[HEAD] = head
    place.check_explained(checkpoint, reader.used, whole=whole)
    outputs = checkpoint.shape(head + "weight")[0] if head else None
    layer, assumed = reader.architecture(heads, given, {"outputs": outputs})
    notes = [f"The head is {listed([head])}"] if head else []
    notes += place.left_out(checkpoint, reader.used, whole=whole)
    return LayerModel(layer, reader.tensors(layer)), notes + assumed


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


def named_head(checkpoint: Checkpoint, readout: str) -> str:
    """Return the stem of the linear layer that --readout names."""
    stem = readout.strip().removesuffix("weight").rstrip(".") + "."
    check_plain(checkpoint, stem[:-1])
    if len(checkpoint.shape(stem + "weight")) != 2:
        raise InputError(f"--readout {excerpt(readout)} must name a linear layer")
    return stem


def _only_head(checkpoint: Checkpoint, place: Place, given: Architecture | None) -> str | None:
    """The stem of the only linear layer that has the shape of the architecture's head."""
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
