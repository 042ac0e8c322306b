"""JSON files that hold one dataclass, and the number of their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from attention_core.errors import InputError, excerpt
from attention_core.io.files import read_text, write_atomically

T = TypeVar("T")


def write_record(path: Path, fields: Mapping[str, Any], format: int) -> None:
    write_atomically(path, json.dumps({"format": format, **fields}, indent=2) + "\n")


def read_record(path: Path, kind: type[T], format: int, advice: str | None = None) -> T:
    """Read and check a file. If it is damaged, the error gives the cause and any `advice`."""
    try:
        data = json.loads(read_text(path))
        if (found := data["format"]) != format:
            raise InputError(f"{path} has format {excerpt(found)}; this release reads {format}")
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg'].removeprefix('Value error, ')}"
    except (json.JSONDecodeError, RecursionError) as error:
        cause = str(error)
    except (KeyError, TypeError):
        cause = "it has no format number"
    raise InputError(f"{path} is damaged: {cause}" + f"; {advice}" * bool(advice))
