from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mpmath import mp

from attention_core import (
    AttentionModel,
    Precision,
    Queries,
    TransformerModel,
    evaluate,
    random_model,
)
from tests.support.reference import reference_output
from victim_server import Victim

PRECISIONS = ["digits:180", "digits:5", "decimals:2", "decimals:40", "float64", "float32", "bf16"]
SHAPES = [{}, {"bias": True}, {"ffn": 3}, {"rank": 1}]


def draw_case(seed, shape, scale):
    rng = np.random.default_rng(seed)
    dim = int(rng.integers(1, 5))
    table = rng.normal(0, scale, (4, dim))
    sequences = [table[rng.integers(0, 4, length)].tolist() for length in (1, 2, 5, 9)]
    return random_model(dim, int(rng.integers(1, 4)), seed=seed, **shape), sequences


def exact_reference(model, sequence):
    return Fraction(mp.nstr(reference_output(model, sequence, 1200), 1000))


def rendered(model, sequences, precision):
    return Precision.parse(precision).render(evaluate(model, sequences, precision))


cases = st.builds(
    draw_case, st.integers(0, 10**6), st.sampled_from(SHAPES), st.sampled_from([1e-3, 1, 8])
)


@settings(max_examples=150)
@given(cases, st.sampled_from([*PRECISIONS, "label:0.1"]))
def test_answers_are_the_literal_softmax_rounded_once(case, precision):
    model, sequences = case
    truth = [exact_reference(model, sequence).as_integer_ratio() for sequence in sequences]
    expected = [Precision.parse(precision).round_ratio(*ratio) for ratio in truth]
    assert rendered(model, sequences, precision) == expected


@pytest.mark.slow
@given(cases)
def test_the_float_error_bound_holds(case):
    model, sequences = case
    floats, queries = model.in_floats(), Queries.of(sequences)
    outputs, bounds = floats.outputs(queries), floats.error_bound(queries)
    for sequence, output, bound in zip(sequences, outputs, bounds, strict=True):
        assert abs(Fraction(output) - exact_reference(model, sequence)) <= bound


ONE = AttentionModel([[[1]]], [[1]])
MIRRORED = AttentionModel([[[1]], [[-1]]], [["0.5"], ["0.5"]])  # the mean of any two tokens


@pytest.mark.parametrize(
    ("model", "sequence", "precision", "expected"),
    [
        (ONE, [["0.125"]], "decimals:2", "0.12"),
        (ONE, [["0.135"]] * 3, "decimals:2", "0.14"),
        (ONE, [["0.25"], ["0"]], "digits:2", "0.12"),
        (ONE, [["1"], ["-1"], ["0"]], "digits:30", "0"),
        (ONE, [["-1e6"], ["0.135"]], "decimals:2", "0.13"),  # a hair below the tie
        (ONE, [["1e200"], ["1e199"]], "digits:3", "1.00e200"),
        (ONE, [["0.1"]], "label:0.1", "0"),
        (MIRRORED, [["0.2"], ["0.05"]], "decimals:2", "0.12"),
        (MIRRORED, [["0.3"], ["-0.3"]], "digits:50", "0"),
        (TransformerModel([[[1]]], [[[1, -1]]], [1, 7]), [["0.125"]], "decimals:2", "0.12"),
        (AttentionModel(np.zeros((0, 1, 1)), np.zeros((0, 1)), None, 2), [[1]], "digits:2", "2.0"),
    ],
)
def test_ties_zeros_and_saturation(model, sequence, precision, expected):
    assert rendered(model, [sequence], precision) == [expected]


@pytest.mark.slow
def test_threads_do_not_share_a_precision():
    model, sequences = draw_case(1, {}, 1)
    precisions = ["digits:20", "digits:600"] * 10
    expected = [rendered(model, sequences * 20, precision) for precision in precisions]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda p: rendered(model, sequences * 20, p), precisions)) == expected


def test_float32_arithmetic_is_noisier_than_one_rounding_and_ignores_the_batch():
    model = random_model(24, 3, bias=True, seed=0)
    sequences = np.random.default_rng(0).normal(size=(60, 4, 24))
    victim = Victim(model, "float32", compute="float32")
    together = victim.answer(sequences).values
    once = evaluate(model, sequences, "float32").values
    assert together.tolist() == [victim.answer([s]).values[0] for s in sequences]
    assert (together != once).any()
    np.testing.assert_allclose(together, once, atol=1e-4)
