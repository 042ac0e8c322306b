"""Reading single tensors from a safetensors file, or from its shards."""

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from attention_core.errors import InputError, excerpt
from attention_core.io.files import read_text
from attention_core.models.architecture import MAX_WEIGHTS
from attention_core.numbers.decimals import Floats
from victim_server.importing.messages import listed

FILE_NAME = re.compile(r"\w[\w.-]*\.safetensors")

_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")
_HEADER_BYTES = 2**20  # of a broken file, read to say what is wrong with it


class Checkpoint:
    """Named tensors, read on demand, and the settings saved beside them."""

    def __init__(
        self, weights: Path, config: Mapping[str, Any], fetch: Callable[[str], Path]
    ) -> None:
        """`weights` may be the index of shards, which `fetch` then gets by name when needed."""
        self.config, self._fetch, self._open = config, fetch, cache(self._open_shard)
        if weights.name.endswith(".safetensors.index.json"):
            self._shards = shards_of(weights)
        else:
            file = _opened(weights)
            self._shards = dict.fromkeys(file.keys(), weights.name)
            self._open = cache(lambda _: file)
        self._stored = {_modern(name): name for name in self._shards}
        if twice := sorted(self._shards.keys() - self._stored.values()):
            raise InputError(f"{weights} holds {listed(twice)} under an old and a new name")
        self.names = set(self._stored)

    def under(self, stem: str) -> set[str]:
        return self.names & {stem + "weight", stem + "bias"}

    def shape(self, name: str) -> tuple[int, ...]:
        file, stored = self._find(name)
        return tuple(file.get_slice(stored).get_shape())

    def tensor(self, name: str, *shape: int, row: int | None = None) -> Floats:
        """Read a tensor's exact values as doubles, or only one row's. It must have this shape."""
        quoted = excerpt(name, 100)
        if self.shape(name) != shape:
            raise InputError(f"the tensor {quoted} has shape {self.shape(name)}, not {shape}")
        file, stored = self._find(name)
        part = file.get_slice(stored)
        if (dtype := part.get_dtype()) not in _FLOAT_TYPES:
            raise InputError(f"the tensor {quoted} is {dtype}; use {', '.join(_FLOAT_TYPES)}")
        raw = file.get_tensor(stored) if row is None else part[row : row + 1]
        with np.errstate(invalid="ignore"):
            values: Floats = raw.astype(np.float64)
        if not (np.abs(values) < 1e50).all():
            raise InputError(f"the tensor {quoted} holds NaN, infinity or values above 1e50")
        return values

    def bias(self, name: str, size: int) -> Floats:
        """Read a bias, which is zeros if the layer was built without one."""
        return self.tensor(name, size) if name in self.names else np.zeros(size)

    def _find(self, name: str) -> tuple[Any, str]:
        if name in self.names:
            stored = self._stored[name]
            file = self._open(self._shards[stored])
            if stored in file.keys():  # noqa: SIM118
                return file, stored
        raise InputError(f"the tensor {excerpt(name, 100)} is missing")

    def _open_shard(self, shard: str) -> Any:
        file = _opened(self._fetch(shard))
        # `transformers` loads all that a shard holds, whatever the index says.
        if unlisted := [name for name in file.keys() if name not in self._shards]:  # noqa: SIM118
            raise InputError(f"{shard} holds {listed(unlisted)}, which its index does not list")
        return file


def shards_of(index: Path) -> dict[str, str]:
    shards = read_object(index).get("weight_map")
    if isinstance(shards, dict) and all(FILE_NAME.fullmatch(str(x)) for x in shards.values()):
        return shards
    raise InputError(f"{index} needs a weight_map that names safetensors files beside it")


def read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise InputError(f"{path} must hold a JSON object")
    return found


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}{_too_large(path)}") from None


def _too_large(path: Path) -> str:
    """The library calls a header invalid without saying which tensor is at fault."""
    malformed = (ValueError, TypeError, AttributeError, OverflowError, RecursionError)
    with suppress(OSError, *malformed), path.open("rb") as file:
        length = min(int.from_bytes(file.read(8), "little"), _HEADER_BYTES)
        for name, entry in json.loads(file.read(length)).items():
            if math.prod(map(float, shape := entry.get("shape", ()))) > MAX_WEIGHTS:
                return (
                    f". Its header gives {excerpt(name, 100)} the shape {excerpt(shape)}, "
                    f"and the limit for a layer is {MAX_WEIGHTS:,} weights"
                )
    return ""


def _modern(name: str) -> str:
    """Early BERT checkpoints have other names for a norm's tensors."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )
