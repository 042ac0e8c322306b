"""Small networks of the kinds that people deploy, really trained, in stock PyTorch modules."""

import torch
from torch import nn

from benchmarks.torch_victims import TASKS

DIM, HEADS, WIDTH, CLASSES = 16, 4, 32, 3
STEPS = 400


class Encoder(nn.Module):
    """Stock encoder layers; with `classes`, mean pooling, a head and a softmax follow."""

    def __init__(self, pre_norm=False, activation="relu", classes=0, depth=1, shape=None):
        super().__init__()
        dim, heads, width = shape or (DIM, HEADS, WIDTH)
        options = {"batch_first": True, "norm_first": pre_norm, "activation": activation}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(dim, heads, width, 0.0, **options) for _ in range(depth))
        )
        self.head = nn.Linear(dim, classes) if classes else None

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


class LlamaStyle(nn.Module):
    """RMS norm, rotary positions, grouped heads, SwiGLU and a causal mask, with Llama's names."""

    def __init__(self, groups=2):
        super().__init__()
        shared = groups * DIM // HEADS
        sizes = {"q_proj": DIM, "k_proj": shared, "v_proj": shared, "o_proj": DIM}
        self.self_attn = nn.ModuleDict({n: nn.Linear(DIM, k, False) for n, k in sizes.items()})
        shapes = {"gate_proj": (DIM, WIDTH), "up_proj": (DIM, WIDTH), "down_proj": (WIDTH, DIM)}
        self.mlp = nn.ModuleDict({n: nn.Linear(*shape, False) for n, shape in shapes.items()})
        self.input_layernorm = nn.RMSNorm(DIM, 1e-5)
        self.post_attention_layernorm = nn.RMSNorm(DIM, 1e-5)

    def forward(self, X):
        size, attention, mlp = DIM // HEADS, self.self_attn, self.mlp
        q, k, v = (
            attention[name](self.input_layernorm(X)).unflatten(-1, (-1, size)).transpose(1, 2)
            for name in ("q_proj", "k_proj", "v_proj")
        )
        angles = torch.outer(torch.arange(X.shape[1]), 1e4 ** -(torch.arange(0, size, 2) / size))
        turn = torch.polar(torch.ones_like(angles), angles)
        q, k = (torch.complex(*part.chunk(2, dim=-1)) * turn for part in (q, k))
        q, k = (torch.cat([part.real, part.imag], dim=-1) for part in (q, k))
        mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        X = X + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        hidden = self.post_attention_layernorm(X)
        return X + mlp.down_proj(nn.functional.silu(mlp.gate_proj(hidden)) * mlp.up_proj(hidden))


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
