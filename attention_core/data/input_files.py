"""A user's own inputs, as people save them. Loading never runs code.

They are one array of shape (count, length, dim), one sequence of shape (length, dim), or a list of
sequences of any lengths: in memory, or in a `.npy`, `.npz`, `.safetensors` or JSON file.
"""

import json
import zipfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from attention_core.data.queries import Queries
from attention_core.errors import InputError, excerpt
from attention_core.io.files import PICKLE_SUFFIXES, opened_safetensors, read_text
from attention_core.numbers.decimals import Floats, Numbers

_USUAL_NAMES = ("inputs", "x", "sequences", "input", "data", "x_test", "x_train")
_NAMES_OF_TARGETS = ("targets", "target", "labels", "y", "y_test", "y_train")
_LARGEST = 1e100  # a product of three such entries still fits a double
_FORMS = "an array of shape (count, length, dim), or a list of sequences of tokens"
_SAVE = "np.save for one array, or np.savez(file, *sequences) for sequences of several lengths"

T = TypeVar("T")


def read_inputs(source: Any) -> Queries:
    """Read the user's inputs. An error names the file, the place in it and the cause."""
    if isinstance(source, Queries):
        return source
    sequences = _read(source, _sequences, "inputs")
    tokens = Numbers(np.concatenate(sequences))
    return Queries.from_lengths(tokens, np.arange(len(tokens)), list(map(len, sequences)))


def read_targets(source: Any) -> Floats:
    """Read the true label or values of each input, as a row of numbers."""
    return _read(source, _rows, "targets")


def _read(source: Any, shaped: Callable[[Any], T], what: str) -> T:
    is_file = isinstance(source, str | Path)
    try:
        return shaped(_from_file(Path(source).expanduser()) if is_file else source)
    except InputError as error:
        named = is_file and str(source) in str(error)
        raise InputError(
            str(error) if named else f"{source if is_file else what}: {error}"
        ) from None


def _rows(data: Any) -> Floats:
    if isinstance(data, Mapping):
        usual = [x for name, x in data.items() if str(name).lower() in _NAMES_OF_TARGETS]
        if len(found := usual or list(data.values())) != 1:
            names = excerpt(list(data), 100)
            raise InputError(
                f"it is not clear which of {names} holds the targets: name it 'targets'"
            )
        data = found[0]
    try:
        rows = np.array(data.tolist() if hasattr(data, "tolist") else data, dtype=np.float64)
        rows = rows.reshape(len(rows), -1)
    except (TypeError, ValueError, OverflowError):
        raise InputError("expected a number or an array of numbers for each input") from None
    for row, _ in np.argwhere(~(np.abs(rows) < _LARGEST))[:1]:
        raise InputError(f"target {row} is missing, or is not a finite number")
    return rows


def _from_file(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            start = file.read(6)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from None
    pickled = start.startswith(b"\x80") and path.suffix.lower() != ".safetensors"
    if pickled or path.suffix.lower() in PICKLE_SUFFIXES:
        raise InputError(f"it looks like a pickle, which can run code: use {_SAVE}")
    if start.startswith((b"\x93NUMPY", b"PK")):
        return _from_numpy(path)
    if path.suffix.lower() == ".safetensors":
        return _from_safetensors(path)
    if path.suffix.lower() in (".npy", ".npz"):
        raise InputError(f"it is not in numpy's format: use {_SAVE}")
    return _from_json(read_text(path))


def _from_numpy(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except (ValueError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        if "pickle" in str(error):
            raise InputError(f"it holds a pickle, which can run code: use {_SAVE}") from None
        raise InputError(f"it is damaged ({error})") from None


def _from_safetensors(path: Path) -> Any:
    import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)

    with opened_safetensors(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def _from_json(text: str) -> Any:
    """One JSON value, or one sequence per line."""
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
            "Inputs are read from .npy, .npz, .safetensors or JSON"
        ) from None
    except (RecursionError, ValueError):
        raise InputError("a value is too long or nested too deeply") from None


def _sequences(data: Any) -> list[Floats]:
    if isinstance(data, Mapping):
        data = _chosen(data)
    if hasattr(data, "detach"):  # a PyTorch tensor
        data = data.detach().cpu().double().numpy()
    depth = _depth(data)
    if depth not in (2, 3):
        found = f"has shape {data.shape}" if hasattr(data, "shape") else f"is {excerpt(data)}"
        raise InputError(f"expected {_FORMS}, but it {found}")
    sequences = [_checked(item, n) for n, item in enumerate([data] if depth == 2 else data)]
    dims = [sequence.shape[1] for sequence in sequences]
    for n in np.flatnonzero(np.not_equal(dims, dims[0]))[:1]:
        sizes = f"{dims[n]} entries, and those of sequence 0 have {dims[0]}"
        raise InputError(f"the tokens of sequence {n} have {sizes}")
    return sequences


def _chosen(arrays: Mapping[Any, Any]) -> Any:
    """The inputs among several named arrays, such as labels and masks."""
    deep = {name: array for name, array in arrays.items() if _depth(array) == 3}
    flat = [array for array in arrays.values() if _depth(array) == 2]
    usual = [array for name, array in (deep or arrays).items() if str(name).lower() in _USUAL_NAMES]
    if len(deep) == 1 or len(usual) == 1:
        return next(iter(usual or deep.values()))
    if flat and len(flat) == len(arrays):
        return flat
    if len({len(array[0]) for array in deep.values()}) == len(arrays) > 0:
        return [sequence for array in deep.values() for sequence in array]  # one for each length
    names = excerpt(list(arrays), 100)
    raise InputError(f"it is not clear which of {names} holds the inputs: name that one 'inputs'")


def _depth(data: Any) -> int:
    """How deeply lists nest along their first entries; 0 if one of those is empty."""
    depth = 0
    while isinstance(data, list | tuple) or np.ndim(data) > 0:
        if not len(data) or depth > 3:
            return 0
        data, depth = data[0], depth + 1
    return depth


def _checked(item: Any, n: int) -> Floats:
    if hasattr(item, "detach"):
        item = item.detach().cpu().double().numpy()
    try:
        if np.iscomplexobj(item):
            raise TypeError
        sequence = np.array(item, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"sequence {n} is not a table of numbers with rows of one length"
        ) from None
    if sequence.ndim != 2 or not sequence.size:
        raise InputError(f"sequence {n} has shape {sequence.shape}, not (length, dim)")
    for token, entry in np.argwhere(~(np.abs(sequence) < _LARGEST))[:1]:
        value = sequence[token, entry]
        cause = "NaN or missing" if np.isnan(value) else f"{value:g}, which is too large"
        raise InputError(f"sequence {n}, token {token}, entry {entry} is {cause}")
    return sequence
