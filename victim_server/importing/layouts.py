"""The layouts that are known to be right: how each names its tensors, and what it computes.

A stem plus "weight" or "bias" names a tensor. Other models use the same names for other
computations, so config.json must name a known type, and no tensor may be left unexplained.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from attention_core.errors import InputError, excerpt


@dataclass(frozen=True)
class Family:
    name: str
    model_types: tuple[str, ...]
    # Within the attention block: queries, keys and values, which may be fused, and the output.
    attention: tuple[str, ...]
    # Within the layer.
    block: str
    norms: tuple[str, str]
    up: tuple[str, ...]
    down: str
    fixed: Mapping[str, Any]  # keys of the architecture that the family settles
    usual: Mapping[str, Any] = field(default_factory=dict)  # and those assumed without a config
    transposed: bool = False
    harmless: tuple[str, ...] = ()  # buffers of the attention block


FAMILIES = (
    Family(
        "nn.MultiheadAttention",
        (),
        ("in_proj_", "out_proj."),
        "self_attn.",
        ("norm1.", "norm2."),
        ("linear1.",),
        "linear2.",
        fixed={},
        usual={"norm": "layer", "norm_position": "post", "activation": "relu", "norm_eps": 1e-5},
    ),
    Family(
        "BERT",
        ("bert", "roberta", "xlm-roberta", "camembert", "electra", "data2vec-text", "layoutlm"),
        ("self.query.", "self.key.", "self.value.", "output.dense."),
        "attention.",
        ("attention.output.LayerNorm.", "output.LayerNorm."),
        ("intermediate.dense.",),
        "output.dense.",
        fixed={"norm": "layer", "norm_position": "post"},
        usual={"activation": "gelu", "norm_eps": 1e-12},
    ),
    Family(
        "DistilBERT",
        ("distilbert",),
        ("q_lin.", "k_lin.", "v_lin.", "out_lin."),
        "attention.",
        ("sa_layer_norm.", "output_layer_norm."),
        ("ffn.lin1.",),
        "ffn.lin2.",
        fixed={"norm": "layer", "norm_position": "post", "norm_eps": 1e-12},
        usual={"activation": "gelu"},
    ),
    Family(
        "GPT-2",
        ("gpt2",),
        ("c_attn.", "c_proj."),
        "attn.",
        ("ln_1.", "ln_2."),
        ("mlp.c_fc.",),
        "mlp.c_proj.",
        fixed={"norm": "layer", "norm_position": "pre", "causal": True},
        usual={"activation": "gelu_tanh", "norm_eps": 1e-5},
        transposed=True,
        harmless=("bias", "masked_bias"),
    ),
    Family(
        "Llama",
        ("llama",),
        ("q_proj.", "k_proj.", "v_proj.", "o_proj."),
        "self_attn.",
        ("input_layernorm.", "post_attention_layernorm."),
        ("mlp.gate_proj.", "mlp.up_proj."),
        "mlp.down_proj.",
        fixed={"norm": "rms", "norm_position": "pre", "causal": True, "activation": "swiglu"},
        usual={"rotary": 10000.0, "norm_eps": 1e-6},
        harmless=("rotary_emb.inv_freq",),
    ),
)

_CONFIG_KEYS = {
    "activation": ("hidden_act", "activation", "activation_function"),
    "norm_eps": ("layer_norm_eps", "layer_norm_epsilon", "rms_norm_eps"),
    "rotary": ("rope_theta",),
    "causal": ("is_decoder",),
}
_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "swish": "silu"}


def check_config(config: Mapping[str, Any]) -> None:
    """This needs no weights, so it comes before any are downloaded."""
    kind, known = config.get("model_type"), [t for f in FAMILIES for t in f.model_types]
    positions = config.get("position_embedding_type") or "absolute"
    if positions != "absolute" or kind == "roformer":
        cause = "config.json says that its scores depend on the tokens' positions"
    elif kind is not None and kind not in known:
        cause = f"its model_type is {excerpt(kind)}, and only {', '.join(known)} are known"
    elif (rope := _rope(config)).get("rope_type", rope.get("type", "default")) != "default":
        cause = "its rotary positions are rescaled"
    else:
        return
    raise InputError(f"this model cannot be imported: {cause}")


def stated_by(config: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """The keys of the architecture that the family or its config.json settle."""
    settings, stated = {**config, **_rope(config)}, {}
    for key, names in _CONFIG_KEYS.items():
        for name in names:
            if settings.get(name) is not None and family.model_types:
                stated[key] = settings[name]
    if "activation" in stated:
        stated["activation"] = _ACTIVATIONS.get(str(stated["activation"]), stated["activation"])
    if family.fixed.get("activation") == "swiglu" and stated.get("activation", "silu") != "silu":
        raise InputError(f"its gates use {excerpt(stated['activation'])}, and only silu is known")
    return stated | dict(family.fixed)


def _rope(config: Mapping[str, Any]) -> Mapping[str, Any]:
    found = config.get("rope_scaling") or config.get("rope_parameters")
    return found if isinstance(found, dict) else {}
