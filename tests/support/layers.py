"""Tiny layers, and a short recipe that suffices for them."""

from dataclasses import replace

import numpy as np

from attacks.recipe import Attempts, Descent, NaturalGradient, Recipe
from attention_core import Queries
from attention_core.models.architecture import Architecture
from attention_core.models.random import random_layer
from extractor.run.progress import Progress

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

DEEP = ENCODER | {"layers": 3, "final_norm": True}
# Of `tests.support.whole_models.Vision`.
VISION = DEEP | {"input_dim": 5, "positions": 7, "pooling": "cls", "outputs": 3}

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


def dataset_of(model, X):
    from attacks.gradient.learning.dataset import Dataset  # these need PyTorch
    from attacks.gradient.learning.losses import SquaredError

    return Dataset(SquaredError(), (X, model.batch_outputs(X)))


class Stopping(Progress):
    """It lists the trainer's reports, and presses Ctrl-C at one of them."""

    def __init__(self, *at):
        self.fits, self._at = [], at

    def update(self, stage, done, total):
        if not stage.startswith(("sending", "telling", "estimating")):
            self.fits.append((stage, done))
        if (stage, done) == self._at:
            raise KeyboardInterrupt


def _shortened(attempts):
    schedules = {name: x for name, x in vars(attempts).items() if isinstance(x, Descent)}
    shorter = {
        name: replace(x, steps=max(100, x.steps // 6), rate=2 * x.rate)
        for name, x in schedules.items()
    }
    natural = {name: x for name, x in vars(attempts).items() if isinstance(x, NaturalGradient)}
    shorter |= {name: replace(x, steps=x.steps // 4) for name, x in natural.items()}
    return replace(attempts, **shorter)


SHORT = Recipe(attempts=_shortened(Attempts()))
