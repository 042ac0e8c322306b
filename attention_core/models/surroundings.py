"""Telling which tensors of a user's state dict are the parts around the layers.

Users name an input map, positions, a cls token, a final norm and a head as they like. So only
shapes count, and a tie is refused.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError, excerpt
from attention_core.models.architecture import (
    CLS,
    FINAL_NORM,
    HEAD,
    INPUT,
    POSITIONS,
    Architecture,
)
from attention_core.models.numpy_layer import sinusoids

Shape = tuple[int, ...]

ROLES = {
    INPUT: "input map",
    CLS: "cls token",
    POSITIONS: "table of positions",
    FINAL_NORM: "final norm",
    HEAD: "head",
}
TABLES = (CLS, POSITIONS)  # a bare parameter, or an nn.Embedding. The other roles are modules.

_ANGLE_ERROR = 1e-6  # per position, of sinusoids that were computed in float32


def find_surroundings(
    architecture: Architecture, free: Mapping[str, Shape], known: Mapping[str, str], advice: str
) -> dict[str, str]:
    """For each role in the architecture, name its weight: the `known` one, or a `free` one."""
    shapes, found = architecture.shapes(), dict(known)
    options = {
        role: [name for name in sorted(free) if _suits(name, free, role, shape)]
        for role in ROLES
        if role not in known and (shape := shapes.get(role + "weight"))
    }
    while options:
        options = {r: [n for n in names if n not in found.values()] for r, names in options.items()}
        role = min(options, key=lambda role: len(options[role]))
        what = f"the architecture's {ROLES[role]} has the shape {shapes[role + 'weight']}"
        if not (names := options.pop(role)):
            raise InputError(f"{what}, and no tensor beside the layers is left that can be it")
        if len(names) > 1:
            first, second = (excerpt(name, 100) for name in names[:2])
            raise InputError(f"{what}, so it could be {first} or {second}. {advice}")
        found[role] = names[0]
    return {role: found[role] for role in ROLES if role in found}


def holds_sinusoids(tensor: NDArray[Any], dim: int) -> bool:
    """Whether it is a buffer of the sinusoidal positions, which our models compute themselves."""
    if squeezed(tensor.shape)[1:] != (dim,):
        return False
    table = tensor.reshape(-1, dim)
    gaps = np.abs(table - sinusoids(*table.shape)).max(axis=1)
    return bool((gaps <= _ANGLE_ERROR * np.arange(1, len(table) + 1)).all())


def squeezed(shape: Shape) -> Shape:
    """Drop the axis for the batch, which a table may have in front or in the middle."""
    return tuple(size for size in shape[:-1] if size != 1) + shape[-1:]


def _suits(name: str, free: Mapping[str, Shape], role: str, shape: Shape) -> bool:
    is_module = name.endswith(".weight")
    if role not in TABLES:
        return is_module and free[name] == shape
    has_bias = is_module and name.removesuffix("weight") + "bias" in free
    is_norm = is_module and len(free[name]) == 1
    is_table = not (has_bias or is_norm or name.endswith(".bias"))
    return is_table and squeezed(free[name]) == squeezed(shape)
