"""Damped least squares for Jacobians whose rows are outer products.

An output's derivative in the neurons is (signs) x Z, and in W it is (token moments) x q. Keeping
the two factors apart makes a product with the Jacobian as cheap as a forward pass, so memory grows
with queries x width, and not with queries x unknowns.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.sparse.linalg import LinearOperator, cg

from attention_core.numbers import Floats

State = TypeVar("State")

_DENSE_UNKNOWNS = 200  # up to here, factoring the normal equations beats iterating
LEAST_DAMPING = 1e-10


@dataclass(frozen=True)
class Block:
    """The unknowns C of a matrix on which output n depends as left[n] . C right[n].

    Both factors should have entries of size about 1, and `right` should be nearly white.
    """

    left: Floats
    right: Floats

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[1], self.right.shape[1]

    def apply(self, change: Floats) -> Floats:
        return np.asarray(np.einsum("nj,nj->n", self.right @ change.T, self.left))

    def transposed(self, outputs: Floats) -> Floats:
        return (self.left * outputs[:, None]).T @ self.right

    def dense(self) -> Floats:
        return (self.left[:, :, None] * self.right[:, None]).reshape(len(self.left), -1)

    def rough_inverse(self, ridge: float) -> Floats:
        """Of the normal matrix, as if `right` were exactly white."""
        weighted = self.left * np.sqrt(np.mean(self.right**2, axis=1, keepdims=True))
        return np.asarray(np.linalg.inv(weighted.T @ weighted + ridge * np.eye(self.shape[0])))


def solve(
    blocks: Sequence[Block], residual: Floats, damping: float, iterations: int = 25
) -> list[Floats]:
    """The change of each block's unknowns that best explains the residual."""
    ridge = damping * len(residual)
    ends = np.cumsum([np.prod(block.shape) for block in blocks])
    size = int(ends[-1])

    def split(flat: Floats) -> list[Floats]:
        parts = np.split(flat, ends[:-1])
        return [part.reshape(block.shape) for block, part in zip(blocks, parts, strict=True)]

    def transposed(outputs: Floats) -> Floats:
        return np.concatenate([block.transposed(outputs).ravel() for block in blocks])

    if size <= _DENSE_UNKNOWNS:
        jacobian = np.hstack([block.dense() for block in blocks])
        factor = cho_factor(jacobian.T @ jacobian + ridge * np.eye(size))
        return split(cho_solve(factor, transposed(residual)))
    inverses = [block.rough_inverse(ridge) for block in blocks]

    def normal(flat: Floats) -> Floats:
        outputs = np.sum([b.apply(x) for b, x in zip(blocks, split(flat), strict=True)], axis=0)
        return transposed(outputs) + ridge * flat

    def precondition(flat: Floats) -> Floats:
        return np.concatenate([(a @ x).ravel() for a, x in zip(inverses, split(flat), strict=True)])

    operator, rough = (LinearOperator((size, size), f, dtype=float) for f in (normal, precondition))
    accuracy = 10 / iterations**2
    return split(cg(operator, transposed(residual), rtol=accuracy, maxiter=iterations, M=rough)[0])


def descend(
    state: State,
    residual_of: Callable[[State], Floats],
    blocks_of: Callable[[State], Sequence[Block]],
    moved: Callable[[State, list[Floats]], State],
    steps: int,
) -> State:
    """Levenberg-Marquardt, until two steps in a row gain less than a few percent."""
    residual, slow = residual_of(state), 0
    damping = float(np.clip(residual.std(), LEAST_DAMPING, 1e-3))
    blocks = blocks_of(state)
    for _ in range(steps):
        trial = moved(state, solve(blocks, residual, damping))
        after = residual_of(trial)
        if after @ after < residual @ residual:
            slow = slow + 1 if after @ after > 0.97 * (residual @ residual) else 0
            state, residual, damping = trial, after, max(damping / 5, LEAST_DAMPING)
            blocks = blocks_of(state)
        else:
            slow += bool(after @ after < 1.001 * (residual @ residual))
            damping = max(10 * damping, 1e-5)
        if slow == 2 or damping > 10:
            break
    return state
