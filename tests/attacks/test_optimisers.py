"""The optimisers and the trainer, on problems whose answers linear algebra gives."""

from functools import partial

import numpy as np
import pytest
import torch

from attacks import Target
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.losses import SquaredError
from attacks.gradient.learning.optimisers import curvature
from attacks.gradient.learning.optimisers.lbfgs import Lbfgs, Point
from attacks.gradient.learning.optimisers.objective import Objective
from attacks.gradient.learning.optimisers.soap import Soap
from attacks.gradient.learning.students.base import Student
from attacks.gradient.learning.trainer import Penalty, Trainer
from attacks.recipe import Descent, NaturalGradient, Optimisers, QuasiNewton, Recipe
from attention_core import Precision
from attention_core.models.torch_layer import linear

TRAINER = Trainer(Target(12, 1, Precision.parse("float32")))
KFAC = partial(curvature.kfac, sections={"": [5]})


class Linear(Student):
    def __init__(self):
        super().__init__({"weight": np.zeros((5, 12)), "bias": np.zeros(5)})

    def forward(self, weights, X, seen=None):
        return linear(weights, "", X[:, 0].T, {} if seen is None else seen).T


def regression(noise=0.0, weakest=1e-2):
    """Its inputs are weak along some mixtures of the features. The second result is the optimum."""
    rng = np.random.default_rng(0)
    turn = np.linalg.qr(rng.normal(size=(12, 12)))[0]
    X = (rng.normal(size=(600, 12)) * np.geomspace(1, weakest, 12) @ turn).astype(np.float32)
    A = np.column_stack([X, np.ones(600)])
    y = A @ rng.normal(size=(13, 5)) + rng.normal(0, noise, (600, 5))
    best = np.linalg.lstsq(A, y)[0]
    return Dataset(SquaredError(), (X[:, None], y)), np.append(best[:-1].T, best[-1])


def test_soap_solves_a_regression_on_which_adam_stalls():
    dataset, best = regression()
    found = TRAINER.descend(Linear(), dataset, Descent(500, 0.05, fall=300, tokens=128), "")
    assert np.abs(found.theta - best).max() < 2e-3

    theta, student = torch.zeros(65, requires_grad=True), Linear()
    adam = torch.optim.Adam([theta], 0.05)
    X, y = (torch.tensor(part).float() for part in dataset.groups[0])
    for step in range(500):
        adam.param_groups[0]["lr"] = 0.05 / 300 ** max(0, (step - 200) / 300)
        adam.zero_grad()
        (student.forward(student.weights(theta), X) - y).square().mean().backward()
        adam.step()
    assert np.abs(theta.detach().numpy() - best).max() > 0.2


def test_soap_solves_it_in_blocks():
    dataset, best = regression(weakest=0.1)
    recipe = Recipe(Optimisers(longest_side=7))
    trainer = Trainer(Target(12, 1, Precision.parse("float32"), recipe=recipe))
    found = trainer.descend(Linear(), dataset, Descent(700, 0.05, fall=300, tokens=128), "")
    assert np.abs(found.theta - best).max() < 1e-2


def test_soap_is_adam_where_there_is_nothing_to_rotate():
    soap = Soap([np.array([[n]]) for n in range(3)], Optimisers(clip=99), torch.device("cpu"))
    theta = torch.zeros(3)
    adam, generator = torch.optim.Adam([theta], 1, (0.95, 0.99), 0), torch.Generator()
    for step in range(1, 45):
        theta.grad, before = torch.randn(3, generator=generator), theta.clone()
        adam.step()
        assert torch.allclose(soap.direction(theta.grad, step), before - theta, atol=1e-5)


def test_lbfgs_finds_the_minimum_of_rosenbrock():
    def evaluate(theta):
        x, y = leaf = theta.clone().requires_grad_()
        squares = (1 - x) ** 2 + 100 * (y - x * x) ** 2
        return Point(theta, squares.item() ** 0.5, torch.autograd.grad(squares / 2, leaf)[0])

    lbfgs, point = Lbfgs(5), evaluate(torch.tensor([-1.2, 1.0], dtype=torch.float64))
    for _ in range(80):
        point = lbfgs.step(point, evaluate, lambda gradient: gradient / 100) or point
    assert (point.theta - 1).abs().max() < 1e-8


def test_kfac_takes_a_few_steps_to_the_least_squares_solution():
    dataset, best = regression(noise=0.1)
    schedule = QuasiNewton(iterations=1, steps=8, damping=1e-6)
    found = TRAINER.refine(Linear(), dataset, schedule, "", KFAC)
    assert np.abs(found.theta - best).max() < 2e-3


def test_overlapping_blocks_add_up_the_inverses_of_the_gauss_newton_matrix():
    dataset, _ = regression(weakest=1)
    A = np.column_stack([dataset.groups[0][0][:, 0], np.ones(600)])
    order = np.append(np.arange(65).reshape(5, 13)[:, :12], np.arange(12, 65, 13))
    exact = np.kron(np.eye(5), A.T @ A)[np.ix_(order, order)] / dataset.numbers
    expected, rng = np.zeros((65, 65)), np.random.default_rng(0)
    for own in (slice(start, start + 26) for start in (0, 13, 26, 39)):
        expected[own, own] += np.linalg.inv(exact[own, own] + 0.1 * np.eye(26))
    objective = Objective(Linear(), dataset, torch.device("cpu"))
    inverse = curvature.overlapping(
        objective, torch.zeros(65), 0.1, width=26, rows_per_unknown=2000, rng=rng
    )
    found = np.array([inverse(unit).numpy() for unit in torch.eye(65)])
    assert np.abs(found - expected).max() < 0.03 * expected.max()


def test_a_polish_goes_beyond_float32():
    dataset, best = regression()
    student = Linear().at(best + 1e-4)
    for _ in range(3):
        student = TRAINER.polish(student, dataset, "")
    assert np.abs(student.theta - best).max() < 2e-8


def test_the_sketch_is_near_the_gauss_newton_matrix():
    dataset, _ = regression(weakest=1)
    X = dataset.groups[0][0][:, 0]
    exact = np.kron(np.eye(5), X.T @ X)
    sketch = TRAINER.information(Linear(), dataset, "", torch.float64).numpy()[:60, :60]
    ratios = np.linalg.eigvals(np.linalg.solve(exact, sketch)).real
    assert 0.05 < ratios.min() < ratios.max() < 4 and ratios.mean() == pytest.approx(1, abs=0.1)


def test_the_sketch_weighs_queries_of_all_lengths_alike():
    dataset, _ = regression(weakest=1)
    X, y = dataset.groups[0]
    dataset.add(np.repeat(3 * X[:100], 9, axis=1), y[:100])  # `Linear` reads the first token alone
    sketch = TRAINER.information(Linear(), dataset, "", torch.float64).numpy()[:60, :60]
    exact = 5 * (np.sum(X**2) + np.sum((3 * X[:100]) ** 2))
    assert sketch.trace() == pytest.approx(exact, rel=0.05)


def test_the_huber_loss_is_not_led_by_a_few_large_misses():
    dataset, best = regression(weakest=1)
    dataset.groups[0][1][:10] += 30
    plain, robust = (
        TRAINER.descend(Linear(), dataset, Descent(300, 0.1, fall=100, robust=robust), "").theta
        for robust in (False, True)
    )
    assert np.abs(robust - best).max() < 0.05 and np.abs(plain - best).max() > 0.3


def test_a_leg_of_the_natural_gradient_that_diverges_is_taken_again_more_slowly():
    dataset, best = regression()
    start = Linear().at((best + 0.01).astype(np.float32))
    fast, then_slow = (
        TRAINER.converge(start, dataset, NaturalGradient(1, 0, steps=100, rates=rates), "")
        for rates in ((30,), (30, 0.05))
    )
    assert np.array_equal(fast.theta, start.theta)
    assert then_slow.rms_residual(dataset) < start.rms_residual(dataset) / 20


def test_weights_without_a_rate_stay():
    dataset, free = regression()[0], np.arange(65) >= 12
    descended = TRAINER.descend(Linear(), dataset, Descent(20, 0.05, 1), "", rates=1.0 * free)
    refined = TRAINER.refine(Linear(), dataset, QuasiNewton(1), "", KFAC, 1.0 * free)
    for found in (descended, refined):
        assert ((found.theta != 0) == free).all()


def test_the_penalty_has_the_gradient_of_its_formula():
    theta = torch.tensor([3.0, 4, -2, 1], requires_grad=True)
    (0.25 * theta.square().sum() + 2 * (theta[:2].norm() + theta[2].abs())).backward()
    pull = Penalty(0.5, 8, np.array([1, 1, 2, 0]), ramp=2).gradient_on(theta.device)
    assert torch.allclose(pull(theta.detach(), 0.5), theta.grad, atol=1e-3)
