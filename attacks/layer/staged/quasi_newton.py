"""Least squares over a few large matrices, from a start that is roughly right.

L-BFGS on all the answers, preconditioned as in K-FAC (Martens and Grosse 2015): the curvature of
one matrix is taken as the covariance of its inputs times that of its outputs' gradients. Trained
projections have condition numbers in the thousands, and this removes them.
"""

import hashlib
import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from attacks.conversation import Target
from attention_core.models.protocol import Tensors
from attention_core.models.torch_layer import RESULT
from attention_core.numbers.decimals import Floats

Named = dict[str, Tensor]
History = deque[tuple[Tensor, Tensor]]  # steps s, and the changes y of the gradient
Point = tuple[Tensor, float, Tensor]  # weights, their misfit and its gradient

_CHUNK_NUMBERS = 400_000
_STEPS_PER_LEG = 8  # then the curvature is measured again, and the weights are saved
_MEMORY = 12
_GAIN = 1.15  # a leg that gains less is the last
_SHORTER_STEPS = 8
_STEPS_PER_SAMPLE, _MEMORY_ON_SAMPLES, _DAMPING = 15, 30, 1e-2


class Problem(ABC):
    """`rows` has each matrix's stem, and the sizes of its parts that count as matrices too."""

    floor = 0.0  # the true weights' misfit

    def __init__(self, start: Tensors, rows: dict[str, list[int]], data: Sequence[Floats]) -> None:
        """Each of `data` has a row per sequence, and the first holds the tokens."""
        self._shapes, self._rows = {name: w.shape for name, w in start.items()}, rows
        self.start = torch.cat([torch.tensor(w).float().flatten() for w in start.values()])
        count = max(1, _CHUNK_NUMBERS // data[0][0].size)
        tensors = [torch.as_tensor(x, dtype=torch.float32) for x in data]
        self._chunks = list(zip(*(x.split(count) for x in tensors), strict=True))
        self._tokens = data[0][..., 0].size
        self.digest = hashlib.sha256(data[0][-1].tobytes()).hexdigest()[:16]

    @abstractmethod
    def misses(self, weights: Named, seen: Named, *chunk: Tensor) -> Tensor:
        """Weighted so that their squares, over all chunks, sum to the square of the misfit.

        `seen` must get each matrix's input and result, as from `torch_layer.layer_outputs`.
        """

    def excess(self, misfit: float) -> float:
        return math.sqrt(max(0.0, misfit**2 - self.floor**2))

    def named(self, theta: Tensor) -> Named:
        parts = theta.split([math.prod(shape) for shape in self._shapes.values()])
        return {n: x.view(s) for (n, s), x in zip(self._shapes.items(), parts, strict=True)}

    def misfit(self, theta: Tensor) -> tuple[float, Tensor]:
        """With the gradient of half its square."""
        theta, total = theta.detach().requires_grad_(), 0.0
        for chunk in self._chunks:
            (squares := self.misses(self.named(theta), {}, *chunk).square().sum() / 2).backward()
            total += squares.item()
        assert theta.grad is not None
        return (2 * total) ** 0.5, theta.grad

    def preconditioner(self, theta: Tensor, damping: float) -> Callable[[Tensor], Tensor]:
        sums: dict[str, Tensor] = {}
        for name, vectors in self._signals(theta):
            sums[name] = sums.get(name, 0) + (vectors @ vectors.T).double()
        inverses = {name: _inverse(matrix, damping) for name, matrix in sums.items()}

        def apply(gradient: Tensor) -> Tensor:
            step = torch.zeros_like(gradient)
            given, moved = self.named(gradient), self.named(step)
            for stem, rows in self._rows.items():
                names = [name for name in (stem + "weight", stem + "bias") if name in given]
                G = torch.column_stack([given[name] for name in names]) @ inverses[stem]
                G = torch.cat([inverses[f"{stem}{n}"] @ g for n, g in enumerate(G.split(rows))])
                for name, part in zip(names, G.split(given[names[0]].shape[1], 1), strict=True):
                    moved[name] += self._tokens * part.view_as(moved[name])
            return step

        return apply

    def _signals(self, theta: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Per token: each matrix's input, and its result's gradient for random misses."""
        weights, rng = self.named(theta.detach().requires_grad_()), torch.Generator().manual_seed(0)
        for chunk in self._chunks:
            seen: Named = {}
            misses = self.misses(weights, seen, *chunk)
            results = [seen[stem + RESULT] for stem in self._rows]
            noise = torch.randn(misses.shape, generator=rng)
            gradients = torch.autograd.grad(misses, results, noise)
            for (stem, rows), gradient in zip(self._rows.items(), gradients, strict=True):
                inputs = seen[stem].detach().flatten(1)
                yield stem, torch.cat([inputs, torch.ones_like(inputs[: stem + "bias" in weights])])
                for n, part in enumerate(gradient.flatten(1).split(rows)):
                    yield f"{stem}{n}", part


def solve(
    problem: Problem, enough: float, legs: int, target: Target, stage: str
) -> tuple[dict[str, Floats], float]:
    """The weights and their misfit. It stops when the excess is small `enough`, or stalls."""
    saved = target.notebook.read(name := f"{stage}/{problem.digest}")
    theta = torch.tensor(saved["theta"]) if saved else problem.start
    leg, history = int(saved["leg"][0]) if saved else 0, History(maxlen=_MEMORY)
    misfit, gradient = problem.misfit(theta)
    while leg < legs and problem.excess(misfit) > enough:
        # Damped by the misfit, a weak direction waits until the strong ones are right.
        before, apply = misfit, problem.preconditioner(theta, min(misfit, 1.0))
        for number in range(_STEPS_PER_LEG):
            target.progress(stage, leg * _STEPS_PER_LEG + number, legs * _STEPS_PER_LEG)
            if not (better := _stepped(problem, (theta, misfit, gradient), history, apply)):
                break
            theta, misfit, gradient = better
        leg = legs if problem.excess(before) < _GAIN * problem.excess(misfit) else leg + 1
        target.notebook.write(name, {"theta": theta.numpy(), "leg": np.array([leg])})
    return {name: w.double().numpy() for name, w in problem.named(theta).items()}, misfit


def solve_on_samples(
    sample: Callable[[int], Problem], legs: int, target: Target, stage: str, digest: str
) -> dict[str, Floats]:
    """For very many answers: each leg takes a new sample of them, and keeps the history."""
    saved, problem = target.notebook.read(name := f"{stage}/{digest}"), sample(0)
    theta = torch.tensor(saved["theta"]) if saved else problem.start
    history = History(maxlen=_MEMORY_ON_SAMPLES)
    for leg in range(int(saved["leg"][0]) if saved else 0, legs):
        problem = sample(leg) if leg else problem
        point, apply = (theta, *problem.misfit(theta)), problem.preconditioner(theta, _DAMPING)
        for number in range(_STEPS_PER_SAMPLE):
            target.progress(stage, leg * _STEPS_PER_SAMPLE + number, legs * _STEPS_PER_SAMPLE)
            if not (better := _stepped(problem, point, history, apply)):
                history.clear()
                break
            point = better
        theta = point[0]
        target.notebook.write(name, {"theta": theta.numpy(), "leg": np.array([leg + 1])})
    return {name: w.double().numpy() for name, w in problem.named(theta).items()}


def _stepped(
    problem: Problem, point: Point, history: History, apply: Callable[[Tensor], Tensor]
) -> Point | None:
    """A point with a lower misfit, if one is found. It adds the step to the history."""
    theta, misfit, gradient = point
    step = -_direction(gradient, history, apply)
    for _ in range(_SHORTER_STEPS):
        new_misfit, new_gradient = problem.misfit(theta + step)
        if new_misfit < misfit:
            if step @ (new_gradient - gradient) > 0:
                history.append((step, new_gradient - gradient))
            return theta + step, new_misfit, new_gradient
        step /= 3
    return None


def _inverse(matrix: Tensor, damping: float) -> Tensor:
    ridge = damping * matrix.diagonal().mean() + 1e-30
    inverse: Tensor = torch.linalg.inv(matrix + ridge * torch.eye(len(matrix)))
    return inverse.float()


def _direction(gradient: Tensor, history: History, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """The two loops of L-BFGS."""
    if not history:
        return apply(gradient) / 2  # all the matrices move at once, and share the work
    q, shares = gradient.clone(), []
    for s, y in reversed(history):
        shares.append((s @ q) / (s @ y))
        q -= shares[-1] * y
    s, y = history[-1]
    z = apply(q) * (s @ y) / (y @ apply(y))
    for (s, y), share in zip(history, reversed(shares), strict=True):
        z += (share - (y @ z) / (s @ y)) * s
    return z
