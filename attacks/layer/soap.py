"""SOAP (Vyas et al. 2024): Adam's steps, taken in the eigenbases of each matrix's gradients.

A layer's loss is far steeper along some mixtures of a matrix's rows and columns than along others.
Adam rescales single entries only, and stalls. The clip on each rotated step is ours.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.numbers.decimals import Integers

Array = NDArray[np.float32]

_MOMENTUM, _MEMORY = 0.95, 0.99
_CLIP = 1.5  # without it, the first steps in a new basis can diverge
_STEPS_PER_BASIS = 20
_WIDEST = 1024  # a longer side of a matrix keeps its axes
_STATE = ("mean", "square", "rows", "columns", "left", "right")


class Soap:
    """For one vector of weights. Each block is a matrix of positions in that vector."""

    def __init__(self, blocks: list[Integers]) -> None:
        self._blocks = [(positions, _Rotated(*positions.shape)) for positions in blocks]

    def direction(self, gradient: Array, step: int) -> Array:
        """What to subtract from the weights, times the rate. Steps count from 1."""
        direction = np.zeros_like(gradient)
        for positions, block in self._blocks:
            direction[positions] = block.direction(gradient[positions], step)
        return direction

    def state(self) -> dict[str, Array]:
        """The arrays themselves: copy into them to resume."""
        blocks = enumerate(block for _, block in self._blocks)
        return {f"{n}.{name}": getattr(block, name) for n, block in blocks for name in _STATE}


class _Rotated:
    """Adam for one matrix. A basis of size 0 stands for the identity."""

    def __init__(self, m: int, n: int) -> None:
        self.mean, self.square = np.zeros((2, m, n), np.float32)  # both in the eigenbases
        self.left, self.right = (np.eye(k * (k <= _WIDEST), dtype=np.float32) for k in (m, n))
        self.rows, self.columns = np.zeros_like(self.left), np.zeros_like(self.right)

    def direction(self, G: Array, step: int) -> Array:
        if len(self.rows):
            self.rows = _MEMORY * self.rows + G @ G.T
        if len(self.columns):
            self.columns = _MEMORY * self.columns + G.T @ G
        if step % _STEPS_PER_BASIS == 1:
            self._turn()
        G = _between(self.left.T, G, self.right)
        self.mean += (1 - _MOMENTUM) * (G - self.mean)
        self.square += (1 - _MEMORY) * (G * G - self.square)
        early = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)  # both averages began at 0
        move = early * self.mean / (np.sqrt(self.square) + 1e-15)
        return _between(self.left, move.clip(-_CLIP, _CLIP), self.right.T)

    def _turn(self) -> None:
        """One step of orthogonal iteration, so that each axis stays near its old place."""
        left, row_order = _iterated(self.rows, self.left)
        right, column_order = _iterated(self.columns, self.right)
        self.mean = _between(left.T @ self.left, self.mean, self.right.T @ right)
        self.square = np.ascontiguousarray(self.square[row_order][:, column_order])
        self.left, self.right = left, right


def _iterated(covariance: Array, basis: Array) -> tuple[Array, Any]:
    if not len(basis):
        return basis, slice(None)
    stretched = covariance @ basis / (covariance.trace() + 1e-30) + 1e-7 * basis
    order = np.argsort(-(basis * stretched).sum(axis=0), kind="stable")
    return np.ascontiguousarray(np.linalg.qr(stretched[:, order])[0]), order


def _between(left: Array, matrix: Array, right: Array) -> Array:
    matrix = left @ matrix if len(left) else matrix
    return matrix @ right if len(right) else matrix
