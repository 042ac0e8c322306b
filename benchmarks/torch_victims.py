"""Victims made with PyTorch: layers that were really trained, and ones computed in bfloat16.

tests/fixtures/torch/trained_with_decay.safetensors is `trained_state(3, 1e-2)`.
"""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from safetensors.torch import save_file

from attention_core import AttentionModel, random_model
from victim_server import import_model

DIM, HEADS, STEPS = 8, 4, 500


def _retrieval(X):
    """One feature of the token that is most like the last."""
    likeness = torch.einsum("nid,nd->ni", X[:, :-1, :4], X[:, -1, :4])
    return X[torch.arange(len(X)), likeness.argmax(dim=1), 4]


TASKS = (
    _retrieval,
    lambda X: X[:, :, 0].max(dim=1).values,
    lambda X: X[:, :, :3].mean(dim=(1, 2)) + (X[:, :, 3] * X[:, -1:, 4]).mean(dim=1),
    lambda X: (torch.softmax(X[:, :, 1] * X[:, -1:, 2], dim=1) * X[:, :, 0]).sum(dim=1),
    lambda X: X[:, :, 0].max(dim=1).values - X[:, :, 1].min(dim=1).values + X[:, -1, 2],
)


def trained_layer(seed: int, weight_decay: float) -> AttentionModel:
    with TemporaryDirectory() as folder:
        save_file(trained_state(seed, weight_decay), path := Path(folder, "layer.safetensors"))
        return import_model(path, HEADS)


def trained_state(seed: int, weight_decay: float) -> dict:
    """`nn.MultiheadAttention` and a linear read-out, after Adam on one of five tasks."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    attention = torch.nn.MultiheadAttention(DIM, HEADS, batch_first=True)
    layer = torch.nn.ModuleDict({"attention": attention, "readout": torch.nn.Linear(DIM, 1)})
    optimiser = torch.optim.Adam(layer.parameters(), 1e-2, weight_decay=weight_decay)
    for _ in range(STEPS):
        X = torch.randn(128, 6, DIM)
        outputs = layer["readout"](attention(X[:, -1:], X, X, need_weights=False)[0]).flatten()
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(outputs, TASKS[seed % len(TASKS)](X)).backward()
        optimiser.step()
    return layer.state_dict()


def diagonal_model(seed: int) -> AttentionModel:
    """Its few large weights are the ones that bfloat16 moves most."""
    diagonals = np.random.default_rng(seed).normal(size=(3, 6))
    return AttentionModel(diagonals[:, :, None] * np.eye(6), random_model(6, 3, seed=seed).v)


def in_bfloat16(model: AttentionModel):
    """A batched function whose weights, inputs and every step are bfloat16."""
    torch.set_num_threads(1)
    W, v = (torch.tensor(part.values).bfloat16() for part in (model.W, model.v))

    def function(batch):
        X = torch.tensor(batch).bfloat16()
        scores = torch.einsum("nid,nhd->nhi", X, torch.einsum("hde,ne->nhd", W, X[:, -1]))
        return torch.einsum("nhd,hd->n", torch.softmax(scores, dim=2) @ X, v).double().numpy()

    return function
