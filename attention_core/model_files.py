"""Model files, format 1: JSON, or safetensors for large models. Loading never runs code."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.files import read_text, write_atomically
from attention_core.models import AttentionModel, Model, TransformerModel
from attention_core.numbers import Numbers

FORMAT = 1
_MAX_DIM = 100_000
_FIELDS = {
    "attention": (["format", "kind", "dim", "heads", "offset"], ["W", "v", "b"]),
    "transformer": (["format", "kind", "dim", "heads", "w"], ["W", "A"]),
}
_PICKLE_SUFFIXES = (".pt", ".pth", ".pkl", ".pickle", ".bin", ".ckpt")


def load_model(path: str | Path) -> Model:
    """Read a model file. An error names the file, the place in it and the cause."""
    path = Path(path)
    if (path / "model.json").is_file():
        raise InputError(f"{path} is a folder: name the file in it, {path / 'model.json'}")
    if path.suffix.lower() in _PICKLE_SUFFIXES:
        raise InputError(
            f"{path} looks like a pickle, which can run code and is never loaded. "
            "Save the state dict as safetensors and use `victim-server import`"
        )
    text = None if _is_safetensors(path) else read_text(path)
    try:
        return _from_safetensors(path) if text is None else _from_json(text)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_model(source: Model | str | Path) -> Model:
    """A model, from either itself or its file."""
    if isinstance(source, str | Path):
        return load_model(source)
    if not isinstance(source, AttentionModel | TransformerModel):
        raise InputError(f"expected a model or the path of one, not {excerpt(source)}")
    return source


def save_model(model: Model, path: str | Path) -> None:
    """Write JSON with every digit, or doubles if the name ends in `.safetensors`."""
    path = Path(path)
    write_atomically(path, _to_safetensors(model) if _is_safetensors(path) else _to_json(model))


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


def _weights(model: Model) -> tuple[dict[str, Numbers], dict[str, Numbers]]:
    """The arrays that have one entry per head, and the others."""
    if isinstance(model, TransformerModel):
        return {"W": model.W, "A": model.A}, {"w": model.w}
    if model.has_bias:
        return {"W": model.W, "v": model.v, "b": model.b}, {"offset": model.offset}
    return {"W": model.W, "v": model.v}, {}


def _to_json(model: Model) -> str:
    per_head, shared = _weights(model)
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


def _from_json(text: str) -> Model:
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
    top_names, head_names = _FIELDS[kind]
    top = _fields(data, top_names, "the model")
    dim = _whole(top["dim"], "dim")
    if not 1 <= dim <= _MAX_DIM:
        raise InputError(f"dim must be from 1 to {_MAX_DIM}, not {dim}")
    if not isinstance(top["heads"], list):
        raise InputError("heads must be a list with one object per head")
    heads = [_fields(head, head_names, f"heads[{h}]") for h, head in enumerate(top["heads"])]

    def stacked(name: str, *shape: int) -> Numbers:
        parts = [
            _array(head.get(name, ["0"] * dim), shape, f"heads[{h}].{name}").reshape(1, *shape)
            for h, head in enumerate(heads)
        ]
        return Numbers.concatenate([Numbers(np.zeros((0, *shape))), *parts])

    if kind == "attention":
        offset = _array(top.get("offset", "0"), (), "offset")
        return AttentionModel(stacked("W", dim, dim), stacked("v", dim), stacked("b", dim), offset)
    width = len(top["w"]) if isinstance(top["w"], list) else 1
    w = _array(top["w"], (width,), "w")
    return TransformerModel(stacked("W", dim, dim), stacked("A", dim, width), w)


def _no_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for key, _ in pairs:
        if key.strip().lower() in seen:
            raise InputError(f"the field {excerpt(key)} appears twice in one object")
        seen.add(key.strip().lower())
    return dict(pairs)


def _check_header(header: dict[str, Any]) -> str:
    for name in ("format", "kind"):
        if name not in header:
            raise InputError(f"the field '{name}' is missing, so this is not a model file")
    if _whole(header["format"], "format") != FORMAT:
        raise InputError(f"this release reads format {FORMAT}, not {excerpt(header['format'])}")
    kind = str(header["kind"]).strip().lower()
    if kind not in _FIELDS:
        raise InputError(f"kind must be attention or transformer, not {excerpt(header['kind'])}")
    return kind


def _fields(data: Any, names: list[str], place: str) -> dict[str, Any]:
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
        if name not in found and name not in ("b", "offset"):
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


def _to_safetensors(model: Model) -> bytes:
    from safetensors.numpy import save

    per_head, shared = _weights(model)
    arrays = {name: array.values.copy(order="C") for name, array in (per_head | shared).items()}
    return bytes(save(arrays, metadata={"format": str(FORMAT), "kind": model.kind}))


def _from_safetensors(path: Path) -> Model:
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
    if kind == "transformer" and set(arrays) == {"W", "A", "w"}:
        return TransformerModel(**arrays)
    if kind == "attention" and {"W", "v"} <= set(arrays) <= {"W", "v", "b", "offset"}:
        return AttentionModel(**arrays)
    raise InputError(f"the tensors {excerpt(sorted(arrays), 80)} do not make a {kind} model")
