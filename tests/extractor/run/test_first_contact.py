"""Servers with limits that they do not state, over real sockets."""

import json
import threading
import time

import numpy as np
import pytest

import extractor as api
from attention_core import Queries, random_model
from tests.support.client import extractor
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


def padded(X, length):
    return np.pad(X, ((0, 0), (length - X.shape[1], 0), (0, 0)))


def sent(server):
    return [np.array(json.loads(seen.body)["instances"]) for seen in server.seen]


def sharing(combine):
    """A server that answers a request together with all others that arrive within a moment."""
    waiting, lock = [], threading.Lock()

    def script(exchange):
        mine = [instances(exchange)]
        with lock:
            for group in waiting:
                group.append(mine[0])
                mine.append(group[0])
            waiting.append(mine)
        time.sleep(0.02 if len(mine[0]) == 1 else 0.005)
        with lock:
            waiting[:] = [group for group in waiting if group is not mine]
        exchange.reply(200, {"predictions": combine(mine[0], mine[1:]).tolist()})

    return script


@pytest.mark.slow
def test_a_plain_server_costs_few_queries_and_is_met_once(tmp_path):
    with stand_in(predicting()) as server:
        outcome = attack(server, tmp_path, *V1)
        assert_recovered(outcome, tmp_path)
        result, batches = outcome.json, sent(server)
        assert attack(server, tmp_path, *V1).json["queries"] == result["queries"]
        assert sum(map(len, sent(server))) <= result["queries_sent"] + 12
    assert 0 < result["rounds"]["first contact"] < 36
    assert result["queries_sent"] == sum(map(len, batches))
    assert result["queries_sent"] == result["queries"] + result["verification_queries"]
    assert len(batches[0]) == 1 and np.abs(batches[0]).max() <= 0.25
    assert max(np.abs(X).max() for X in batches) <= 16


@pytest.mark.slow
def test_a_server_that_pads_concurrent_requests(tmp_path):
    def pad_to_the_longest(X, others):
        return block(padded(X, max(Y.shape[1] for Y in [X, *others])))

    with stand_in(sharing(pad_to_the_longest)) as server:
        assert_recovered(attack(server, tmp_path, *V1), tmp_path)


@pytest.mark.slow
def test_a_server_whose_requests_disturb_each_other(tmp_path):
    with stand_in(sharing(lambda X, others: block(X) + 0.1 * len(others))) as server:
        outcome = attack(server, tmp_path, *V1)
    assert_recovered(outcome, tmp_path)
    assert "--concurrency 1" in outcome.err


@pytest.mark.slow
def test_answers_that_depend_on_the_batch_are_asked_alone_even_after_resuming(tmp_path):
    with stand_in(predicting(lambda X: block(X + 0.1 * (X - X.mean(axis=0))))) as server:
        assert attack(server, tmp_path, *V1, "--max-queries", 110).status != 0
        outcome = attack(server, tmp_path, *V1)
    assert_recovered(outcome, tmp_path)
    assert "batch" in outcome.json["remarks"][0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("most", "status"), [(8, 400), (1, 400), (3, 422), (20, 500)])
def test_the_largest_batch_is_found(most, status, tmp_path):
    with stand_in(predicting(block, lambda X: len(X) > most and "too many", status)) as server:
        outcome = attack(server, tmp_path, *V1)
    assert_recovered(outcome, tmp_path)
    assert sum(map(len, server.refused)) <= 6 * most
    assert "--dim" not in outcome.text


@pytest.mark.slow
@pytest.mark.parametrize(("low", "high"), [(-5, 5), (-1, 1), (0, 1), (0, 255), (-2, 10)])
def test_a_range_is_found_with_few_refusals(low, high, tmp_path):
    def objection(X):
        return (X.min() < low or X.max() > high) and "out of range"

    with stand_in(predicting(block, objection)) as server:
        outcome = attack(server, tmp_path, *V1)
        assert_recovered(outcome, tmp_path)
        assert len(server.refused) <= 6 and all(len(X) == 1 for X in server.refused)
        server.refused.clear()
        outcome = attack(server, tmp_path, *V1, "--input-range", f"{low},{high}", "--fresh")
    assert_recovered(outcome, tmp_path, 1e-2)
    assert not server.refused


def test_an_unstated_norm_cap_is_kept(tmp_path):
    with stand_in(predicting(block, lambda X: np.linalg.norm(X, axis=2).max() > 3 and "no")) as s:
        assert_recovered(attack(s, tmp_path, *V1), tmp_path)


@pytest.mark.slow
def test_bounds_that_show_late_restart_the_attack_and_never_count_as_resisting(tmp_path):
    """Fixed decimals make `fit` stretch its probes, far beyond what the first contact tried."""
    script = predicting(lambda X: block(X).round(2), lambda X: np.abs(X).max() > 40 and "large")
    with stand_in(script) as server:
        outcome = attack(server, tmp_path, *V1, "--max-queries", 3000)
    assert_recovered(outcome, tmp_path, 1e-2)
    assert "between -40 and 40" in outcome.err
    assert outcome.json["queries_sent"] == sum(map(len, sent(server)))


def as_mlflow_says_it(length):
    def objection(X):
        return X.shape[1] != length and (
            f"Failed to enforce schema of data '{np.tile(X, 2000).tolist()}' with a schema. "
            f"{'So on. ' * 150} Error: Shape of input {X.shape} does not match (-1, {length}, 3)."
        )

    return predicting(block, objection)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("flags", [(), ("--length", 5)])
def test_one_length(flags, tmp_path):
    with stand_in(as_mlflow_says_it(5)) as server:
        outcome = attack(server, tmp_path, *V1, *flags)
    assert_recovered(outcome, tmp_path)
    assert not server.refused if flags else "--length 5" in outcome.err


def test_the_cause_at_the_end_of_a_long_message_is_shown(tmp_path):
    with stand_in(as_mlflow_says_it(5)) as server:
        outcome = attack(server, tmp_path, *V1, "--length", 4)
    assert outcome.status == 2 and len(outcome.err) < 1200
    assert "does not match (-1, 5, 3)" in outcome.err and "--length" in outcome.err


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("least", "most"), [(1, 6), (4, 100)])
def test_other_limits_on_the_length(least, most, tmp_path):
    with stand_in(predicting(block, lambda X: not least <= X.shape[1] <= most and "no")) as server:
        assert_recovered(attack(server, tmp_path, *V1), tmp_path)


def test_dropout_is_named_before_the_attack_starts(tmp_path):
    rng = np.random.default_rng(0)
    with stand_in(predicting(lambda X: block(X * (rng.random(X.shape) > 0.1) / 0.9))) as server:
        outcome = attack(server, tmp_path, *V1, "--max-queries", 300)
    assert 0 <= outcome.err.index("dropout") < outcome.err.index("Method:")
    assert "vary" in outcome.json["remarks"][0]
    assert outcome.json["conclusion"] != "weights"


@pytest.mark.slow
def test_a_plan_is_not_bound_to_a_method_that_the_server_rules_out(tmp_path):
    with stand_in(as_mlflow_says_it(6)) as server:
        flags = ("--run", tmp_path, "--heads", 2, *V1, "--precision", "digits:60")
        assert "lean" in extractor("plan", server.url, *flags).out
        assert not server.seen
        extractor("collect", tmp_path, "--max-queries", 400)
    assert extractor("recover", tmp_path, "--json").json["method"] == "fit"


def test_a_function_is_met_in_the_same_way():
    def five_pixels(X):
        assert X.shape[1] == 5, "expected 5 tokens"
        assert X.min() >= 0
        return block(X)

    result = api.attack(api.CallableEndpoint(five_pixels, batched=True), dim=3, heads=2)
    assert result.status == "recovered"
    assert api.compare(MODEL, result.model).error < 1e-3


@pytest.mark.parametrize("precision", [None, "float32"])
def test_a_function_that_returns_infinity(precision):
    result = api.attack(lambda x: float("inf"), dim=2, heads=1, precision=precision)
    assert "'inf'" in result.cause and "overflow" in result.advice
    assert "same command" not in result.advice


def test_a_function_that_overflows_on_large_tokens_gets_small_ones():
    floats = random_model(3, 1, seed=2).in_floats()
    result = api.attack(
        lambda x: floats.outputs(Queries.of([x]))[0].round(3) if np.abs(x).max() < 70 else np.inf,
        dim=3,
        heads=1,
    )
    assert result.status == "recovered", result.reason


def test_a_tiny_budget_puts_the_first_contact_off(tmp_path):
    with stand_in(predicting(block, lambda X: X.shape[1] > 9 and "long")) as server:
        first = attack(server, tmp_path, *V1, "--max-queries", 30)
        assert "first contact" not in first.json["rounds"]
        outcome = attack(server, tmp_path, *V1)
    assert_recovered(outcome, tmp_path)
    assert "--max-length 9" in outcome.err


def test_an_outage_is_not_kept_as_a_limit(tmp_path):
    calls = iter(range(10**6))
    with stand_in(predicting(block, lambda X: 1 <= next(calls) <= 4 and "down", 500)) as server:
        outcome = attack(server, tmp_path, *V1)
    assert_recovered(outcome, tmp_path)
    assert len(server.refused) == 4 and "refused" not in outcome.err


@pytest.mark.slow
def test_a_server_of_pixels_is_met_with_a_sample_of_pixels(tmp_path):
    np.save(tmp_path / "pixels.npy", np.random.default_rng(0).random((200, 3, 3)))
    with stand_in(predicting(block, lambda X: (X.min() < 0 or X.max() > 1) and "no")) as server:
        outcome = attack(server, tmp_path / "run", *V1, "--inputs", tmp_path / "pixels.npy")
    assert_recovered(outcome, tmp_path / "run", 1e-2)


@pytest.mark.slow
def test_a_norm_cap_just_above_the_first_query(tmp_path):
    with stand_in(predicting(block, lambda X: np.linalg.norm(X, axis=2).max() > 0.4 and "no")) as s:
        outcome = attack(s, tmp_path, *V1, "--max-queries", 400)
    assert "and 0.125;" in outcome.err and outcome.json["fidelity_error"] < 0.1
