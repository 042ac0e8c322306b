"""A sum of gated linear terms, which is what two-token queries measure:

    y = sum_h (P v_h + c_h) sigmoid(F a_h + s_h) + B sum_h v_h + E t

One class serves a whole model and a single tile of a large one alike: c and s carry what is
already known of each head.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from attacks.solvers.head_problem import HeadProblem, Unknowns
from attention_core.numbers.decimals import Floats


@dataclass(frozen=True)
class SigmoidSum(HeadProblem):
    F: Floats
    s: Floats  # (n, H), or (n, 1) if the same for all heads
    P: Floats
    c: Floats  # likewise
    B: Floats
    E: Floats

    @property
    def widths(self) -> tuple[int, int]:
        return self.F.shape[1], self.P.shape[1]

    def mirror_term(self) -> Floats | None:
        return None if self.s.any() else self.P + 2 * self.B

    def gates_and_values(self, heads: Unknowns) -> tuple[Floats, Floats]:
        return expit(self.F @ heads.a.T + self.s), self.P @ heads.v.T + self.c

    def predict(self, heads: Unknowns) -> Floats:
        gates, values = self.gates_and_values(heads)
        linear = self.B @ heads.v.sum(axis=0) + self.E @ heads.t
        return np.asarray((gates * values).sum(axis=1) + linear)

    def jacobian(self, heads: Unknowns, dtype: Any = np.float64) -> Floats:
        gates, values = self.gates_and_values(heads)
        n, split = len(self), heads.a.size
        J = np.empty((n, heads.size), dtype)
        slopes = (values * gates * (1 - gates) / self.sd[:, None]).astype(dtype)
        J[:, :split] = (slopes[:, :, None] * self.F.astype(dtype)[:, None]).reshape(n, -1)
        J[:, split:] = self._linear_columns(gates)
        return J

    def linear_part(self, heads: Unknowns) -> Floats:
        return self._linear_columns(self.gates_and_values(heads)[0])

    def pulled_back(self, heads: Unknowns, residuals: Floats) -> Floats:
        gates, values = self.gates_and_values(heads)
        r = residuals / self.sd
        a = (values * gates * (1 - gates)).T * r @ self.F
        v = gates.T * r @ self.P + r @ self.B
        return np.concatenate([a.ravel(), v.ravel(), r @ self.E])

    def _linear_columns(self, gates: Floats) -> Floats:
        by_head = gates[:, :, None] * self.P[:, None] + self.B[:, None]
        return np.asarray(np.hstack([by_head.reshape(len(self), -1), self.E]) / self.sd[:, None])
