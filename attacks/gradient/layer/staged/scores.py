"""The queries and keys, once the heads' outputs can be read apart.

A head's output is its tokens' values, mixed by its attention weights α_ij. With fewer tokens than
the head has dimensions, least squares gives those weights. Their logarithms are the scores
x_iᵀ W x_j, up to a constant per position. The tokens are isotropic, so the mean of a score times
x_i x_jᵀ is nearly a multiple of W. Its strongest directions start a fit to all the scores.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from attacks.gradient.layer.staged.values import SeparatedHeads
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.losses import Loss
from attacks.gradient.learning.optimisers.curvature import kfac
from attacks.gradient.learning.students.base import Seen, Student
from attacks.gradient.learning.trainer import Trainer
from attacks.recipe import Block
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import attention_scores, linear
from attention_core.numbers.decimals import Floats

_CLEAR = 10  # times its error: a weight above that counts in full


def uniform_attention(length: int, causal: bool) -> Floats:
    visible = np.tri(length) if causal else np.ones((length, length))
    return np.asarray(visible / visible.sum(axis=1, keepdims=True))


def queries_and_keys(
    layer: Architecture,
    heads: SeparatedHeads,
    X: Floats,
    Y: Floats,
    trainer: Trainer,
    recipe: Block,
) -> Parts[Floats]:
    """Fit their rows of the joint projection. `Y` is the block's output, without its offset."""
    if layer.causal:  # the start of a sequence is a sequence too
        X, Y = (x[:, : int(recipe.readable * layer.head_dim)] for x in (X, Y))
    scores, trust = _scores(heads, X, Y, uniform_attention(X.shape[1], layer.causal))
    student = _ScoreStudent(layer, _strongest_directions(layer, X, scores, trust))
    sizes = np.sqrt(np.mean((scores * trust) ** 2, axis=(0, 2, 3), keepdims=True)) + 1e-30
    dataset, stage = Dataset(_ScoreLoss(), (X, scores, trust / sizes)), "fitting the scores"
    estimate = partial(kfac, sections=student.sections)
    student = trainer.refine(student, dataset, recipe.scores, stage, estimate)
    return Parts(student.named(student.theta.astype(np.float64)))


class _ScoreStudent(Student):
    def __init__(self, layer: Architecture, rows: Floats) -> None:
        parts = Parts[Floats]({})
        parts.qkv.weight = rows[:, :-1]
        if layer.bias:
            parts.qkv.bias = rows[:, -1]
        super().__init__(parts.arrays)
        self._layer, self.sections = layer, {parts.qkv.stem: layer.qkv_rows[:2]}

    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        ((stem, rows),) = self.sections.items()
        q, k = linear(weights, stem, X.permute(2, 1, 0), {} if seen is None else seen).split(rows)
        return attention_scores(self._layer, q, k).flatten(0, 1).permute(3, 0, 1, 2)


class _ScoreLoss(Loss):
    """The scores of one position are known only up to a constant."""

    def residuals(self, outputs: Tensor, *wanted: Tensor) -> Tensor:
        scores, trust = wanted
        return _centred(outputs - scores, trust) * trust


def _scores(heads: SeparatedHeads, X: Floats, Y: Floats, uniform: Floats) -> tuple[Floats, Floats]:
    """Read the scores off the outputs, each with how far it can be trusted, from 0 to 1."""
    alpha = np.stack([_attention(X @ V.T, Y @ P.T, uniform) for P, V in heads.read_outs], 1)
    # A logarithm blows up the error of a small weight. The weights' sums show that error.
    error = np.sqrt(np.mean((alpha.sum(axis=3) - 1) ** 2, axis=(0, 2)))[:, None, None]
    clear = np.minimum(_CLEAR * error, uniform.max(axis=1, keepdims=True)) + 1e-30
    trust = (alpha / clear).clip(0, 1).astype(np.float32)
    scores = np.log(alpha.clip(1e-30)).astype(np.float32)
    return _centred(torch.tensor(scores), torch.tensor(trust)).numpy(), trust


def _attention(values: Floats, outputs: Floats, uniform: Floats) -> Floats:
    """One head's weights. Each position's are fitted over the tokens that it sees."""
    alpha = np.zeros((len(values), *uniform.shape))
    gram, given = values @ values.mT, outputs @ values.mT
    ridge = 1e-9 * gram.mean(axis=0).trace() + 1e-300
    seen = np.count_nonzero(uniform, axis=1)
    for n in np.unique(seen):
        solved = np.linalg.solve(gram[:, :n, :n] + ridge * np.eye(n), given[:, seen == n, :n].mT)
        alpha[:, seen == n, :n] = solved.mT
    return alpha


def _centred(scores: Tensor, trust: Tensor) -> Tensor:
    weights = trust.square()
    total = weights.sum(-1, keepdim=True) + 1e-30
    return scores - (weights * scores).sum(-1, keepdim=True) / total


def _strongest_directions(layer: Architecture, X: Floats, scores: Floats, trust: Floats) -> Floats:
    """The rows of all queries, and then of all keys, with the bias as a last column."""
    (_, length, d), r = X.shape, layer.head_dim
    X, others = X.astype(np.float32), 1 - np.eye(length, dtype=np.float32)  # x_i x_iᵀ is no sample
    squares, maps = np.mean(X * X, axis=(1, 2)), []
    for head in range(layer.heads):
        weights = trust[:, head] ** 2 * others
        counts = weights.sum(axis=(1, 2)) + 1e-30
        b = np.einsum("nj,njd->d", np.sum(scores[:, head] * weights, axis=1), X) / (
            counts @ squares
        )
        rest = (scores[:, head] - layer.bias * (X @ b)[:, None]) * weights
        W = X.reshape(-1, d).T @ (rest @ X).reshape(-1, d) / (counts @ squares**2)
        maps.append(np.vstack([W, layer.bias * b]))
    stacked = np.reshape(maps, (layer.kv_heads, -1, d)) * r**0.5
    U, S, Vt = np.linalg.svd(stacked, full_matrices=False)
    # Rotary turns its last planes least, so they suit what shows at every distance.
    place = np.arange(r).reshape(-1, 2)[::-1].T.ravel() if layer.rotary else np.arange(r)
    root = np.sqrt(S[:, None, place])
    queries = (U[..., place] * root).reshape(layer.heads, d + 1, r).mT
    keys = np.pad(Vt[:, place] * root.mT, ((0, 0), (0, 0), (0, 1)))
    return np.vstack([*queries, *keys])
