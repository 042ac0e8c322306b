"""JSON files that hold one dataclass, and the number of their format."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from attention_core.errors import InputError
from attention_core.io.files import read_text, write_atomically

T = TypeVar("T")


def write_record(path: Path, fields: Mapping[str, Any], format: int) -> None:
    write_atomically(path, json.dumps({"format": format, **fields}, indent=1) + "\n")


def read_record(path: Path, kind: type[T], format: int, advice: str | None = None) -> T:
    """Read and check a file. If it is damaged, the error gives `advice`, or else the cause."""
    try:
        data = json.loads(read_text(path))
        if data["format"] != format:
            raise InputError(f"{path} has format {data['format']}; this release reads {format}")
        return TypeAdapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    except (json.JSONDecodeError, RecursionError) as error:
        cause = str(error)
    except (KeyError, TypeError):
        cause = "it has no format number"
    raise InputError(f"{path} is damaged: {advice or cause}")
