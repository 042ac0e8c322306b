"""`--part model`, against the outputs of the real modules."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

from attention_core import InputError, evaluate
from tests.support.layers import DEEP, ENCODER, VISION
from tests.support.paths import FIXTURES
from tests.support.whole_models import (
    FORECASTER,
    Forecaster,
    Vision,
    assert_computes,
    randomised,
    stock,
    stock_layer,
)
from victim_server import import_model
from victim_server.importing import import_block

SAVED = FIXTURES / "torch/layers"
BARE = DEEP | {"final_norm": False}


@pytest.fixture
def imported(tmp_path):
    def of(module, architecture=None, layer=None, readout=None):
        tensors = module if isinstance(module, dict) else randomised(module).state_dict()
        save_file(tensors, file := tmp_path / "module.safetensors")
        return import_block(file, 2, layer, readout, "model", architecture)

    return of


@pytest.mark.parametrize("name", ["bert", "distilbert", "gpt2", "llama", "llama_bias"])
def test_a_family_goes_from_its_embeddings_to_its_last_hidden_states(name):
    real = np.load(SAVED / name / "hidden_states.npz")
    found = import_block(SAVED / name, None, None, None, "model")
    slack = 1e-5 if name.startswith("llama") else 1e-12  # it takes norms and angles in float32
    np.testing.assert_allclose(
        evaluate(found.model, real["first"]).values, real["last"], atol=slack
    )
    assert "output of the embedding stage" in found.summary and "Assumed" not in found.summary


@pytest.mark.parametrize("final_norm", [True, False])
@pytest.mark.parametrize("layers", [1, 12])
def test_the_stock_encoder_needs_no_architecture(layers, final_norm, imported):
    found = imported(module := stock(layers, final_norm, norm_first=False))
    assert_computes(found.model, module)
    assert "norm_position post" in found.summary and "positions None" in found.summary
    assert ("final_norm False" in found.summary) != final_norm
    assert ("a final norm of the layers' kind and eps" in found.summary) == final_norm


def test_the_parts_around_the_layers_are_told_by_their_shapes(imported):
    found = imported(module := Vision(), VISION)
    assert_computes(found.model, module)
    for said in (
        "the 3 nn.TransformerEncoder layers blocks.0 to blocks.2",
        "input map is 'patches'\nThe cls token is 'cls_token'",
        "table of positions is 'pos_embed'",
        "final norm is 'ln'\nThe head is 'classes'",
        "the input map, with no further scale; the cls token in front; the positions added",
    ):
        assert said in found.summary


def test_a_tie_is_refused_until_the_head_is_named(imported):
    module, square = Vision(4, 4), VISION | {"input_dim": 4, "outputs": 4}
    with pytest.raises(InputError, match=r"'classes.weight' or 'patches.weight'. Name the head"):
        imported(module, square)
    assert_computes(imported(module, square, readout="classes").model, module)


def test_a_buffer_of_sinusoids_is_checked(imported):
    module, other = Forecaster(), Forecaster(base=1000)
    assert_computes(imported(module, DEEP | FORECASTER).model, module, atol=1e-6)
    with pytest.raises(InputError, match="no place for 'pe'"):
        imported(other, DEEP | FORECASTER)
    assert_computes(imported(other, DEEP | FORECASTER | {"positions": 5000}).model, other)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_sequential_module(layers, imported):
    module = nn.Sequential(
        nn.Linear(2, 4), *(stock_layer() for _ in range(layers)), nn.Linear(4, 3)
    )
    shape = ENCODER | {"layers": layers, "input_dim": 2, "outputs": 3}
    assert_computes(imported(module, shape).model, module)


def test_positions_in_an_embedding_are_not_taken_for_a_head_of_their_shape(imported):
    parts = nn.ModuleDict({"at": nn.Embedding(6, 4), "body": stock(), "out": nn.Linear(4, 6)})
    model = imported(parts, DEEP | {"positions": 6, "outputs": 6}).model
    assert_computes(model, lambda X: parts["out"](parts["body"](X + parts["at"].weight)))


def test_a_stack_that_is_named_is_taken_alone(imported):
    parts = nn.ModuleDict({"template": stock_layer(), "body": stock(), "out": nn.Linear(4, 1)})
    with pytest.raises(InputError, match=r"one of 2 stacks .* 'template', 'body.layers'"):
        imported(parts, DEEP)
    found = imported(parts, DEEP, layer="body")
    assert_computes(found.model, parts["body"])
    assert "Left out: 'out.bias', 'out.weight', 'template." in found.summary


def pruned():
    prune.l1_unstructured((module := Vision()).patches, "weight", 0.5)
    return module


def without(start):
    return {k: v for k, v in stock().state_dict().items() if not k.startswith(start)}


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (Vision, {}, "no place for 'classes.bias'.*--layer blocks leaves them out"),
        (Vision, {"architecture": VISION | {"positions": None}}, "no place for 'pos_embed'"),
        (Vision, {"architecture": VISION | {"positions": 6}}, r"shape \(6, 4\), and no tensor"),
        (Vision, {"architecture": VISION | {"layers": 2}}, "layers is 2, but this model's is 3"),
        (Vision, {"architecture": VISION | {"bias": False}}, "bias is False"),
        (Vision, {"layer": "1"}, "names a whole stack of layers"),
        (pruned, {"architecture": VISION}, "pruning"),
        (stock, {"architecture": BARE}, "final_norm is False, but this model's is True"),
        (lambda: without("norm."), {"architecture": DEEP}, "final norm has the shape"),
        (lambda: without("layers.0."), {}, "'layers.0' is missing"),
        (lambda: without("layers.1."), {}, "'layers.1' is missing"),
        (lambda: without("layers.2.norm1.weight"), {}, "'layers.2.norm1.weight' is missing"),
        (lambda: stock().state_dict() | {"layers.2.gain": torch.ones(4)}, {}, "no tensor like"),
        (lambda: stock(129), {}, "from 1 to 128"),
        (lambda: nn.MultiheadAttention(4, 2), {}, "use --part attention"),
        (
            lambda: nn.Sequential(stock_layer(), nn.TransformerEncoderLayer(4, 2, 5)),
            {},
            r"'1.linear1.weight' has shape \(5, 4\)",
        ),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.Tanh(), stock_layer()), {}, "'1' is missing"),
        (lambda: nn.Sequential(stock_layer(), nn.Tanh(), stock_layer()), {}, "'1' is missing"),
        (
            lambda: nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 3), 2),
            {},
            "computes something else",
        ),
    ],
)
def test_what_cannot_be_told_without_doubt_is_refused(build, options, cause, imported):
    with pytest.raises(InputError, match=cause):
        imported(build(), **options)


def test_one_layer_cannot_have_a_whole_models_architecture():
    with pytest.raises(InputError, match="use --part model"):
        import_model(SAVED / "bert", layer="1", part="layer", architecture=DEEP)


def test_the_config_and_the_tensors_must_have_as_many_layers(tmp_path):
    shutil.copytree(SAVED / "gpt2", tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"n_layer": 1}))
    with pytest.raises(InputError, match="it has 1 layers, but by its tensors 2"):
        import_model(tmp_path, part="model")


def test_a_family_keeps_its_own_ends(imported):
    tensors = load_file(SAVED / "gpt2/model.safetensors")
    shape = imported(tensors).model.described()
    with pytest.raises(InputError, match="from the output of its embedding stage"):
        imported(tensors, shape | {"positions": 8})
    with pytest.raises(InputError, match=r"'ln_f.weight' is missing"):
        imported({k: v for k, v in tensors.items() if not k.startswith("ln_f")})


def test_a_head_must_follow_the_last_hidden_states_at_once(imported):
    tensors, head = load_file(SAVED / "gpt2/model.safetensors"), torch.arange(24.0).view(3, 8)
    body, X = imported(tensors).model, np.random.default_rng(0).normal(size=(2, 5, 8))
    shape = body.described() | {"pooling": "last", "outputs": 3}
    scored = imported(tensors | {"score.weight": head}, shape).model
    wanted = evaluate(body, X).values[:, -1] @ head.numpy().T
    np.testing.assert_allclose(evaluate(scored, X).values, wanted)
    with pytest.raises(InputError, match=r"no place for 'pooler.dense.weight'"):
        imported(tensors | {"score.weight": head, "pooler.dense.weight": torch.eye(8)}, shape)
