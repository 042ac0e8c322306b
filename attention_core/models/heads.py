"""What the kinds share: attention heads, in the papers' notation. Weights are exact decimals.

alpha_h = softmax_i(x_i . (W_h x_N + b_h))      z_h = sum_i alpha_hi x_i
"""

from typing import Any, ClassVar

import numpy as np

from attention_core.errors import InputError
from attention_core.models.protocol import Layout
from attention_core.numbers.decimals import Numbers


class Heads:
    """The score weights W (H, d, d) and b (H, d), and the output's offset."""

    layout: ClassVar[Layout]

    def __init__(self, W: Any, b: Any = None, offset: Any = 0) -> None:
        self.W = Numbers.of(W)
        if len(self.W.shape) != 3 or not 0 < self.W.shape[1] == self.W.shape[2]:
            raise InputError(f"W must have shape (heads, dim, dim), not {self.W.shape}")
        shape = (self.heads, self.dim)
        self.b = shaped("b", np.zeros(shape) if b is None else b, shape)
        self.offset = shaped("offset", offset, ())

    @property
    def heads(self) -> int:
        return self.W.shape[0]

    @property
    def dim(self) -> int:
        return self.W.shape[1]

    @property
    def has_bias(self) -> bool:
        return not (self.b.is_zero() and self.offset.is_zero())

    def weights(self) -> dict[str, Numbers]:
        left_out = () if self.has_bias else self.layout.optional
        names = [*self.layout.per_head, *self.layout.shared]
        return {name: getattr(self, name) for name in names if name not in left_out}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} dim={self.dim} heads={self.heads}>"

    def _merge(self, values: Numbers) -> tuple[list[int], Numbers]:
        """Add up the values of heads with equal scores, and keep the heads that remain."""
        totals: dict[int, Numbers] = {}
        alike: dict[bytes, list[int]] = {}  # heads whose scores are the same as doubles
        for h in range(self.heads):
            near = alike.setdefault(
                (np.append(self.W.values[h], self.b.values[h]) + 0.0).tobytes(), []
            )
            twin = next((g for g in near if self._same_scores(g, h)), h)
            near += [h] * (twin == h)
            totals[twin] = values[h : h + 1] if twin == h else totals[twin] + values[h : h + 1]
        kept = [h for h, total in totals.items() if not total.is_zero()]
        return kept, Numbers.concatenate([values[:0], *(totals[h] for h in kept)])

    def _same_scores(self, g: int, h: int) -> bool:
        return all((part[g] - part[h]).is_zero() for part in (self.W, self.b))


def shaped(name: str, source: Any, shape: tuple[int, ...]) -> Numbers:
    numbers = Numbers.of(source)
    if numbers.shape != shape:
        raise InputError(f"{name} must have shape {shape}, not {numbers.shape}")
    return numbers
