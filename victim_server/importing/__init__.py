"""Turning one attention block of a trained network into a model."""

from dataclasses import dataclass
from pathlib import Path

from attention_core.errors import InputError
from attention_core.models.attention import AttentionModel
from victim_server.importing.blocks import read_block
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.folding import fold
from victim_server.importing.readout import read_readout


@dataclass(frozen=True)
class Imported:
    model: AttentionModel
    summary: str  # which block and read-out were taken


def import_model(
    source: str | Path,
    heads: int | None = None,
    *,
    layer: str | None = None,
    readout: str | None = None,
) -> AttentionModel:
    """One block of a safetensors file, a folder or a Hugging Face model, without PyTorch.

    The arguments are those of `victim-server import`.
    """
    return import_block(source, heads, layer, readout).model


def import_block(
    source: str | Path, heads: int | None, layer: str | None, readout: str | None
) -> Imported:
    checkpoint = Checkpoint.open(str(source))
    try:
        block = read_block(checkpoint, layer, heads)
        chosen = read_readout(checkpoint, readout, block.dim)
        summary = f"Read {block.description}; the output is {chosen.description}"
        return Imported(fold(block, chosen), summary)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
