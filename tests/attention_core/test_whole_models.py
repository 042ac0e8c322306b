"""Several layers, and the parts around them, against modules that share no code with ours."""

import math
import tracemalloc

import numpy as np
import pytest
import torch

from attention_core import InputError, LayerModel, Queries, evaluate
from attention_core.models.architecture import Architecture
from attention_core.models.numpy_layer import sinusoids
from extractor import compare, to_torch
from tests.support.layers import DEEP, ENCODER, VISION, layer
from tests.support.whole_models import (
    FORECASTER,
    Forecaster,
    Vision,
    assert_computes,
    randomised,
    stock,
)


def model_of(module, architecture, **renamed):
    """`renamed` has our beginning for each of the module's names."""
    shapes, tensors = Architecture.of(architecture).shapes(), {}
    for name, tensor in module.named_parameters():
        start, dot, rest = name.partition(".")
        ours = (renamed.get(start, start) + dot + rest).lstrip(".")
        tensors[ours] = tensor.detach().numpy().reshape(shapes[ours])
    return LayerModel(architecture, tensors)


def vision():
    module = randomised(Vision())
    names = {"patches": "input", "cls_token": "cls.weight", "pos_embed": "positions.weight"}
    return model_of(module, VISION, **names, blocks="layers", ln="norm", classes="head"), module


@pytest.mark.parametrize(
    ("options", "changes"),
    [
        ({}, {}),
        ({"layers": 1}, {"layers": 1}),
        ({"layers": 12, "bias": False}, {"layers": 12, "bias": False}),
        (
            {"final_norm": False, "norm_first": False, "activation": "gelu"},
            {"final_norm": False, "norm_position": "post", "activation": "gelu"},
        ),
    ],
)
def test_the_stock_encoder_has_the_same_names_and_outputs(options, changes):
    module = randomised(stock(**options))
    assert_computes(model_of(module, DEEP | changes), module)


@pytest.mark.parametrize("length", [1, 6])
def test_an_input_map_a_cls_token_positions_and_a_head(length):
    model, module = vision()
    assert (model.dim, model.layers, model.intake.max_length) == (5, 3, 6)
    assert_computes(model, module, length)
    assert_computes(model, to_torch(model), length, atol=1e-5)


def test_sinusoidal_positions():
    module = randomised(Forecaster())
    model = model_of(module, DEEP | FORECASTER, embed="input", encoder="", out="head")
    assert_computes(model, module, length=50, atol=1e-6)
    angles = [3, 3, 3 / 1e4**0.4, 3 / 1e4**0.4, 3 / 1e4**0.8]
    odd_width = [(math.cos if n % 2 else math.sin)(angle) for n, angle in enumerate(angles)]
    np.testing.assert_allclose(sinusoids(4, 5)[3], odd_width)


def test_the_activations_are_each_layers_own():
    (model, module), X, seen = vision(), torch.ones(2, 3, 5).double().cumsum(1), []
    for block in module.blocks:
        block.norm1.register_forward_hook(lambda _, x, y: seen.append(y))
        block.linear1.register_forward_hook(lambda _, x, y: seen.append(y))
    module(X)
    ours = model.activations(X.numpy()).by_layer()
    for found, block, x, neurons in zip(ours, module.blocks, seen[::2], seen[1::2], strict=True):
        attention = block.self_attn(x, x, x, average_attn_weights=False)[1]
        np.testing.assert_allclose(found.attention, attention.detach(), atol=1e-12)
        np.testing.assert_allclose(found.neurons, neurons.detach(), atol=1e-12)


def test_a_sequence_needs_a_learned_position_for_each_token():
    with pytest.raises(InputError, match="positions for 6 tokens, and not for 7"):
        evaluate(layer(VISION), np.ones((1, 7, 5)))


def test_narrow_tokens_do_not_hide_a_wide_model_from_the_limit_on_memory():
    model = layer({"dim": 256, "heads": 4, "head_dim": 1, "input_dim": 1, "outputs": 1})
    queries = Queries.of(np.ones((20_000, 1, 1)))
    tracemalloc.start()
    try:
        model.outputs(queries)
        assert tracemalloc.get_traced_memory()[1] < 20_000 * 256 * 8
    finally:
        tracemalloc.stop()


def test_the_new_keys_are_read_as_people_write_them_and_left_out_at_their_defaults():
    written = {"Layers": 2.0, "input-dim": 3, "Positions": " Sinusoidal", "final norm": "True"}
    wanted = {"layers": 2, "input_dim": 3, "positions": "sinusoidal", "final_norm": True}
    plain = Architecture.of(ENCODER).to_json()
    assert Architecture.of(ENCODER | written).to_json() == plain | wanted
    defaults = {"layers": 1, "input_dim": None, "positions": "none", "final_norm": False}
    assert Architecture.of(ENCODER | defaults).to_json() == plain
    assert plain.keys().isdisjoint(defaults)


def changed(model, change):
    weights = {name: array.copy() for name, array in model.tensors.items()}
    change(weights)
    return LayerModel(model.architecture, weights)


def swap_the_heads_of_the_second_layer(weights):
    for part in ("weight", "bias"):
        heads = weights[f"layers.1.self_attn.in_proj_{part}"].reshape(3, 2, 2, -1)
        heads[:] = heads[:, ::-1].copy()
    name = "layers.1.self_attn.out_proj.weight"
    weights[name] = np.roll(weights[name], 2, axis=1)


def test_compare_matches_the_heads_within_each_layer():
    truth = layer(VISION)
    found = compare(truth, changed(truth, swap_the_heads_of_the_second_layer))
    assert [x.order for x in found.layers] == [(0, 1), (1, 0), (0, 1)]
    assert found.error < 1e-12 and found.order == (0, 1, 3, 2, 4, 5) and found.heads == (2, 2)


def test_compare_shows_the_layer_in_which_a_copy_goes_wrong():
    truth = layer(DEEP)
    found = compare(truth, changed(truth, lambda w: w["layers.1.linear1.bias"].fill(1)))
    wrong = [(x.score_error > 1e-3, x.value_error > 1e-3) for x in found.layers]
    assert wrong == [(False, False), (False, True), (True, True)]
    assert found.value_error == max(x.value_error for x in found.layers) <= found.error


def test_compare_reaches_the_last_learned_position():
    truth = layer(DEEP, positions=50)
    wrong = changed(truth, lambda weights: weights["positions.weight"][-1, :2].fill(3))
    assert compare(truth, wrong).error > 0.03


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"layers": 2}, "the numbers of layers differ"),
        ({"heads": 1}, "the numbers of heads or of neurons differ"),
        ({"pooling": "first"}, "only one of the models has a cls token"),
        ({"positions": 3}, None),
    ],
)
def test_compare_takes_models_of_different_shapes(changes, reason):
    found = compare(layer(VISION), layer(VISION, **changes))
    assert found.reason == reason and found.fidelity_error > 0.1
    assert (found.error is None) == (found.layers is None) == bool(reason)
