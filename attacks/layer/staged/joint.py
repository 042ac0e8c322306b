"""All of a block's weights, fitted together to its outputs on long sequences."""

import numpy as np
import torch
from torch import Tensor

from attacks.layer.staged.asking import Observed
from attacks.layer.staged.quasi_newton import Named, Problem
from attacks.layer.staged.scores import uniform_attention
from attacks.layer.staged.values import Pairs, SeparatedHeads, output_projection
from attention_core.models.architecture import OUT, QKV, Architecture
from attention_core.models.protocol import Tensors
from attention_core.models.torch_layer import layer_outputs
from attention_core.numbers.decimals import Floats, rms

_OWN = 0.1  # the variance of an attention weight, over its mean squared


class BlockFit(Problem):
    """Misses are relative to how far each sequence's outputs are from the offset `c`."""

    def __init__(self, layer: Architecture, start: Tensors, long: Observed, c: Floats) -> None:
        scale = np.sqrt(np.mean((long.Y - c) ** 2, axis=(1, 2)) + long.error**2) + 1e-30
        weight = 1 / (scale[:, None, None] * long.Y.size**0.5)
        super().__init__(start, {QKV: layer.qkv_rows, OUT: [layer.dim]}, (long.X, long.Y, weight))
        self.floor = rms(long.error / scale)
        self._layer, self._across = layer, _across_positions(long.X.shape[1], layer.causal)

    def misses(self, weights: Named, seen: Named, *chunk: Tensor) -> Tensor:
        X, Y, weight = chunk
        if self._layer.bias:  # the values' bias does the same as the output's, so it stays 0
            scores, values = weights[QKV + "bias"].tensor_split([sum(self._layer.qkv_rows[:2])])
            weights = weights | {QKV + "bias": torch.cat([scores, 0 * values])}
        misses = self._across @ (layer_outputs(self._layer, weights, X, seen) - Y) * weight
        seen[OUT] = self._across @ seen[OUT].detach()
        return misses


def joined(
    layer: Architecture, scores: Tensors, heads: SeparatedHeads, pairs: Pairs, c: Floats
) -> dict[str, Floats]:
    """The block's weights, from the earlier stages."""
    weights = {QKV + "weight": np.vstack([scores[QKV + "weight"], heads.values])}
    weights[OUT + "weight"] = output_projection(layer, heads.a, heads.values, pairs)
    if layer.bias:
        weights[QKV + "bias"] = np.append(scores[QKV + "bias"], np.zeros(len(heads.values)))
        weights[OUT + "bias"] = c
    return weights


def _across_positions(length: int, causal: bool) -> Tensor:
    """It turns down what all positions of a sequence share, of which there are few samples."""
    uniform = uniform_attention(length, causal)
    shared = uniform @ uniform.T
    sizes, axes = np.linalg.eigh(shared + _OWN * np.diag(shared.diagonal()))
    matrix = (axes / np.sqrt(sizes)).T
    return torch.tensor(matrix * length**0.5 / np.linalg.norm(matrix)).float()
