"""The architecture, which the owner and the attacker both know. An image is 8 rows of 8 pixels."""

import torch
from torch import nn


class DigitReader(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.embed = nn.Linear(8, width)
        self.positions = nn.Parameter(0.1 * torch.randn(8, width))
        self.layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        rows = self.layer(self.embed(images) + self.positions)
        return self.head(rows.mean(dim=1)).softmax(dim=-1)


def build() -> DigitReader:
    return DigitReader()
