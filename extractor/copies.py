"""Putting a copy to use: on a file of inputs, as a PyTorch module, or as a state dict."""

import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import save

from attention_core.data.answers import Answers
from attention_core.data.input_files import Hints, read_inputs
from attention_core.data.real_data import RealData
from attention_core.data.space import InputSpace
from attention_core.errors import InputError, excerpt
from attention_core.io.files import write_atomically
from attention_core.io.tables import write_csv
from attention_core.models.files import as_model, save_model
from attention_core.models.own.code import built_module
from attention_core.models.own.module import ModuleModel, tensors_of
from attention_core.models.protocol import AnyModel, Code, Tensors
from attention_core.models.pytorch import require_torch
from attention_core.numbers.decimals import Floats
from extractor.run.directory import RunDirectory
from extractor.run.results import Result

if TYPE_CHECKING:
    import torch


def to_torch(
    source: AnyModel | Result | str | Path, architecture: Code | None = None
) -> "torch.nn.Module":
    """Turn a model, a result, a file or a run into a module that takes a batch of its inputs.

    The stored copy of a module of your own needs that module's function as `architecture`.
    """
    require_torch("to_torch")
    model = model_in(source, architecture)
    module = model.to_torch()
    if model.space.shape and not isinstance(model, ModuleModel):
        module.register_forward_pre_hook(partial(_as_tokens, model.space))
    return module


def _as_tokens(space: InputSpace, module: Any, given: tuple[Any, ...]) -> Any:
    import torch

    return space.tokens(given[0], torch)


def predict(
    source: AnyModel | Result | str | Path, inputs: Any, architecture: Code | None = None
) -> Floats:
    """Run a copy on a file, a DataFrame or an array of inputs. Columns are found by their names."""
    answers, notes = _outputs(source, inputs, architecture)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return answers.values


def write_predictions(
    source: Path, inputs: Path, output: Path, architecture: Code | None
) -> tuple[int, tuple[str, ...]]:
    """Return the number of rows, and notes on how the inputs were read."""
    if output.suffix.lower() != ".csv" or output.resolve() == inputs.resolve():
        raise InputError(f"-o must name a new .csv file, not {output}")
    answers, notes = _outputs(source, inputs, architecture)
    header = [f"output_{n}" for n in range(answers.sizes.max())]
    write_csv(output, header, (answer.ravel().tolist() for answer in answers.arrays()))
    return len(answers), notes


def _outputs(
    source: Any, inputs: Any, architecture: Code | None
) -> tuple[Answers, tuple[str, ...]]:
    model = model_in(source, architecture)
    read = read_inputs(inputs, Hints(dim=model.dim, sequences=True, space=model.space))
    RealData(read.queries).check_dimension(model.dim)
    return model.outputs(read.queries), read.notes


def export(source: str | Path, output: Path, like: Code | None = None) -> int:
    """Write a state dict, and count its tensors. Without `like`, it is a model file too."""
    model = model_in(source)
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


def model_in(source: AnyModel | Result | str | Path, code: Code | None = None) -> AnyModel:
    if code:
        return model_in(source).with_code(code)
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
