"""Finding a safetensors file and its `config.json`, and reading single tensors from it."""

import json
import re
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from safetensors import SafetensorError, safe_open

from attention_core.errors import InputError, excerpt
from attention_core.files import PICKLE_SUFFIXES, read_text
from attention_core.numbers import Floats

_WEIGHTS = "model.safetensors"
_CONFIG = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_FLOAT_TYPES = ("F64", "F32", "F16", "BF16")


class Checkpoint:
    """Named tensors, read on demand, and the settings saved beside them."""

    def __init__(self, weights: Path, config: Path | None) -> None:
        try:
            self._file = safe_open(weights, framework="numpy")
        except (SafetensorError, OSError) as error:
            raise InputError(f"cannot read {weights} as safetensors: {error}") from None
        self.names: set[str] = set(self._file.keys())
        self.config = _read_config(config) if config else {}

    @classmethod
    def open(cls, source: str) -> "Checkpoint":
        """`source` is a file, a folder written by `save_pretrained`, or a Hugging Face name."""
        path = Path(source).expanduser()
        if path.suffix.lower() in PICKLE_SUFFIXES:
            raise InputError(
                f"{source} looks like a pickle, which can run code and is never loaded. "
                "Save the state dict with safetensors.torch.save_file"
            )
        if path.is_dir():
            path /= _WEIGHTS
        if path.is_file():
            # A config.json beside a file with any other name may belong to another model.
            config = path.with_name(_CONFIG)
            from_transformers = re.fullmatch(r"model(-\d+-of-\d+)?\.safetensors", path.name)
            return cls(path, config if from_transformers and config.is_file() else None)
        if path.suffix.lower() in (".safetensors", ".json") or not _HUB_NAME.fullmatch(source):
            raise InputError(f"cannot read {path}: there is no such file")
        config = _download(source, _CONFIG)
        return cls(_download(source, _WEIGHTS), config)

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.names:
            raise InputError(f"the tensor {excerpt(name, 100)} is missing")
        return tuple(self._file.get_slice(name).get_shape())

    def tensor(self, name: str, *shape: int) -> Floats:
        """The exact values as doubles. The tensor must have this shape."""
        quoted = excerpt(name, 100)
        if self.shape(name) != shape:
            raise InputError(f"the tensor {quoted} has shape {self.shape(name)}, not {shape}")
        dtype = self._file.get_slice(name).get_dtype()
        if dtype not in _FLOAT_TYPES:
            raise InputError(f"the tensor {quoted} is {dtype}; use {', '.join(_FLOAT_TYPES)}")
        with np.errstate(invalid="ignore"):
            values: Floats = self._file.get_tensor(name).astype(np.float64)
        if not (np.abs(values) < 1e50).all():
            raise InputError(f"the tensor {quoted} holds NaN, infinity or values above 1e50")
        return values

    def bias(self, name: str, size: int) -> Floats:
        """Zeros if the layer was built without one."""
        return self.tensor(name, size) if name in self.names else np.zeros(size)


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
