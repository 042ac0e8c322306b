"""Open Inference with binary tensors, against a stand-in. tests/real_servers has Triton."""

import json

import numpy as np
import pytest

from tests.support.scripted_server import not_found
from tests.support.stand_ins import assert_recovered, attack, block, stand_in

HEADER, TYPES = "Inference-Header-Content-Length", {"FP16": "<f2", "FP32": "<f4"}


def like_triton(takes, gives, *, lists_extension, spoil=lambda data: data):
    pages = {
        "/v2/models/m": {
            "inputs": [{"name": "x", "datatype": takes, "shape": [-1, -1, 3]}],
            "outputs": [{"name": name, "datatype": type} for name, type in gives.items()],
        },
        "/v2/models/m/config": {"max_batch_size": 8},
        **({"/v2": {"extensions": ["binary_tensor_data"]}} if lists_extension else {}),
    }

    def script(exchange):
        size = int(exchange.headers.get(HEADER, len(exchange.body)))
        request, raw = json.loads(exchange.body[:size]), exchange.body[size:]
        (x,) = request["inputs"]
        wanted = [output["name"] for output in request.get("outputs", ())] or list(gives)
        assert x["shape"][0] <= 8
        if not raw and "FP16" in (takes, *map(gives.get, wanted)):
            return exchange.reply(400, {"error": "FP16 data via JSON is not supported"})
        X = np.frombuffer(raw, TYPES[takes]) if raw else np.array(x["data"])
        y = block(X.reshape(x["shape"]))
        outputs = [{"name": n, "datatype": gives[n], "shape": [len(y), 1]} for n in wanted]
        if not raw:
            return exchange.reply(200, {"outputs": [o | {"data": y.tolist()} for o in outputs]})
        parts = [(y * (name == "y")).astype(TYPES[gives[name]]).tobytes() for name in wanted]
        for output, part in zip(outputs, parts, strict=True):
            output["parameters"] = {"binary_data_size": len(part)}
        head = json.dumps({"outputs": outputs}).encode()
        return exchange.reply(200, head + spoil(b"".join(parts)), {HEADER: len(head)})

    def on_get(exchange):
        exchange.reply(200, pages[exchange.path]) if exchange.path in pages else not_found(exchange)

    return stand_in(script, on_get, "/v2/models/m/infer")


@pytest.mark.slow
@pytest.mark.parametrize("lists_extension", [True, False])
def test_half_precision_tensors(lists_extension, tmp_path):
    with like_triton("FP16", {"y": "FP16"}, lists_extension=lists_extension) as server:
        outcome = attack(server, tmp_path, "--protocol", "kserve-v2")
    assert_recovered(outcome, tmp_path, 1e-2)
    assert sum(HEADER.lower() not in seen.headers for seen in server.seen) == (not lists_extension)


@pytest.mark.slow
@pytest.mark.parametrize("lists_extension", [True, False])
def test_only_the_named_output_is_asked_for(lists_extension, tmp_path):
    flags = ("--protocol", "kserve-v2")
    with like_triton("FP32", {"h": "FP16", "y": "FP32"}, lists_extension=lists_extension) as server:
        if lists_extension:
            assert (
                "['h', 'y']; choose one with --output-name" in attack(server, tmp_path, *flags).err
            )
        assert_recovered(attack(server, tmp_path, *flags, "--output-name", "y"), tmp_path)


@pytest.mark.parametrize(
    ("spoil", "said"),
    [(lambda data: data[:-1], "another size"), (lambda data: b"\xff" * len(data), "NaN")],
)
def test_spoilt_tensors_are_not_used(spoil, said, tmp_path):
    with like_triton("FP32", {"y": "FP32"}, lists_extension=True, spoil=spoil) as server:
        result = attack(server, tmp_path, "--protocol", "kserve-v2").json
    assert result["status"] == "incomplete" and said in result["cause"]
