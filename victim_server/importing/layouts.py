"""The layouts that are known to be right: how each names its tensors, and what it computes.

A stem plus "weight" or "bias" names a tensor. Other models use the same names for other
computations, so config.json must name a known type, and no tensor may be left unexplained.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


class Key:
    """A setting's default, or its type if it has none, and its names in config.json.

    If several of the names are there, the last one counts: that is how aliases work.
    """

    def __init__(self, default: Any, *names: str) -> None:
        self.names = names
        self.default = None if isinstance(default, type) else default
        self.kind = default if isinstance(default, type) else type(default)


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
    keys: Mapping[str, Key]  # what may vary. Its class reads no other key of config.json
    transposed: bool = False
    harmless: tuple[str, ...] = ()  # buffers of the attention block
    # Within the model.
    embeddings: tuple[str, ...] = ()  # the modules that turn words into the first layer's input
    final_norm: tuple[str, str] | None = None  # the list of layers, and the norm beside it

    @property
    def layer_name(self) -> str:
        return self.name if self.model_types else "nn.TransformerEncoder"

    def is_embedding(self, name: str) -> bool:
        return any(f".{stem}" in f".{name}" for stem in self.embeddings)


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
        keys={
            "heads": Key(int, "n_heads", "n_head", "num_attention_heads"),
            "norm": Key("layer"),
            "norm_position": Key("post"),
            "activation": Key("relu"),
            "norm_eps": Key(1e-5),
            "residual": Key(True),
            "causal": Key(False),
            "add_zero_attn": Key(False),
        },
        final_norm=("layers.", "norm."),
    ),
    Family(
        "BERT",
        ("bert", "roberta", "xlm-roberta", "camembert", "electra", "data2vec-text", "layoutlm"),
        ("self.query.", "self.key.", "self.value.", "output.dense."),
        "attention.",
        ("attention.output.LayerNorm.", "output.LayerNorm."),
        ("intermediate.dense.",),
        "output.dense.",
        fixed={"norm": "layer", "norm_position": "post", "residual": True},
        keys={
            "dim": Key(int, "hidden_size"),
            "heads": Key(12, "num_attention_heads"),
            "ffn": Key(int, "intermediate_size"),
            "activation": Key("gelu", "hidden_act"),
            "norm_eps": Key(1e-12, "layer_norm_eps"),
            "causal": Key(False, "is_decoder"),
            "is_causal": Key(bool, "is_causal"),
            "layers": Key(12, "num_hidden_layers"),
        },
        embeddings=("embeddings.", "embeddings_project."),
    ),
    Family(
        "DistilBERT",
        ("distilbert",),
        ("q_lin.", "k_lin.", "v_lin.", "out_lin."),
        "attention.",
        ("sa_layer_norm.", "output_layer_norm."),
        ("ffn.lin1.",),
        "ffn.lin2.",
        fixed={"norm": "layer", "norm_position": "post", "residual": True, "norm_eps": 1e-12},
        keys={
            "dim": Key(int, "dim", "hidden_size"),
            "heads": Key(12, "n_heads", "num_attention_heads"),
            "ffn": Key(int, "hidden_dim"),
            "activation": Key("gelu", "activation"),
            "causal": Key(False),
            "is_causal": Key(bool, "is_causal"),
            "layers": Key(6, "n_layers", "num_hidden_layers"),
        },
        embeddings=("embeddings.",),
    ),
    Family(
        "GPT-2",
        ("gpt2",),
        ("c_attn.", "c_proj."),
        "attn.",
        ("ln_1.", "ln_2."),
        ("mlp.c_fc.",),
        "mlp.c_proj.",
        fixed={"norm": "layer", "norm_position": "pre", "residual": True},
        keys={
            "dim": Key(int, "n_embd", "hidden_size"),
            "heads": Key(12, "n_head", "num_attention_heads"),
            "ffn": Key(int, "n_inner"),
            "activation": Key("gelu_new", "activation_function"),
            "norm_eps": Key(1e-5, "layer_norm_epsilon"),
            "causal": Key(True),
            "is_causal": Key(bool, "is_causal"),
            "scale_attn_weights": Key(True, "scale_attn_weights"),
            "scale_attn_by_inverse_layer_idx": Key(False, "scale_attn_by_inverse_layer_idx"),
            "layers": Key(12, "n_layer", "num_hidden_layers"),
        },
        transposed=True,
        harmless=("bias", "masked_bias"),
        embeddings=("wte.", "wpe."),
        final_norm=("h.", "ln_f."),
    ),
    Family(
        "Llama",
        ("llama",),
        ("q_proj.", "k_proj.", "v_proj.", "o_proj."),
        "self_attn.",
        ("input_layernorm.", "post_attention_layernorm."),
        ("mlp.gate_proj.", "mlp.up_proj."),
        "mlp.down_proj.",
        fixed={"norm": "rms", "norm_position": "pre", "residual": True, "activation": "swiglu"},
        keys={
            "dim": Key(int, "hidden_size"),
            "heads": Key(32, "num_attention_heads"),
            "head_dim": Key(int, "head_dim"),
            "kv_heads": Key(int, "num_key_value_heads"),
            "ffn": Key(int, "intermediate_size"),
            "activation": Key("silu", "hidden_act"),
            "norm_eps": Key(1e-6, "rms_norm_eps"),
            "rotary": Key(10000.0, "rope_theta"),
            "causal": Key(True),
            "is_causal": Key(bool, "is_causal"),
            "attention_bias": Key(False, "attention_bias"),
            "mlp_bias": Key(False, "mlp_bias"),
            "layers": Key(32, "num_hidden_layers"),
        },
        harmless=("rotary_emb.inv_freq",),
        embeddings=("embed_tokens.",),
        final_norm=("layers.", "norm."),
    ),
)

# Where a model type departs from its family.
OWN_KEYS = {
    "electra": {"heads": Key(4, "num_attention_heads")},
    "layoutlm": {"causal": Key(False), "is_causal": Key(bool)},
}

# From their names to ours.
ACTIVATIONS = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",  # it rounds a constant to ten digits
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}
