"""config.json, key by key, against the forward pass of what `transformers` loads from a folder."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from attention_core import InputError, evaluate
from victim_server import import_model
from victim_server.importing import import_block
from victim_server.importing.layouts import ACTIVATIONS, FAMILIES

SAVED = Path(__file__).parent.parent / "fixtures/torch/layers"
TYPES = [kind for family in FAMILIES for kind in family.model_types]
PARTS = ("readout", "attention", "layer")
SIZES = {"vocab_size": 8, "max_position_embeddings": 16, "num_hidden_layers": 2}
SIZES |= {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 12, "hidden_dim": 12}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
# A layer, and in it the modules where the attention block starts and ends.
MODULES = {
    "distilbert": ("transformer.layer.1", "attention.q_lin", "attention.out_lin"),
    "gpt2": ("h.1", "attn.c_attn", "attn.c_proj"),
    "llama": ("layers.1", "self_attn.q_proj", "self_attn.o_proj"),
}
BERT = ("encoder.layer.1", "attention.self.query", "attention.output.dense")
OMITTED = object()


@pytest.fixture(scope="module")
def hf():
    import transformers  # takes seconds, which the quick tests are spared

    return transformers


def edit(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not OMITTED}
    (folder / "config.json").write_text(json.dumps(kept))
    return folder


def copied(name, folder, changes):
    return edit(shutil.copytree(SAVED / name, folder, dirs_exist_ok=True), changes)


def save(hf, folder, kind, seed=0, **settings):
    torch.manual_seed(seed)
    model = hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **SIZES | settings))
    for tensor in model.parameters():
        tensor.data += torch.randn_like(tensor) / model.config.hidden_size**0.5
    model.save_pretrained(folder)
    return folder


def assert_as_transformers(hf, folder):
    """The whole model runs, since that is where masks are made."""
    real, seen = hf.AutoModel.from_pretrained(folder, dtype=torch.float64), []
    kind = real.config.model_type
    layer, start, end = MODULES.get(kind, BERT)
    for name in (f"{layer}.{start}", f"{layer}.{end}", layer):
        real.get_submodule(name).register_forward_hook(lambda _, x, y: seen.append((x[0], y)))
    with torch.no_grad():
        words = torch.tensor([[2, 5, 3, 7, 4], [6, 2, 4, 3, 5]])
        states = real(input_ids=words, output_hidden_states=True)
    (X, _), (_, Y), whole = seen
    cases = {"attention": (X, Y), "layer": whole}
    cases["model"] = (states.hidden_states[0], states.last_hidden_state)
    if kind != "llama":
        cases["readout"] = (X, Y[:, -1, 0])
    slack = 1e-5 if kind == "llama" or real.config._attn_implementation == "eager" else 1e-9
    for part, (inputs, outputs) in cases.items():
        model = import_model(folder, layer=None if part == "model" else "1", part=part)
        ours = evaluate(model, inputs.numpy()).values
        np.testing.assert_allclose(ours, outputs, atol=slack, err_msg=part)


@pytest.mark.slow
@pytest.mark.parametrize("way", [OMITTED, "eager"], ids=["default", "eager"])
@pytest.mark.parametrize("kind", TYPES)
def test_is_causal_and_is_decoder(hf, kind, way, tmp_path):
    save(hf, tmp_path, kind)
    for decoder in (False, True):
        for causal in (OMITTED, None, False, True):
            changes = {"is_decoder": decoder, "is_causal": causal, "attn_implementation": way}
            assert_as_transformers(hf, edit(tmp_path, changes))


EVERY_FAMILYS_KEYS = {
    "hidden_act": "swish",
    "activation": "relu",
    "activation_function": "gelu",
    "layer_norm_eps": 0.1,
    "layer_norm_epsilon": 0.2,
    "rms_norm_eps": 0.3,
    "scale_attn_weights": False,
    "scale_attn_by_inverse_layer_idx": True,
    "reorder_and_upcast_attn": True,
    "rope_theta": 7.0,
    "partial_rotary_factor": 0.5,
    "position_embedding_type": "relative_key",
    "sliding_window": 2,
    "attention_bias": False,
    "mlp_bias": False,
    "n_head": 4,
    "n_heads": 1,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_each_type_reads_its_own_keys_and_no_others(hf, kind, tmp_path):
    changes = dict(EVERY_FAMILYS_KEYS)
    if kind != "llama":
        changes |= {"head_dim": 3, "num_key_value_heads": 1}
        changes["rope_scaling"] = {"rope_type": "linear", "factor": 2.0}
    assert_as_transformers(hf, edit(save(hf, tmp_path, kind), changes))


@pytest.mark.slow
@pytest.mark.parametrize("kind", TYPES)
def test_an_omitted_key_has_the_types_default(hf, kind, tmp_path):
    heads = hf.AutoConfig.for_model(kind).num_attention_heads
    save(hf, tmp_path, kind, hidden_size=2 * heads, num_attention_heads=heads)
    others = ["num_attention_heads", "num_key_value_heads", "head_dim", "rope_parameters"]
    omitted = dict.fromkeys([*EVERY_FAMILYS_KEYS, *others, "is_decoder"], OMITTED)
    assert_as_transformers(hf, edit(tmp_path, omitted))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "built", "changes"),
    [
        ("gpt2", {}, {"num_attention_heads": 4}),
        ("distilbert", {}, {"num_attention_heads": 4}),
        ("electra", {"embedding_size": 6}, {}),
        ("distilbert", {}, {"add_cross_attention": True}),
        ("llama", {}, {"rope_parameters": OMITTED, "rope_theta": 7}),
        ("llama", {}, {"rope_parameters": {"rope_type": "default"}, "rope_theta": 7.0}),
        ("llama", {}, {"rope_scaling": {"type": "default", "rope_theta": 7.0}}),
        ("llama", {"head_dim": 6, "num_key_value_heads": 1}, {"partial_rotary_factor": 0.5}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"attention_bias": False}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"mlp_bias": OMITTED}),
        ("llama", {}, {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_aliases_rotary_tables_and_bias_switches(hf, kind, built, changes, tmp_path):
    assert_as_transformers(hf, edit(save(hf, tmp_path, kind, **built), changes))


@pytest.mark.slow
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_name_of_an_activation(hf, name, tmp_path):
    assert_as_transformers(hf, save(hf, tmp_path, "bert", hidden_act=name))


@pytest.mark.slow
def test_the_weights_are_those_that_transformers_takes(hf, tmp_path):
    folder = copied("bert", tmp_path / "model", {})
    for seed, name in enumerate(["model.safetensors", "best.safetensors"]):
        before = import_model(folder, layer="1", part="layer").digest()
        newer = save(hf, tmp_path / "newer", "bert", seed=seed)
        for theirs, ours in (("model.safetensors", name), ("config.json", "config.json")):
            shutil.copy(newer / theirs, folder / ours)
        assert_as_transformers(hf, edit(folder, {"transformers_weights": name} if seed else {}))
        assert import_model(folder, layer="1", part="layer").digest() != before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_cross_attention_is_not_taken_for_self_attention(hf, kind, tmp_path):
    save(hf, tmp_path, kind, is_decoder=True, add_cross_attention=True)
    assert "cross" not in import_block(tmp_path, None, "1", None, "attention").summary
    for layer, part in [("1", "layer"), *(("1.crossattention", part) for part in PARTS)]:
        with pytest.raises(InputError, match="cross-attention"):
            import_model(tmp_path, layer=layer, part=part)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("bert", {"hidden_act": "quick_gelu"}, "activation is 'quick_gelu'"),
        ("bert", {"is_causal": "false"}, "is_causal in config.json must be true or false"),
        ("bert", {"layer_norm_eps": None}, "must be a number"),
        ("bert", {"model_type": ["bert"]}, "model_type is"),
        ("bert", {"model_type": "gpt2"}, "says gpt2, but this block is BERT's"),
        ("bert", {"intermediate_size": 5}, "ffn is 5, but by its tensors 12"),
        ("bert", {"quantization_config": {"bits": 8}}, "quantised"),
        ("bert", {"per_layer_config": {"1": {"hidden_act": "relu"}}}, "per_layer_config"),
        ("bert", {"configuration_files": ["config.4.json"]}, "configuration_files"),
        ("bert", {"transformers_weights": "../model.safetensors"}, "no safetensors file beside"),
        ("bert", {"auto_map": {"AutoModel": "a.B"}, "position_embedding_type": "alibi"}, "posit"),
        ("bert", {"is_causal": True, "attn_implementation": "flex_attention"}, "is not known"),
        ("llama", {"hidden_act": "gelu"}, "only silu, swish"),
        ("llama", {"head_dim": OMITTED}, "head_dim is 2, but by its tensors 6"),
        ("llama", {"num_key_value_heads": 4}, "kv_heads is 4"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rescaled"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(name, changes, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        import_model(copied(name, tmp_path, changes), layer="1", part="layer")


@pytest.mark.parametrize(
    ("name", "changes", "said"),
    [
        ("llama_bias", {"attention_bias": False}, "since attention_bias is off"),
        ("bert", {"is_causal": True}, "Assumed attn_implementation sdpa"),
        ("bert", {"auto_map": {"AutoModel": "a.B"}}, "Assumed model_type bert"),
        ("bert", {"model_type": OMITTED, "hidden_act": OMITTED}, "Assumed activation gelu"),
    ],
)
def test_what_a_config_leaves_open_or_unused_is_printed(name, changes, said, tmp_path):
    assert said in import_block(copied(name, tmp_path, changes), None, "1", None, "layer").summary


@pytest.mark.parametrize("part", PARTS)
def test_gpt2_without_its_config_prints_each_assumption(part, tmp_path):
    bare = shutil.copy(SAVED / "gpt2/model.safetensors", tmp_path)
    said = import_block(bare, 2, "1", None, part).summary
    assert "scale_attn_weights True, scale_attn_by_inverse_layer_idx False" in said
    assert ("causal True" in said) == (part != "readout")  # the last token sees all in any case
    assert ("activation gelu_tanh, norm_eps 1e-05" in said) == (part == "layer")
    assert "Assumed" not in import_block(SAVED / "gpt2", None, "1", None, part).summary
