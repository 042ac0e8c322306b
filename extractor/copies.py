"""Putting a copy to use: as a PyTorch module, or as a state dict."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from attention_core.errors import InputError, excerpt
from attention_core.io.files import write_atomically
from attention_core.models.files import as_model, save_model
from attention_core.models.module import tensors_of
from attention_core.models.own_module import built_module
from attention_core.models.protocol import AnyModel, Code, Tensors
from attention_core.models.pytorch import require_torch
from extractor.run.directory import RunDirectory
from extractor.run.results import Result

if TYPE_CHECKING:
    import torch


def to_torch(
    source: AnyModel | Result | str | Path, architecture: Code | None = None
) -> "torch.nn.Module":
    """Turn a model, a result, a file or a run into a module from (count, length, dim) to outputs.

    The stored copy of a module of your own needs that module's function as `architecture`.
    """
    require_torch("to_torch")
    model = _model_in(source)
    return (model.with_code(architecture) if architecture else model).to_torch()


def export(source: str | Path, output: Path, like: Code | None = None) -> int:
    """Write a state dict, and count its tensors. Without `like`, it is a model file too."""
    model = _model_in(source)
    if output.suffix.lower() != ".safetensors":
        raise InputError(
            f"a state dict is written as safetensors: name it {output.stem}.safetensors"
        )
    if output.resolve() == Path(source).resolve():
        raise InputError(f"{output} is the file being exported: choose another name for -o")
    if like is None:
        save_model(model, output)
    else:
        named = _renamed(model.tensors, tensors_of(built_module(like)))
        write_atomically(output, bytes(save({n: x.copy(order="C") for n, x in named.items()})))
    return len(model.tensors)


def _model_in(source: AnyModel | Result | str | Path) -> AnyModel:
    if isinstance(source, Result):
        if source.model is None:
            raise InputError(f"this result is `{source.status}`, and has no model")
        return source.model
    if isinstance(source, str | Path) and RunDirectory(source).exists():
        if not (Path(source) / "model.json").is_file():
            raise InputError(f"the run {source} has no model: its result says why")
        source = Path(source) / "model.json"
    return as_model(source)


def _renamed(ours: Tensors, theirs: Tensors) -> Mapping[str, np.ndarray]:
    """Pair tensors whose names end alike, and then those that are the last of their shape."""
    named, left = {}, dict(ours)
    for by_name in (True, False):
        for name in [name for name in theirs if name not in named]:
            found = [n for n, x in left.items() if x.shape == theirs[name].shape]
            found = [n for n in found if not by_name or _end_alike(n, name)]
            if len(found) == 1:
                named[name] = left.pop(found[0]).astype(theirs[name].dtype)
    for name in [*(name for name in theirs if name not in named), *left]:
        raise InputError(
            f"--like: the tensor {excerpt(name, 100)} has no partner in the other model"
        )
    return named


def _end_alike(a: str, b: str) -> bool:
    return f".{a}".endswith(f".{b}") or f".{b}".endswith(f".{a}")
