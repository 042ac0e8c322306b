"""Finding an attention block among a checkpoint's tensors, and what lies around it."""

import re
from dataclasses import dataclass

from attention_core.errors import InputError, excerpt
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layouts import FAMILIES, Family


@dataclass(frozen=True)
class Place:
    """Where a block is in a checkpoint."""

    prefix: str
    family: Family

    def __str__(self) -> str:
        return f"the {self.family.name} block {self.prefix.rstrip('.')}".strip()

    @property
    def layer_prefix(self) -> str | None:
        inside = f".{self.prefix}".endswith(f".{self.family.block}")
        return self.prefix.removesuffix(self.family.block) if inside else None

    def known(self, checkpoint: Checkpoint) -> set[str]:
        """The tensors that its family explains, in the block and in the layer around it."""
        family, outer = self.family, self.layer_prefix
        stems = [self.prefix + stem for stem in family.attention]
        inner = (norm for norm in family.norms if norm.startswith(family.block))
        stems += [self.prefix + norm.removeprefix(family.block) for norm in inner]
        if outer is not None:
            stems += [outer + stem for stem in (*family.norms, *family.up, family.down)]
        names = {name for stem in stems for name in checkpoint.under(stem)}
        return names | {self.prefix + name for name in family.harmless}

    def left_out(
        self, checkpoint: Checkpoint, used: set[str], dim: int, *, whole: bool
    ) -> list[str]:
        """Write notes on the tensors that are not `used`. An unexplained one stops the import."""
        known, prefix = self.known(checkpoint), self.layer_prefix if whole else self.prefix
        others = sorted(checkpoint.names - known - used)
        if prefix:
            strange = [name for name in others if name.startswith(prefix)]
        elif whole:  # without a prefix, only a head may stand beside the layer
            heads = (n for n in others if checkpoint.shape(n)[1:] == (dim,))
            stems = (name.removesuffix("weight") for name in heads if name.endswith(".weight"))
            strange = sorted(set(others).difference(*map(checkpoint.under, stems)))
        else:
            parts = tuple(stem.partition(".")[0] + "." for stem in self.family.attention)
            strange = [name for name in others if name.startswith(parts)]
        if strange:
            raise InputError(
                f"this block cannot be imported: {self.family.name} has no tensor like "
                f"{listed(strange)}, so it computes something else"
            )
        rest = sorted(
            (known & checkpoint.names) - used - {self.prefix + n for n in self.family.harmless}
        )
        notes = []
        if rest:
            notes.append(
                f"Left out: the layer's residual connections, and {listed(rest)}. So these outputs "
                "are not the layer's; --part layer imports it whole"
            )
        if whole and others:
            notes.append(f"Left out: {listed(others)}. A head needs --architecture, with outputs")
        return notes


# Blocks that have these tensors compute something else than our model does.
_UNSUPPORTED = {
    "bias_k": "add_bias_kv adds a key and a value of its own to every sequence",
    "q_proj_weight": "kdim or vdim differs from embed_dim, so this is not self-attention",
    "self.distance_embedding.weight": "its scores depend on the tokens' positions",
    "self.rotary_embeddings.inv_freq": "its scores depend on the tokens' positions",
    "q_attn.weight": "it is cross-attention",
}
_HEAD_COUNTS = ("num_attention_heads", "n_head", "n_heads")


def find_block(checkpoint: Checkpoint, layer: str | None) -> Place:
    blocks = {
        name.removesuffix(layout.attention[0] + "weight"): layout
        for name in sorted(checkpoint.names, key=lambda name: (len(name), name))
        for layout in FAMILIES
        if f".{name}".endswith(f".{layout.attention[0]}weight")
    }
    if not blocks:
        for name in checkpoint.names:
            if name.endswith("q_proj_weight"):
                _check_supported(checkpoint, name.removesuffix("q_proj_weight"))
        known = ", ".join(layout.name for layout in FAMILIES)
        raise InputError(
            f"no attention block in a known layout ({known}); "
            f"its tensors are {listed(sorted(checkpoint.names))}"
        )
    wanted = (layer or "").strip().strip(".")
    matches = [prefix for prefix in blocks if prefix.rstrip(".") == wanted] or [
        prefix
        for prefix, layout in blocks.items()
        if not wanted or f".{wanted}." in f".{prefix}{layout.attention[0]}"
    ]
    if not matches and list(blocks) == [""]:
        raise InputError("this file holds one block, with no prefix: drop --layer")
    if not matches:
        raise InputError(f"--layer {excerpt(layer, 100)} matches none of {listed(list(blocks))}")
    if len(matches) > 1:
        raise InputError(f"choose one of {len(matches)} blocks with --layer: {listed(matches)}")
    _check_supported(checkpoint, matches[0])
    return Place(matches[0], blocks[matches[0]])


def _check_supported(checkpoint: Checkpoint, prefix: str) -> None:
    for name, cause in _UNSUPPORTED.items():
        if prefix + name in checkpoint.names:
            raise InputError(f"this block cannot be imported: {cause}")


def head_count(checkpoint: Checkpoint, given: int | None, dim: int) -> int:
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


def score_scale(checkpoint: Checkpoint, prefix: str, head_size: int) -> float:
    """1 / sqrt(k), unless one of GPT-2's two options changes it."""
    scale = head_size**-0.5 if checkpoint.config.get("scale_attn_weights", True) else 1.0
    depth = re.search(r"\bh\.([0-9]{1,6})\.", prefix)
    if checkpoint.config.get("scale_attn_by_inverse_layer_idx") and depth:
        scale /= int(depth[1]) + 1
    return float(scale)


def listed(names: list[str], shown: int = 4) -> str:
    text = ", ".join(excerpt(name.rstrip("."), 100) for name in names[:shown]) or "none"
    return text + (f" and {len(names) - shown} more" if len(names) > shown else "")
