"""Second-order steps, which take a nearly right student to the answers' own error.

The Gauss-Newton matrix of all the answers costs too much. But a few gradients per unknown, each of
a random mixture of one query's residuals, give it to within a small factor. In the coordinates
that make that sketch the identity, L-BFGS on all the answers converges in a few steps.
"""

import warnings
from typing import Any

import numpy as np
import scipy.linalg
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.conversation import Target
from attacks.layer.lessons import Lessons
from attacks.layer.student import Student
from attention_core.numbers.decimals import Floats

MOST_UNKNOWNS = 6000  # the matrix then takes 300 MB, and half a minute

_ROWS_PER_UNKNOWN = 2.5
_ROWS_AT_ONCE = 512
_ITERATIONS = 20
# Times the misfit, per residual. Weights that the answers hardly fix lie in curved valleys, and
# less damping lets the steps run out of those.
_DAMPING = 0.03
_ROUNDOFF = 1e-13  # of the matrix's trace
_FLOAT32_SUFFICES = 1e-4  # for a misfit above this


def information(
    student: Student, lessons: Lessons, rng: np.random.Generator, dtype: torch.dtype
) -> Floats:
    """A sketch of J^T J, where J has the derivatives of all residuals in `theta`."""
    theta, residuals = torch.tensor(student.theta, dtype=dtype), lessons.of(student)

    def mixed(theta: Tensor, X: Tensor, wanted: Tensor, signs: Tensor) -> Tensor:
        return (residuals(theta, X[None], wanted[None]) * signs).sum()

    rows, share = [], _ROWS_PER_UNKNOWN * len(theta) / lessons.counts.sum()
    for X, wanted in lessons.chunks(dtype, share):
        signs = torch.tensor(rng.choice([-1.0, 1.0], wanted[:, 0].shape), dtype=dtype)
        try:
            with warnings.catch_warnings(action="ignore"):  # of operations that it runs one by one
                gradients = torch.vmap(
                    torch.func.grad(mixed), (None, 0, 0, 0), chunk_size=_ROWS_AT_ONCE
                )
                rows.append(gradients(theta, X, wanted, signs))
        except RuntimeError:  # a user's module may do what vmap cannot
            leaf, queries = theta.clone().requires_grad_(), zip(X, wanted, signs, strict=True)
            rows += [torch.autograd.grad(mixed(leaf, *query), leaf)[0][None] for query in queries]
    J = torch.cat(rows).double().nan_to_num(0, 0, 0).numpy()
    return np.asarray(J.T @ J / share)


def factor(matrix: Floats, ridge: float, roundoff: float = _ROUNDOFF) -> Floats:
    """Upper triangular R, with R^T R = matrix + ridge."""
    ridge += roundoff * matrix.trace() + 1e-300
    return np.asarray(
        scipy.linalg.cholesky(matrix + ridge * np.eye(len(matrix)), check_finite=False)
    )


def polish(student: Student, lessons: Lessons, target: Target, stage: str) -> NDArray[Any]:
    """`theta` after one sketch's worth of steps."""
    page = f"{stage}/{lessons.digest}"
    if saved := target.notebook.read(page):
        return saved["theta"]
    misfit = lessons.misfit(student) + 1e-30
    dtype = torch.float32 if misfit > _FLOAT32_SUFFICES else torch.float64
    matrix = information(student, lessons, target.random(stage), torch.float32)
    unit = misfit**2 * lessons.numbers  # the sum of squares, so that the loss starts at 1 / 2
    R = torch.tensor(factor(matrix, _DAMPING * misfit * lessons.numbers) / unit**0.5, dtype=dtype)
    start, residuals = torch.tensor(student.theta, dtype=dtype), lessons.of(student)
    move = torch.zeros_like(start, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [move],
        max_iter=_ITERATIONS,
        tolerance_grad=0,
        tolerance_change=1e-4,
        line_search_fn="strong_wolfe",
    )

    def moved() -> Tensor:
        return start + torch.linalg.solve_triangular(R, move[:, None], upper=True)[:, 0]  # type: ignore[no-any-return]

    def loss() -> float:
        optimiser.zero_grad()
        theta, total = moved(), 0.0
        leaf = theta.detach().requires_grad_()
        for batch in lessons.chunks(dtype):
            part = residuals(leaf, *batch).square().sum() / (2 * unit)
            part.backward()
            total += part.item()
        theta.backward(leaf.grad)
        target.progress(stage, optimiser.state[move].get("n_iter", 0), _ITERATIONS)
        return total

    optimiser.step(loss)
    theta = moved().detach().numpy()
    theta = theta if lessons.misfit(student.at(theta)) < misfit else student.theta
    target.notebook.write(page, {"theta": theta})
    return theta
