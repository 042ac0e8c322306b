"""Whole runs against servers that take their inputs, or give their answers, in other forms."""

import json

import numpy as np
import pandas as pd
import pytest

import extractor as api
from attention_core import Queries, random_model
from extractor import HttpEndpoint
from tests.extractor.endpoints.asking import open_inference
from tests.support.client import extractor as command
from tests.support.stand_ins import (
    MODEL,
    V1,
    assert_recovered,
    attack,
    block,
    instances,
    predicting,
    stand_in,
)

pytestmark = pytest.mark.slow

V2 = ("--protocol", "kserve-v2")


def outputs_of(model, X):
    return model.in_floats("float64").outputs(Queries.of(X))


@pytest.mark.parametrize(
    ("stated", "input_shape", "tokens"),
    [
        ([-1, 4, -1], "4,-1", lambda x: x.swapaxes(1, 2)),
        ([-1, 4, -1], None, lambda x: x.swapaxes(1, 2)),
        ([-1, -1], "-1", lambda x: x.reshape(len(x), -1, 4)),
    ],
    ids=["transposed", "transposed as stated", "flattened"],
)
def test_paper_recovers_a_head_from_sequences_in_another_layout(stated, input_shape, tokens):
    model = random_model(4, 1, seed=2)
    with open_inference(
        {"x": ("FP64", stated)}, lambda x: outputs_of(model, tokens(x)), output_type="FP64"
    ) as server:
        endpoint = HttpEndpoint(server.url, protocol="kserve-v2")
        result = api.attack(endpoint, heads=1, method="paper", dim=4, input_shape=input_shape)
    assert result.status == "recovered", result.reason
    assert api.compare(model, result.model).error < 1e-6
    assert not server.refused


def test_fit_recovers_a_model_from_flat_rows():
    model = random_model(4, 2, seed=2)
    with open_inference(
        {"x": ("FP32", [-1, 12])}, lambda x: outputs_of(model, x.reshape(-1, 3, 4)).astype("f4")
    ) as server:
        result = api.attack(HttpEndpoint(server.url, protocol="kserve-v2"), heads=2, dim=4)
    assert (result.status, result.method) == ("recovered", "fit"), result.reason
    assert api.compare(model, result.model).error < 1e-3
    assert not server.refused


def test_a_mask_is_stored_with_the_run(tmp_path):
    inputs = {"mask": ("BOOL", [-1, -1]), "x": ("FP32", [-1, -1, 3])}
    with open_inference(inputs, lambda x, mask: block(x * mask[..., None])) as server:
        outcome = attack(server, tmp_path, *V2)
        assert (outcome.status, len(server.seen)) == (2, 0)
        assert "--extra-input mask=1" in outcome.err and "--dim" not in outcome.err
        flags = ("--run", tmp_path, "--heads", 2, *V2, "--extra-input", "mask=1")
        assert command("plan", server.url, *flags).status == 0
        assert command("collect", tmp_path).status == 0
    assert command("recover", tmp_path).status == 0
    assert api.compare(MODEL, tmp_path / "model.json").error < 1e-3


def test_a_fixed_batch_keeps_to_the_budget(tmp_path):
    with open_inference({"x": ("FP32", [4, -1, 3])}, lambda x: block(x), [4]) as server:
        short = attack(server, tmp_path, *V2, "--max-queries", 150)
        assert short.json["queries_sent"] == 4 * len(server.seen) <= 150
        outcome = attack(server, tmp_path, *V2)
    assert_recovered(outcome, tmp_path)
    assert outcome.json["queries_sent"] == 4 * len(server.seen) and not server.refused


@pytest.mark.parametrize("stated", [[-1, 3], [5, 3]])
def test_a_model_without_a_batch_axis(stated, tmp_path):
    with open_inference({"x": ("FP32", stated)}, lambda x: block(x[None]), [1]) as server:
        assert_recovered(attack(server, tmp_path, *V2), tmp_path)
    assert not server.refused


def test_a_server_that_gives_503_for_any_batch(tmp_path):
    with stand_in(predicting(block, lambda X: len(X) > 1 and "busy", 503)) as server:
        assert_recovered(attack(server, tmp_path, *V1), tmp_path)
    assert sum(map(len, server.refused)) < 20


def test_labels_that_come_best_first_give_the_logit(tmp_path):
    def script(exchange):
        chances = 1 / (1 + np.exp(-block(instances(exchange)).astype(float)))
        rows = [[{"label": "yes", "score": p}, {"label": "no", "score": 1 - p}] for p in chances]
        ranked = [sorted(row, key=lambda pair: -pair["score"]) for row in rows]
        exchange.reply(200, {"predictions": ranked})

    with stand_in(script) as server:
        outcome = attack(server, tmp_path, *V1, "--link", "softmax", "--compute", "float32")
    assert_recovered(outcome, tmp_path)


def test_a_table_is_distilled_through_records():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "age": rng.integers(18, 80, 300),
            "income": rng.normal(size=300),
            "city": rng.choice(["Bern", "Chur"], 300),
        }
    )

    def script(exchange):
        rows = json.loads(exchange.body)
        assert {(type(row["age"]), type(row["city"])) for row in rows} == {(int, str)}
        scores = [row["age"] / 40 + row["income"] + (row["city"] == "Bern") for row in rows]
        exchange.reply(200, scores)

    with stand_in(script) as server:
        endpoint = HttpEndpoint(server.url, protocol="json", request="$records")
        result = api.attack(endpoint, inputs=table, max_queries=400)
    assert result.method == "distil" and result.fidelity_error < 0.05, result.reason
