"""The papers' models in PyTorch, for users who want to run a copy there."""

import torch
from torch import Tensor

from attention_core.models.protocol import Tensors


class HeadsModule(torch.nn.Module):
    """From (count, length, dim) to (count,). Its state dict has the names of a model file."""

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        for name, array in tensors.items():
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(array)))

    def forward(self, X: Tensor) -> Tensor:
        weights = {name: tensor.to(X.dtype) for name, tensor in self.named_parameters()}
        queries = torch.einsum("hde,...e->...hd", weights["W"], X[..., -1, :]) + weights.get("b", 0)
        z = (queries @ X.mT).softmax(dim=-1) @ X
        if "v" in weights:
            return (z * weights["v"]).sum(dim=(-2, -1)) + weights.get("offset", 0)
        return torch.einsum("...hd,hdm->...m", z, weights["A"]).relu() @ weights["w"]
