"""From kinks to ReLU units.

For either orientation e = +-1, |t| = 2 relu(e t) - e t. The right orientations make the linear
terms cancel; whatever is left over is carried by two more units, so the function never changes.
"""

import numpy as np
from scipy.linalg import qr

from attacks.transformer.neurons import Layer
from attention_core.numbers import Floats

_MOST_ENUMERATED = 16


def relu_units(layer: Layer, negligible: float) -> tuple[Floats, Floats]:
    """Rows B and signs w such that w . relu(B y) is the layer's output.

    A linear remainder of norm `negligible` or less is dropped.
    """
    signed = layer.kinks * layer.signs[:, None]
    e = _orientations(signed, layer.linear)
    B, w = 2 * layer.kinks * e[:, None], layer.signs
    remainder = layer.linear - e @ signed
    if np.linalg.norm(remainder) > negligible or not layer.width:
        return np.vstack([B, remainder, -remainder]), np.append(w, [1.0, -1.0])
    return B, w


def _orientations(rows: Floats, total: Floats) -> Floats:
    """Signs e that bring e . rows close to `total`."""
    M, D = rows.shape
    if not 0 < M <= D + _MOST_ENUMERATED:
        return np.ones(M)
    # Up to D signs follow from a linear system; all choices of the others are tried.
    order = qr(rows.T, mode="r", pivoting=True)[1]
    solved, tried = order[:D], order[D:]
    e = np.empty((2 ** len(tried), M))
    e[:, tried] = 1 - 2 * (np.arange(len(e))[:, None] >> np.arange(len(tried)) & 1)
    rest = total - e[:, tried] @ rows[tried]
    e[:, solved] = np.where(rest @ np.linalg.pinv(rows[solved]) < 0, -1, 1)
    return np.asarray(e[np.argmin(np.linalg.norm(e @ rows - total, axis=1))])
