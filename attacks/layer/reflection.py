"""A minimum that descent does not leave: the heads' output is mirrored along one direction.

The neurons read that direction mirrored too, so most of the error cancels. But the token reaches
them through the residual path, unmirrored. If that path had a matrix of its own, its gradient would
be large along that one direction, and so it shows where the mirror is.
"""

import numpy as np
import torch

from attacks.layer.lessons import Lessons
from attacks.layer.student import LayerStudent
from attention_core.models.architecture import NORM1, NORM2, OUT, UP
from attention_core.models.torch_layer import RESULT

_TOKENS_PER_DIM = 300
_STANDS_OUT = 1.6  # times the next largest eigenvalue


def reflected(student: LayerStudent, lessons: Lessons) -> LayerStudent | None:
    """None if no direction stands out."""
    layer, slope = student.layer, torch.zeros(student.dim, student.dim)
    if not (layer.ffn and layer.residual and layer.pooling == "none"):
        return None
    share = min(1.0, _TOKENS_PER_DIM * layer.dim**2 / lessons.numbers)
    for X, wanted in lessons.chunks(torch.float32, share):
        seen: dict[str, torch.Tensor] = {}
        outputs = student.outputs(torch.tensor(student.theta).requires_grad_(), X, seen)
        squares = lessons.loss.residuals(outputs, wanted).square().sum()
        (gradient,) = torch.autograd.grad(squares, seen[OUT + RESULT])
        slope += gradient.flatten(1) @ X.permute(2, 1, 0).flatten(1).T
    sizes, axes = np.linalg.eigh((slope + slope.T).nan_to_num().numpy())
    if not sizes[-1] > _STANDS_OUT * np.abs(sizes[:-1]).max(initial=0):
        return None
    mirror = np.eye(layer.dim) - 2 * np.outer(axes[:, -1], axes[:, -1])
    moved = student.at(student.theta)
    weights = moved.named(moved.theta)
    for name in weights.keys() & {OUT + "weight", OUT + "bias"}:
        weights[name][:] = mirror @ weights[name]
    gain = weights.get((NORM2 if layer.norm_position == "pre" else NORM1) + "weight", 1.0)
    weights[UP + "weight"][:] = (weights[UP + "weight"] * gain) @ mirror / gain
    return moved
