"""Whole Transformers as users write them in PyTorch: the references for our own."""

import math

import torch
from torch import nn


def randomised(module):
    """Fresh biases are 0, gains are 1 and stock layers are all alike, which would hide faults."""
    generator = torch.Generator().manual_seed(0)
    for tensor in module.double().eval().parameters():
        tensor.data = 0.5 * torch.randn(tensor.shape, dtype=tensor.dtype, generator=generator)
    return module


def stock_layer(**options):
    options = {"batch_first": True, "norm_first": True} | options
    return nn.TransformerEncoderLayer(4, 2, 3, **options)


def stock(layers=3, final_norm=True, **options):
    norm = nn.LayerNorm(4, bias=options.get("bias", True)) if final_norm else None
    return nn.TransformerEncoder(stock_layer(**options), layers, norm, enable_nested_tensor=False)


class Vision(nn.Module):
    def __init__(self, input_dim=5, outputs=3):
        super().__init__()
        self.patches = nn.Linear(input_dim, 4)
        self.cls_token = nn.Parameter(torch.zeros(1, 1, 4))
        self.pos_embed = nn.Parameter(torch.zeros(1, 7, 4))
        self.blocks = nn.ModuleList(stock_layer() for _ in range(3))
        self.ln, self.classes = nn.LayerNorm(4), nn.Linear(4, outputs)

    def forward(self, X):
        x = torch.cat([self.cls_token.expand(len(X), -1, -1), self.patches(X)], dim=1)
        x = x + self.pos_embed[:, : x.shape[1]]
        for block in self.blocks:
            x = block(x)
        return self.classes(self.ln(x)[:, 0])


class Forecaster(nn.Module):
    """It keeps sinusoidal positions in a buffer of floats, as is usual."""

    def __init__(self, base=10_000):
        super().__init__()
        self.embed, self.encoder, self.out = nn.Linear(1, 4), stock(2, False), nn.Linear(4, 1)
        angles = torch.arange(5000)[:, None] * torch.exp(
            -math.log(base) * torch.arange(0, 4, 2) / 4
        )
        self.register_buffer("pe", torch.stack([angles.sin(), angles.cos()], 2).view(5000, 1, 4))

    def forward(self, X):
        return self.out(self.encoder(self.embed(X) + self.pe[: X.shape[1], 0]).mean(dim=1))


FORECASTER = {"layers": 2, "final_norm": False, "input_dim": 1, "positions": "sinusoidal"}
FORECASTER |= {"pooling": "mean", "outputs": 1}


def assert_computes(model, module, length=6, atol=1e-12):
    X = torch.randn(3, length, model.dim, generator=torch.Generator().manual_seed(1)).double()
    torch.testing.assert_close(
        torch.tensor(model.batch_outputs(X.numpy())), module(X).detach(), atol=atol, rtol=0
    )
