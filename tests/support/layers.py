"""Tiny layers, and short schedules that suffice for them."""

from dataclasses import replace

import numpy as np
import pytest

from attention_core import Queries
from attention_core.models.architecture import Architecture
from attention_core.models.random import random_layer

ENCODER = {
    "dim": 4,
    "heads": 2,
    "ffn": 3,
    "residual": True,
    "norm": "layer",
    "norm_position": "pre",
}
BLOCK = {"dim": 3, "heads": 1}
CLASSIFIER = BLOCK | {"residual": True, "pooling": "mean", "outputs": 3, "link": "softmax"}

OWN_MODULE = """
import torch

class Pool(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.score, self.head = torch.nn.Linear(3, 1), torch.nn.Linear(3, 2)

    def forward(self, X):
        return self.head((self.score(X).softmax(dim=1) * X).sum(dim=1))

def build():
    return Pool()

def other():
    return torch.nn.Linear(3, 2)
"""


def layer(architecture, seed=1, **changes):
    return random_layer(Architecture.of(architecture | changes), seed)


def sequences(dim, lengths=(1, 2, 5, 9) * 25, scale=1.0):
    rng = np.random.default_rng(7)
    return Queries.of(scale * rng.normal(size=(n, dim)) for n in lengths)


@pytest.fixture
def short_schedules(monkeypatch):
    from attacks.layer import search

    for name, schedule in vars(search).items():
        if isinstance(schedule, search.Rates):
            steps = max(100, schedule.steps // 6)
            monkeypatch.setattr(
                search, name, replace(schedule, steps=steps, rate=2 * schedule.rate)
            )
