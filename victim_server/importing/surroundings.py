"""Telling which tensors are the parts around the layers: an input map, positions, a cls token, a
final norm and a head. Users name these as they like, so only shapes count, and a tie is refused.
"""

import math

import numpy as np

from attention_core.errors import InputError
from attention_core.models.architecture import (
    CLS,
    FINAL_NORM,
    HEAD,
    INPUT,
    MAX_WEIGHTS,
    POSITIONS,
    Architecture,
)
from attention_core.models.numpy_layer import sinusoids
from victim_server.importing.altered import check_plain, refuse_altered
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.messages import AUDIT_INSTEAD, listed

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
    checkpoint: Checkpoint, free: set[str], given: Architecture, known: dict[str, str]
) -> dict[str, str]:
    """For each role that `given` declares, name its weight: as `known`, or one that is `free`."""
    shapes = given.shapes()
    options = {
        role: [name for name in sorted(free) if _suits(checkpoint, name, role, shape)]
        for role in ROLES
        if role not in known and (shape := shapes.get(role + "weight"))
    }
    found = dict(known)
    while options:
        options = {
            role: [name for name in names if name not in found.values()]
            for role, names in options.items()
        }
        role = min(options, key=lambda role: len(options[role]))
        if len(names := options.pop(role)) != 1:
            refuse_altered(sorted(free))
            raise _doubt(role, shapes[role + "weight"], names, HEAD in (role, *options))
        check_plain(checkpoint, names[0].removesuffix(".weight"))
        found[role] = names[0]
    return {role: found[role] for role in ROLES if role in found}


def stored_sinusoids(checkpoint: Checkpoint, free: set[str], dim: int) -> set[str]:
    """Find the buffers that hold the sinusoidal positions, which our model computes itself."""
    found = set()
    for name in sorted(free):
        shape = checkpoint.shape(name)
        if len(rows := _squeezed(shape)) == 2 and rows[1] == dim and rows[0] * dim <= MAX_WEIGHTS:
            table = checkpoint.tensor(name, *shape).reshape(rows)
            gaps = np.abs(table - sinusoids(*rows)).max(axis=1)
            if (gaps <= _ANGLE_ERROR * np.arange(1, len(table) + 1)).all():
                found.add(name)
    return found


def _suits(checkpoint: Checkpoint, name: str, role: str, shape: tuple[int, ...]) -> bool:
    is_module, stored = name.endswith(".weight"), checkpoint.shape(name)
    if role not in TABLES:
        return is_module and stored == shape
    has_bias = is_module and name.removesuffix("weight") + "bias" in checkpoint.names
    is_norm = is_module and len(stored) == 1
    if has_bias or is_norm or name.endswith(".bias"):
        return False
    return math.prod(stored) == math.prod(shape) and _squeezed(stored) == _squeezed(shape)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Without the axes for a batch, which are in front or in the middle."""
    return tuple(size for size in shape[:-1] if size != 1) + shape[-1:]


def _doubt(role: str, shape: tuple[int, ...], names: list[str], has_head: bool) -> InputError:
    what = f"the architecture's {ROLES[role]} has the shape {shape}"
    if not names:
        return InputError(f"{what}, and no tensor beside the layers is left that can be it")
    advice = "Name the head with --readout" if has_head else AUDIT_INSTEAD
    return InputError(f"{what}, so it could be any of {listed(names)}. {advice}")
