"""Small networks of the kinds that people deploy, really trained, in stock PyTorch modules."""

import torch
from torch import nn

from benchmarks.torch_victims import TASKS

DIM, HEADS, WIDTH, CLASSES = 16, 4, 32, 3
STEPS = 400


class Encoder(nn.Module):
    """Stock encoder layers; with `classes`, mean pooling, a head and a softmax follow."""

    def __init__(self, pre_norm=False, activation="relu", classes=0, depth=1):
        super().__init__()
        options = {"batch_first": True, "norm_first": pre_norm, "activation": activation}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(DIM, HEADS, WIDTH, 0.0, **options) for _ in range(depth))
        )
        self.head = nn.Linear(DIM, classes) if classes else None

    def forward(self, X):
        hidden = self.layers(X)
        return self.head(hidden.mean(dim=1)).softmax(dim=-1) if self.head else hidden


class Logits(nn.Module):
    """A pooled `Encoder` without its softmax."""

    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, X):
        return self.encoder.head(self.encoder.layers(X).mean(dim=1))


class GatedPooling(nn.Module):
    """The attention pooling of multiple-instance learning (Ilse et al. 2018), and a classifier."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(DIM, WIDTH)
        self.content, self.gate = nn.Linear(WIDTH, DIM), nn.Linear(WIDTH, DIM)
        self.score, self.head = nn.Linear(DIM, 1), nn.Linear(WIDTH, CLASSES)

    def forward(self, X):
        hidden = self.embed(X).relu()
        alpha = self.score(self.content(hidden).tanh() * self.gate(hidden).sigmoid()).softmax(dim=1)
        return self.head((alpha * hidden).sum(dim=1)).softmax(dim=-1)


def two_layers():
    return Encoder(classes=CLASSES, depth=2)


def trained(build, seed: int) -> nn.Module:
    """Adam on a task that the seed draws: a class per sequence, or a vector per position."""
    torch.set_num_threads(1)
    torch.manual_seed(seed)
    module = build()
    dim = next(module.parameters()).shape[-1]
    mixing = torch.linalg.qr(torch.randn(CLASSES, dim, dim))[0]
    optimiser = torch.optim.AdamW(module.parameters(), 5e-3)
    for _ in range(STEPS):
        X = torch.randn(64, 6, dim)
        outputs = module(X)
        if outputs.dim() == 2:
            loss = nn.functional.nll_loss((outputs + 1e-9).log(), _classes(X, mixing, seed))
        else:
            loss = nn.functional.mse_loss(outputs, _vectors(X, mixing))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return module.eval()


def _classes(X, mixing, seed):
    """Which of three views of the sequence scores highest on one of the regression tasks."""
    task = TASKS[seed % len(TASKS)]
    return torch.stack([task(X @ view) for view in mixing]).argmax(dim=0)


def _vectors(X, mixing):
    """Each token, bent, plus a view of the likest token so far."""
    likeness = (X @ mixing[0][:, :4]) @ (X @ mixing[1][:, :4]).mT
    so_far = likeness + torch.full(likeness.shape[1:], -torch.inf).triu(1)
    found = X.take_along_dim(so_far.argmax(dim=2, keepdim=True), dim=1)
    return found @ mixing[2] + (X @ mixing[1]).abs() - 0.8
