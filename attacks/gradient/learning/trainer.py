"""The trainer fits a student to a dataset. It owns the device, the checkpoints and the progress.

It has four ways to move the weights, and one loop that runs each of them in iterations:

    descend   SOAP on random batches, from any start
    converge  the natural gradient on random batches, for a small student that is roughly right
    refine    L-BFGS under a part of the curvature, for a large student that is roughly right
    polish    L-BFGS under a sketch of the whole curvature, for a small one that is nearly right

The loop saves a checkpoint after each iteration. Its name holds a digest of all that the result
depends on, so a checkpoint of other answers, weights or settings is never found. One that has
another version or other shapes is left aside, and the work is done again.
"""

import hashlib
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attacks.conversation import Target
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.optimisers import curvature
from attacks.gradient.learning.optimisers.lbfgs import Lbfgs, Point
from attacks.gradient.learning.optimisers.natural import NaturalSteps
from attacks.gradient.learning.optimisers.objective import Objective, rough_products
from attacks.gradient.learning.optimisers.soap import Soap
from attacks.gradient.learning.students.base import Student
from attacks.recipe import Descent, NaturalGradient, Optimisers, QuasiNewton
from attention_core.models.protocol import Tensors
from attention_core.numbers.decimals import Integers

CHECKPOINT_VERSION = 4  # raise it when the same settings come to mean other steps

S = TypeVar("S", bound=Student)

_REPORT_EVERY = 50
_ROUNDED_TIP = 1e-4  # of the penalty's cone, at a group's norm of 0
_FLOAT32_SUFFICES = 1e-4  # for an RMS residual above this
_LARGE_SKETCH = 10_000  # weights
_LARGE_CHUNK = 400_000  # numbers: a large matrix needs many tokens to be worth loading


@dataclass(frozen=True)
class Penalty:
    """Weight decay, and the group lasso: `weight` times the sum of the groups' norms."""

    decay: float = 0.0
    weight: float = 0.0
    groups: Integers | None = field(default=None, repr=False)  # of each entry; 0 is none
    ramp: float = 0.0  # `weight` grows with this power of the share of steps that are done

    def gradient_on(self, device: torch.device) -> Callable[[Tensor, float], Tensor]:
        if self.groups is None:
            return lambda theta, share: self.decay * theta
        groups, count = torch.tensor(self.groups, device=device), int(self.groups.max()) + 1

        def gradient(theta: Tensor, share: float) -> Tensor:
            norms = theta.new_zeros(count).index_add_(0, groups, theta * theta).sqrt()
            pull = self.weight * math.pow(share, self.ramp) / (norms + _ROUNDED_TIP)
            pull[0] = 0
            return theta * (pull + self.decay).index_select(0, groups)

        return gradient


class Trainer:
    """Each method returns the student at its new weights. A `stage` names the work for the user."""

    def __init__(self, target: Target, recipe: Optimisers | None = None) -> None:
        self._target, self._recipe = target, recipe or target.recipe.optimisers
        self._device = torch.device(target.device)

    def descend(
        self,
        student: S,
        dataset: Dataset,
        schedule: Descent,
        stage: str,
        penalty: Penalty | None = None,
        rates: NDArray[Any] | None = None,
        constrain: Callable[[dict[str, Tensor]], None] | None = None,
    ) -> S:
        """Descend on the RMS of the residuals. `rates` scales each weight's steps, and may be 0.

        The RMS keeps its gradient's size as the fit improves, which its square does not. So a fixed
        penalty empties spare units to the end, and leaves an exact fit exact.
        """
        recipe, rates = self._recipe, np.ones(len(student.theta)) if rates is None else rates
        frozen = [name for name, part in student.named(rates).items() if not part.any()]
        objective = Objective(student, dataset, self._device, frozen=frozen, robust=schedule.robust)
        theta, scale, usual = map(objective.tensor, (student.theta, rates, 0.0))
        soap = Soap([b for b in student.blocks() if rates[b].any()], recipe, self._device)
        pull = (penalty or Penalty()).gradient_on(self._device)

        def take_step(step: int, rng: np.random.Generator) -> None:
            _, size, gradient = self._on_a_batch(objective, theta, schedule.tokens, rng)
            if math.isfinite(gradient.sum() + size):
                usual.add_((size - usual) * (1 - recipe.residual_memory if step > 1 else 1))
                gradient /= max(usual.item(), size / recipe.steepest, 1e-20)
                direction = soap.direction(gradient + pull(theta, step / schedule.steps), step)
                theta.addcmul_(scale, direction, value=-self._rate(schedule, step))
                if constrain:
                    constrain(student.named(theta))

        def iteration(number: int) -> bool:
            done = number * recipe.steps_per_iteration
            rng, end = self._target.random(f"{stage}/{done}"), done + recipe.steps_per_iteration
            for step in range(done + 1, min(end, schedule.steps) + 1):
                take_step(step, rng)
                if step % _REPORT_EVERY == 0:
                    self._target.progress(stage, step, schedule.steps)
            return end >= schedule.steps

        state = {"theta": theta, "usual": usual, **soap.state()}
        settings = (schedule, penalty, rates.tobytes())
        with rough_products() if schedule.rough else nullcontext():
            return self._run(student, dataset, stage, settings, state, iteration)

    def converge(self, student: S, dataset: Dataset, schedule: NaturalGradient, stage: str) -> S:
        """Follow the natural gradient. If an iteration gains nothing, undo it and stop."""
        objective = Objective(student, dataset, self._device, robust=True)
        share = min(1.0, schedule.judged_on / len(dataset))
        theta = objective.tensor(student.theta)

        def residual_at(weights: Tensor) -> float:
            return student.at(weights.cpu().numpy()).rms_residual(dataset, share)

        def stepped(R: Tensor, start: float, rng: np.random.Generator) -> float:
            for rate in schedule.rates:
                moved, steps = theta.clone(), NaturalSteps(R, start, rate, schedule)
                for step in range(schedule.steps):
                    batch = self._on_a_batch(objective, moved, schedule.tokens, rng)
                    if math.isfinite(batch.gradient.sum() + batch.rms_residual):
                        moved -= steps.move(batch, step)
                if (end := residual_at(moved)) < schedule.gain * start:
                    break
            if end < start:
                theta.copy_(moved)
            return end

        def iteration(number: int) -> bool:
            rng, start = self._target.random(f"{stage}/{number}"), residual_at(theta)
            if dataset.excess(start) <= schedule.enough:
                return True
            self._target.progress(stage, number, schedule.iterations)
            matrix = curvature.sketch(objective, theta, schedule.rows_per_unknown, rng)
            R = curvature.factor(matrix.div_(dataset.numbers), schedule.damping * start)
            end = stepped(R, start, rng)
            stalled = dataset.excess(start) <= schedule.gain * dataset.excess(end)
            return stalled or number + 1 >= schedule.iterations

        return self._run(student, dataset, stage, (schedule,), {"theta": theta}, iteration)

    def refine(
        self,
        student: S,
        dataset: Dataset,
        schedule: QuasiNewton,
        stage: str,
        estimate: curvature.Estimate,
        free: NDArray[Any] | float = 1.0,
    ) -> S:
        """Take L-BFGS steps in the weights for which `free` is 1."""
        objective = Objective(student, dataset, self._device, chunk_numbers=_LARGE_CHUNK)
        theta, mask = map(objective.tensor, (student.theta, free))
        lbfgs, point, inverse = Lbfgs(schedule.memory), None, None

        def precondition(gradient: Tensor) -> Tensor:
            assert inverse is not None
            return mask * inverse(mask * gradient)

        def iteration(number: int) -> bool:
            nonlocal point, inverse
            point = start = point or objective.at(theta.clone())
            if dataset.excess(start.rms_residual) <= schedule.enough:
                return True
            if inverse is None or schedule.remeasure:
                damping = schedule.damping * min(start.rms_residual, 1.0)
                inverse = estimate(objective, theta, damping)
            for step in range(number * schedule.steps, (number + 1) * schedule.steps):
                self._target.progress(stage, step, schedule.iterations * schedule.steps)
                if not (new := lbfgs.step(point, objective.at, precondition)):
                    break
                point = new
            theta.copy_(point.theta)
            before, after = (dataset.excess(x.rms_residual) for x in (start, point))
            stalled = before < schedule.gain * after
            return stalled or number + 1 >= schedule.iterations

        return self._run(student, dataset, stage, (schedule,), {"theta": theta}, iteration)

    def polish(self, student: S, dataset: Dataset, stage: str) -> S:
        """Take L-BFGS steps in the coordinates that make a sketch of the curvature the identity."""
        recipe, rms_residual = self._recipe, student.rms_residual(dataset) + 1e-30
        dtype = torch.float32 if rms_residual > _FLOAT32_SUFFICES else torch.float64
        objective = Objective(student, dataset, self._device, dtype)
        theta = objective.tensor(student.theta)

        def iteration(number: int) -> bool:
            matrix = self.information(student, dataset, stage, torch.float32)
            R = curvature.factor(matrix.div_(dataset.numbers), recipe.polish_damping * rms_residual)
            # In these units the loss starts at 1 / 2.
            R = R.div_(rms_residual).to(dtype)
            move, steps = torch.zeros_like(theta, requires_grad=True), recipe.polish_steps
            least_change = 1e-4 * max(1e-2, dataset.floor / rms_residual) ** 2
            lbfgs = torch.optim.LBFGS(
                [move], 1, steps, None, 0, least_change, line_search_fn="strong_wolfe"
            )

            def moved() -> Tensor:
                return theta.add(torch.linalg.solve_triangular(R, move[:, None], upper=True)[:, 0])

            def loss() -> float:
                lbfgs.zero_grad()
                point = objective.at(weights := moved())
                weights.backward(point.gradient / rms_residual**2)
                self._target.progress(stage, lbfgs.state[move].get("n_iter", 0), steps)
                return (point.rms_residual / rms_residual) ** 2 / 2

            lbfgs.step(loss)
            polished = moved().detach()
            if student.at(polished.cpu().numpy()).rms_residual(dataset) < rms_residual:
                theta.copy_(polished)
            return True

        return self._run(student, dataset, stage, (), {"theta": theta}, iteration)

    def information(
        self, student: Student, dataset: Dataset, stream: str, dtype: torch.dtype
    ) -> Tensor:
        """Sketch the upper triangle of the Gauss-Newton matrix."""
        objective = Objective(student, dataset, self._device, dtype)
        theta, rng = objective.tensor(student.theta), self._target.random(stream)
        recipe = self._recipe
        rows = recipe.rows_per_unknown if len(theta) <= _LARGE_SKETCH else recipe.rows_if_large
        return curvature.sketch(objective, theta, rows, rng)

    def _on_a_batch(
        self, objective: Objective, theta: Tensor, tokens: int, rng: np.random.Generator
    ) -> Point:
        dataset, leaf, recipe = objective.dataset, theta.detach().requires_grad_(), self._recipe
        tokens = round(tokens * (recipe.pooled_batches if dataset.is_pooled else 1))
        batch = objective.tensors(dataset.batch(rng, tokens, recipe.fewest_sequences))
        squares = objective.residuals(leaf, *batch).square().mean()
        return Point(theta, squares.item() ** 0.5, torch.autograd.grad(squares / 2, leaf)[0])

    def _rate(self, schedule: Descent, step: int) -> float:
        fallen = max(0.0, (step / schedule.steps - schedule.level) / (1 - schedule.level))
        return float(schedule.rate * min(1.0, step / self._recipe.warm_up) / schedule.fall**fallen)

    def _run(
        self,
        student: S,
        dataset: Dataset,
        stage: str,
        settings: tuple[object, ...],
        state: dict[str, Tensor],
        iteration: Callable[[int], bool],
    ) -> S:
        """Call `iteration` with 0, 1, ... until it returns True. It changes `state` in place."""
        digest = hashlib.sha256(dataset.digest + student.theta.tobytes())
        for setting in (self._recipe, dataset.loss, *settings):
            digest.update(setting if isinstance(setting, bytes) else repr(setting).encode())
        checkpoints, name = self._target.checkpoints, f"{stage}/{digest.hexdigest()[:16]}"
        iterations, finished = _restore(state, checkpoints.read(name) or {})
        while not finished:
            iterations, finished = iterations + 1, iteration(iterations)
            needed = {"theta": state["theta"]} if finished else state
            saved = {key: x.cpu().numpy().copy() for key, x in needed.items()}
            checkpoints.write(
                name, saved | {"at": np.array([CHECKPOINT_VERSION, iterations, finished])}
            )
        return student.at(state["theta"].cpu().numpy())


def _restore(state: dict[str, Tensor], saved: Tensors) -> tuple[int, bool]:
    """Copy a checkpoint that fits into `state`. Return its iterations, and whether it is done."""
    match np.ravel(saved.get("at", ())).tolist():
        case [version, int(iterations), finished] if version == CHECKPOINT_VERSION:
            needed = {"theta": state["theta"]} if finished else state
            if all(np.shape(saved.get(key, ())) == x.shape for key, x in needed.items()):
                for key, tensor in needed.items():
                    tensor.copy_(torch.tensor(saved[key]))
                return iterations, bool(finished)
    return 0, False


@contextmanager
def one_thread() -> Iterator[None]:
    """The tensors are small, and the result must not depend on the number of cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
