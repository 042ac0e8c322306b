"""Least squares for a sum of gated linear terms, which is what two-token queries measure:

    y = sum_h (P v_h + c_h) sigmoid(F a_h + s_h) + B sum_h v_h + E t

One class serves the whole model at once and a single block of one column alike. Callers scale
the features so that the unknowns are of order 1, because the damping treats them all the same.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve
from scipy.special import expit

from attention_core.numbers import Floats

_CHUNK_NUMBERS = 4_000_000  # of the Jacobian at a time, so that memory does not grow with n


@dataclass(frozen=True)
class Heads:
    """The unknowns: a (H, f), v (H, p) and t (e,)."""

    a: Floats
    v: Floats
    t: Floats

    def __len__(self) -> int:
        return len(self.a)

    @property
    def size(self) -> int:
        return self.a.size + self.v.size + self.t.size

    def moved(self, step: Floats) -> "Heads":
        change = self.shaped_like(step)
        return Heads(self.a + change.a, self.v + change.v, self.t + change.t)

    def shaped_like(self, flat: Floats) -> "Heads":
        a, v, t = np.split(flat, [self.a.size, self.a.size + self.v.size])
        return Heads(a.reshape(self.a.shape), v.reshape(self.v.shape), t)


@dataclass(frozen=True)
class SigmoidSum:
    """Samples y, one row each, with the standard deviation `sd` of their error."""

    y: Floats
    sd: Floats
    F: Floats
    s: Floats  # (n, H), or (n, 1) if the same for all heads
    P: Floats
    c: Floats  # likewise
    B: Floats
    E: Floats

    def __len__(self) -> int:
        return len(self.y)

    def rows(self, chosen: Any) -> "SigmoidSum":
        return SigmoidSum(**{name: part[chosen] for name, part in vars(self).items()})

    def with_sd(self, sd: Floats) -> "SigmoidSum":
        return replace(self, sd=sd)

    def gates_and_values(self, heads: Heads) -> tuple[Floats, Floats]:
        return expit(self.F @ heads.a.T + self.s), self.P @ heads.v.T + self.c

    def predict(self, heads: Heads) -> Floats:
        gates, values = self.gates_and_values(heads)
        linear = self.B @ heads.v.sum(axis=0) + self.E @ heads.t
        return np.asarray((gates * values).sum(axis=1) + linear)

    def residuals(self, heads: Heads) -> Floats:
        """In units of `sd`."""
        return (self.y - self.predict(heads)) / self.sd

    def cost(self, heads: Heads) -> float:
        residuals = self.residuals(heads)
        return float(np.nan_to_num(residuals @ residuals, nan=np.inf))

    def misfit(self, heads: Heads) -> float:
        """The residual per degree of freedom. It is about 1 when only noise is left."""
        return float(np.sqrt(self.cost(heads) / max(1, len(self) - heads.size)))

    def jacobian(self, heads: Heads, dtype: Any = np.float64) -> Floats:
        """Of the prediction in units of `sd`, in the order a, v, t."""
        gates, values = self.gates_and_values(heads)
        n, split = len(self), heads.a.size
        J = np.empty((n, heads.size), dtype)
        slopes = (values * gates * (1 - gates) / self.sd[:, None]).astype(dtype)
        J[:, :split] = (slopes[:, :, None] * self.F.astype(dtype)[:, None]).reshape(n, -1)
        J[:, split:] = self.linear_part(gates)
        return J

    def linear_part(self, gates: Floats) -> Floats:
        """The columns of the Jacobian for v and t."""
        by_head = gates[:, :, None] * self.P[:, None] + self.B[:, None]
        return np.asarray(np.hstack([by_head.reshape(len(self), -1), self.E]) / self.sd[:, None])

    def pulled_back(self, heads: Heads, residuals: Floats) -> Floats:
        """J^T residuals, without forming J."""
        gates, values = self.gates_and_values(heads)
        r = residuals / self.sd
        a = (values * gates * (1 - gates)).T * r @ self.F
        v = gates.T * r @ self.P + r @ self.B
        return np.concatenate([a.ravel(), v.ravel(), r @ self.E])

    def normal_equations(self, heads: Heads, dtype: Any = np.float64) -> tuple[Floats, Floats]:
        """J^T J and J^T r."""
        information, gradient = np.zeros((heads.size, heads.size)), np.zeros(heads.size)
        chunk = max(1, _CHUNK_NUMBERS // max(1, heads.size))
        for start in range(0, len(self), chunk):
            part = self.rows(slice(start, start + chunk))
            J = part.jacobian(heads, dtype)
            information += J.T @ J
            gradient += part.residuals(heads).astype(dtype) @ J
        return information, gradient


def descend(
    problem: SigmoidSum,
    heads: Heads,
    iterations: int,
    *,
    rough: bool = False,
    enough: float = 0.0,
    damping: float = 1e-3,
) -> Heads:
    """Levenberg-Marquardt, until the misfit is `enough` or stops falling.

    A `rough` descent takes its steps in float32 and gives up sooner, which suits a search.
    """
    cost, slow_steps = problem.cost(heads), 0
    goal = enough**2 * max(1, len(problem) - heads.size)
    for _ in range(iterations if heads.size else 0):
        if cost <= goal:
            break
        information, gradient = problem.normal_equations(heads, np.float32 if rough else np.float64)
        unit = float(np.trace(information)) / heads.size
        for attempt in range(10):
            solve = damped_solver(information, damping * unit)
            step = solve(gradient)
            trial = heads.moved(step)
            trial_cost = problem.cost(trial)
            if trial_cost > cost / 2 and not rough:
                # Close heads make a curved valley; this bends the step back onto its floor.
                curvature = problem.pulled_back(heads, problem.residuals(trial))
                bent = trial.moved(solve(curvature - gradient + information @ step))
                trial = min(trial, bent, key=problem.cost)
                trial_cost = problem.cost(trial)
            if trial_cost < cost:
                break
            damping *= 6 if attempt < 4 else 100
        else:
            break
        # A gain of one part in n is what one more noisy sample is worth.
        gain = 1 - trial_cost / cost
        slow_steps = slow_steps + 1 if gain < (20 if rough else 1) / max(len(problem), 1000) else 0
        heads, cost, damping = trial, trial_cost, max(damping / 5, 1e-7 if rough else 1e-15)
        if slow_steps >= (4 if rough else 2):
            break
    return heads


def damped_solver(information: Floats, damping: float) -> Callable[[Floats], Floats]:
    """Solves (information + damping I) x = right; it gives zero if that matrix is not positive."""
    damped = information.copy()
    damped[np.diag_indices_from(damped)] += damping
    try:
        factor = cho_factor(damped.T, overwrite_a=True, check_finite=False)
    except LinAlgError:
        return np.zeros_like
    return lambda right: np.asarray(cho_solve(factor, right, check_finite=False))


def damped_solve(information: Floats, right: Floats, damping: float) -> Floats:
    return damped_solver(information, damping)(right)


def error_factor(information: Floats) -> Floats:
    """A matrix L with L L^T = information^-1. Directions without information come out huge."""
    if not np.isfinite(information).all():
        return np.eye(len(information)) * 1e12
    values, vectors = np.linalg.eigh(information)
    informed = values > 1e-15 * values.max(initial=0.0)
    return np.asarray(vectors / np.sqrt(np.where(informed, values, 1e-12)))
