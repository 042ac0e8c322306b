"""Arrays as people save them: `.npy`, `.npz`, `.safetensors` or JSON. Loading never runs code."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.io.files import PICKLE_SUFFIXES, check_size, opened_safetensors, read_text
from attention_core.numbers.decimals import Integers

_USUAL_NAMES = ("inputs", "x", "sequences", "input", "data", "x_test", "x_train")
_SAVE = "np.save for one array, or np.savez(file, *sequences) for sequences of several lengths"
_LARGEST_BINARY, _LARGEST_JSON = 256 * 2**20, 64 * 2**20  # these are read whole
_DEEPEST = 8


def from_file(path: Path) -> Any:
    """Return an array, nested lists, or several of those by name. A `.npy` file is only mapped."""
    try:
        with path.open("rb") as file:
            start = file.read(6)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    suffix = path.suffix.lower()
    if (start.startswith(b"\x80") and suffix != ".safetensors") or suffix in PICKLE_SUFFIXES:
        raise InputError(f"it looks like a pickle, which can run code: use {_SAVE}")
    if suffix in (".xlsx", ".xls", ".ods"):
        raise InputError("it is a workbook: save its sheet as CSV")
    if start.startswith((b"\x93NUMPY", b"PK")):
        return _from_numpy(path)
    if suffix == ".safetensors":
        return _from_safetensors(path)
    if suffix in (".npy", ".npz"):
        raise InputError(f"it is not in numpy's format: use {_SAVE}")
    check_size(path.stat().st_size, _LARGEST_JSON, "JSON")
    return _from_json(read_text(path))


def rows_at(array: Any, positions: Integers) -> Any:
    """Take some rows. Those of a file are read, since a mapped page would stay in memory."""
    if not (isinstance(array, np.memmap) and array.filename and len(positions) < len(array)):
        return array[positions]
    if not array.flags.c_contiguous:
        check_size(array.nbytes, _LARGEST_BINARY, "an array in Fortran's order")
        return array[positions]
    size, parts = array.strides[0], []
    with Path(array.filename).open("rb", buffering=0) as file:
        for position in positions.tolist():
            file.seek(array.offset + position * size)
            parts.append(file.read(size))
    return np.frombuffer(b"".join(parts), array.dtype).reshape(-1, *array.shape[1:])


def inputs_among(arrays: Mapping[Any, Any]) -> Any:
    """Find the inputs among several named arrays, such as labels and masks."""
    depths = {name: depth_of(array) for name, array in arrays.items()}
    deepest = max(depths.values(), default=0)
    deep = {name: arrays[name] for name in arrays if depths[name] == deepest > 1}
    among = deep if deepest > 2 else arrays
    usual = [array for name, array in among.items() if str(name).lower() in _USUAL_NAMES]
    if len(deep) == 1 or len(usual) == 1:
        return next(iter(usual or deep.values()))
    if deepest in (1, 2) and len(set(depths.values())) == 1:
        return list(arrays.values())
    if len({len(array[0]) for array in deep.values()}) == len(arrays) > 0:
        return [sequence for array in deep.values() for sequence in array]  # one for each length
    names = excerpt(list(arrays), 100)
    raise InputError(f"it is not clear which of {names} holds the inputs: name that one 'inputs'")


def depth_of(data: Any) -> int:
    """Count how deeply lists nest along their first entries. It is 0 if one of those is empty."""
    depth = 0
    while isinstance(data, list | tuple) or len(getattr(data, "shape", ())) > 0:
        if not len(data) or depth > _DEEPEST:
            return 0
        data, depth = data[0], depth + 1
    return depth


def _from_numpy(path: Path) -> Any:
    try:
        if not zipfile.is_zipfile(path):
            return np.load(path, mmap_mode="r", allow_pickle=False)
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            size = sum(member.file_size for member in arrays.zip.infolist())
            check_size(size, _LARGEST_BINARY, "an unpacked .npz file (.npy has none)")
            return dict(arrays)
    except InputError:
        raise
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InputError(f"it holds a pickle, which can run code: use {_SAVE}") from None
        if "'<f1'" in str(error):
            raise InputError("numpy cannot read float8 back: save it as float32") from None
        raise InputError(f"it is damaged ({error})") from None


def _from_safetensors(path: Path) -> Any:
    import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)

    check_size(path.stat().st_size, _LARGEST_BINARY, "safetensors (.npy has none)")
    with opened_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _from_json(text: str) -> Any:
    """Read one JSON value, or one on each line."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        try:
            if error.msg == "Extra data":
                return [json.loads(line) for line in text.splitlines() if line.strip()]
        except (ValueError, RecursionError):
            pass
        raise InputError(
            f"line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Inputs are read from .csv, .tsv, .parquet, .npy, .npz, .safetensors or JSON"
        ) from None
    except (RecursionError, ValueError):
        raise InputError("a value is too long or nested too deeply") from None
