"""Finding an attention block among a checkpoint's tensors, and what lies around it."""

import re
from dataclasses import dataclass

from attention_core.errors import InputError, excerpt
from victim_server.importing.altered import refuse_altered, unwrapped
from victim_server.importing.checkpoint import Checkpoint
from victim_server.importing.layouts import FAMILIES, Family
from victim_server.importing.messages import AUDIT_INSTEAD, listed
from victim_server.importing.settings import Settings

_CROSS = "crossattention."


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

    def drop_unused_biases(self, checkpoint: Checkpoint, settings: Settings) -> list[str]:
        """Forget the biases that config.json switches off, as `transformers` does, with a note."""
        family, outer = self.family, self.layer_prefix
        switches = {"attention_bias": [self.prefix + stem for stem in family.attention]}
        if outer is not None:
            switches["mlp_bias"] = [outer + stem for stem in (*family.up, family.down)]
        notes = []
        for key, stems in switches.items():
            biases = checkpoint.names & {stem + "bias" for stem in stems}
            if biases and settings.stated.get(key) is False:
                checkpoint.names -= biases
                notes.append(f"Left out: {listed(sorted(biases))}, since {key} is off")
        return notes

    def check_explained(self, checkpoint: Checkpoint, used: set[str], *, whole: bool) -> None:
        """Refuse a tensor that lies in the block, or the layer, and has no known part in it."""
        scope = (self.layer_prefix if whole else self.prefix) or ""
        strange = {name for name in checkpoint.names if name.startswith(scope)}
        strange -= self.known(checkpoint) | used
        refuse_altered(sorted(strange))
        if not scope:  # nothing sets the block apart, so only read-outs may stand beside it
            strange -= self._readouts(checkpoint, whole)
        if any(name.startswith(scope + _CROSS) for name in strange):
            raise InputError(
                "this layer has cross-attention to another input: use --part attention"
            )
        if strange:
            raise InputError(
                f"this block cannot be imported: {self.family.name} has no tensor like "
                f"{listed(sorted(strange))}, so it computes something else. {AUDIT_INSTEAD}"
            )

    def _readouts(self, checkpoint: Checkpoint, whole: bool) -> set[str]:
        """Linear layers on the output and, beside a block alone, bare vectors and matrices."""
        family, found = self.family, set[str]()
        dim = checkpoint.shape(self.prefix + family.attention[-1] + "weight")[:1]
        stems = (
            (family.block, *family.norms, *family.up, family.down) if whole else family.attention
        )
        modules = tuple("".join(stem.partition(".")[:2]) for stem in stems)
        for name in checkpoint.names:
            if name.startswith(modules):
                continue
            shape = checkpoint.shape(name)
            if name.endswith(".weight") and shape[1:] == dim:
                found |= checkpoint.under(name.removesuffix("weight"))
            elif not whole and "." not in name and (shape[-1:] == dim or shape == (*dim, 1)):
                found.add(name)
        return found

    def left_out(self, checkpoint: Checkpoint, used: set[str], *, whole: bool) -> list[str]:
        """Write notes on the tensors that are not `used`."""
        known = self.known(checkpoint)
        others = sorted(checkpoint.names - known - used)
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
        elif others and not self.prefix:
            notes.append(f"Left out: {listed(others)}")
        return notes


# Blocks that have these tensors compute something else than our model does.
_UNSUPPORTED = {
    "bias_k": "add_bias_kv adds a key and a value of its own to every sequence",
    "q_proj_weight": "kdim or vdim differs from embed_dim, so this is not self-attention",
    "self.distance_embedding.weight": "its scores depend on the tokens' positions",
    "self.rotary_embeddings.inv_freq": "its scores depend on the tokens' positions",
    "q_attn.weight": "it is cross-attention",
}


def all_blocks(checkpoint: Checkpoint) -> list[Place]:
    blocks = {
        found[1]: layout
        for name in sorted(map(unwrapped, checkpoint.names), key=lambda name: (len(name), name))
        for layout in FAMILIES
        # An altered weight marks a block too, so that its refusal can name the cause.
        if (found := re.match(rf"(|.*\.){re.escape(layout.attention[0])}q?weight", name))
    }
    if not blocks:
        for name in checkpoint.names:
            if name.endswith("q_proj_weight"):
                check_supported(checkpoint, name.removesuffix("q_proj_weight"))
        known = ", ".join(layout.name for layout in FAMILIES)
        raise InputError(
            f"no attention block in a known layout ({known}); "
            f"its tensors are {listed(sorted(checkpoint.names))}. {AUDIT_INSTEAD}"
        )
    return [Place(*block) for block in blocks.items()]


def find_block(checkpoint: Checkpoint, layer: str | None) -> Place:
    blocks = {place.prefix: place.family for place in all_blocks(checkpoint)}
    wanted = (layer or "").strip().strip(".")
    matches = [prefix for prefix in blocks if prefix.rstrip(".") == wanted] or [
        prefix
        for prefix, layout in blocks.items()
        if not wanted or f".{wanted}." in f".{prefix}{layout.attention[0]}"
    ]
    matches = [prefix for prefix in matches if not prefix.endswith(_CROSS)] or matches
    if not matches and list(blocks) == [""]:
        raise InputError("this file holds one block, with no prefix: drop --layer")
    if not matches:
        raise InputError(f"--layer {excerpt(layer, 100)} matches none of {listed(list(blocks))}")
    if len(matches) > 1:
        raise InputError(
            f"choose one of {len(matches)} blocks with --layer: {listed(matches)}. "
            "--part model takes all the layers"
        )
    check_supported(checkpoint, matches[0])
    return Place(matches[0], blocks[matches[0]])


def check_supported(checkpoint: Checkpoint, prefix: str) -> None:
    if prefix.endswith(_CROSS):
        raise InputError("this block cannot be imported: it is cross-attention")
    for name, cause in _UNSUPPORTED.items():
        if prefix + name in checkpoint.names:
            raise InputError(f"this block cannot be imported: {cause}")
    refuse_altered(sorted(name for name in checkpoint.names if name.startswith(prefix)))
