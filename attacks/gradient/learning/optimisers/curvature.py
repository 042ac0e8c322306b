"""Three estimates of the Gauss-Newton matrix JᵀJ, where J has the residuals' derivatives.

For a small student, a few gradients per unknown, each of a random mixture of one query's residuals,
give the whole matrix to within a small factor.

For a deep one, the same gradients give overlapping blocks along the diagonal. Adding their inverses
is the additive Schwarz method. Blocks that do not overlap stall, since they cut the valleys in
which a layer undoes a change in the one before.

For a wide one there is K-FAC (Martens and Grosse 2015). It takes the curvature of one matrix as
the covariance of its inputs times that of its outputs' gradients. Trained projections have
condition numbers in the thousands, and this removes them.
"""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from attacks.gradient.learning.dataset import Batch
from attacks.gradient.learning.optimisers.lbfgs import Preconditioner
from attacks.gradient.learning.optimisers.objective import Objective, rough_products
from attacks.gradient.learning.students.base import Seen
from attacks.gradient.learning.students.layer import LayerStudent
from attention_core.models.torch_layer import RESULT

# For each matrix's stem, the numbers of rows in its sections. Each counts as a matrix of its own.
Sections = Mapping[str, Sequence[int]]
Estimate = Callable[[Objective, Tensor, float], Preconditioner]  # at these weights and this damping

_AT_ONCE, _FEWEST_ROWS = 512, 1000
_ROUNDOFF, _MOST_RIDGES = 25, 6


def sketch(
    objective: Objective, theta: Tensor, rows_per_unknown: float, rng: np.random.Generator
) -> Tensor:
    """Estimate the matrix at `theta`, in that float type. Only its upper triangle is filled."""
    return _blocks(objective, theta, [0], len(theta), rows_per_unknown, rng, rough=False)[0]


def overlapping(
    objective: Objective,
    theta: Tensor,
    damping: float,
    *,
    width: int,
    rows_per_unknown: float,
    rng: np.random.Generator,
) -> Preconditioner:
    """Return the sum of the blocks' inverses. Each shares half its `width` with the next."""
    starts = np.linspace(0, len(theta) - width, round(2 * len(theta) / width) - 1).astype(int)
    blocks = _blocks(objective, theta, starts.tolist(), width, rows_per_unknown, rng, rough=True)
    for block in blocks:
        block.copy_(factor(block.div_(objective.dataset.numbers), damping))

    def precondition(gradient: Tensor) -> Tensor:
        step = torch.zeros_like(gradient)
        for start, R in zip(starts, blocks, strict=True):
            own = slice(start, start + width)
            z = torch.linalg.solve_triangular(R.T, gradient[own, None], upper=False)
            step[own] += torch.linalg.solve_triangular(R, z, upper=True)[:, 0]
        return step

    return precondition


def _blocks(
    objective: Objective,
    theta: Tensor,
    starts: Sequence[int],
    width: int,
    rows_per_unknown: float,
    rng: np.random.Generator,
    *,
    rough: bool,
) -> Tensor:
    """Sketch the upper triangles of square blocks on the diagonal."""
    blocks = theta.new_zeros(len(starts), width, width)
    for batch, share in _samples(objective, rows_per_unknown * width, rng):
        signs = objective.tensor(rng.choice([-1.0, 1.0], batch[1].shape))
        rows = _gradients(objective, theta, signs, *objective.tensors(batch)).nan_to_num_(0, 0, 0)
        with rough_products() if rough else nullcontext():
            for first, block in zip(starts, blocks, strict=True):
                J = rows[:, first : first + width]
                for start in range(0, width, _AT_ONCE):
                    strip = slice(start, start + _AT_ONCE)
                    block[strip, start:].addmm_(J[:, strip].T, J[:, start:], alpha=1 / share)
    return blocks


def _samples(
    objective: Objective, wanted: float, rng: np.random.Generator
) -> Iterator[tuple[Batch, float]]:
    """Yield batches of queries, each with the share that was drawn of the queries of its length.

    Long queries are drawn more often. They weigh more, and they alone show the late positions.
    """
    dataset = objective.dataset
    per_token = max(wanted, _FEWEST_ROWS) / dataset.tokens
    for group in dataset.groups:
        queries, length, *_ = group[0].shape
        count = max(1, round(per_token * queries * length))
        chosen = np.resize(rng.permutation(queries), count)
        for rows in np.array_split(chosen, math.ceil(count / _AT_ONCE)):
            yield tuple(part[rows] for part in group), count / queries


def _gradients(objective: Objective, theta: Tensor, signs: Tensor, *batch: Tensor) -> Tensor:
    """For each query, differentiate the sum of its residuals times `signs`."""
    leaf, seen = theta.detach().requires_grad_(), dict[str, Tensor]()
    if isinstance(student := objective.student, LayerStudent):
        return student.gradients((objective.residuals(leaf, *batch, seen=seen) * signs).sum(), seen)

    def mixed(theta: Tensor, signs: Tensor, *query: Tensor) -> Tensor:
        return (objective.residuals(theta, *(part[None] for part in query)) * signs).sum()

    try:
        with warnings.catch_warnings(action="ignore"):  # of operations that it runs one by one
            axes = (None, 0, *[0] * len(batch))
            rows: Tensor = torch.vmap(torch.func.grad(mixed), axes)(theta, signs, *batch)
            return rows
    except RuntimeError:  # a user's module may do what vmap cannot
        queries = zip(signs, *batch, strict=True)
        return torch.stack([torch.autograd.grad(mixed(leaf, *q), leaf)[0] for q in queries])


def factor(matrix: Tensor, ridge: float) -> Tensor:
    """Return the upper triangular R with RᵀR = matrix + ridge. It overwrites a sketch."""
    diagonal = matrix.diagonal()
    # Roundoff leaves a sketch a little indefinite along the weights' symmetries.
    roundoff = _ROUNDOFF * torch.finfo(matrix.dtype).eps * (diagonal + diagonal.mean())
    diagonal += ridge + torch.finfo(matrix.dtype).tiny
    for _ in range(_MOST_RIDGES):
        diagonal += roundoff
        L, failed = torch.linalg.cholesky_ex(matrix.T)
        if not failed:
            break
        roundoff *= 10
    R: Tensor = L.T
    return R


def kfac(objective: Objective, theta: Tensor, damping: float, sections: Sections) -> Preconditioner:
    """Return K-FAC's inverse of the mean squared residual's curvature. Scales must be 1."""
    sums: dict[str, Tensor] = {}
    for name, vectors in _signals(objective, theta, sections):
        sums[name] = sums.get(name, 0) + (vectors @ vectors.T).double()
    inverses = {name: _inverse(matrix, damping) for name, matrix in sums.items()}
    tokens = objective.dataset.tokens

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
