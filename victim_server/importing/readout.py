"""The read-out, which turns a block's output vector y into the one number g . y + bias."""

import re
from dataclasses import dataclass

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats
from victim_server.importing.altered import check_plain
from victim_server.importing.checkpoint import Checkpoint

_DEFAULT_NAME = "readout"


@dataclass(frozen=True)
class Readout:
    g: Floats
    bias: float
    description: str
    tensors: frozenset[str] = frozenset()


def read_readout(checkpoint: Checkpoint, wanted: str | None, dim: int) -> Readout:
    """Read `wanted`: a coordinate of y, a tensor or a linear layer. `NAME[i]` takes one row."""
    if wanted is None:
        check_plain(checkpoint, _DEFAULT_NAME)
        has_one = checkpoint.names & {_DEFAULT_NAME, f"{_DEFAULT_NAME}.weight"}
        wanted = _DEFAULT_NAME if has_one else "0"
    wanted = wanted.strip()
    if re.fullmatch("[0-9]{1,9}", wanted):
        if int(wanted) >= dim:
            raise InputError(f"--readout {wanted}: the coordinates run from 0 to {dim - 1}")
        return Readout(np.eye(1, dim, int(wanted))[0], 0.0, f"its coordinate {wanted}")
    with_row = re.fullmatch(r"(.+)\[([0-9]{1,9})\]", wanted)
    name, row = (with_row[1], int(with_row[2])) if with_row else (wanted, 0)
    check_plain(checkpoint, name.removesuffix(".weight"))
    tensor = name if name in checkpoint.names else f"{name}.weight"
    if tensor not in checkpoint.names:
        raise InputError(f"--readout: there is no tensor or linear layer {excerpt(name, 100)}")
    shape = checkpoint.shape(tensor)
    if shape != (dim, 1) and (len(shape) > 2 or shape[-1:] != (dim,)):
        raise InputError(f"--readout needs {dim} entries, but {tensor} has shape {shape}")
    rows = shape[0] if shape[1:] == (dim,) else 1
    if row >= rows or (rows > 1 and not with_row):
        raise InputError(f"--readout: {tensor} has {rows} rows; choose one, as in '{name}[0]'")
    g = checkpoint.tensor(tensor, *shape, row=row if rows > 1 else None).ravel()
    bias, has_bias = f"{name}.bias", tensor != name and f"{name}.bias" in checkpoint.names
    offset = checkpoint.tensor(bias, rows, row=row)[0] if has_bias else 0.0
    description = f"its product with the tensor {wanted!r}"
    return Readout(g, float(offset), description, frozenset({tensor, bias}))
