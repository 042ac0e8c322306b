"""What metadata states of a model's inputs: shapes, batches, and further inputs."""

import json

import numpy as np
import pytest

from attention_core import InputError, Queries
from attention_core.data.space import SEQUENCES
from extractor import HttpEndpoint, Stopped
from tests.extractor.endpoints.asking import (
    ask,
    described,
    last_request,
    open_inference,
    pages,
    sequences,
    tf_serving,
)
from tests.support.stand_ins import instances, stand_in

V1, V2 = {"protocol": "kserve-v1"}, {"protocol": "kserve-v2"}
TOKENS, MASK = ("FP32", [-1, -1, 3]), ("INT64", [-1, -1])
NO_BATCHING = {"max_batch_size": 0}
ONE_QUERY = sequences(1, 2)
ITS_TOKENS = ONE_QUERY.tokens.values[ONE_QUERY.indices].tolist()


def sums(queries):
    tokens = queries.tokens.values[queries.indices]
    return tokens.reshape(len(queries), -1).sum(1, keepdims=True).tolist()


def batch_sums(x):
    return x.reshape(len(x), -1).sum(1)


@pytest.mark.parametrize(
    ("stated", "output", "shape", "length", "dim"),
    [
        ([-1, -1, 3], [-1, 1], (-1, 3), None, 3),
        ([-1, 12], [-1, 1], (12,), None, None),
        ([-1, 4, -1], [-1], (4, -1), 4, None),
        ([-1, 4, 3], [-1], (4, 3), 4, 3),
        ([-1, 3, 8, 8], [-1, 10], (3, 8, 8), None, None),
        ([4, -1, 3], [4, 1], (-1, 3), None, 3),
        ([1, 12], [1], (12,), None, None),
        ([5, 3], [5, 1], (3,), None, None),
        ([5, 3], [1], (5, 3), 5, 3),
        ([-1, 3], [1], (-1, 3), None, 3),
        ([12], [1], (12,), None, None),
        ([3, 8, 8], [10], (3, 8, 8), None, None),
        ([-1], [-1], None, None, None),
        (None, [-1], None, None, None),
    ],
)
def test_the_shape_of_one_input_is_reported(stated, output, shape, length, dim):
    with (
        open_inference({"x": ("FP32", stated)}, None, output) as v2,
        tf_serving({"x": ("FLOAT", stated)}, None, output=output) as v1,
    ):
        for info in described(v2.url, **V2), described(v1.url, **V1):
            assert (info.shape, info.length, info.dim) == (shape, length, dim)


def test_tf_serving_s_types_are_obeyed():
    with tf_serving({"x": ("HALF", [-1, -1, 3])}, None) as server:
        assert described(server.url, **V1).input_precision == "float16"
    with tf_serving({"x": ("INT32", [-1, 1, 2])}, {"predictions": [[0.5]]}) as server:
        ask(server.url, Queries.of([[[3.0, 4.0]]]), **V1)
    assert last_request(server) == '{"instances": [[[3, 4]]]}'


@pytest.mark.parametrize(
    "metadata",
    [
        {"inputs": [3, {"shape": "wide", "datatype": []}], "outputs": {}},
        {"metadata": {"signature_def": {"signature_def": {"serving_default": {"inputs": [1]}}}}},
    ],
)
def test_metadata_of_another_form_states_nothing(metadata):
    for path, options in ("/v2/models/m/infer", V2), ("/v1/models/m:predict", V1):
        with stand_in(None, lambda e: e.reply(200, metadata), path) as server:
            assert described(server.url, **options).shape is None


def test_a_stated_batch_cannot_fill_the_memory():
    with (
        open_inference({"x": ("FP32", [10**8, -1, 3])}, None) as server,
        pytest.raises(InputError, match="too large to send"),
    ):
        described(server.url, **V2)


@pytest.mark.parametrize(("fixed", "sent"), [(4, 12), (16, 16)])
def test_a_fixed_batch_is_padded_and_the_padding_is_counted(fixed, sent):
    queries = sequences(10)
    with open_inference({"x": ("FP32", [fixed, -1, 3])}, batch_sums, [fixed]) as server:
        assert ask(server.url, queries, **V2) == (sums(queries), sent)
        assert len(server.seen) * fixed == sent
        server.seen.clear()
        with pytest.raises(Stopped, match="budget of 11"):
            ask(server.url, queries, max_queries=11, **V2)
    assert len(server.seen) * fixed <= 11


@pytest.mark.parametrize(
    ("stated", "shape"), [([-1, 3], None), ([5, 3], None), ([15], (15,)), ([3, -1], (3, -1))]
)
def test_a_model_without_a_batch_axis_gets_one_query_a_request(stated, shape):
    queries, space = sequences(6), SEQUENCES.shaped(shape, 3) if shape else SEQUENCES
    with open_inference({"x": ("FP32", stated)}, lambda x: x.sum(), [1], NO_BATCHING) as server:
        assert ask(server.url, queries, space, **V2) == (sums(queries), 6)


def test_tf_serving_without_a_batch_axis_gets_the_columnar_format():
    with tf_serving({"x": ("FLOAT", [-1, 3])}, {"outputs": 0.5}, output=[]) as server:
        assert ask(server.url, ONE_QUERY, **V1) == ([[0.5]], 1)
    assert last_request(server) == json.dumps({"inputs": ITS_TOKENS})


def test_the_run_s_space_tells_rows_from_one_sequence_where_the_outputs_do_not():
    rows, one = sequences(4, 1), sequences(4)
    with open_inference({"x": ("FP32", [-1, 3])}, batch_sums, None) as server:
        assert ask(server.url, rows, SEQUENCES.shaped((3,)), **V2) == (sums(rows), 4)
        assert len(server.seen) == 1
    with open_inference({"x": ("FP32", [-1, 3])}, lambda x: x.sum(), None) as server:
        assert ask(server.url, one, **V2)[0] == sums(one)


@pytest.mark.parametrize("output", [[-1], [1]])
def test_a_server_that_leaves_the_batch_axis_out_of_its_metadata_still_gets_batches(output):
    def script(exchange):
        (x,) = json.loads(exchange.body)["inputs"]
        if len(x["shape"]) != 3:
            return exchange.reply(400, {"error": "too many indices"})
        y = batch_sums(np.reshape(x["data"], x["shape"])).tolist()
        return exchange.reply(200, {"outputs": [{"name": "y", "shape": [len(y)], "data": y}]})

    metadata = {"inputs": [{"name": "x", "shape": [-1, 3]}], "outputs": [{"shape": output}]}
    queries = sequences(12)
    with stand_in(script, pages({"/v2/models/m": metadata}), "/v2/models/m/infer") as server:
        assert ask(server.url, queries, **V2) == (sums(queries), 12 + (output == [1]))
    assert len(server.seen) <= 4


@pytest.mark.parametrize("extras", [["mask=1", "scale=2"], {"mask": True, "scale": [2.0]}])
def test_v2_s_further_inputs_are_filled_in_their_stated_shapes_and_types(extras):
    def model(tokens, mask, scale):
        assert mask.shape == tokens.shape[:2] and mask.dtype.kind == "i"
        return batch_sums(tokens * mask[..., None]) * scale / 2

    inputs, queries = {"mask": MASK, "tokens": TOKENS, "scale": ("FP32", [1])}, sequences(6)
    with open_inference(inputs, model) as server:
        assert ask(server.url, queries, extra_inputs=extras, **V2) == (sums(queries), 6)


def test_tf_serving_s_and_mlflow_s_further_inputs_are_filled():
    inputs = {"mask": ("BOOL", [-1, -1]), "x": ("FLOAT", [-1, -1, 3])}
    with tf_serving(inputs, {"predictions": [0]}) as server:
        ask(server.url, ONE_QUERY, extra_inputs=["mask=1"], **V1)
        row = {"x": ITS_TOKENS, "mask": [True, True]}
        assert last_request(server) == json.dumps({"instances": [row]})
        options = {"protocol": "mlflow", "extra_inputs": ["mask=1", "mode=[0.5]"]}
        url = server.url.replace("/v1/models/m:predict", "/invocations")
        ask(url, ONE_QUERY, input_name="x", **options)
        tensors = {"x": [ITS_TOKENS], "mask": [[1, 1]], "mode": [[0.5]]}
        assert last_request(server) == json.dumps({"inputs": tensors})
        with pytest.raises(InputError, match="needs --input-name"):
            ask(url, ONE_QUERY, **options)


def test_a_required_input_is_named_before_any_query():
    with (
        open_inference({"mask": MASK, "tokens": TOKENS}, None) as v2,
        tf_serving({"mask": ("FLOAT", [-1, -1, -1]), "tokens": ("FLOAT", [-1, -1, 3])}, None) as v1,
    ):
        for server, options in (v2, V2), (v1, V1), (v1, V1 | {"input_name": "tokens"}):
            with pytest.raises(InputError, match=r"beside 'tokens'.*--extra-input mask=1"):
                described(server.url, **options)


def test_without_metadata_the_server_s_complaint_leads_to_the_flag():
    def script(exchange):
        assert instances(exchange).ndim == 3
        exchange.reply(400, {"message": "Model is missing inputs ['mask']."})

    with stand_in(script) as server, pytest.raises(InputError, match="\nCheck --extra-input"):
        ask(server.url, ONE_QUERY, **V1)


def test_an_optional_input_is_left_out():
    config = {"input": [{"name": "mask", "optional": True}, {"name": "x", "optional": False}]}
    with open_inference({"mask": MASK, "x": TOKENS}, batch_sums, config=config) as server:
        assert ask(server.url, ONE_QUERY, **V2) == (sums(ONE_QUERY), 1)
    inputs = {"mask": ("INT32", [-1, -1]), "x": ("FLOAT", [-1, -1, 3])}
    with tf_serving(inputs, {"predictions": [0]}, defaults=["mask"]) as server:
        ask(server.url, ONE_QUERY, **V1)
    assert last_request(server) == json.dumps({"instances": [{"x": ITS_TOKENS}]})


def test_input_name_is_tried_alone_where_nothing_says_that_the_others_are_required():
    with open_inference({"mask": MASK, "x": TOKENS}, None) as server:
        with pytest.raises(InputError, match=r"expected 2 inputs\nCheck --extra-input"):
            ask(server.url, ONE_QUERY, input_name="x", **V2)
        assert [x["name"] for x in json.loads(server.seen[0].body)["inputs"]] == ["x"]


@pytest.mark.parametrize(
    ("extras", "said"),
    [
        (["mask"], "NAME=VALUE"),
        (["mask="], "NAME=VALUE"),
        ({"mask": [[1], [1, 2]]}, "NAME=VALUE"),
        (3, "NAME=VALUE"),
        (["maks=1"], "names 'maks', but the model's inputs are"),
        (["mask=0.5"], "does not fit 'mask', which takes INT64"),
        (["mask=[1, 1, 1]"], "does not fit 'mask'"),
    ],
)
def test_a_wrong_extra_input_is_explained(extras, said):
    with open_inference({"mask": MASK, "x": TOKENS}, None) as server:
        with pytest.raises(InputError, match=said):
            ask(server.url, ONE_QUERY, extra_inputs=extras, **V2)
        assert not server.seen


def test_extra_inputs_are_recorded_without_secrets():
    record = HttpEndpoint("127.0.0.1:1", extra_inputs=["mask=1"], **V2).record()
    assert record["extra_inputs"] == {"mask": 1}
    assert HttpEndpoint.from_record(json.loads(json.dumps(record))).record() == record
    record = HttpEndpoint("127.0.0.1:1", extra_inputs=["api_key=swordfish"], **V2).record()
    assert "swordfish" not in json.dumps(record)
    with pytest.raises(InputError, match="--extra-input had a secret"):
        HttpEndpoint.from_record(record)
