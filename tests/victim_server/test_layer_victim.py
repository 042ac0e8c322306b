"""A layer or a module behind every defence."""

import numpy as np
import pytest

from attention_core import InputError, Queries, Refusal, evaluate, random_model
from tests.support.layers import CLASSIFIER, ENCODER, OWN_MODULE, VISION, layer, sequences
from tests.support.victim_http import ask, client_of, refusal
from victim_server import Victim

X = sequences(3)


def test_the_wire_holds_nested_lists_in_the_order_asked():
    model, asked = layer(ENCODER), sequences(4, (3, 1, 2))
    with client_of(model) as client:
        outputs = ask(client, [x.tolist() for x in asked.arrays()])
        assert client.get("/v1/info").json()["precision"] == "float64"
    for served, true in zip(outputs, evaluate(model, asked).arrays(), strict=True):
        assert np.array_equal(np.array(served, dtype=float), true)


def test_a_small_body_cannot_ask_for_a_huge_reply():
    with client_of(layer(ENCODER)) as client:
        body = {"tokens": [[1, 2, 3, 4]], "sequences": [[0] * 256] * 2000}
        assert refusal(client.post("/v1/query", json=body)) == (413, "too_much_work")


def test_top_k_hides_the_rest_and_one_gives_the_label():
    model = layer(CLASSIFIER)
    true = evaluate(model, X).values
    two, one = (Victim(model, top_k=k).answer(X).values for k in (2, 1))
    assert np.array_equal(two, np.where(true == true.min(axis=1, keepdims=True), 0, true))
    assert np.array_equal(one, np.eye(3)[true.argmax(axis=1)])
    assert Victim(model, top_k=2).describe().top_k == 2


@pytest.mark.parametrize("model", [random_model(3, 1), layer(CLASSIFIER, outputs=1, link="none")])
def test_top_k_needs_several_outputs(model):
    with pytest.raises(InputError, match="--top-k needs"):
        Victim(model, top_k=1)


@pytest.mark.parametrize("mode", ["fresh", "fixed"])
def test_each_entry_has_noise_of_its_own(mode):
    model = layer(CLASSIFIER)
    victim = Victim(model, noise=0.1, noise_mode=mode, seed=0)
    first, again = (victim.answer(X).values - evaluate(model, X).values for _ in range(2))
    assert 0.08 < first.std() < 0.12 and abs(np.corrcoef(first.T)[0, 1]) < 0.3
    assert np.array_equal(first, again) == (mode == "fixed")


def test_the_other_defences_apply_too():
    model, tokens = layer(CLASSIFIER), [[[0.26, 0.5, -0.14]]]
    victim = Victim(model, "decimals:2", input_precision="decimals:1", max_norm=1, quota=1)
    with pytest.raises(Refusal, match="norm"):
        victim.answer([[[1, 1, 1]]])
    wanted = evaluate(model, [[[0.3, 0.5, -0.1]]]).values.round(2)
    assert np.array_equal(victim.answer(tokens).values, wanted)
    with pytest.raises(Refusal, match="quota"):
        victim.answer(tokens)
    with pytest.raises(Refusal, match="overflows"):
        Victim(model, compute="float32", top_k=1).answer([[[1e30] * 3] * 2])


def test_a_module_is_served_from_its_function(tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODULE)
    victim = Victim(f"{tmp_path / 'own.py'}:build")
    assert (victim.dim, victim.describe().compute) == (3, "float32")
    assert victim.answer(X).values.shape == (100, 2)


@pytest.mark.parametrize(("asked", "cap"), [(None, 6), (100, 6), (2, 2)])
def test_a_whole_model_takes_its_input_width_and_no_more_tokens_than_positions(asked, cap):
    model, X = layer(VISION), np.ones((cap, 5))
    with client_of(model, max_length=asked, quota=1) as client:
        info = client.get("/v1/info").json()
        assert (info["dim"], info["max_length"]) == (5, cap)
        for tokens, code in ((np.ones((cap + 1, 5)), "too_long"), (X[:, :4], "wrong_dimension")):
            assert (
                code in refusal(client.post("/v1/query", json={"sequences": [tokens.tolist()]}))[1]
            )
        served = np.array(ask(client, [X.tolist()]), dtype=float)
    assert np.array_equal(served, evaluate(model, [X]).values)


def test_a_whole_model_is_served_behind_the_other_defences():
    model, X = layer(VISION, link="softmax"), sequences(5, (1, 3, 6) * 10)
    rules = {"input_precision": "decimals:1", "top_k": 2, "compute": "float32", "max_norm": 6}
    victim = Victim(model, "decimals:3", noise=1e-4, seed=0, **rules)
    true = evaluate(model, [x.round(1) for x in X.arrays()]).values
    served = victim.answer(X).values
    assert np.abs(served - true)[served != 0].max() < 1e-3 and (served == 0).sum() == len(X)
    with pytest.raises(Refusal, match="norm"):
        victim.answer(np.full((1, 1, 5), 3))


def test_a_whole_model_is_marked_and_watched():
    model, rng = layer(VISION), np.random.default_rng(0)
    victim, X = Victim(model, mark=0.05, alarm="report", seed=0), rng.normal(size=(400, 6, 5))
    true = evaluate(model, X).values
    mark = victim.answer(X, "honest").values - true
    assert 0.025 < np.sqrt(np.mean(mark**2) / true.var(axis=0).mean()) < 0.1
    victim.answer(30 * X, "thief")
    assert victim.alarms() == ["thief"]


def test_the_limit_on_work_counts_every_layer_at_its_own_width():
    def work(**changes):
        model = layer(ENCODER | {"dim": 32, "pooling": "mean"}, **changes)
        queries = Queries.of(np.ones((1, 200, model.dim)))
        return Victim(model)._engine.work.schedule(queries).work

    assert work(input_dim=1) > work() and 19 * work() < work(layers=20) < 25 * work()
    with client_of(layer(ENCODER, layers=100, pooling="mean")) as client:
        body = {"tokens": [[1, 2, 3, 4]], "sequences": [[0] * 256] * 100}
        assert refusal(client.post("/v1/query", json=body)) == (413, "too_much_work")
