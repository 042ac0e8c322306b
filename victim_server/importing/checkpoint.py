"""Finding a safetensors file and its `config.json`, and reading single tensors from it."""

import json
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from attention_core.errors import InputError, errors_in, excerpt
from attention_core.io.files import PICKLE_SUFFIXES, read_text
from attention_core.numbers.decimals import Floats
from victim_server.importing.layouts import check_config

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"\w[\w.-]*\.safetensors")
_CONFIG = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """Named tensors, read on demand, and the settings saved beside them."""

    def __init__(
        self, weights: Path, config: Mapping[str, Any], fetch: Callable[[str], Path] | None = None
    ) -> None:
        """`weights` may be the index of shards, which `fetch` then gets by name when needed."""
        self.config, self._open = config, cache(_opened)
        self._fetch = fetch or weights.with_name
        if weights.name == _INDEX:
            shards = _read_config(weights).get("weight_map")
            if not isinstance(shards, dict) or not all(
                _SHARD.fullmatch(str(x)) for x in shards.values()
            ):
                raise InputError(
                    f"{weights} needs a weight_map that names safetensors files beside it"
                )
        else:
            shards = dict.fromkeys(self._open(weights).keys(), weights.name)
            self._fetch = weights.with_name
        self._places = {_modern(name): (shard, name) for name, shard in shards.items()}
        self.names = set(self._places)

    @classmethod
    def open(cls, source: str) -> "Checkpoint":
        """Open a file, a folder written by `save_pretrained`, or a Hugging Face name."""
        path = Path(source).expanduser()
        if path.suffix.lower() in PICKLE_SUFFIXES:
            raise InputError(
                f"{source} looks like a pickle, which can run code and is never loaded. "
                "Save the state dict with safetensors.torch.save_file"
            )
        if path.is_dir():
            path /= _INDEX if (path / _INDEX).is_file() else _WEIGHTS
        if path.is_file():
            # A config.json beside a file with any other name may belong to another model.
            saved = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?", path.name)
            if saved and saved[1] and path.with_name(_INDEX).is_file():
                path = path.with_name(_INDEX)
            config = path.with_name(_CONFIG)
            return cls(path, _checked(config, source) if saved and config.is_file() else {})
        if path.suffix.lower() in (".safetensors", ".json") or not _HUB_NAME.fullmatch(source):
            raise InputError(f"cannot read {path}: there is no such file")
        fetch = cache(partial(_download, source))
        settings = _checked(fetch(_CONFIG), source)
        try:
            weights = fetch(_WEIGHTS)
        except InputError as whole:
            try:
                weights = fetch(_INDEX)
            except InputError:
                raise whole from None
        return cls(weights, settings, fetch)

    def under(self, stem: str) -> set[str]:
        return self.names & {stem + "weight", stem + "bias"}

    def shape(self, name: str) -> tuple[int, ...]:
        file, stored = self._find(name)
        return tuple(file.get_slice(stored).get_shape())

    def tensor(self, name: str, *shape: int) -> Floats:
        """Read a tensor's exact values as doubles. It must have this shape."""
        quoted = excerpt(name, 100)
        if self.shape(name) != shape:
            raise InputError(f"the tensor {quoted} has shape {self.shape(name)}, not {shape}")
        file, stored = self._find(name)
        dtype = file.get_slice(stored).get_dtype()
        if dtype not in _FLOAT_TYPES:
            raise InputError(f"the tensor {quoted} is {dtype}; use {', '.join(_FLOAT_TYPES)}")
        with np.errstate(invalid="ignore"):
            values: Floats = file.get_tensor(stored).astype(np.float64)
        if not (np.abs(values) < 1e50).all():
            raise InputError(f"the tensor {quoted} holds NaN, infinity or values above 1e50")
        return values

    def bias(self, name: str, size: int) -> Floats:
        """Read a bias, which is zeros if the layer was built without one."""
        return self.tensor(name, size) if name in self.names else np.zeros(size)

    def _find(self, name: str) -> tuple[Any, str]:
        if name in self.names:
            shard, stored = self._places[name]
            file = self._open(self._fetch(shard))
            if stored in file.keys():  # noqa: SIM118
                return file, stored
        raise InputError(f"the tensor {excerpt(name, 100)} is missing")


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, framework="numpy")
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path} as safetensors: {error}") from None


def _modern(name: str) -> str:
    """Early BERT checkpoints have other names for a norm's tensors."""
    return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace(
        "LayerNorm.beta", "LayerNorm.bias"
    )


def _checked(path: Path, source: str) -> dict[str, Any]:
    config = _read_config(path)
    with errors_in(source):
        check_config(config)
    return config


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold a JSON object")
    return config


def _download(name: str, file: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        raise InputError(
            f"{name} is not a file. To read it as a Hugging Face name, install the extra `hub`: "
            "pip install huggingface_hub"
        ) from None
    try:
        return Path(hf_hub_download(name, file))
    except Exception as error:  # the types vary with the library's version and its HTTP client
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"{name} is not a file, and its {file} could not be fetched from Hugging Face: {cause}"
        ) from None
