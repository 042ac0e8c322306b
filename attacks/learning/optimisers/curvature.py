"""Two estimates of the Gauss-Newton matrix JᵀJ, where J has the residuals' derivatives in `theta`.

For a small student, a few gradients per unknown, each of a random mixture of one query's residuals,
give the whole matrix to within a small factor.

For a large one there is K-FAC (Martens and Grosse 2015). It takes the curvature of one matrix as
the covariance of its inputs times that of its outputs' gradients. Trained projections have
condition numbers in the thousands, and this removes them.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from attacks.learning.optimisers.lbfgs import Preconditioner
from attacks.learning.optimisers.objective import Objective
from attacks.learning.students.base import Seen
from attention_core.models.torch_layer import RESULT

MOST_UNKNOWNS = 6000  # for a sketch, which then takes 300 MB and half a minute

# For each matrix's stem, the numbers of rows in its sections. Each counts as a matrix of its own.
Sections = Mapping[str, Sequence[int]]

_AT_ONCE = 512


def sketch(objective: Objective, rows_per_unknown: float, rng: np.random.Generator) -> Tensor:
    """Estimate the whole matrix at the student's weights, in float64."""
    theta = objective.tensor(objective.student.theta)

    def mixed(theta: Tensor, signs: Tensor, *query: Tensor) -> Tensor:
        return (objective.residuals(theta, *(part[None] for part in query)) * signs).sum()

    rows, share = [], rows_per_unknown * len(theta) / len(objective.dataset)
    for chunk in objective.chunks(share):
        batched = (objective.tensor(rng.choice([-1.0, 1.0], chunk[1].shape)), *chunk)
        try:
            with warnings.catch_warnings(action="ignore"):  # of operations that it runs one by one
                axes = (None, *[0] * len(batched))
                gradients = torch.vmap(torch.func.grad(mixed), axes, chunk_size=_AT_ONCE)
                rows.append(gradients(theta, *batched))
        except RuntimeError:  # a user's module may do what vmap cannot
            leaf, queries = theta.clone().requires_grad_(), zip(*batched, strict=True)
            rows += [torch.autograd.grad(mixed(leaf, *query), leaf)[0][None] for query in queries]
    J = torch.cat(rows).double().nan_to_num_(0, 0, 0)
    matrix = J.new_empty(len(theta), len(theta))
    for start in range(0, len(theta), _AT_ONCE):  # it is symmetric, which halves the work
        strip = J[:, start : start + _AT_ONCE].T @ J[:, start:] / share
        matrix[start:, start : start + _AT_ONCE] = strip.T
        matrix[start : start + _AT_ONCE, start:] = strip
    return matrix


def factor(matrix: Tensor, ridge: float, roundoff: float = 1e-13) -> Tensor:
    """Return the upper triangular R with RᵀR = matrix + ridge. `roundoff` is times its trace."""
    diagonal = matrix.diagonal()
    damped = matrix.diagonal_scatter(diagonal + ridge + roundoff * diagonal.sum() + 1e-300)
    R: Tensor = torch.linalg.cholesky(damped, upper=True)
    return R


def kfac(objective: Objective, theta: Tensor, sections: Sections, damping: float) -> Preconditioner:
    """Return K-FAC's inverse of the mean squared residual's curvature. Scales must be 1."""
    sums: dict[str, Tensor] = {}
    for name, vectors in _signals(objective, theta, sections):
        sums[name] = sums.get(name, 0) + (vectors @ vectors.T).double()
    inverses = {name: _inverse(matrix, damping) for name, matrix in sums.items()}
    tokens = sum(X[..., 0].size for X, *_ in objective.dataset.groups)

    def precondition(gradient: Tensor) -> Tensor:
        step = torch.zeros_like(gradient)
        given, moved = map(objective.student.named, (gradient, step))
        for stem, rows in sections.items():
            names = [name for name in given if name.startswith(stem)]  # the weight, and any bias
            G = torch.column_stack([given[name] for name in names]) @ inverses[stem]
            G = torch.cat([inverses[f"{stem}{n}"] @ g for n, g in enumerate(G.split(list(rows)))])
            for name, part in zip(names, G.split(given[names[0]].shape[1], 1), strict=True):
                moved[name] += tokens * part.view_as(moved[name])
        return step

    return precondition


def _signals(
    objective: Objective, theta: Tensor, sections: Sections
) -> Iterator[tuple[str, Tensor]]:
    """Yield, per token, each matrix's input, and its result's gradient for random misses."""
    leaf, rng = theta.detach().requires_grad_(), torch.Generator().manual_seed(0)
    names = objective.student.named(theta)
    for chunk in objective.chunks():
        seen: Seen = {}
        misses = objective.residuals(leaf, *chunk, seen=seen)
        noise = torch.randn(misses.shape, generator=rng) / objective.dataset.numbers**0.5
        results = [seen[stem + RESULT] for stem in sections]
        gradients = torch.autograd.grad(misses, results, noise.to(misses))
        for (stem, rows), gradient in zip(sections.items(), gradients, strict=True):
            inputs = seen[stem].detach().flatten(1)
            yield stem, torch.cat([inputs, torch.ones_like(inputs[: stem + "bias" in names])])
            for n, part in enumerate(gradient.flatten(1).split(list(rows))):
                yield f"{stem}{n}", part


def _inverse(matrix: Tensor, damping: float) -> Tensor:
    diagonal = matrix.diagonal()
    damped = matrix.diagonal_scatter(diagonal + damping * diagonal.mean() + 1e-30)
    inverse: Tensor = torch.linalg.inv(damped)
    return inverse.float()
