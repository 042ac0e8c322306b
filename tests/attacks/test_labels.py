import numpy as np
import pytest

import extractor
from attention_core import AttentionModel, InputError, evaluate, random_model
from tests.support.extraction import extract, scaled

MODEL = random_model(4, 2, seed=1)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("truth", "threshold", "victim", "settings"),
    [
        (random_model(4, 1, seed=1), "-3", {}, {}),
        (MODEL, "0.5", {}, {"max_queries": 8000}),
        (MODEL, "0.5", {}, {"max_heads": 3}),
        (MODEL, "0.1", {"max_norm": 1}, {}),
        (MODEL, "0.5", {"compute": "float32"}, {}),
        (scaled(MODEL, 0.01), "0.5", {}, {}),
    ],
)
def test_labels_give_the_weights(truth, threshold, victim, settings):
    result, error = extract(truth, f"label:{threshold}", victim, **settings)
    assert (result.method, result.status) == ("labels", "recovered") and error < 1e-4


@pytest.mark.parametrize("victim", [{}, {"noise": 0.1}])
def test_threshold_zero_gives_the_direction_of_v_and_says_so(victim):
    result, _ = extract(MODEL, "label:0", victim)
    unit = AttentionModel(MODEL.W, MODEL.v.values / np.linalg.norm(MODEL.v.values))
    assert result.status == "recovered" and "positive factor" in result.remarks[0]
    assert extractor.compare(unit, result.model).error < 1e-3


def test_an_offset_hides_the_size_of_v_so_the_copy_is_only_approximate():
    truth = random_model(3, 2, bias=True, seed=2)
    result, _ = extract(truth, "label:0.5", bias=True)
    assert result.status == "approximate"
    assert extractor.compare(truth, result.model).score_error < 1e-4
    sequences = np.random.default_rng(0).normal(size=(200, 4, 3))
    ours, theirs = (evaluate(m, sequences, "label:0.5").values for m in (result.model, truth))
    assert (ours == theirs).all()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("heads", [1, 2, 3])
def test_only_the_right_head_count_is_recovered(heads):
    result, error = extract(MODEL, "label:0.5", heads=heads, max_queries=20_000)
    assert (result.status == "recovered") == (error < 1e-4) == (heads == 2)


def test_a_threshold_out_of_reach():
    result, _ = extract(MODEL, "label:50", {"max_norm": 1})
    assert result.status == "failed" and "same label" in result.cause


@pytest.mark.parametrize(("precision", "method"), [("label:0", "fit"), ("float32", "labels")])
def test_labels_and_numbers_do_not_mix(precision, method):
    with pytest.raises(InputError, match="--method auto"):
        extract(MODEL, precision, method=method)
