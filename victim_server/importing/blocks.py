"""The tensor layouts of attention blocks, each read into one form."""

import re
from dataclasses import dataclass

import numpy as np

from attention_core.errors import InputError, excerpt
from attention_core.numbers import Floats
from victim_server.importing.checkpoint import Checkpoint


@dataclass(frozen=True)
class Block:
    """Query, key, value and output projections in that order, each as `weight @ x + bias`."""

    weights: Floats  # (4, d, d)
    biases: Floats  # (4, d)
    heads: int
    score_scale: float
    description: str

    @property
    def dim(self) -> int:
        return int(self.biases.shape[1])


@dataclass(frozen=True)
class _TensorNames:
    name: str
    stems: tuple[str, ...]  # a stem plus "weight" or "bias" names a tensor; q, k, v may be fused
    transposed: bool = False


_LAYOUTS = (
    _TensorNames("nn.MultiheadAttention", ("in_proj_", "out_proj.")),
    _TensorNames("BERT", ("self.query.", "self.key.", "self.value.", "output.dense.")),
    _TensorNames("DistilBERT", ("q_lin.", "k_lin.", "v_lin.", "out_lin.")),
    _TensorNames("GPT-2", ("c_attn.", "c_proj."), transposed=True),
)
# Blocks that have these tensors compute something else than our model does.
_UNSUPPORTED = {
    "bias_k": "add_bias_kv adds a key and a value of its own to every sequence",
    "q_proj_weight": "kdim or vdim differs from embed_dim, so this is not self-attention",
    "self.distance_embedding.weight": "its scores depend on the tokens' positions",
    "self.rotary_embeddings.inv_freq": "its scores depend on the tokens' positions",
    "q_attn.weight": "it is cross-attention",
}
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads")


def read_block(checkpoint: Checkpoint, layer: str | None, heads: int | None) -> Block:
    prefix, layout = _choose(checkpoint, layer)
    _check_supported(checkpoint, prefix)
    stems = [prefix + stem for stem in layout.stems]
    dim = max((*checkpoint.shape(stems[-1] + "weight")[:1], 1))
    sizes = [3 * dim, dim] if len(stems) == 2 else [dim] * 4
    weights = [
        checkpoint.tensor(stem + "weight", dim, size).T
        if layout.transposed
        else checkpoint.tensor(stem + "weight", size, dim)
        for stem, size in zip(stems, sizes, strict=True)
    ]
    biases = [checkpoint.bias(stem + "bias", size) for stem, size in zip(stems, sizes, strict=True)]
    heads = _head_count(checkpoint, heads, dim)
    return Block(
        np.concatenate(weights).reshape(4, dim, dim),
        np.concatenate(biases).reshape(4, dim),
        heads,
        _score_scale(checkpoint, prefix, dim // heads),
        f"the {layout.name} block {prefix.rstrip('.')}".strip(),
    )


def _choose(checkpoint: Checkpoint, layer: str | None) -> tuple[str, _TensorNames]:
    blocks = {
        name.removesuffix(layout.stems[0] + "weight"): layout
        for name in sorted(checkpoint.names, key=lambda name: (len(name), name))
        for layout in _LAYOUTS
        if f".{name}".endswith(f".{layout.stems[0]}weight")
    }
    if not blocks:
        for name in checkpoint.names:
            if name.endswith("q_proj_weight"):
                _check_supported(checkpoint, name.removesuffix("q_proj_weight"))
        known = ", ".join(layout.name for layout in _LAYOUTS)
        raise InputError(
            f"no attention block in a known layout ({known}); "
            f"its tensors are {_listed(sorted(checkpoint.names))}"
        )
    wanted = (layer or "").strip().strip(".")
    matches = [prefix for prefix in blocks if prefix.rstrip(".") == wanted] or [
        prefix
        for prefix, layout in blocks.items()
        if not wanted or f".{wanted}." in f".{prefix}{layout.stems[0]}"
    ]
    if not matches and list(blocks) == [""]:
        raise InputError("this file holds one block, with no prefix: drop --layer")
    if not matches:
        raise InputError(f"--layer {excerpt(layer, 100)} matches none of {_listed(list(blocks))}")
    if len(matches) > 1:
        raise InputError(f"choose one of {len(matches)} blocks with --layer: {_listed(matches)}")
    return matches[0], blocks[matches[0]]


def _check_supported(checkpoint: Checkpoint, prefix: str) -> None:
    causes = [cause for name, cause in _UNSUPPORTED.items() if prefix + name in checkpoint.names]
    positions = checkpoint.config.get("position_embedding_type") or "absolute"
    if positions != "absolute" or checkpoint.config.get("model_type") == "roformer":
        causes.append("config.json says that its scores depend on the tokens' positions")
    if causes:
        raise InputError(f"this block cannot be imported: {causes[0]}")


def _head_count(checkpoint: Checkpoint, given: int | None, dim: int) -> int:
    counts = (checkpoint.config.get(name) for name in _HEAD_COUNTS)
    stated = next((count for count in counts if type(count) is int), None)
    heads = stated if given is None else given
    if heads is None:
        raise InputError("the weights do not tell the number of heads: give --heads")
    if stated not in (None, heads):
        raise InputError(f"--heads is {given}, but config.json says {stated}")
    if heads < 1 or dim % heads:
        raise InputError(f"the number of heads ({heads}) must divide the dimension ({dim})")
    return heads


def _score_scale(checkpoint: Checkpoint, prefix: str, head_size: int) -> float:
    """1 / sqrt(k), unless one of GPT-2's two options changes it."""
    scale = head_size**-0.5 if checkpoint.config.get("scale_attn_weights", True) else 1.0
    depth = re.search(r"\bh\.([0-9]{1,6})\.", prefix)
    if checkpoint.config.get("scale_attn_by_inverse_layer_idx") and depth:
        scale /= int(depth[1]) + 1
    return float(scale)


def _listed(names: list[str], shown: int = 4) -> str:
    text = ", ".join(excerpt(name.rstrip("."), 100) for name in names[:shown]) or "none"
    return text + (f" and {len(names) - shown} more" if len(names) > shown else "")
