"""All of a block's weights, fitted together to its outputs on long sequences."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from attacks.gradient.layer.staged.asking import Observed
from attacks.gradient.layer.staged.scores import uniform_attention
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.losses import SquaredError
from attacks.gradient.learning.optimisers.curvature import kfac
from attacks.gradient.learning.students.base import Seen, Student
from attacks.gradient.learning.trainer import Trainer
from attacks.recipe import QuasiNewton
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import layer_outputs
from attention_core.numbers.decimals import Floats, rms

_OWN = 0.1  # the variance of an attention weight, over its mean squared


def all_weights(
    layer: Architecture,
    start: Parts[Floats],
    long: Observed,
    c: Floats,
    trainer: Trainer,
    schedule: QuasiNewton,
) -> tuple[Parts[Floats], float, float]:
    """Return the weights, their RMS residual and the true weights' RMS residual.

    Misses are relative to how far each sequence's outputs are from the offset `c`.
    """
    scale = np.sqrt(np.mean((long.Y - c) ** 2, axis=(1, 2)) + long.error**2) + 1e-30
    across = _across_positions(long.X.shape[1], layer.causal)
    wanted = (across @ long.Y).astype(np.float32), 1 / scale[:, None, None]
    dataset = Dataset(SquaredError(), (long.X, *wanted), floor=rms(long.error / scale))
    student = _BlockStudent(layer, start, across)
    free = np.ones(len(student.theta))
    if layer.bias:  # the values' bias does the same as the output's, so it stays 0
        Parts(student.named(free)).qkv.bias[sum(layer.qkv_rows[:2]) :] = 0
    sections = {start.qkv.stem: layer.qkv_rows, start.out.stem: [layer.dim]}
    estimate = partial(kfac, sections=sections)
    student = trainer.refine(student, dataset, schedule, "fitting all weights", estimate, free)
    found = Parts(student.named(student.theta.astype(np.float64)))
    return found, student.rms_residual(dataset), dataset.floor


class _BlockStudent(Student):
    """Its outputs are mixed `across` the positions."""

    def __init__(self, layer: Architecture, start: Parts[Floats], across: Floats) -> None:
        super().__init__(start.arrays)
        self._layer, self._across = layer, torch.tensor(across).float()

    def forward(self, weights: dict[str, Tensor], X: Tensor, seen: Seen | None = None) -> Tensor:
        outputs, out = layer_outputs(self._layer, weights, X, seen), Parts(weights).out.stem
        if seen:  # K-FAC must see the last matrix's inputs mixed likewise
            seen[out] = self._across @ seen[out].detach()
        return self._across @ outputs


def _across_positions(length: int, causal: bool) -> Floats:
    """It turns down what all positions of a sequence share, of which there are few samples."""
    uniform = uniform_attention(length, causal)
    shared = uniform @ uniform.T
    sizes, axes = np.linalg.eigh(shared + _OWN * np.diag(shared.diagonal()))
    matrix = (axes / np.sqrt(sizes)).T
    return np.asarray(matrix * length**0.5 / np.linalg.norm(matrix))
