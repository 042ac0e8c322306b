"""A small FT-Transformer (Gorishniy et al., 2021): each column of a row becomes one token."""

import torch
from safetensors.torch import load_file
from torch import nn

WEIGHTS = "runs/table/weights.safetensors"


class FTTransformer(nn.Module):
    """`numbers` counts the numeric columns, and `categories` each text column's choices."""

    def __init__(self, numbers=30, categories=(), classes=2, dim=16, layers=2):
        super().__init__()
        self.standardise = nn.BatchNorm1d(numbers, affine=False, momentum=None)
        self.slopes = nn.Parameter(torch.randn(numbers, dim) / dim**0.5)
        self.offsets = nn.Parameter(torch.randn(numbers, dim) / dim**0.5)
        self.embeddings = nn.ModuleList(nn.Embedding(count, dim) for count in categories)
        self.cls = nn.Parameter(torch.randn(1, 1, dim) / dim**0.5)
        options = {"batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(dim, 4, 2 * dim, 0.1, "gelu", **options)
                for _ in range(layers)
            )
        )
        self.head = nn.Sequential(nn.LayerNorm(dim), nn.ReLU(), nn.Linear(dim, classes))

    def forward(self, x_num, x_cat=None):
        tokens = [
            self.cls.expand(len(x_num), -1, -1),
            self.standardise(x_num)[..., None] * self.slopes + self.offsets,
            *(embed(x_cat[:, [n]]) for n, embed in enumerate(self.embeddings)),
        ]
        return self.head(self.layers(torch.cat(tokens, dim=1))[:, 0]).softmax(dim=-1)


def trained():
    model = FTTransformer()
    model.load_state_dict(load_file(WEIGHTS))
    return model.eval()
