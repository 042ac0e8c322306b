"""Imported blocks against outputs of PyTorch itself (see fixtures/torch/make_fixtures.py)."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import pytest
from flint import fmpz_mat
from safetensors.numpy import load_file, save_file

from attention_core import InputError, evaluate, load_model
from tests.support.paths import ROOT
from victim_server import Victim, import_model

FIXTURES = ROOT / "tests/fixtures/torch"
MULTIHEAD = ["mha_16x4", "mha_16x4_bias", "mha_64x8_bias", "mha_6x2_float16", "mha_6x2_bfloat16"]


def weights(name):
    return FIXTURES / f"{name}.safetensors"


def record(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def gap(model, name, shift=0.0):
    made = record(name)
    return np.abs(evaluate(model, made["sequences"]).values - shift - made["outputs"]).max()


@pytest.fixture
def edited(tmp_path):
    """Writes the biased PyTorch layer again with some tensors changed; None drops one."""

    def edited(changes, name="edited.safetensors"):
        tensors = load_file(weights("mha_16x4_bias")) | changes
        save_file({k: v for k, v in tensors.items() if v is not None}, tmp_path / name)
        return tmp_path / name

    return edited


@pytest.fixture
def saved_gpt2(tmp_path):
    """A folder as `save_pretrained` writes it."""
    shutil.copy(weights("gpt2_rescaled"), tmp_path / "model.safetensors")
    shutil.copy(FIXTURES / "gpt2_rescaled.config.json", tmp_path / "config.json")
    return tmp_path


@pytest.mark.parametrize("name", [*MULTIHEAD, "bert", "distilbert", "gpt2"])
def test_the_model_gives_the_outputs_of_pytorch(name):
    made = record(name)
    model = import_model(weights(name), made["heads"], layer=made["layer"])
    assert model.has_bias == (name != "mha_16x4")
    assert gap(model, name) < 1e-13
    in_float32 = Victim(model, "float32", compute="float32").answer(made["sequences"])
    assert in_float32.values == pytest.approx(made["outputs_float32"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["model.json", "model.safetensors"])
def test_the_command_writes_a_model_file(tmp_path, output):
    command = [sys.executable, "-m", "victim_server", "import", weights("bert"), "--heads", "3"]
    command += ["--layer", "1", "--readout", "readout", "-o", tmp_path / output]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "BERT block encoder.layer.1.attention" in printed
    assert gap(load_model(tmp_path / output), "bert") < 1e-13


def test_w_has_exactly_the_rank_of_a_head():
    integers, _ = import_model(weights("mha_16x4"), 4).W.scaled_integers()
    assert [fmpz_mat(W.tolist()).rank() for W in integers] == [4] * 4


def test_a_large_block_is_folded_in_doubles(monkeypatch):
    monkeypatch.setattr("victim_server.importing.folding._MAX_EXACT_WEIGHTS", 0)
    model = import_model(weights("mha_16x4_bias"), 4)
    assert model.W.text is None
    assert gap(model, "mha_16x4_bias") < 1e-13


@pytest.mark.parametrize(
    "layer", ["1", "layer.1", "encoder.layer.1.", "encoder.layer.1.attention.self"]
)
def test_ways_to_name_a_layer(layer):
    assert gap(import_model(weights("bert"), 3, layer=layer), "bert") < 1e-13


@pytest.mark.parametrize(
    ("layer", "named"), [(None, "one of 2 blocks"), ("encoder", "one of 2"), ("11", "matches none")]
)
def test_an_unclear_layer_lists_the_choices(layer, named):
    with pytest.raises(InputError, match=f"{named}.*encoder.layer.0.attention"):
        import_model(weights("bert"), 3, layer=layer)


def test_config_json_gives_the_heads_and_the_scale_of_scores(saved_gpt2):
    for source in (saved_gpt2, saved_gpt2 / "model.safetensors"):
        assert gap(import_model(source, layer="h.1"), "gpt2_rescaled") < 1e-13
    with pytest.raises(InputError, match=r"--heads is 4, but config\.json says 3"):
        import_model(saved_gpt2, 4, layer="h.1")


def test_a_hugging_face_name_fetches_only_configs_and_safetensors(saved_gpt2, monkeypatch):
    asked = []

    def download(name, file):
        asked.append((name, file))
        if name != "owner/tiny":
            raise OSError("404 Not Found")
        return saved_gpt2 / file

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert gap(import_model("owner/tiny", layer="1"), "gpt2_rescaled") < 1e-13
    files = ["config.json", "adapter_config.json", "model.safetensors"]
    assert asked == [("owner/tiny", file) for file in files]
    with pytest.raises(InputError, match=r"owner/other is not a file.*404"):
        import_model("owner/other")
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="extra `hub`"):
        import_model("owner/tiny")


def test_the_read_out_may_be_a_linear_layer_or_a_row(edited):
    g = load_file(weights("mha_16x4_bias"))["readout"]
    head = {"head.weight": np.stack([0 * g, g]), "head.bias": np.array([9, 0.5], np.float32)}
    path = edited(head | {"score.weight": g[None]})
    assert gap(import_model(path, 4, readout="head[1]"), "mha_16x4_bias", shift=0.5) < 1e-13
    assert gap(import_model(path, 4, readout="score.weight"), "mha_16x4_bias") < 1e-13
    with pytest.raises(InputError, match=r"2 rows.*head\[0\]"):
        import_model(path, 4, readout="head")


def test_the_default_read_out_is_the_first_coordinate(edited):
    unit = np.eye(16, dtype=np.float32)
    path = edited({"readout": None, "first": unit[0], "sixth": unit[5]})
    for short, explicit in ((None, "first"), ("5", "sixth")):
        a, b = (import_model(path, 4, readout=name) for name in (short, explicit))
        assert (a.v - b.v).is_zero()


@pytest.mark.parametrize(
    ("changes", "arguments", "named"),
    [
        ({"bias_k": np.zeros((1, 1, 16))}, {}, "add_bias_kv"),
        ({"in_proj_weight": None, "q_proj_weight": np.eye(16)}, {}, "kdim or vdim"),
        ({"in_proj_weight": None}, {}, "no attention block.*in_proj_bias"),
        ({"out_proj.weight": None}, {}, "out_proj.weight' is missing"),
        ({"in_proj_weight": np.eye(16)}, {}, r"shape \(16, 16\), not \(48, 16\)"),
        ({"in_proj_weight": np.zeros((48, 16), np.int8)}, {}, "is I8"),
        ({"out_proj.bias": np.full(16, np.nan)}, {}, "NaN"),
        ({}, {"heads": 3}, "must divide"),
        ({}, {"heads": 0}, "must divide"),
        ({}, {"heads": None}, "give --heads"),
        ({}, {"readout": "absent"}, "no tensor or linear layer 'absent'"),
        ({}, {"readout": "in_proj_bias"}, "needs 16 entries"),
        ({}, {"readout": "16"}, "from 0 to 15"),
    ],
)
def test_what_cannot_be_imported_is_named(edited, changes, arguments, named):
    with pytest.raises(InputError, match=f"edited.safetensors: .*{named}"):
        import_model(edited(changes), **{"heads": 4, **arguments})


def test_position_dependent_scores_are_refused(tmp_path):
    shutil.copy(weights("bert"), tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"position_embedding_type": "rotary"}')
    with pytest.raises(InputError, match="positions"):
        import_model(tmp_path, 3, layer="0")


@pytest.mark.parametrize(("name", "named"), [("w.pt", "pickle"), ("w.safetensors", "cannot read")])
def test_other_files_are_refused(tmp_path, name, named):
    (tmp_path / name).write_bytes(weights("mha_16x4").read_bytes()[:1000])
    with pytest.raises(InputError, match=named):
        import_model(tmp_path / name, 4)
