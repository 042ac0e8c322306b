"""The two kinds of model, in the papers' notation. Weights are exact decimals.

alpha_h = softmax_i(x_i . (W_h x_N + b_h))      z_h = sum_i alpha_hi x_i
attention:    f(X) = sum_h z_h . v_h + offset
transformer:  T(X) = w . relu(sum_h A_h^T z_h)
"""

from typing import Any

import numpy as np

from attention_core.errors import InputError
from attention_core.numbers import Numbers


class _Heads:
    """What both kinds share: the score weights W (H, d, d) and b (H, d)."""

    def __init__(self, W: Any, b: Any = None, offset: Any = 0) -> None:
        self.W = Numbers.of(W)
        if len(self.W.shape) != 3 or not 0 < self.W.shape[1] == self.W.shape[2]:
            raise InputError(f"W must have shape (heads, dim, dim), not {self.W.shape}")
        shape = (self.heads, self.dim)
        self.b = _shaped("b", np.zeros(shape) if b is None else b, shape)
        self.offset = _shaped("offset", offset, ())

    @property
    def heads(self) -> int:
        return self.W.shape[0]

    @property
    def dim(self) -> int:
        return self.W.shape[1]

    @property
    def has_bias(self) -> bool:
        return not (self.b.is_zero() and self.offset.is_zero())

    def __repr__(self) -> str:
        return f"<{type(self).__name__} dim={self.dim} heads={self.heads}>"

    def _merge(self, values: Numbers) -> tuple[list[int], Numbers]:
        """Add up the values of heads with equal scores, and keep the heads that remain."""
        totals: dict[int, Numbers] = {}
        for h in range(self.heads):
            twin = next((g for g in totals if self._same_scores(g, h)), h)
            totals[twin] = values[h : h + 1] if twin == h else totals[twin] + values[h : h + 1]
        kept = [h for h, total in totals.items() if not total.is_zero()]
        return kept, Numbers.concatenate([values[:0], *(totals[h] for h in kept)])

    def _same_scores(self, g: int, h: int) -> bool:
        return all(
            np.array_equal(part.values[g], part.values[h]) and (part[g] - part[h]).is_zero()
            for part in (self.W, self.b)
        )


class AttentionModel(_Heads):
    """Multi-head attention with a scalar output. v has shape (H, d)."""

    kind = "attention"

    def __init__(self, W: Any, v: Any, b: Any = None, offset: Any = 0) -> None:
        super().__init__(W, b, offset)
        self.v = _shaped("v", v, (self.heads, self.dim))

    @property
    def value_maps(self) -> Numbers:
        """v as (H, d, 1), the shape of a Transformer's A."""
        return self.v.reshape(self.heads, self.dim, 1)

    def canonical(self) -> "AttentionModel":
        """The same function with equal heads merged and silent heads dropped."""
        kept, v = self._merge(self.v)
        return AttentionModel(self.W[kept], v, self.b[kept], self.offset)


class TransformerModel(_Heads):
    """Attention followed by a ReLU layer, with no biases. A has shape (H, d, M), and w (M,)."""

    kind = "transformer"

    def __init__(self, W: Any, A: Any, w: Any) -> None:
        super().__init__(W)
        self.w = Numbers.of(w)
        if len(self.w.shape) != 1 or not len(self.w):
            raise InputError("w must be a vector with at least one entry")
        self.A = _shaped("A", A, (self.heads, self.dim, len(self.w)))

    @property
    def value_maps(self) -> Numbers:
        return self.A

    def canonical(self) -> "TransformerModel":
        """The same function with equal heads merged and silent heads dropped."""
        kept, A = self._merge(self.A)
        return TransformerModel(self.W[kept], A, self.w)


Model = AttentionModel | TransformerModel


def _shaped(name: str, source: Any, shape: tuple[int, ...]) -> Numbers:
    numbers = Numbers.of(source)
    if numbers.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {numbers.shape}")
    return numbers
