"""Dropping the spare neurons of a large post-norm student.

A neuron that was found with the wrong sign is off by a linear map, as act(-x) = act(x) - x. Spare
neurons make up for that, and so they seem needed. So the neurons are chosen beside a free linear
map. That map is then split into the first norm's gain and the neurons' signs.

Twins, which share the work of one very large neuron, seem needed too. They are merged first.
"""

from dataclasses import replace

import numpy as np
import torch
from scipy.optimize import least_squares

from attacks.layer import widening
from attacks.layer.lessons import Lessons
from attacks.layer.student import LayerStudent
from attention_core.models.architecture import DOWN, NORM1, UP
from attention_core.models.torch_layer import ACTIVATIONS
from attention_core.numbers.decimals import Floats, unit_rows

_TOKENS_PER_NEURON = 20
_TWINS = (0.6, 0.96)  # the least cosines of what they read, and of what they write, ±


def pruned(student: LayerStudent, width: int, lessons: Lessons) -> LayerStudent:
    weights, d = student.named(student.theta.astype(np.float64)), student.dim
    h, hidden = _seen(student, lessons)
    centring = np.eye(d) - 1 / d  # the second norm hides the mean
    gain, shift = weights[NORM1 + "weight"], weights[NORM1 + "bias"]
    total = (h + hidden @ weights[DOWN + "weight"].T + weights[DOWN + "bias"]) @ centring
    z = np.column_stack([(h - shift) / gain, np.ones(len(h))])
    size = total.std(axis=1, keepdims=True)  # the second norm divides each token's misses by it
    up, bias, hidden = _without_twins(student, width, h, hidden, size)
    z, hidden, total = z / size, hidden / size, total / size
    onto_z = np.linalg.pinv(z.T @ z, 1e-9, hermitian=True) @ z.T
    bends, bent = (x - z @ (onto_z @ x) for x in (hidden, total))
    kept, fitted = widening.best_subset(bends[:, :, None], bent, width, constant=False)
    down, rest = fitted.T, onto_z @ (total - hidden[:, kept] @ fitted)
    up, bias = up[kept] * gain, bias[kept] + up[kept] @ shift  # both from z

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


def _without_twins(
    student: LayerStudent, width: int, h: Floats, hidden: Floats, size: Floats
) -> tuple[Floats, Floats, Floats]:
    """The first matrix, its bias and the neurons' outputs, with each set of twins as one neuron."""
    weights = student.named(student.theta.astype(np.float64))
    up, bias, down = weights[UP + "weight"], weights[UP + "bias"], weights[DOWN + "weight"]
    reads, writes = (
        unit_rows(x - x.mean(axis=1, keepdims=True))
        for x in (up * weights[NORM1 + "weight"], down.T)
    )
    alike = (reads @ reads.T > _TWINS[0]) & (np.abs(writes @ writes.T) > _TWINS[1])
    gains, kept = np.std(down, axis=0), np.ones(len(up), bool)

    def act(p: Floats) -> Floats:
        return ACTIVATIONS[student.layer.activation](torch.from_numpy(p)).numpy()

    def misses(shape: Floats, p: Floats, wanted: Floats) -> Floats:
        return np.asarray((shape[2] * act(shape[0] * p + shape[1]) - wanted) / size[:, 0])

    for j in np.argsort(-gains):
        twins = np.flatnonzero(alike[j] & kept)
        if kept[j] and 1 < len(twins) <= kept.sum() - width + 1:
            shares = gains[twins] / gains[twins].sum()
            together = hidden[:, twins] @ (shares * (writes[twins] @ writes[j]))
            row, offset = shares @ up[twins], shares @ bias[twins]
            p = h @ row + offset
            # Together, smooth neurons can act as one that is much sharper than any of them.
            scale, shift, _ = least_squares(misses, [1, 0, 1], args=(p, together)).x
            up[j], bias[j] = scale * row, scale * offset + shift
            hidden[:, j] = act(scale * p + shift)
            kept[twins] = twins == j
    return up[kept], bias[kept], hidden[:, kept]


def _seen(student: LayerStudent, lessons: Lessons) -> tuple[Floats, ...]:
    """Per token: the first norm's output, and the neurons'."""
    share, parts = _TOKENS_PER_NEURON * student.layer.ffn / lessons.counts.sum(), []
    for X, _ in lessons.chunks(torch.float32, min(1.0, share)):
        seen: dict[str, torch.Tensor] = {}
        student.outputs(torch.tensor(student.theta), X, seen)
        parts.append([seen[name].flatten(1).T for name in (UP, DOWN)])
    return tuple(torch.cat(x).double().numpy() for x in zip(*parts, strict=True))
