"""`--part attention` and `--part layer`, against the outputs of the real modules."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from attention_core import InputError, evaluate
from victim_server import import_model
from victim_server.importing import import_block

SAVED = Path(__file__).parent.parent / "fixtures/torch/layers"
X = torch.randn(2, 5, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
STOCK = {"dim": 8, "heads": 2, "ffn": 12, "residual": True, "norm": "layer"}


def saved(module, path):
    torch.manual_seed(0)
    for tensor in module.double().eval().parameters():
        tensor.data = 0.4 * torch.randn_like(tensor)
    save_file(module.state_dict(), path / "module.safetensors")
    return path / "module.safetensors"


def encoder(**options):
    return torch.nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, **options)


def assert_computes(model, outputs):
    np.testing.assert_allclose(evaluate(model, X.numpy()).values, outputs.detach(), atol=1e-12)


@pytest.mark.parametrize("part", ["attention", "layer"])
@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "llama", "llama_bias"])
def test_a_transformers_layer(name, part):
    real, model = (
        np.load(SAVED / name / "outputs.npz"),
        import_model(SAVED / name, layer="1", part=part),
    )
    slack = 1e-5 if name.startswith("llama") else 1e-12  # it takes norms and angles in float32
    np.testing.assert_allclose(evaluate(model, real["X"]).values, real[part], atol=slack)


@pytest.mark.parametrize("bias", [True, False])
def test_multihead_attention(bias, tmp_path):
    block = torch.nn.MultiheadAttention(8, 2, bias=bias, batch_first=True)
    assert_computes(import_model(saved(block, tmp_path), 2, part="attention"), block(X, X, X)[0])


def test_an_encoder_layer_says_what_it_assumed(tmp_path):
    imported = import_block(saved(module := encoder(), tmp_path), 2, None, None, "layer")
    assert_computes(imported.model, module(X))
    assert "norm_position post, activation relu" in imported.summary


def test_an_architectures_defaults_are_printed(tmp_path):
    file, shape = saved(encoder(), tmp_path), {"dim": 8, "heads": 2, "ffn": 12, "norm": "layer"}
    said = import_block(file, None, None, None, "layer", shape).summary
    assert "activation relu, norm_eps 1e-05, residual False (usually True)" in said
    assert "residual" not in import_block(file, None, None, None, "layer", STOCK).summary


def test_an_encoder_layer_with_a_head(tmp_path):
    parts = {"body": encoder(norm_first=True, activation="gelu"), "classes": torch.nn.Linear(8, 3)}
    file = saved(torch.nn.ModuleDict(parts), tmp_path)
    shape = STOCK | {"norm_position": "pre", "activation": "gelu", "pooling": "mean"}
    model = import_model(file, part="layer", architecture=shape | {"outputs": 3, "link": "softmax"})
    assert_computes(model, parts["classes"](parts["body"](X).mean(dim=1)).softmax(dim=-1))
    assert (
        "Left out: 'classes.bias', 'classes.weight'"
        in import_block(file, 2, None, None, "layer").summary
    )
    said = import_block(file, 2, None, "classes[0]").summary
    assert "body.linear1.bias" in said and "--part layer" in said


@pytest.mark.parametrize("part", ["readout", "attention", "layer"])
def test_another_model_with_berts_names_is_refused(part, tmp_path):
    with pytest.raises(InputError, match="model_type is 'nystromformer'"):
        import_model(SAVED / "nystromformer", layer="1", part=part)
    bare = shutil.copy(SAVED / "nystromformer/model.safetensors", tmp_path / "bare.safetensors")
    with pytest.raises(InputError, match=r"no tensor like .*self\.conv\.weight"):
        import_model(bare, 2, layer="1", part=part)


def test_a_decoder_layer_is_not_taken_for_an_encoder_layer(tmp_path):
    file = saved(torch.nn.TransformerDecoderLayer(8, 2, 12), tmp_path)
    with pytest.raises(InputError, match="computes something else"):
        import_model(file, 2, layer="self_attn", part="layer")


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("llama", {}, "positions: use --part attention"),
        ("gpt2", {"part": "layer", "architecture": STOCK}, "architecture's activation is relu"),
        ("bert", {"part": "whole"}, "--part is one of"),
        ("bert", {"architecture": STOCK}, "needs --part"),
    ],
)
def test_flags_that_do_not_suit_the_model(name, options, cause):
    with pytest.raises(InputError, match=cause):
        import_model(SAVED / name, layer="1", **options)


def test_naming_one_shard_reads_them_all():
    shard = sorted((SAVED / "bert").glob("model-*.safetensors"))[0]
    whole, from_shard = (import_model(x, layer="1", part="layer") for x in (SAVED / "bert", shard))
    assert whole.digest() == from_shard.digest()


def test_an_index_cannot_lead_out_of_its_folder(tmp_path):
    index = {"weight_map": {"in_proj_weight": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(InputError, match="files beside it"):
        import_model(tmp_path, 2)


@pytest.mark.parametrize("name", ["bert", "nystromformer"])
def test_only_what_is_needed_is_downloaded(name, monkeypatch):
    fetched = []

    def download(repository, file):
        fetched.append(file)
        return (SAVED / name / file).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    if name == "bert":
        assert import_model("someone/tiny", layer="1", part="attention").dim == 8
        shards = [file for file in fetched if file.startswith("model-")]
        assert 0 < len(shards) < len(list((SAVED / name).glob("model-*")))
    else:
        with pytest.raises(InputError, match="model_type"):
            import_model("someone/tiny", layer="1")
        assert fetched == ["config.json"]
