"""Finding the weights and the `config.json` that `transformers` would take for a source."""

import re
import zipfile
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from attention_core.errors import InputError, errors_in, excerpt
from attention_core.io.files import PICKLE_SUFFIXES
from victim_server.importing.checkpoint import FILE_NAME, Checkpoint, read_object, shards_of
from victim_server.importing.messages import AUDIT_INSTEAD
from victim_server.importing.settings import check_config

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CONFIG = "config.json"
_ADAPTER = "adapter_config.json"
_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
# A program is told by its suffix, or by the name of a member of its zip archive.
_PROGRAMS = {
    "an ONNX model": (".onnx",),
    "a torch.export program": (".pt2", "archive_format"),
    "a TorchScript program": (".torchscript", ".jit", "constants.pkl"),
}


def open_checkpoint(source: str) -> Checkpoint:
    """Open a file, a folder written by `save_pretrained`, or a Hugging Face name."""
    path = Path(source).expanduser()
    if path.is_dir():
        fetch = partial(_in_folder, path)
        return _pretrained(source, _config(path / _CONFIG, source), fetch)
    _check_format(path)
    if path.is_file():
        return _single(path, source)
    if path.suffix.lower() in (".safetensors", ".json") or not _HUB_NAME.fullmatch(source):
        raise InputError(f"cannot read {path}: there is no such file")
    download = cache(partial(_download, source))
    return _pretrained(source, _config(download(_CONFIG), source), download)


def _pretrained(source: str, config: dict[str, Any], fetch: Callable[[str], Path]) -> Checkpoint:
    if _if_there(fetch, _ADAPTER):
        raise InputError(
            f"{source} has an adapter ({_ADAPTER}): merge it into the weights and save them again"
        )
    named = config.get("transformers_weights")
    if named is None:
        # Saving again can leave old shards behind. Without either file, say why the first failed.
        weights = _if_there(fetch, _WEIGHTS) or _if_there(fetch, _INDEX) or fetch(_WEIGHTS)
    elif FILE_NAME.fullmatch(str(named).removesuffix(".index.json")):
        weights = fetch(named)
    else:
        raise InputError(
            f"{source}: transformers_weights in config.json is {excerpt(named)}, "
            "which is no safetensors file beside it"
        )
    return Checkpoint(weights, config, fetch)


def _single(path: Path, source: str) -> Checkpoint:
    is_shard, index = _SHARD.fullmatch(path.name), path.with_name(_INDEX)
    # A config.json beside a file with any other name may belong to another model.
    saved = is_shard or path.name in (_WEIGHTS, _INDEX)
    config = _config(path.with_name(_CONFIG), source) if saved else {}
    if is_shard and index.is_file() and path.name in shards_of(index).values():
        path = index
    return Checkpoint(path, config, path.with_name)


def _check_format(path: Path) -> None:
    signs = {path.suffix.lower()}
    if path.is_file():  # only the names in an archive are read
        no_archive = suppress(zipfile.BadZipFile, OSError, ValueError, NotImplementedError)
        with no_archive, zipfile.ZipFile(path) as archive:
            signs |= {name.rpartition("/")[2] for name in archive.namelist()}
    for program, marks in _PROGRAMS.items():
        if signs.intersection(marks):
            raise InputError(f"{path} is {program}, and import reads safetensors. {AUDIT_INSTEAD}")
    if signs.intersection(PICKLE_SUFFIXES):
        raise InputError(
            f"{path} looks like a pickle, which can run code and is never loaded. "
            "Save the state dict with safetensors.torch.save_file"
        )


def _config(path: Path, source: str) -> dict[str, Any]:
    config = read_object(path) if path.is_file() else {}
    with errors_in(source):
        check_config(config)
    return config


def _if_there(fetch: Callable[[str], Path], file: str) -> Path | None:
    with suppress(InputError):
        if (path := fetch(file)).is_file():
            return path
    return None


def _in_folder(folder: Path, file: str) -> Path:
    if (folder / file).is_file():
        return folder / file
    if file == _WEIGHTS and not any(folder.glob("*.safetensors")):
        for other in sorted(folder.glob("*model*")):  # it may hold the model in another format
            _check_format(other)
    raise InputError(f"cannot read {folder / file}: there is no such file")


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
