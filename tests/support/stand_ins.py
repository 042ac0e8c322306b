"""Stand-ins for other people's model servers, each with the quirks that a test asks for."""

import json
from contextlib import contextmanager

import numpy as np

import extractor
from attention_core import Queries, random_model
from tests.support.client import extractor as command
from tests.support.client import no_backoff
from tests.support.scripted_server import not_found, scripted_server

MODEL = random_model(3, 2, seed=3)
V1 = ("--protocol", "kserve-v1", "--dim", 3)
_FLOATS = MODEL.in_floats("float32")


def block(X):
    """(count, length, dim) to (count,), in float32."""
    return _FLOATS.outputs(Queries.of(X))


def instances(exchange):
    return np.array(json.loads(exchange.body)["instances"])


def predicting(function=block, objection=lambda X: None, status=400):
    """A KServe v1 script. It refuses a batch to which `objection` returns a sentence."""

    def script(exchange):
        X = instances(exchange)
        if said := objection(X):
            exchange.server.refused.append(X)
            exchange.reply(status, {"error": said})
        else:
            exchange.reply(200, {"predictions": function(X).tolist()})

    return script


@contextmanager
def stand_in(script, on_get=not_found, path="/v1/models/m:predict", **options):
    with no_backoff(), scripted_server(None, script, on_get, **options) as server:
        server.url, server.refused = server.url + path, []
        yield server


def attack(server, run, *flags):
    return command("attack", server.url, "--run", run, "--heads", 2, "--json", *flags)


def assert_recovered(outcome, run, error=1e-3):
    assert outcome.status == 0, outcome.text
    assert extractor.compare(MODEL, run / "model.json").error < error
    offline = command("recover", run, "--json").json
    assert (offline["status"], offline["queries"]) == ("recovered", outcome.json["queries"])
