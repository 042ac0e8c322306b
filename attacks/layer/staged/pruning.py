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

from attacks.layer import narrowing
from attacks.learning.dataset import Dataset
from attacks.learning.students.layer import LayerStudent
from attacks.recipe import Whole
from attention_core.models.torch_layer import ACTIVATIONS
from attention_core.numbers.decimals import Floats, unit_rows


def pruned(student: LayerStudent, width: int, dataset: Dataset, recipe: Whole) -> LayerStudent:
    parts, d = student.parts(), student.dim
    _, h, _, hidden = student.activations(dataset, recipe.pruning_per_neuron * student.layer.ffn)
    centring = np.eye(d) - 1 / d  # the second norm hides the mean
    gain, shift = parts.norm1.weight, parts.norm1.bias
    total = (h + hidden @ parts.down.weight.T + parts.down.bias) @ centring
    z = np.column_stack([(h - shift) / gain, np.ones(len(h))])
    size = total.std(axis=1, keepdims=True)  # the second norm divides each token's misses by it
    up, bias, hidden = _without_twins(student, width, h, hidden, size, recipe.twins)
    z, hidden, total = z / size, hidden / size, total / size
    onto_z = np.linalg.pinv(z.T @ z, 1e-9, hermitian=True) @ z.T
    bends, bent = (x - z @ (onto_z @ x) for x in (hidden, total))
    kept, fitted = narrowing.best_subset(bends[:, :, None], bent, width, constant=False)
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
    parts.norm1.weight, parts.norm1.bias = gain, np.zeros(d)
    parts.up.weight, parts.up.bias = signs[:, None] * up / gain, signs * bias
    parts.down.weight, parts.down.bias = down, rest[d] + down @ ((signs < 0) * bias)
    return student.changed(parts, replace(student.layer, ffn=width))


def _without_twins(
    student: LayerStudent,
    width: int,
    h: Floats,
    hidden: Floats,
    size: Floats,
    cosines: tuple[float, float],
) -> tuple[Floats, Floats, Floats]:
    """Return the first matrix, its bias and the neurons' outputs, with twins as one neuron."""
    parts = student.parts()
    up, bias, down = parts.up.weight, parts.up.bias, parts.down.weight
    reads, writes = (
        unit_rows(x - x.mean(axis=1, keepdims=True)) for x in (up * parts.norm1.weight, down.T)
    )
    alike = (reads @ reads.T > cosines[0]) & (np.abs(writes @ writes.T) > cosines[1])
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
