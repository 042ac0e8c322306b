"""A Transformer in numpy, as the victim computes it. `torch_layer` has the same in PyTorch.

Each sequence has matrix products of its own, so an answer never depends on its batch.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.models.architecture import (
    CLS,
    DOWN,
    FINAL_NORM,
    HEAD,
    INPUT,
    NORM1,
    NORM2,
    OUT,
    POSITIONS,
    QKV,
    UP,
    Architecture,
)
from attention_core.models.protocol import Activations, Tensors
from attention_core.numbers.links import linked

Array = NDArray[Any]


def run_layers(
    layer: Architecture, tensors: Tensors, x: Array, seen: list[Activations] | None = None
) -> Array:
    """Compute the outputs. `seen` gets each layer's activations."""
    weights = {name: tensor.astype(x.dtype, copy=False) for name, tensor in tensors.items()}
    x = _embedded(layer, weights, x)
    for at in layer.prefixes:
        x, activations = _layer(layer, weights, at, x)
        if seen is not None:
            seen.append(activations)
    x = _normalised(layer, weights, FINAL_NORM, x) if layer.final_norm else x
    if layer.pooling == "mean":
        x = x.mean(axis=1, keepdims=True)
    elif layer.pooling != "none":
        x = x[:, -1:] if layer.pooling == "last" else x[:, :1]
    x = linked(_linear(weights, HEAD, x) if layer.outputs else x, layer.link)
    return np.asarray(x if layer.pooling == "none" else x[:, 0])


def sinusoids(length: int, dim: int) -> Array:
    """The positions of Vaswani et al. (2017): sines in the even entries, cosines in the odd."""
    entries = np.arange(dim)
    angles = np.outer(np.arange(length), 1e4 ** (-(entries - entries % 2) / dim))
    return np.asarray(np.where(entries % 2, np.cos(angles), np.sin(angles)))


def _embedded(layer: Architecture, weights: Tensors, x: Array) -> Array:
    layer.check_length(x.shape[1])
    x = _linear(weights, INPUT, x) if layer.input_dim else x
    if layer.pooling == "cls":
        x = np.concatenate([np.tile(weights[CLS + "weight"], (len(x), 1, 1)), x], axis=1)
    if layer.positions == "sinusoidal":
        x = x + sinusoids(*x.shape[1:]).astype(x.dtype)
    elif layer.positions:
        x = x + weights[POSITIONS + "weight"][: x.shape[1]]
    return x


def _layer(layer: Architecture, weights: Tensors, at: str, x: Array) -> tuple[Array, Activations]:
    pre, seen = layer.norm_position == "pre", []
    for norm, block in [(NORM1, _attention), (NORM2, _feed_forward)][: 1 + bool(layer.ffn)]:
        inputs = _normalised(layer, weights, at + norm, x) if pre else x
        y, inside = block(layer, weights, at, inputs)
        x = x + y if layer.residual else y
        x = x if pre else _normalised(layer, weights, at + norm, x)
        seen.append(inside)
    return x, Activations(seen[0], seen[1] if layer.ffn else x[:, :, :0])


def _linear(weights: Tensors, stem: str, x: Array) -> Array:
    return np.asarray(x @ weights[stem + "weight"].T + weights.get(stem + "bias", 0))


def _normalised(layer: Architecture, weights: Tensors, stem: str, x: Array) -> Array:
    if layer.norm == "none":
        return x
    if layer.norm == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + layer.norm_eps)
    return np.asarray(x * weights[stem + "weight"] + weights.get(stem + "bias", 0))


def _attention(layer: Architecture, weights: Tensors, at: str, x: Array) -> tuple[Array, Array]:
    count, length, _ = x.shape
    q, k, v = (
        part.reshape(count, length, -1, layer.head_dim).swapaxes(1, 2)
        for part in np.split(_linear(weights, at + QKV, x), np.cumsum(layer.qkv_rows[:2]), axis=-1)
    )
    if layer.rotary:
        q, k = _rotated(q, layer.rotary), _rotated(k, layer.rotary)
    k, v = (part.repeat(layer.heads // layer.kv_heads, axis=1) for part in (k, v))
    scores = q @ k.swapaxes(2, 3) * layer.head_dim**-0.5
    if layer.causal:
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
    alpha = linked(scores, "softmax")
    mixed = (alpha @ v).swapaxes(1, 2).reshape(count, length, -1)
    return _linear(weights, at + OUT, mixed), alpha


def _rotated(x: Array, base: float) -> Array:
    length, half = x.shape[2], x.shape[3] // 2
    angles = np.outer(np.arange(length), base ** (-np.arange(half) / half))
    cos, sin = np.cos(angles).astype(x.dtype), np.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


def _feed_forward(layer: Architecture, weights: Tensors, at: str, x: Array) -> tuple[Array, Array]:
    inputs = _linear(weights, at + UP, x)
    hidden = _activated(inputs[..., : layer.ffn], layer.activation)
    if layer.gated:
        hidden = hidden * inputs[..., layer.ffn :]
    return _linear(weights, at + DOWN, hidden), inputs


def _activated(x: Array, activation: str) -> Array:
    if activation == "relu":
        return np.asarray(np.maximum(x, 0))
    if activation == "gelu":
        from scipy.special import ndtr  # slow to load

        return np.asarray(x * ndtr(x))
    if activation == "gelu_tanh":
        return np.asarray(x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2)
    return np.asarray(x * linked(x, "sigmoid"))
