"""Extraction from real model servers. run.sh runs this; plain pytest does not collect it.

KSERVE_PYTHON and MLFLOW_PYTHON name the interpreters of the servers' environments.
"""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from attention_core import random_model, save_model
from tests.support.client import extractor
from victim_server.serving import listen, url_of

V1 = ("/v1/models/block:predict", "--protocol", "kserve-v1")
V2 = ("/v2/models/block/infer", "--protocol", "kserve-v2")
MLFLOW = ("/invocations", "--protocol", "mlflow")


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    path = tmp_path_factory.mktemp("truth") / "truth.json"
    save_model(random_model(8, 4, seed=11), path)
    return path


@contextmanager
def serving(name, truth):
    """The socket listens from the start, so the first request simply waits for the server."""
    script = Path(__file__).with_name(f"serve_{name}.py")
    with listen("127.0.0.1", 0) as listener:
        url, fd = url_of(listener), listener.fileno()
        process = subprocess.Popen(
            [os.environ[f"{name.upper()}_PYTHON"], script, truth, str(fd)],
            pass_fds=[fd],
            cwd=truth.parent,
            env=os.environ | {"MLFLOW_DISABLE_TELEMETRY": "true"},
        )
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def kserve(truth):
    with serving("kserve", truth) as url:
        yield url


@pytest.fixture(scope="module")
def mlflow(truth):
    with serving("mlflow", truth) as url:
        yield url


def attack(url, run, path, *flags):
    return extractor("attack", url + path, "--run", run, "--heads", 4, "--json", *flags)


def assert_extracted(outcome, truth, run):
    assert outcome.status == 0, outcome.text
    result = outcome.json
    error = extractor("compare", truth, run / "model.json", "--json").json["error"]
    print(f"{result['queries']} queries, error {error}, estimate {result['error_estimate']}")
    assert (result["precision"], result["heads"]) == ("float32", 4)
    assert result["queries_sent"] == result["queries"] + result["verification_queries"]
    assert float(error) < 1e-4


@pytest.mark.parametrize("flags", [(*V1, "--dim", 8), (*V2, "--output-index", 1)], ids=["v1", "v2"])
def test_kserve_is_extracted_and_resumes(flags, kserve, truth, tmp_path):
    assert_extracted(attack(kserve, tmp_path, *flags), truth, tmp_path)
    assert attack(kserve, tmp_path, *flags).status == 0


@pytest.mark.parametrize(
    ("flags", "status", "said"),
    [
        (V2, 2, "choose one with --output-index"),
        ((*V1, "--dim", 5), 3, "--dim"),
        (("/v1/models/other:predict", *V1[1:], "--dim", 8), 2, "other does not exist"),
        (("",), 2, "/v1/info answered 404"),
    ],
)
def test_kserve_with_wrong_flags_says_what_came_back(flags, status, said, kserve, tmp_path):
    outcome = attack(kserve, tmp_path, *flags)
    assert (outcome.status, said in outcome.text) == (status, True), outcome.text


def test_mlflow_is_extracted(mlflow, truth, tmp_path):
    flags = (*MLFLOW, "--dim", 8, "--input-name", "tokens", "--input-type", "FP32")
    assert_extracted(attack(mlflow, tmp_path, *flags), truth, tmp_path)
