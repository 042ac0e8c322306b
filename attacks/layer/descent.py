"""Stochastic descent on the RMS of the residuals.

The RMS, and not its square, so that the gradient keeps its size as the fit improves. A penalty of
fixed weight then empties spare units to the end, and leaves an exact fit exact.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from attacks.conversation import Target
from attacks.layer.lessons import Lessons
from attacks.layer.soap import Array, Soap
from attacks.layer.student import Student

_WARM_UP = 50
_STEPS_PER_LEG = 500  # a killed run loses at most one leg
_REPORT_EVERY = 50
_LEVEL_MEMORY = 0.95
_STEEPEST = 3.0  # a batch with larger residuals than usual counts as if they were this many times


@dataclass(frozen=True)
class Rates:
    steps: int
    rate: float
    fall: float  # the factor by which the rate falls,
    level: float = 0.4  # after this share of the steps

    def rate_at(self, step: int) -> float:
        fallen = max(0.0, (step / self.steps - self.level) / (1 - self.level))
        return float(self.rate * min(1.0, step / _WARM_UP) / self.fall**fallen)


def descend(
    student: Student,
    lessons: Lessons,
    schedule: Rates,
    target: Target,
    stage: str,
    penalty: Callable[[Array], Array] = np.zeros_like,
    move: Callable[[Array, Array], object] = operator.isub,
    frozen: tuple[str, ...] = (),
) -> Array:
    """The new `theta`. `penalty` gives the gradient of one. `stage` must be unique in a run.

    `move(theta, step)` takes each step, in place. Weights with a `frozen` stem stay as they are.
    """
    theta, soap, residuals = (
        student.theta.astype(np.float32),
        Soap(student.blocks(frozen)),
        lessons.of(student),
    )
    tensor, done, usual = torch.from_numpy(theta).requires_grad_(), np.zeros(1, int), np.zeros(1)

    def state() -> dict[str, np.ndarray]:
        return {"theta": theta, "done": done, "usual": usual, **soap.state()}

    page = f"{stage}/{lessons.digest}"
    if saved := target.notebook.read(page):
        for name, array in state().items():
            array[...] = saved.get(name, array)
    while done[0] < schedule.steps:
        rng, first = target.random(f"{stage}/{done[0]}"), int(done[0]) + 1
        for step in range(first, min(first + _STEPS_PER_LEG, schedule.steps + 1)):
            loss = residuals(tensor, *lessons.sample(rng)).square().mean()
            gradient, size = torch.autograd.grad(loss, tensor)[0].numpy(), loss.item() ** 0.5
            if np.isfinite(gradient).all():
                usual += (size - usual) * (1 - _LEVEL_MEMORY if step > 1 else 1)
                gradient /= 2 * max(usual[0], size / _STEEPEST, 1e-20)
                direction = soap.direction(gradient + penalty(theta), step)
                move(theta, schedule.rate_at(step) * direction)
            if step % _REPORT_EVERY == 0:
                target.progress(stage, step, schedule.steps)
        done[0] = step
        target.notebook.write(
            page, state() if step < schedule.steps else {"theta": theta, "done": done}
        )
    return theta
