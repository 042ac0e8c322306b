"""One length, and a range for the entries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import extractor
from attacks.confinement import at_length
from attention_core import InputError, Numbers, Queries, evaluate, random_model


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=3), min_size=1), st.integers(3, 40)
)
def test_every_token_stays_in_order_and_near_its_share(copies, length):
    indices = np.concatenate([np.repeat(np.arange(len(row)), row) for row in copies])
    queries = Queries.from_lengths(Numbers(np.eye(3)), indices, list(map(sum, copies)))
    for row, sent in zip(copies, at_length(queries, length).index_lists(), strict=True):
        assert len(sent) == length and sent == sorted(sent) and len(set(sent)) == len(row)
        assert np.abs(np.bincount(sent) - np.array(row) * length / sum(row)).max() < 2


def strict(model, precision, length=None, input_range=(-np.inf, np.inf)):
    def function(X):
        assert X.shape[1] == (length or X.shape[1])
        assert input_range[0] <= X.min() and X.max() <= input_range[1]
        return evaluate(model, X, precision).strings()

    return extractor.CallableEndpoint(function, batched=True)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("shape", "precision", "limits"),
    [
        ({}, "float32", {"length": 2}),
        ({}, "digits:60", {"length": 3}),
        ({"bias": True}, "float32", {"length": 16, "input_range": (0, 1)}),
        ({}, "float32", {"input_range": (2, 5)}),
        ({}, "decimals:2", {"length": 7, "input_range": (-1, 1)}),
        ({}, "digits:60", {"input_range": (-0.5, 3)}),
        ({"dim": 26}, "float32", {"length": 6, "input_range": (0, 1)}),
        ({"dim": 2}, "label:0.2", {"length": 6, "input_range": (-3, 3)}),
    ],
)
def test_the_model_is_recovered_within_the_limits(shape, precision, limits):
    shape = {"dim": 4, "heads": 2} | shape
    model = random_model(**shape, seed=5)
    endpoint = strict(model, precision, **limits)
    result = extractor.attack(endpoint, precision=precision, **shape, **limits)
    assert result.status == "recovered", result.reason
    assert extractor.compare(model, result.model).error < 1e-2


def test_a_forgotten_bias_is_not_lost_in_the_shift():
    endpoint = strict(random_model(3, 1, bias=True, seed=1), "float32")
    result = extractor.attack(endpoint, precision="float32", dim=3, heads=1, input_range=(0, 1))
    assert result.conclusion == "none" and "--bias" in result.advice


@pytest.mark.parametrize("options", [{"method": "paper"}, {"transformer": True}])
def test_methods_that_cannot_keep_to_them_say_so(options):
    with pytest.raises(InputError, match="several lengths"):
        extractor.attack(lambda x: 0.0, dim=2, heads=1, precision="float64", length=4, **options)


@pytest.mark.slow
def test_a_transformer_in_a_range_is_never_said_to_resist():
    model = random_model(3, 1, ffn=2, seed=1)
    endpoint = strict(model, "decimals:1", input_range=(-0.5, 0.5))
    result = extractor.attack(
        endpoint, dim=3, heads=1, transformer=True, input_range=(-0.5, 0.5), max_queries=900
    )
    assert result.diagnostics["weak_attack"] and result.conclusion != "resisted"
