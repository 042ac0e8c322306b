"""KServe v1 and v2 and MLflow, against stand-ins. tests/real_servers has the real ones."""

import json
from contextlib import closing

import numpy as np
import pytest

from attention_core import InputError, Queries, random_model, save_model
from extractor import HttpEndpoint
from extractor.run.collector import Collector
from extractor.run.progress import Progress
from tests.support.client import extractor, no_backoff
from tests.support.scripted_server import not_found, scripted_server
from victim_server import Victim

PATHS = {
    "kserve-v1": "/v1/models/m:predict",
    "kserve-v2": "/v2/models/m/infer",
    "mlflow": "/invocations",
}
TWO_QUERIES = Queries.of([[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 0.1]]])
DENSE = [[[1.0, 2.0], [3.0, 4.0]], [[5.0, 6.0], [7.0, 0.1]]]


def tensor(name, shape, data, datatype="FP32"):
    return {"name": name, "shape": shape, "datatype": datatype, "data": data}


def stand_in(protocol):
    def script(exchange):
        assert exchange.path == PATHS[protocol]
        request = json.loads(exchange.body)
        if protocol == "kserve-v2":
            (given,) = request["inputs"]
            x = np.reshape(given["data"], given["shape"])
        else:  # fails unless all sequences have one length
            x = np.array(request["instances" if protocol == "kserve-v1" else "inputs"])
        y = exchange.server.victim.answer(x).values.tolist()
        v2 = {"outputs": [tensor("y", [len(y), 1], y)]}
        exchange.reply(200, v2 if protocol == "kserve-v2" else {"predictions": y})

    return script


def exchange_with(protocol, reply, metadata=None, **options):
    """Returns the request that two queries make, their answers, and what the endpoint states."""
    on_get = (lambda e: e.reply(200, metadata)) if metadata else not_found
    with (
        scripted_server(None, lambda e: e.reply(200, reply), on_get) as server,
        closing(HttpEndpoint(server.url + PATHS[protocol], protocol=protocol, **options)) as end,
    ):
        info = end.describe()
        answers = Collector(end, None, Progress()).ask_unstored(TWO_QUERIES).numbers
    return json.loads(server.seen[0].body), answers.values.tolist(), info


@pytest.mark.slow
@pytest.mark.parametrize("protocol", PATHS)
def test_a_float32_model_is_extracted(protocol, tmp_path):
    model = random_model(3, 2, seed=3)
    save_model(model, tmp_path / "truth.json")
    victim = Victim(model, "float32", compute="float32")
    with scripted_server(victim, stand_in(protocol), not_found) as server:
        url, flags = server.url + PATHS[protocol] + "/", ("--protocol", protocol, "--dim", 3)
        assert extractor("plan", url, "--run", tmp_path, "--heads", 2, *flags).status == 0
        assert extractor("collect", tmp_path).status == 0
        assert extractor("attack", url, "--run", tmp_path, "--heads", 2, *flags).status == 0
    result = extractor("recover", tmp_path, "--json").json
    assert (result["status"], result["precision"]) == ("recovered", "float32")
    figures = extractor("compare", tmp_path / "truth.json", tmp_path / "model.json", "--json").json
    assert float(figures["error"]) < 1e-3


@pytest.mark.parametrize(
    ("protocol", "options", "request_"),
    [
        ("kserve-v1", {}, {"instances": DENSE}),
        ("kserve-v1", {"input_name": "x"}, {"instances": [{"x": DENSE[0]}, {"x": DENSE[1]}]}),
        ("mlflow", {}, {"inputs": DENSE}),
        ("mlflow", {"input_name": "x"}, {"inputs": {"x": DENSE}}),
        (
            "kserve-v2",
            {"input_name": "x", "input_type": "fp64"},
            {"inputs": [tensor("x", [2, 2, 2], np.ravel(DENSE).tolist(), "FP64")]},
        ),
    ],
)
def test_requests_have_the_protocol_s_form(protocol, options, request_):
    reply = {"predictions": [0, 0], "outputs": [tensor("y", [2], [0, 0])]}
    assert exchange_with(protocol, reply, **options)[0] == request_


@pytest.mark.parametrize(
    ("protocol", "options", "reply"),
    [
        ("kserve-v1", {}, [1, 0.0]),
        ("kserve-v1", {}, [[1], [0]]),
        ("kserve-v1", {}, [True, False]),
        ("kserve-v1", {"output_index": 1}, [[9, 1, 9], [9, 0, 9]]),
        ("kserve-v1", {"output_index": -2}, [[[9, 9], [1, 9]], [[9, 9], [0, 9]]]),
        ("kserve-v1", {"output_name": "b"}, [{"a": 9, "b": [1]}, {"a": 9, "b": [0]}]),
        ("mlflow", {}, [{"0": 1}, {"0": 0}]),
        ("mlflow", {"output_name": "b"}, {"a": [9, 9], "b": [1, 0]}),
        ("kserve-v2", {}, [tensor("y", [2], [1, 0])]),
        ("kserve-v2", {}, [tensor("y", [2, 1], [[1], [0]])]),
        ("kserve-v2", {"output_index": 1}, [tensor("y", [2, 3], [9, 1, 9, 9, 0, 9])]),
        ("kserve-v2", {"output_name": "b"}, [tensor("a", [1], [9]), tensor("b", [2], [1, 0])]),
    ],
)
def test_the_answer_is_found_in_every_form_of_reply(protocol, options, reply):
    field = "outputs" if protocol == "kserve-v2" else "predictions"
    assert exchange_with(protocol, {field: reply}, **options)[1] == [1, 0]


@pytest.mark.parametrize(
    ("protocol", "options", "reply", "said"),
    [
        ("kserve-v1", {}, {"predictions": [[1, 2], [3, 4]]}, "choose one with --output-index"),
        ("kserve-v1", {"output_index": 2}, {"predictions": [[1, 2], [3, 4]]}, "no --output-index"),
        ("kserve-v1", {}, {"outputs": [1, 2]}, 'no list named "predictions"'),
        ("mlflow", {}, {"predictions": {"a": [1, 2], "b": [1, 2]}}, "'a', 'b'.*--output-name"),
        ("kserve-v2", {}, {"outputs": ["1", "2"]}, "not tensors"),
        ("kserve-v2", {}, {"outputs": [tensor("y", None, [1, 2])]}, "no valid shape"),
        ("kserve-v2", {"output_name": "z"}, {"outputs": [tensor("y", [2], [1, 2])]}, "named"),
    ],
)
def test_a_reply_that_needs_other_flags_says_so(protocol, options, reply, said):
    with pytest.raises(InputError, match=said):
        exchange_with(protocol, reply, **options)


@pytest.mark.parametrize("shape", [[2], [2, 3]])
def test_a_tensor_that_does_not_match_its_shape_or_batch_is_not_used(shape):
    reply = {"outputs": [tensor("y", shape, [1, 2, 3, 4])]}
    with no_backoff(), pytest.raises(Exception, match="4 numbers of shape"):
        exchange_with("kserve-v2", reply, output_index=0)


def test_v2_metadata_fills_in_what_the_flags_leave_open():
    metadata = {
        "inputs": [{"name": "tokens", "datatype": "FP16", "shape": [-1, -1, 2]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
    }
    reply = {"outputs": [tensor("y", [2], [1, 0])]}
    request, _, info = exchange_with("kserve-v2", reply, metadata)
    assert (request["inputs"][0]["name"], request["inputs"][0]["datatype"]) == ("tokens", "FP16")
    assert (info.dim, info.precision, info.input_precision) == (2, "float32", "float16")
    request, _, info = exchange_with("kserve-v2", reply)
    assert (request["inputs"][0]["datatype"], info.input_precision) == ("FP32", "float32")
