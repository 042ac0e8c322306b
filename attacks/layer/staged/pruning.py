"""Dropping the spare neurons of a large post-norm student.

A neuron that was found with the wrong sign is off by a linear map, as act(-x) = act(x) - x. Spare
neurons make up for that, and so they seem needed. So the neurons are chosen beside a free linear
map. That map is then split into the first norm's gain and the neurons' signs.
"""

from dataclasses import replace

import numpy as np
import torch

from attacks.layer import widening
from attacks.layer.lessons import Lessons
from attacks.layer.student import LayerStudent
from attention_core.models.architecture import DOWN, NORM1, UP
from attention_core.numbers import Floats

_TOKENS_PER_NEURON = 20


def pruned(student: LayerStudent, width: int, lessons: Lessons) -> LayerStudent:
    weights, d = student.named(student.theta.astype(np.float64)), student.dim
    h, hidden = _seen(student, lessons)
    centring = np.eye(d) - 1 / d  # the second norm hides the mean
    gain, shift = weights[NORM1 + "weight"], weights[NORM1 + "bias"]
    total = (h + hidden @ weights[DOWN + "weight"].T + weights[DOWN + "bias"]) @ centring
    z = np.column_stack([(h - shift) / gain, np.ones(len(h))])
    onto_z = np.linalg.pinv(z.T @ z, 1e-9, hermitian=True) @ z.T
    bends, bent = (x - z @ (onto_z @ x) for x in (hidden, total))
    kept, fitted = widening.best_subset(bends[:, :, None], bent, width, constant=False)
    down, rest = fitted.T, onto_z @ (total - hidden[:, kept] @ fitted)
    up = weights[UP + "weight"][kept] * gain  # from z, like the bias
    bias = weights[UP + "bias"][kept] + weights[UP + "weight"][kept] @ shift

    # rest ≈ diag(gain) - Σ_j m_j down_j up_jᵀ, where m_j is 1 for a wrong sign.
    left, right = np.hstack([centring, -down]), np.vstack([centring, up @ centring])
    gram, wanted = (
        (left.T @ left) * (right @ right.T),
        np.sum(left * (rest[:d].T @ right.T), axis=0),
    )
    gain, m = np.split(np.linalg.lstsq(gram, wanted)[0], [d])
    signs = np.where(m > 0.5, -1, 1)
    weights |= {NORM1 + "weight": gain, NORM1 + "bias": np.zeros(d)}
    weights |= {UP + "weight": signs[:, None] * up / gain, UP + "bias": signs * bias}
    weights |= {DOWN + "weight": down, DOWN + "bias": rest[d] + down @ ((signs < 0) * bias)}
    return student.changed(replace(student.layer, ffn=width), weights)


def _seen(student: LayerStudent, lessons: Lessons) -> tuple[Floats, ...]:
    """Per token: the first norm's output, and the neurons'."""
    share, parts = _TOKENS_PER_NEURON * student.layer.ffn / lessons.counts.sum(), []
    for X, _ in lessons.chunks(torch.float32, min(1.0, share)):
        seen: dict[str, torch.Tensor] = {}
        student.outputs(torch.tensor(student.theta), X, seen)
        parts.append([seen[name].flatten(1).T for name in (UP, DOWN)])
    return tuple(torch.cat(x).double().numpy() for x in zip(*parts, strict=True))
