"""Architectures, the kind `layer`, and its two implementations."""

import json

import numpy as np
import pytest
import torch

from attention_core import (
    Answers,
    InputError,
    LayerModel,
    Numbers,
    evaluate,
    load_model,
    random_model,
    save_model,
)
from attention_core.models.architecture import Architecture
from extractor import compare, to_torch
from tests.support.layers import CLASSIFIER, ENCODER, layer, sequences

VARIANTS = [
    {},
    {"norm_position": "post", "activation": "gelu", "pooling": "first"},
    {"norm": "rms", "activation": "swiglu", "rotary": 100, "kv_heads": 1, "causal": True},
    {"bias": False, "activation": "gelu_tanh", "pooling": "last", "outputs": 2, "link": "sigmoid"},
    {"head_dim": 40, "activation": "silu", "residual": False, "link": "log_softmax"},
    {"ffn": 0, "norm": "none", "pooling": "mean", "outputs": 5, "link": "softmax"},
    {"layers": 3, "input_dim": 4, "positions": 7, "pooling": "cls", "final_norm": True},
    {"layers": 2, "positions": "sinusoidal", "pooling": "last", "causal": True, "outputs": 2},
    {"layers": 2, "norm": "rms", "final_norm": True, "rotary": 100, "pooling": "first", "ffn": 0},
]


@pytest.mark.parametrize("changes", VARIANTS)
def test_numpy_and_pytorch_agree(changes):
    model, X = layer(ENCODER, **changes), np.random.default_rng(0).normal(size=(3, 6, 4))
    theirs = to_torch(model)(torch.tensor(X).float()).detach().numpy()
    np.testing.assert_allclose(evaluate(model, X).values, theirs, atol=2e-5)


@pytest.mark.parametrize("options", [{}, {"bias": True}, {"ffn": 3}])
def test_the_papers_models_run_in_pytorch_too(options):
    model, X = (
        random_model(3, 2, seed=0, **options),
        np.random.default_rng(0).normal(size=(4, 5, 3)),
    )
    np.testing.assert_allclose(to_torch(model)(torch.tensor(X)).detach(), evaluate(model, X).values)


@pytest.mark.parametrize("name", ["layer.json", "layer.safetensors"])
def test_a_file_keeps_every_weight(name, tmp_path):
    model = layer(ENCODER, **VARIANTS[2])
    save_model(model, tmp_path / name)
    assert load_model(tmp_path / name).digest() == model.digest()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data["tensors"].pop("norm1.bias"), "norm1.bias' is missing"),
        (lambda data: data["tensors"].update({"norm1.bias": [1, 2]}), "has shape"),
        (lambda data: data["tensors"].update({"norm1.bias": [[1], 2]}), "not an array of numbers"),
        (lambda data: data["tensors"].update({"norm1.bias": [None] * 4}), "NaN"),
        (lambda data: data.update(architecture="code.py:build"), "must be an object"),
        (lambda data: data.update(weights=1), "unknown field"),
    ],
)
def test_a_damaged_file_names_the_cause(change, cause, tmp_path):
    save_model(layer(ENCODER), path := tmp_path / "layer.json")
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))
    with pytest.raises(InputError, match=cause):
        load_model(path)


@pytest.mark.parametrize(
    "text",
    [
        '{"Dim": 4.0, "HEADS": 2, "norm-position": "Pre", "rotary": null}',
        'dim = 4\r\nheads = 2\r\nnorm_position = "pre"',
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_architecture_is_read_as_people_save_it(text, encoding, tmp_path):
    (tmp_path / "shape").write_bytes(text.encode(encoding))
    assert Architecture.of(tmp_path / "shape") == Architecture(4, 2, 2, 2, norm_position="pre")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"heads": None}, "'heads' is missing"),
        ({"heads": 3}, "heads must divide dim"),
        ({"kv_heads": 3}, "kv_heads must divide"),
        ({"poling": "mean"}, "use pooling"),
        ({"activation": "tanh"}, "activation must be 'relu', .* or 'swiglu', not 'tanh'"),
        ({"activation": "none"}, "activation must be 'relu'"),
        ({"dim": "4"}, "dim must be a number without quotes, not '4'"),
        ({"ffn": -1}, "whole number"),
        ({"causal": 1}, "true or false"),
        ({"rotary": True}, "positive number"),
        ({"rotary": 100, "head_dim": 3}, "even head_dim"),
        ({"outputs": 1, "link": "softmax"}, "use the link sigmoid"),
        ({"dim": 100_000}, "more than 50,000,000"),
        ({"dim": 1000, "layers": 20}, "more than 50,000,000"),
        ({"positions": 20_000_000}, "more than 50,000,000"),
        *(({"layers": n}, "layers must be a whole number from 1 to 128") for n in (0, 129, 2.5)),
        ({"layers": True}, "layers must be a whole number"),
        ({"layers": "2"}, "without quotes"),
        ({"input_dim": 0}, "input_dim must be a whole number from 1"),
        *(
            ({"positions": x}, "positions must be none, sinusoidal, or the number of learned")
            for x in (0, -1, 1.5, True, False, "learned", "rotary", [4])
        ),
        ({"final_norm": "layer"}, "final_norm must be true or false"),
        ({"final_norm": True, "norm": "none"}, "final_norm needs a norm"),
        ({"pooling": "cls", "causal": True}, "a causal mask hides every token"),
        ({"pooling": "cls", "positions": 1}, "at least 2"),
    ],
)
def test_a_wrong_architecture_names_the_cause(changes, cause):
    with pytest.raises(InputError, match=cause):
        Architecture.of(ENCODER | changes)


def test_ragged_answers_survive_the_store_and_a_shuffle():
    answers = evaluate(layer(ENCODER), sequences(4, (2, 1, 3)), "digits:5")
    again = Answers.from_texts(answers.take([2, 0, 1]).texts()).take([1, 2, 0])
    assert [x.shape for x in answers.arrays()] == [(2, 4), (1, 4), (3, 4)]
    assert again.sizes.tolist() == [8, 4, 12] and (again.numbers - answers.numbers).is_zero()
    assert Answers.of(Numbers.of(["1.50", "2"])).texts() == ["1.5", "2.0"]


def test_compare_sees_through_the_symmetries_of_a_layer():
    truth = layer(ENCODER)
    weights = {name: array.copy() for name, array in truth.tensors.items()}
    for part in ("weight", "bias"):
        heads = weights[f"self_attn.in_proj_{part}"].reshape(3, 2, 2, -1)
        heads[:] = heads[:, ::-1] * np.array([3, 1 / 3, 1])[:, None, None, None]
        weights[f"linear1.{part}"] = 2 * weights[f"linear1.{part}"][::-1]
    weights["self_attn.out_proj.weight"] = np.roll(weights["self_attn.out_proj.weight"], 2, axis=1)
    weights["linear2.weight"] = weights["linear2.weight"][:, ::-1] / 2
    same = compare(truth, LayerModel(truth.architecture, weights))
    assert same.error < 1e-12 and same.order == (1, 0)

    weights["linear1.bias"][0] += 0.2
    moved = compare(truth, LayerModel(truth.architecture, weights))
    assert moved.score_error < 1e-12 and moved.value_error > 0.03


def test_equal_activations_are_not_enough():
    truth = layer(CLASSIFIER)
    other = LayerModel(truth.architecture, {**truth.tensors, "head.bias": np.array([2.0, 0, 0])})
    assert compare(truth, other).score_error == 0 and compare(truth, other).error > 0.1
    with pytest.raises(InputError, match="cannot be compared"):
        compare(truth, random_model(3, 1))
