"""What the weights do not tell: config.json, read as a family's `transformers` class reads it."""

import re
from collections.abc import Mapping
from typing import Any

from attention_core.errors import InputError, excerpt
from victim_server.importing.layouts import ACTIVATIONS, FAMILIES, OWN_KEYS, Family, Key
from victim_server.importing.messages import AUDIT_INSTEAD

_BY_TYPE = {kind: family for family in FAMILIES for kind in family.model_types}
# These act on every family.
_REFUSED = {
    "quantization_config": "it is quantised",
    "per_layer_config": "its layers have settings of their own",
    "configuration_files": "its settings are in other files",
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a name"}


def check_config(config: Mapping[str, Any]) -> None:
    """This needs no weights, so it comes before any are downloaded."""
    kind = config.get("model_type")
    # The known classes ignore this key, but a model with code of its own may not.
    positions = config.get("position_embedding_type") if _own_code(config) else None
    if kind == "roformer" or positions not in (None, "absolute"):
        cause = "config.json says that its scores depend on the tokens' positions"
    elif kind is not None and str(kind) not in _BY_TYPE:
        cause = f"its model_type is {excerpt(kind)}, and only {', '.join(_BY_TYPE)} are known"
    elif key := next((key for key in _REFUSED if config.get(key)), None):
        cause = f"{_REFUSED[key]} ({key} in config.json)"
    else:
        if kind:
            Settings(config, _BY_TYPE[kind])
        return
    raise InputError(f"this model cannot be imported: {cause}. {AUDIT_INSTEAD}")


class Settings:
    """`stated` is certain, and `usual` has to be assumed. Both are keyed like `Family.keys`."""

    def __init__(self, config: Mapping[str, Any], family: Family) -> None:
        kind = config.get("model_type")
        if kind and kind not in family.model_types:
            if family.model_types:
                raise InputError(f"config.json says {kind}, but this block is {family.name}'s")
            config, kind = {}, None  # a PyTorch block that was added to the model
        self._family, keys = family, {**family.keys, **OWN_KEYS.get(kind or "", {})}
        if "rotary" in keys:
            config = _with_rope_theta(config)
        self.stated = _found(config, keys)
        self.usual = {
            name: key.default
            for name, key in keys.items()
            if key.default is not None and name not in self.stated
        }
        usual_heads = self.usual.pop("heads", None)
        self._default_heads = usual_heads if kind else None
        if kind:  # the class is known, so its defaults are facts
            self.stated, self.usual = {"rotary": None} | self.usual | self.stated, {}
        if family.model_types and _own_code(config):
            self.usual["model_type"] = kind or family.model_types[0]
        if keys.get("is_causal", Key(bool)).names and "is_causal" in config:
            self._follow_is_causal(config)

    def _follow_is_causal(self, config: Mapping[str, Any]) -> None:
        """It can take a decoder's mask away. Only `sdpa`, the default, lets it add one."""
        decoder, flag = (self.usual | self.stated)["causal"], config["is_causal"]
        by_mask, by_flag = bool(decoder and flag), decoder if flag is None else flag
        way = config.get("attn_implementation")
        if by_mask != by_flag and way is None:
            self.usual["attn_implementation"] = "sdpa"
        elif by_mask != by_flag and way not in ("sdpa", "eager"):
            raise InputError(f"what is_causal does with {excerpt(way)} attention is not known")
        self.stated["causal"] = by_mask if way == "eager" else by_flag
        self.usual.pop("causal", None)

    def head_count(self, given: int | None, width: int) -> int:
        stated = self.stated.get("heads")
        heads = next((n for n in (given, stated, self._default_heads) if n is not None), None)
        if heads is None:
            raise InputError("the weights do not tell the number of heads: give --heads")
        if stated not in (None, heads):
            raise InputError(f"--heads is {given}, but config.json says {stated}")
        if heads < 1 or width % heads:
            raise InputError(f"the number of heads ({heads}) must divide the dimension ({width})")
        return int(heads)

    def check_sizes(self, sizes: Mapping[str, int]) -> None:
        """Refuse what `transformers` would not load, such as a block that has lost some heads."""
        stated = self.stated
        if "heads" in stated or self._default_heads:
            heads = sizes["heads"]
            stated = {"head_dim": sizes["dim"] // heads, "kv_heads": heads} | stated
        for name, size in sizes.items():
            if stated.get(name, size) != size:
                raise InputError(
                    f"by config.json its {name} is {stated[name]}, but by its tensors {size}"
                )

    def check_depth(self, layers: int) -> None:
        """`transformers` would drop the further layers, or make up the missing ones."""
        if (stated := self.stated.get("layers", layers)) != layers:
            raise InputError(f"by config.json it has {stated} layers, but by its tensors {layers}")

    def score_scale(self, prefix: str, head_dim: int) -> float:
        """1 / sqrt(k), unless one of GPT-2's two options changes it."""
        scale = head_dim**-0.5 if self.stated.get("scale_attn_weights", True) else 1.0
        if self.stated.get("scale_attn_by_inverse_layer_idx"):
            depth = re.search(r"\bh\.([0-9]{1,6})\.", prefix)
            if not depth:
                raise InputError("its scores depend on the layer's number, which its name lacks")
            scale /= int(depth[1]) + 1
        return float(scale)

    def of_architecture(self, names: tuple[str, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The stated and the usual ones among these keys, in an architecture's words."""
        stated, usual = ({k: d[k] for k in d if k in names} for d in (self.stated, self.usual))
        fixed = {k: value for k, value in self._family.fixed.items() if k in names}
        known = ACTIVATIONS
        if fixed.get("activation") == "swiglu":
            known = {theirs: "swiglu" for theirs, ours in known.items() if ours == "silu"}
        for part in (stated, usual):
            if (name := part.get("activation")) is not None:
                if name not in known:
                    raise InputError(
                        f"its activation is {excerpt(name)}, and only {', '.join(known)} are known"
                    )
                part["activation"] = known[name]
        return stated | fixed, usual


def _own_code(config: Mapping[str, Any]) -> bool:
    """Whether the model may be run by another class than the one in `transformers`."""
    return not config.get("model_type") or bool(config.get("auto_map"))


def _found(config: Mapping[str, Any], keys: Mapping[str, Key]) -> dict[str, Any]:
    found = {}
    for setting, key in keys.items():
        for name in (name for name in key.names if name in config):
            value = config[name]
            if type(value) is key.kind or (key.kind, type(value)) == (float, int):
                found[setting] = value
            elif value is not None or key.default is not None:
                raise InputError(
                    f"{name} in config.json must be {_KINDS[key.kind]}, not {excerpt(value)}"
                )
    return found


def _with_rope_theta(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Newer configs keep it in a table, which counts for more than the plain key."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    flat = isinstance(rope, dict) and not any(isinstance(x, dict) for x in rope.values())
    if not flat or rope.get("rope_type", rope.get("type", "default")) != "default":
        raise InputError("this model cannot be imported: its rotary positions are rescaled")
    return {**config, "rope_theta": rope["rope_theta"]} if "rope_theta" in rope else config
