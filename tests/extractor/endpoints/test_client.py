"""`HttpEndpoint` and the other endpoints, when nothing goes wrong but the user's input."""

import asyncio
import json
import threading
from contextlib import closing
from decimal import Decimal

import numpy as np
import pytest

import extractor as api
from attention_core import InputError, Numbers, Queries, evaluate, random_model
from extractor import CallableEndpoint, HttpEndpoint
from extractor.run.collector import Collector
from extractor.run.progress import Progress
from extractor.run.survey import infer_precision
from tests.support.client import PAPER, PAPER_QUERIES, extractor, small_victim
from tests.support.scripted_server import not_found, scripted_server


def ask(endpoint, queries):
    return Collector(endpoint, None, Progress()).ask_unstored(queries).numbers


def random_queries(count, lengths=(1, 2, 5), seed=0):
    rng = np.random.default_rng(seed)
    return Queries.of(rng.normal(size=(lengths[n % len(lengths)], 3)) for n in range(count))


@pytest.fixture
def server():
    with scripted_server(small_victim()) as running:
        yield running


def test_a_clean_run_sends_each_query_once_and_starts_small(server):
    result = api.attack(server.url, heads=2, method="paper")
    assert result.status == "recovered"
    assert result.queries_sent == result.queries + result.verification_queries == PAPER_QUERIES
    assert [seen.count for seen in server.seen] == [4, 65, 64]
    assert not [thread for thread in threading.enumerate() if thread.name == "extractor-http"]


def test_it_works_inside_a_running_event_loop(server):
    async def notebook_cell():
        return api.attack(HttpEndpoint(server.url), heads=2)

    assert asyncio.run(notebook_cell()).status == "recovered"


def test_one_connection_serves_many_rounds(server):
    with closing(HttpEndpoint(server.url)) as endpoint:
        for seed in range(30):
            ask(endpoint, random_queries(3, seed=seed))
    assert len(server.seen) == 30
    assert len({seen.client_port for seen in server.seen}) <= 2  # an idle one may expire


@pytest.mark.parametrize(
    "tokens",
    [
        np.array([[0.1, 1e-7, -1 / 3], [5e-324, 1e22, 2.0**53 + 2], [1e-5, 123456.789e-20, 0]]),
        [["0." + "123456789" * 20, "1e-400", "-7"]],
    ],
)
def test_tokens_and_answers_keep_every_digit(tokens, server):
    queries = Queries.of([tokens])
    server.script = lambda e: e.reply(200, b'{"outputs": [0.%s]}' % (b"3" * 100))
    with closing(HttpEndpoint(server.url)) as endpoint:
        assert ask(endpoint, queries).decimals() == [Decimal("0." + "3" * 100)]
    sent = json.loads(server.seen[0].body, parse_float=str)["tokens"]
    assert [Decimal(x) for row in sent for x in row] == queries.tokens.decimals()


@pytest.mark.parametrize("stated", [{"max_batch": 7}, {"max_body_bytes": 2000}])
def test_batches_keep_to_the_stated_limits_and_answers_to_their_order(stated, server):
    server.on_get = lambda e: e.reply(200, stated)
    queries = random_queries(200)
    with closing(HttpEndpoint(server.url)) as endpoint:
        endpoint.describe()
        answers = ask(endpoint, queries)
    assert answers.decimals() == server.victim.answer(queries).decimals()
    assert server.queries == 200
    if "max_batch" in stated:
        assert max(seen.count for seen in server.seen) == 7
    else:
        assert 1400 < max(len(seen.body) for seen in server.seen) <= 2000


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/query/", "/docs#/default"])
def test_urls_are_understood_as_people_paste_them(ending, server):
    with closing(HttpEndpoint(server.url.removeprefix("http://") + ending)) as endpoint:
        assert endpoint.describe().dim == 3


def test_flags_stand_in_for_a_missing_info_page(server, tmp_path):
    server.on_get = not_found
    command = ("attack", server.url, "--run", tmp_path, *PAPER, "--json")
    outcome = extractor(*command)
    assert outcome.status == 2
    assert "/v1/info answered 404 Not Found: no such page" in outcome.err
    assert "--dim" in outcome.err
    result = extractor(*command, "--dim", 3).json
    assert (result["status"], result["precision"]) == ("recovered", "digits:60")


@pytest.mark.parametrize(
    ("reply", "said"),
    [
        ({"predictions": [1]}, '{"predictions": [1]}'),
        ([1, 2, 3, 4], "[1, 2, 3, 4]"),
        ({"outputs": [[1, 2]] * 4}, "2 numbers per query"),
    ],
)
def test_a_wrong_reply_shape_fails_on_the_first_small_request(reply, said, server, tmp_path):
    server.script = lambda e: e.reply(200, reply)
    outcome = extractor("attack", server.url, "--run", tmp_path, *PAPER)
    assert (outcome.status, server.queries) == (2, 4)
    assert said in outcome.err


def test_a_wrong_dimension_fails_on_the_first_small_request(server, tmp_path):
    outcome = extractor("attack", server.url, "--run", tmp_path, *PAPER, "--dim", 5)
    assert (outcome.status, server.queries) == (2, 4)
    assert "the model needs 3" in outcome.err
    assert extractor("attack", server.url, "--run", tmp_path, *PAPER).status == 0
    with pytest.raises(InputError, match="the model needs 3"):
        api.attack(small_victim(), heads=2, dim=5)


def test_nonsense_on_the_info_page_is_named(server):
    server.on_get = lambda e: e.reply(200, {"dim": "three"})
    with pytest.raises(InputError, match="/v1/info: dim must be a whole number"):
        api.attack(server.url, heads=2)


@pytest.mark.parametrize("batched", [False, True])
def test_any_callable_is_an_endpoint(batched):
    model = random_model(3, 2, seed=1)

    def function(x):
        outputs = evaluate(model, x if batched else [x], "digits:60").to_mpmath()
        return outputs if batched else outputs[0]

    endpoint = CallableEndpoint(function, batched=True) if batched else function
    result = api.attack(endpoint, heads=2, dim=3, precision="digits:60")
    assert result.status == "recovered"
    assert api.compare(model, result.model).error < 1e-30


def test_a_callable_that_fails_or_returns_a_vector_is_explained():
    assert "ZeroDivisionError" in api.attack(lambda x: 1 / 0, heads=1, dim=2).cause
    assert api.attack(lambda x: float("nan"), heads=1, dim=2).status == "incomplete"
    with pytest.raises(InputError, match="2 numbers per query"):
        api.attack(lambda x: x[-1], heads=1, dim=2)


@pytest.mark.parametrize(
    "precision",
    ["float64", "float32", "float16", "bfloat16", "digits:6", "digits:40", "decimals:2"],
)
def test_the_precision_is_read_off_the_answers(precision):
    rng = np.random.default_rng(5)
    sequences = [rng.normal(0, size, (2, 3)) for size in (1, 0.1, 20) * 8]
    answers = small_victim(precision).answer(sequences)
    assert str(infer_precision(Numbers.parse(answers.strings().tolist()))) == precision


def test_plan_raises_a_public_error_when_the_server_is_down(tmp_path):
    import extractor as api

    with scripted_server(small_victim()) as server:
        url = server.url
    with pytest.raises(api.Stopped, match=url):
        api.plan(HttpEndpoint(url, retries=0), tmp_path, heads=2)
