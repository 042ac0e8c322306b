"""Model files, format 1: JSON, or safetensors for large models. Loading never runs code."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.io.files import PICKLE_SUFFIXES, read_text, write_atomically
from attention_core.models import network_files
from attention_core.models.kinds import AnyModel, checked_model, kind_named
from attention_core.models.module import ModuleModel
from attention_core.models.network import Network
from attention_core.models.own_module import names_a_module
from attention_core.models.protocol import Layout, Model
from attention_core.numbers.decimals import Numbers

FORMAT = 1
_MAX_DIM = 100_000

ModelSource = AnyModel | str | Path | Callable[[], Any]


def load_model(path: str | Path) -> AnyModel:
    """Read a model file. An error names the file, the place in it and the cause."""
    path = Path(path)
    if (path / "model.json").is_file():
        raise InputError(f"{path} is a folder: name the file in it, {path / 'model.json'}")
    if path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(
            f"{path} looks like a pickle, which can run code and is never loaded. "
            "Save the state dict as safetensors and use `victim-server import`"
        )
    text = None if _is_safetensors(path) else read_text(path)
    try:
        return _from_safetensors(path) if text is None else model_from_json(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_model(source: ModelSource) -> AnyModel:
    """A model, from itself, its file, or the function that builds a PyTorch module."""
    if isinstance(source, str | Path) or callable(source):
        return ModuleModel.of(source) if names_a_module(source) else load_model(str(source))
    return checked_model(source)


def save_model(model: AnyModel, path: str | Path) -> None:
    """Write JSON with every digit, or doubles if the name ends in `.safetensors`."""
    path, model = Path(path), checked_model(model)
    write_atomically(
        path, _to_safetensors(model) if _is_safetensors(path) else model_to_json(model)
    )


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def model_to_json(model: AnyModel) -> str:
    if isinstance(model, Network):
        return network_files.to_json(model, {"format": FORMAT, "kind": model.kind})
    shared = model.weights()
    per_head = {name: shared.pop(name) for name in model.layout.per_head if name in shared}
    heads = [
        json.dumps({name: array[h].strings().tolist() for name, array in per_head.items()})
        for h in range(model.heads)
    ]
    fields = [f'"format": {FORMAT}', f'"kind": "{model.kind}"', f'"dim": {model.dim}']
    fields.append('"heads": [' + ",".join(f"\n    {head}" for head in heads) + "\n  ]")
    fields += [
        f'"{name}": {json.dumps(array.strings().tolist())}' for name, array in shared.items()
    ]
    return "{\n  " + ",\n  ".join(fields) + "\n}\n"


def model_from_json(text: str) -> AnyModel:
    try:
        # Numbers stay text, or they would pass through a double.
        data = json.loads(
            text, parse_float=str, parse_int=str, parse_constant=str, object_pairs_hook=_no_repeats
        )
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{place}: not valid JSON ({error.msg})") from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    if not isinstance(data, dict):
        raise InputError("a model file is a JSON object with format, kind, dim and heads")
    kind = _check_header({key.strip().lower(): value for key, value in data.items()})
    if issubclass(kind, Network):
        return network_files.from_json(kind, text)
    layout = kind.layout
    top = _fields(data, ["format", "kind", "dim", "heads", *layout.shared], "the model", layout)
    dim = _whole(top["dim"], "dim")
    if not 1 <= dim <= _MAX_DIM:
        raise InputError(f"dim must be from 1 to {_MAX_DIM}, not {dim}")
    if not isinstance(top["heads"], list):
        raise InputError("heads must be a list with one object per head")
    heads = [
        _fields(head, list(layout.per_head), f"heads[{h}]", layout)
        for h, head in enumerate(top["heads"])
    ]
    per_neuron = next((top[name] for name, axes in layout.shared.items() if axes == "M"), None)
    sizes = {"d": dim, "M": len(per_neuron) if isinstance(per_neuron, list) else 1}

    def read(fields: dict[str, Any], name: str, axes: str, place: str) -> Numbers:
        shape = tuple(sizes[axis] for axis in axes)
        return _array(fields[name], shape, place) if name in fields else Numbers(np.zeros(shape))

    weights = {name: read(top, name, axes, name) for name, axes in layout.shared.items()}
    for name, axes in layout.per_head.items():
        no_heads = Numbers(np.zeros((0, *(sizes[axis] for axis in axes))))
        parts = [read(head, name, axes, f"heads[{h}].{name}")[None] for h, head in enumerate(heads)]
        weights[name] = Numbers.concatenate([no_heads, *parts])
    return kind(**weights)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key.strip().lower() in seen:
            raise InputError(f"the field {excerpt(key)} appears twice in one object")
        seen.add(key.strip().lower())
    return dict(pairs)


def _check_header(header: dict[str, Any]) -> type[Model] | type[Network]:
    for name in ("format", "kind"):
        if name not in header:
            raise InputError(f"the field '{name}' is missing, so this is not a model file")
    if _whole(header["format"], "format") != FORMAT:
        raise InputError(f"this release reads format {FORMAT}, not {excerpt(header['format'])}")
    return kind_named(header["kind"])


def _fields(data: Any, names: list[str], place: str, layout: Layout) -> dict[str, Any]:
    """Match keys in any letter case. An unknown key may be a mistyped weight, so it is refused."""
    if not isinstance(data, dict):
        raise InputError(f"{place} must be an object with {', '.join(names)}")
    spelling = {name.lower(): name for name in names}
    found = {}
    for key, value in data.items():
        if key.strip().lower() not in spelling:
            raise InputError(f"{place} has an unknown field {excerpt(key)}: use {', '.join(names)}")
        if value is not None:
            found[spelling[key.strip().lower()]] = value
    for name in names:
        if name not in found and name not in layout.optional:
            raise InputError(f"{place} lacks the field '{name}'")
    return found


def _whole(value: Any, place: str) -> int:
    number = float(_array(value, (), place).values)
    if not number.is_integer():
        raise InputError(f"{place} must be a whole number, not {excerpt(value)}")
    return int(number)


def _array(data: Any, shape: tuple[int, ...], place: str) -> Numbers:
    def at(position: int, depth: int = len(shape)) -> str:
        indices = np.unravel_index(position, shape[:depth]) if depth else ()
        return place + "".join(f"[{i}]" for i in indices)

    items = [data]
    for depth, size in enumerate(shape):
        for position, row in enumerate(items):
            if not isinstance(row, list) or len(row) != size:
                found = f"has {len(row)}" if isinstance(row, list) else f"is {excerpt(row)}"
                raise InputError(f"{at(position, depth)} needs {size} entries, but {found}")
        items = [item for row in items for item in row]
    return Numbers.parse(items, at).reshape(*shape)


def _to_safetensors(model: AnyModel) -> bytes:
    from safetensors.numpy import save

    header = {"format": str(FORMAT), "kind": model.kind}
    if isinstance(model, Network):
        arrays, header["architecture"] = model.tensors, json.dumps(model.described())
    else:
        arrays = {name: array.values for name, array in model.weights().items()}
    return bytes(save({name: x.copy(order="C") for name, x in arrays.items()}, metadata=header))


def _from_safetensors(path: Path) -> AnyModel:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            header = file.metadata() or {}
            if "kind" not in header:
                raise InputError("not a model file; convert it with `victim-server import`")
            kind = _check_header(header)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError, TypeError) as error:
        raise InputError(f"cannot read it as safetensors: {error}") from None
    if issubclass(kind, Network):
        return network_files.from_safetensors(kind, header, arrays)
    names = {*kind.layout.per_head, *kind.layout.shared}
    if not names - set(kind.layout.optional) <= set(arrays) <= names:
        raise InputError(
            f"the tensors {excerpt(sorted(arrays), 80)} do not make a {kind.kind} model"
        )
    return kind(**arrays)
