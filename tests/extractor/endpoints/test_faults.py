"""The client against a server that misbehaves, over real sockets."""

import itertools
import random
import socket
import threading
import time
from email.utils import formatdate

import pytest

from tests.support.client import (
    PAPER,
    PAPER_QUERIES,
    extractor,
    no_backoff,
    small_victim,
    stored_answers,
)
from tests.support.scripted_server import FAULTS, answer, describe, scripted_server

_SLOW = ("stall", "drip")


@pytest.fixture(autouse=True)
def _quick_retries():
    with no_backoff():
        yield


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    run = tmp_path_factory.mktemp("clean")
    with scripted_server(small_victim()) as server:
        assert extractor("attack", server.url, "--run", run, *PAPER).status == 0
    return run


def attack(server, run, *flags):
    return extractor("attack", server.url, "--run", run, *PAPER, "--json", *flags)


def assert_same(run, clean):
    assert stored_answers(run) == stored_answers(clean)
    assert (run / "model.json").read_bytes() == (clean / "model.json").read_bytes()


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_is_retried_and_nothing_bad_is_stored(name, clean, tmp_path):
    def script(exchange):
        (FAULTS[name] if exchange.number in (0, 2) else answer)(exchange)

    with scripted_server(small_victim(), script) as server:
        outcome = attack(server, tmp_path, "--timeout", 0.4 if name in _SLOW else 60)
    assert outcome.status == 0, outcome.text
    assert outcome.json["queries_sent"] >= server.queries > PAPER_QUERIES
    assert_same(tmp_path, clean)


@pytest.mark.slow
def test_with_30_percent_failing_the_model_is_the_same(clean, tmp_path):
    rng, kinds = random.Random(0), itertools.cycle(FAULTS.values())
    script = [next(kinds) if rng.random() < 0.3 else answer for _ in range(1000)]

    def on_get(exchange):
        (FAULTS["html"], FAULTS["503"], describe)[min(3, len(server.gets)) - 1](exchange)

    with scripted_server(small_victim(), lambda e: script[e.number](e), on_get) as server:
        outcome = attack(server, tmp_path, "--batch-size", 1, "--timeout", 0.5)
    assert set(script[: len(server.seen)]) >= set(FAULTS.values())
    assert outcome.status == 0, outcome.text
    assert (outcome.json["queries"], outcome.json["verification_queries"]) == (69, 64)
    assert_same(tmp_path, clean)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("503", "503 Service Unavailable"),
        ("429 with seconds", "429 Too Many Requests"),
        ("dropped", "broke the connection"),
        ("html", "<html>Sign in</html>"),
        ("NaN", "'NaN' is not a finite"),
        ("too few", "64 outputs for 65 queries"),
        ("endless", "bytes that a reply may have"),
    ],
)
def test_a_lasting_fault_ends_incomplete_and_resumes(name, said, clean, tmp_path):
    def script(exchange):
        (FAULTS[name] if exchange.number else answer)(exchange)

    with scripted_server(small_victim(), script) as server:
        outcome = attack(server, tmp_path, "--retries", 2)
        assert (outcome.status, outcome.json["status"]) == (3, "incomplete")
        assert said in outcome.json["reason"]
        assert [seen.count for seen in server.seen] == [4, 65, 65, 65]
        assert stored_answers(tmp_path) == stored_answers(clean)[:4]
        server.script = answer
        assert attack(server, tmp_path).status == 0
    assert_same(tmp_path, clean)


def test_the_timeout_covers_the_whole_reply(tmp_path):
    with scripted_server(small_victim(), FAULTS["drip"]) as server:
        assert extractor("plan", server.url, "--run", tmp_path, *PAPER).status == 0
        outcome = extractor("collect", tmp_path, "--timeout", 0.3, "--retries", 0)
    assert outcome.status == 3
    assert "no whole reply within 0.3 s" in outcome.out
    assert "--timeout" in outcome.out


@pytest.mark.slow_after_first
@pytest.mark.parametrize("form", ["seconds", "date", "date by a slow clock"])
def test_retry_after_stops_every_worker(form, tmp_path):
    all_in_flight, refused_at = threading.Barrier(4), []

    def script(exchange):
        if 1 <= exchange.number <= 4 and all_in_flight.wait(60) == 0:
            now = time.time() - (3600 if "slow" in form else 0)
            dates = {"Date": now, "Retry-After": now + 1}
            headers = {name: formatdate(when, usegmt=True) for name, when in dates.items()}
            refused_at.append(time.monotonic())
            exchange.reply(429, b"", {"Retry-After": 1} if form == "seconds" else headers)
            told.set()
            return
        if 1 <= exchange.number <= 4:
            told.wait(60)
            time.sleep(0.1)
        answer(exchange)

    told = threading.Event()
    with scripted_server(small_victim(), script) as server:
        assert attack(server, tmp_path, "--batch-size", 8).status == 0
    assert min(seen.time for seen in server.seen[5:]) >= refused_at[0] + 1


def test_a_very_long_pause_is_not_sat_out_nor_ignored(tmp_path):
    with scripted_server(small_victim(), lambda e: e.reply(429, b"", {"Retry-After": 86400})) as s:
        outcome = attack(s, tmp_path)
    assert (outcome.status, len(s.seen)) == (3, 1)
    assert "86,400 s" in outcome.json["reason"]


def test_a_stated_rate_is_kept(tmp_path):
    with scripted_server(small_victim(rate=100)) as server:
        outcome = attack(server, tmp_path)
    assert outcome.status == 0
    assert max(seen.count for seen in server.seen) == 25
    assert outcome.json["queries_sent"] == PAPER_QUERIES  # so the server never said 429


def test_413_shrinks_the_batch_for_good(clean, tmp_path):
    def script(exchange):
        exchange.reply(413, b"") if exchange.seen.count > 10 else answer(exchange)

    with scripted_server(small_victim(), script) as server:
        assert attack(server, tmp_path, "--retries", 0).status == 0
    assert [seen.count for seen in server.seen if seen.count > 10] == [65, 32, 16]
    assert_same(tmp_path, clean)


def test_413_to_one_query_ends_the_run(tmp_path):
    with scripted_server(small_victim(), lambda e: e.reply(413, b"")) as server:
        outcome = attack(server, tmp_path)
    assert (outcome.status, [seen.count for seen in server.seen]) == (3, [4, 2, 1])


@pytest.mark.slow_after_first
@pytest.mark.parametrize("good_replies", [0, 1])
@pytest.mark.parametrize("status", [400, 401, 403, 404, 422, 501])
def test_a_permanent_refusal_is_not_retried(status, good_replies, tmp_path):
    def script(exchange):
        if exchange.number < good_replies:
            answer(exchange)
        else:
            exchange.reply(status, {"error": {"code": "no", "message": "not \x1b[2Jtoday"}})

    with scripted_server(small_victim(), script) as server:
        outcome = extractor("attack", server.url, "--run", tmp_path, *PAPER)
    assert len(server.seen) == good_replies + 1
    assert outcome.status == (3 if good_replies or status in (401, 403) else 2)
    assert f"answered {status}" in outcome.text
    assert "not \\x1b[2Jtoday" in outcome.text


def test_answers_in_flight_are_kept_when_another_request_is_refused(tmp_path):
    all_in_flight = threading.Barrier(4)

    def script(exchange):
        if (1 <= exchange.number <= 4 and all_in_flight.wait(60) == 0) or exchange.number > 4:
            exchange.reply(403, b"")
        else:
            time.sleep(0.1)
            answer(exchange)

    with scripted_server(small_victim(), script) as server:
        assert attack(server, tmp_path, "--batch-size", 8).status == 3
    assert len(stored_answers(tmp_path)) == 4 + 3 * 8


def test_retries_never_pass_the_budget(tmp_path):
    def script(exchange):
        (FAULTS["500"] if exchange.number % 2 else answer)(exchange)

    with scripted_server(small_victim(), script) as server:
        outcome = attack(server, tmp_path, "--batch-size", 8, "--max-queries", 100)
    assert outcome.status == 3
    assert 92 < outcome.json["queries_sent"] == server.queries <= 100


def test_a_server_that_is_down_costs_no_queries(tmp_path):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, but not listening
        url = f"127.0.0.1:{silent.getsockname()[1]}/v1/models/m:predict"
        flags = ("--protocol", "kserve-v1", "--dim", 3, "--json")
        outcome = extractor("attack", url, "--run", tmp_path, *PAPER, *flags)
    assert (outcome.status, outcome.json["queries_sent"]) == (3, 0)
    assert "cannot be reached (Connection refused)" in outcome.json["reason"]
