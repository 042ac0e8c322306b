"""Asking an endpoint directly, and strict stand-ins for servers that state their inputs."""

import json
from contextlib import closing

import numpy as np

from attention_core import Queries
from attention_core.data.columns import Column
from attention_core.data.space import SEQUENCES, InputSpace
from extractor import HttpEndpoint
from extractor.run.collector import Collector
from extractor.run.progress import Progress
from tests.support.scripted_server import not_found
from tests.support.stand_ins import stand_in

AGE, INCOME = Column("age", "whole"), Column("income")
CITY = Column("city", "categorical", categories=("Bern", "Zürich"))
TABLE = InputSpace((3,), 4, columns=(AGE, INCOME, CITY))
ROWS = Queries.of([[[31.0, 0.5, 0.0, 1.0]], [[47.0, 2.0, 1.0, 0.0]]])
RECORDS = [{"age": 31, "income": 0.5, "city": "Zürich"}, {"age": 47, "income": 2.0, "city": "Bern"}]


def sequences(count, length=5, dim=3):
    return Queries.of(np.random.default_rng(0).integers(-8, 9, (count, length, dim)) / 4)


def ask(url, queries, space=SEQUENCES, *, arrays=True, store=None, max_queries=None, **options):
    """Return the answers as lists, and the number of queries that the run counted."""
    with closing(HttpEndpoint(url, **options)) as endpoint:
        endpoint.describe()
        collector = Collector(endpoint, store, Progress(), max_queries, None, arrays, space)
        return [x.tolist() for x in collector.ask_unstored(queries).arrays()], collector.sent


def described(url, **options):
    with closing(HttpEndpoint(url, **options)) as endpoint:
        return endpoint.describe()


def pages(found):
    return lambda e: e.reply(200, found[e.path]) if e.path in found else not_found(e)


def fits(shape, stated):
    return len(shape) == len(stated) and all(
        wanted in (-1, size) for size, wanted in zip(shape, stated, strict=True)
    )


def open_inference(inputs, function, output=(-1,), config=None, output_type="FP32"):
    """`inputs` maps a name to its type and shape. It refuses any tensor that differs from those."""
    optional = [x["name"] for x in (config or {}).get("input", ()) if x["optional"]]
    metadata = {
        "inputs": [{"name": n, "datatype": t, "shape": s} for n, (t, s) in inputs.items()],
        "outputs": [{"name": "y", "datatype": output_type, "shape": output}] if output else [],
    }

    def script(exchange):
        given = {x["name"]: x for x in json.loads(exchange.body)["inputs"]}
        if not set(inputs) - set(optional) <= set(given) <= set(inputs):
            return exchange.reply(400, {"error": f"expected {len(inputs)} inputs"})
        for name, x in given.items():
            if x["datatype"] != inputs[name][0] or not fits(x["shape"], inputs[name][1]):
                exchange.server.refused.append(x)
                return exchange.reply(400, {"error": f"unexpected shape or type for {name}"})
        y = np.atleast_1d(
            function(**{name: np.reshape(x["data"], x["shape"]) for name, x in given.items()})
        )
        tensor = {"name": "y", "datatype": output_type, "shape": y.shape, "data": y.tolist()}
        return exchange.reply(200, {"outputs": [tensor]})

    found = {"/v2/models/m": metadata} | ({"/v2/models/m/config": config} if config else {})
    return stand_in(script, pages(found), "/v2/models/m/infer")


def tf_metadata(inputs, output=(-1, 1), defaults=()):
    def tensor(name, dtype, shape):
        axes = [{"size": str(size), "name": ""} for size in shape or ()]
        sizes = {"dim": axes, "unknown_rank": shape is None}
        return {"dtype": f"DT_{dtype}", "tensor_shape": sizes, "name": f"serving_default_{name}:0"}

    signatures = {
        "__saved_model_init_op": {"inputs": {}, "outputs": {"op": tensor("op", "INVALID", None)}},
        "serving_default": {
            "inputs": {name: tensor(name, *stated) for name, stated in inputs.items()},
            "outputs": {"y": tensor("y", "FLOAT", output)},
            "method_name": "tensorflow/serving/predict",
            "defaults": {name: {"dtype": "DT_FLOAT"} for name in defaults},
        },
    }
    return {
        "model_spec": {"name": "m", "signature_name": "", "version": "1"},
        "metadata": {"signature_def": {"signature_def": signatures}},
    }


def tf_serving(inputs, reply, **stated):
    metadata = {"/v1/models/m/metadata": tf_metadata(inputs, **stated)}
    return stand_in(lambda e: e.reply(200, reply), pages(metadata))


def last_request(server):
    """As text, in which 1 and 1.0 differ."""
    return json.dumps(json.loads(server.seen[-1].body))
