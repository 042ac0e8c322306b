"""Folding a block's projections into the products that queries can reveal.

Per head, with its rows Wq, Wk, Wv and its columns Wo of the output projection:

    W = scale Wk^T Wq      b = scale Wk^T bq      v = Wv^T Wo^T g

The key bias cancels in the softmax. The value and output biases add up to the offset.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError
from attention_core.models.architecture import OUT, QKV, Architecture
from attention_core.models.attention import AttentionModel
from attention_core.models.layer import LayerModel
from attention_core.numbers.decimals import Floats, Numbers
from victim_server.importing.readout import Readout

_MAX_FOLDED_WEIGHTS = 100_000_000  # GPT-2 XL needs 64 million
_MAX_EXACT_WEIGHTS = 200_000
_FACTOR_DIGITS = 18


def check_foldable(block: Architecture) -> None:
    """Each head gets a whole d x d matrix, so the result can be far larger than the block."""
    if (size := block.heads * block.dim**2) > _MAX_FOLDED_WEIGHTS:
        raise InputError(
            f"as one number this block has {size:,} weights, and the limit is "
            f"{_MAX_FOLDED_WEIGHTS:,}: use --part attention"
        )


def fold(block: LayerModel, scale: float, readout: Readout) -> AttentionModel:
    H, d, tensors = block.heads, block.dim, block.tensors
    Wq, Wk, Wv, Wo = *np.split(tensors[QKV + "weight"], 3), tensors[OUT + "weight"]
    bq, _, bv, bo = *np.split(tensors[QKV + "bias"], 3), tensors[OUT + "bias"]
    keys = (scale * Wk).reshape(H, -1, d).transpose(0, 2, 1)
    scores = _product(keys, np.column_stack([Wq, bq]).reshape(H, -1, d + 1))
    v = ((readout.g @ Wo)[:, None] * Wv).reshape(H, -1, d).sum(axis=1)
    offset = float(readout.g @ (Wo @ bv + bo) + readout.bias)
    return AttentionModel(scores[:, :, :d], v, scores[:, :, d], offset)


def _product(left: Floats, right: Floats) -> Numbers:
    """Exact for small blocks: rounded to doubles, W would have full rank at 180 digits."""
    if left.shape[0] * left.shape[1] ** 2 > _MAX_EXACT_WEIGHTS:
        return Numbers.of(left @ right)
    (a, a_places), (b, b_places) = _as_integers(left), _as_integers(right)
    return Numbers.from_scaled(a @ b, -a_places - b_places)


def _as_integers(values: Floats) -> tuple[NDArray[Any], int]:
    places = _FACTOR_DIGITS - math.ceil(math.log10(max(np.abs(values).max(), 1e-100)))
    return np.rint(values * 10.0**places).astype(np.int64).astype(object), places
