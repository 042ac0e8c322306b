import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attention_core import (
    AttentionModel,
    InputError,
    TransformerModel,
    evaluate,
    load_model,
    random_model,
    save_model,
)

SAMPLE = (
    '{"format": 1, "kind": "attention", "dim": 1,\n'
    ' "heads": [{"W": [[0.12345678901234567890123]], "v": ["2"]}]}\n'
)
long_numbers = st.builds("{}e{}".format, st.integers(-(10**60), 10**60), st.integers(-400, 20))


@st.composite
def models(draw, numbers=long_numbers):
    H, d, M = draw(st.integers(0, 4)), draw(st.integers(1, 2)), draw(st.integers(1, 2))

    def array(*shape):
        cells = [draw(numbers) for _ in range(int(np.prod(shape)))]
        return np.array(cells, dtype=object).reshape(shape)

    if draw(st.booleans()):
        return TransformerModel(array(H, d, d), array(H, d, M), array(M))
    biases = (array(H, d), array()) if draw(st.booleans()) else ()
    return AttentionModel(array(H, d, d), array(H, d), *biases)


def contents(model):
    return {name: (part.shape, part.decimals()) for name, part in vars(model).items()}


@pytest.mark.slow
@given(models())
def test_json_keeps_every_digit(tmp_path_factory, model):
    path = tmp_path_factory.getbasetemp() / "round-trip.json"
    save_model(model, path)
    assert contents(load_model(path)) == contents(model)


@given(models(st.floats(-1e9, 1e9)))
def test_safetensors_keeps_doubles(tmp_path_factory, model):
    path = tmp_path_factory.getbasetemp() / "round-trip.safetensors"
    save_model(model, path)
    assert contents(load_model(path)) == contents(model)


@pytest.mark.slow
@given(models(st.sampled_from(["0", "0.1", "-0.1", "0.10"])))
def test_canonical_form_is_the_same_function_with_distinct_live_heads(model):
    canonical = model.canonical()
    sequences = np.random.default_rng(0).normal(size=(3, 3, model.dim))
    before, after = (evaluate(m, sequences, "digits:40").decimals() for m in (model, canonical))
    assert before == after
    heads = range(canonical.heads)
    assert len({(*canonical.W[h].decimals(), *canonical.b[h].decimals()) for h in heads}) == len(
        heads
    )
    assert not any(canonical.value_maps[h].is_zero() for h in heads)


def test_heads_that_differ_beyond_a_double_stay_apart():
    model = AttentionModel([[["1"]], [["1." + "0" * 40 + "1"]]], [[1], [-1]])
    assert model.canonical().heads == 2


def test_a_low_rank_model_has_that_rank_exactly():
    from flint import fmpz_mat

    integers, _ = random_model(6, 1, rank=2, seed=0).W[0].scaled_integers()
    assert fmpz_mat(integers.tolist()).rank() == 2


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n").encode(),
        SAMPLE.upper().encode(),
        SAMPLE.replace('"2"', '" 2 "').replace('"dim": 1', '" dim": "1.0"').encode(),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "m.json").write_bytes(content)
    model = load_model(tmp_path / "m.json")
    assert str(model.W.decimals()[0]) == "0.12345678901234567890123"
    assert model.v.values.tolist() == [[2]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"2"', '"1,5"', r"heads\[0\].v\[0\]: '1,5' is not"),
        ('"2"', "NaN", r"heads\[0\].v\[0\]: 'NaN' is not"),
        ('"2"', '"2", "3"', r"heads\[0\].v needs 1 entries, but has 2"),
        ('"v"', '"bias": [1], "v"', "unknown field 'bias'"),
        ('"v"', '"V": [1], "v"', "appears twice"),
        ('"format": 1', '"format": 2', "reads format 1"),
        ("}]}", "}]", "line 3, column 1"),
        ("attention", "mlp", "kind must be"),
    ],
)
def test_errors_name_the_file_the_place_and_the_cause(tmp_path, old, new, message):
    (tmp_path / "m.json").write_text(SAMPLE.replace(old, new))
    with pytest.raises(InputError, match=f"m.json: .*{message}"):
        load_model(tmp_path / "m.json")


def test_pickles_are_never_opened(tmp_path):
    with pytest.raises(InputError, match="pickle"):
        load_model(tmp_path / "weights.pt")


def test_numbers_are_written_as_strings(tmp_path):
    save_model(AttentionModel([[[0.5]]], [[2.0]]), tmp_path / "m.json")
    assert json.loads((tmp_path / "m.json").read_text()) == {
        "format": 1,
        "kind": "attention",
        "dim": 1,
        "heads": [{"W": [["0.5"]], "v": ["2.0"]}],
    }
