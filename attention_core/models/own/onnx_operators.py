"""ONNX's operators in PyTorch. A node's inputs come by position, and its attributes by name.

Some attributes became inputs in later opsets, and one signature takes both. Rare options are left
out, so a rebuilt graph must be compared with onnxruntime before it is trusted.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

# By ONNX's codes for types. A module computes in float32, whatever its owner's did.
FLOATS = (1, 10, 11, 16)
TYPES = {9: torch.bool, 6: torch.long, 7: torch.long} | dict.fromkeys(FLOATS, torch.float32)


def _list(values: Any) -> list[Any]:
    return values.flatten().tolist() if isinstance(values, Tensor) else list(values or ())


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduced(x: Tensor, axes: Any = None, keepdims: int = 1, **options: int) -> Tensor:
        if options.get("noop_with_empty_axes") and not _list(axes):
            return x
        return function(x, dim=_list(axes) or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduced


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([n if n or allowzero else x.shape[i] for i, n in enumerate(_list(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    axes = _list(axes)
    return reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(axes)) for axis in axes), x)


def _gather(x: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    axis, flat = axis % x.ndim, indices.flatten()
    taken = x.index_select(axis, flat + x.shape[axis] * (flat < 0))
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    axes, steps = _list(axes) or range(x.ndim), _list(steps) or [1] * x.ndim
    for start, end, axis, step in zip(_list(starts), _list(ends), axes, steps, strict=False):
        kept = range(x.shape[axis])[start:end:step]  # PyTorch's slices cannot go backwards
        x = x.index_select(axis, torch.tensor(kept, dtype=torch.long, device=x.device))
    return x


def _split(x: Tensor, split: Any = None, axis: int = 0, num_outputs: int = 1) -> Any:
    return x.split(_list(split), axis) if _list(split) else x.chunk(num_outputs, axis)


def _gemm(a: Tensor, b: Tensor, c: Tensor | None = None, **options: float) -> Tensor:
    y = (a.T if options.get("transA") else a) @ (b.T if options.get("transB") else b)
    y = y if options.get("alpha", 1) == 1 else options["alpha"] * y
    return y if c is None else y.add(c, alpha=options.get("beta", 1))


def _pad(x: Tensor, pads: Any, value: Any = None, *, mode: str = "constant") -> Tensor:
    """ONNX lists all beginnings and then all ends. PyTorch lists pairs, from the last axis."""
    pads = _list(pads)
    pairs = [n for axis in reversed(range(len(pads) // 2)) for n in pads[axis :: len(pads) // 2]]
    if not any(pairs):
        return x
    if mode == "constant":
        return F.pad(x, pairs, value=0.0 if value is None else float(value))
    return F.pad(x, pairs[:-4], {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _padded(x: Tensor, kernel: Any, fill: float, options: dict[str, Any]) -> Tensor:
    """Pad the input of a convolution or a pooling."""
    if not (rule := options.get("auto_pad", "")).startswith("SAME"):
        return _pad(x, options.get("pads"), fill)
    ones = [1] * len(kernel)
    axes = x.shape[2:], kernel, options.get("strides", ones), options.get("dilations", ones)
    totals = [max(0, (k - 1) * d - (n - 1) % s) for n, k, s, d in zip(*axes, strict=True)]
    less, more = [n // 2 for n in totals], [n - n // 2 for n in totals]
    return _pad(x, less + more if rule == "SAME_UPPER" else more + less, fill)


def _conv(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    x = _padded(x, weight.shape[2:], 0, options)
    strides, dilations, groups = (options.get(n, 1) for n in ("strides", "dilations", "group"))
    return getattr(F, f"conv{x.ndim - 2}d")(x, weight, bias, strides, 0, dilations, groups)


def _max_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Any:
    x = _padded(x, kernel_shape, -math.inf, options)
    layout = kernel_shape, options.get("strides", 1), 0, options.get("dilations", 1)
    return getattr(F, f"max_pool{x.ndim - 2}d")(x, *layout, bool(ceil_mode))


def _average_pool(x: Tensor, kernel_shape: list[int], ceil_mode: int = 0, **options: Any) -> Any:
    def pooled(x: Tensor) -> Any:
        layout = kernel_shape, options.get("strides", 1), 0, bool(ceil_mode)
        return getattr(F, f"avg_pool{x.ndim - 2}d")(_padded(x, kernel_shape, 0, options), *layout)

    return pooled(x) if options.get("count_include_pad") else pooled(x) / pooled(torch.ones_like(x))


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    shape = x.shape[options.get("axis", -1) :]
    return F.layer_norm(x, shape, weight, bias, options.get("epsilon", 1e-5))


def _by_channel(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (x.movedim(1, -1) * weight + bias).movedim(-1, 1)


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(torch, name.lower())
        for name in (
            *("Abs", "Add", "Ceil", "Cos", "Erf", "Exp", "Floor", "Greater", "IsNaN", "Less"),
            *("Log", "MatMul", "Mul", "Neg", "Reciprocal", "Relu", "Sigmoid", "Sign", "Sin"),
            *("Sqrt", "Sub", "Tanh", "Where"),
        )
    },
    "And": torch.logical_and,
    "Or": torch.logical_or,
    "Not": torch.logical_not,
    "Equal": torch.eq,
    "GreaterOrEqual": torch.ge,
    "LessOrEqual": torch.le,
    "Div": lambda a, b: a.div(b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Mod": lambda a, b, fmod=0: a.fmod(b) if fmod else a % b,
    "Pow": lambda a, b: a.pow(b).to(a.dtype),
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Clip": lambda x, min=None, max=None: x.clamp(min, max),
    "Einsum": lambda *xs, equation: torch.einsum(equation, *xs),
    "Gemm": _gemm,
    # Activations
    "Elu": lambda x, alpha=1.0: F.elu(x, alpha),
    "Gelu": lambda x, approximate="none": F.gelu(x, approximate=approximate),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: (alpha * x + beta).clamp(0, 1),
    "HardSwish": F.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: F.leaky_relu(x, alpha),
    "PRelu": lambda x, slope: torch.where(x < 0, slope * x, x),
    "Softplus": F.softplus,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    # Norms. `onnx_graph` folds a batch norm's statistics into its weight and bias.
    "BatchNormalization": lambda x, weight, bias, **_: _by_channel(x, weight, bias),
    "InstanceNormalization": lambda x, w, b, epsilon=1e-5: F.group_norm(x, len(w), w, b, epsilon),
    "LayerNormalization": _layer_norm,
    # Convolutions and pooling
    "Conv": _conv,
    "MaxPool": _max_pool,
    "AveragePool": _average_pool,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), keepdim=True),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    # Shapes and types
    "Cast": lambda x, to, saturate=1: x.to(TYPES[to]),
    "CastLike": lambda x, like: x.to(like.dtype),
    "Concat": lambda *xs, axis: torch.cat(xs, axis),
    "ConstantOfShape": lambda shape, value=0.0: torch.full(_list(shape), value),
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(_list(shape)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Gather": _gather,
    "Identity": lambda x: x,
    "Pad": _pad,
    "Range": lambda start, end, step: torch.arange(start.item(), end.item(), step.item()),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.long),
    "Slice": _slice,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_list(axes)),
    "Tile": lambda x, repeats: x.repeat(_list(repeats)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(range(x.ndim))[::-1]),
    "Trilu": lambda x, k=0, upper=1: x.triu(int(k)) if upper else x.tril(int(k)),
    "Unsqueeze": _unsqueeze,
}
