"""A student's misses on a dataset, as a function of its weights, on one device."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from attacks.gradient.learning.dataset import CHUNK_NUMBERS, Batch, Dataset
from attacks.gradient.learning.optimisers.lbfgs import Point
from attacks.gradient.learning.students.base import Seen, Student

_KNEE = 2.0  # times a usual number's miss: a vector of misses that is shorter counts by its square


class Objective:
    """The weights that `frozen` names get no gradient, which saves time."""

    def __init__(
        self,
        student: Student,
        dataset: Dataset,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        frozen: Collection[str] = (),
        chunk_numbers: int = CHUNK_NUMBERS,
        robust: bool = False,
    ) -> None:
        self.student, self.dataset, self.device = student.to(device), dataset, device
        self.dtype, self._frozen, self._chunk_numbers = dtype, frozen, chunk_numbers
        self._robust = robust

    def tensor(self, array: object) -> Tensor:
        return torch.tensor(array, dtype=self.dtype, device=self.device)

    def tensors(self, batch: Batch) -> tuple[Tensor, ...]:
        return tuple(torch.as_tensor(part, dtype=self.dtype, device=self.device) for part in batch)

    def chunks(self, share: float = 1.0) -> Iterator[tuple[Tensor, ...]]:
        return map(self.tensors, self.dataset.chunks(share, self._chunk_numbers))

    def residuals(
        self, theta: Tensor, X: Tensor, *wanted: Tensor, seen: Seen | None = None
    ) -> Tensor:
        weights = self.student.weights(theta)
        weights |= {name: weights[name].detach() for name in self._frozen}
        misses = self.dataset.loss.residuals(self.student.forward(weights, X, seen), *wanted)
        return misses * _huber_weights(misses.detach()).sqrt() if self._robust else misses

    def at(self, theta: Tensor) -> Point:
        """Evaluate it on the whole dataset."""
        leaf, total, numbers = theta.detach().requires_grad_(), 0.0, self.dataset.numbers
        for chunk in self.chunks():
            (squares := self.residuals(leaf, *chunk).square().sum() / (2 * numbers)).backward()
            total += squares.item()
        assert leaf.grad is not None
        return Point(theta.detach(), (2 * total) ** 0.5, leaf.grad)


def _huber_weights(misses: Tensor) -> Tensor:
    """Weigh each vector of misses as the pseudo-Huber loss does. The weights' mean is 1.

    Where a head is about to switch tokens, the outputs are very steep in the weights. Under least
    squares, those few vectors make most of a batch's gradient, and their noise hides the rest.
    A loss that ignored them altogether would also miss a neuron that is rarely on.
    """
    norms = misses.norm(dim=-1, keepdim=True)
    usual = norms.mean() / misses.shape[-1] ** 0.5 + 1e-30
    weights: Tensor = (_KNEE**2 + (norms / usual) ** 2).rsqrt()
    return weights / weights.mean()


@contextmanager
def rough_products() -> Iterator[None]:
    """Let matrix products round their factors to bfloat16, where that is faster."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)
