"""Runs and model files of format 1, as the first release wrote them. Never make them again.

Each was made by `extractor attack` against `truth.json`, with the settings in its run.json.
"""

import json
import shutil
from decimal import Decimal
from pathlib import Path

import pytest

from attention_core import evaluate, load_model
from tests.client_helpers import extractor

STORED = Path(__file__).parent / "fixtures/format1"


def stored_run(name, tmp_path, **changes):
    run = shutil.copytree(STORED / name, tmp_path / name)
    record = json.loads((run / "run.json").read_text())
    record["settings"] |= changes
    (run / "run.json").write_text(json.dumps(record))
    return run


# Another seed stands for another release or machine, which would draw other queries.
@pytest.mark.parametrize("seed", [0, 12345])
@pytest.mark.parametrize(("name", "bound"), [("paper", "1e-30"), ("fit", "1e-4")])
def test_a_stored_run_recovers_from_its_own_rounds(name, bound, seed, tmp_path):
    run = stored_run(name, tmp_path, seed=seed)
    before = json.loads((run / "result.json").read_text())
    (run / "model.json").unlink()
    result = extractor("recover", run, "--json").json
    assert (result["status"], result["method"]) == ("recovered", name), result["reason"]
    assert result["queries_sent"] == before["queries_sent"]
    for other in (STORED / "truth.json", STORED / name / "model.json"):
        error = extractor("compare", other, run / "model.json", "--json").json["error"]
        assert Decimal(error) < Decimal(bound)


def test_a_stored_model_file_keeps_its_meaning():
    heads = json.loads((STORED / "truth.json").read_text())["heads"]
    output = evaluate(load_model(STORED / "truth.json"), [[[1, 0, 0]]], "digits:40")
    assert output.decimals() == [sum(Decimal(head["v"][0]) for head in heads)]


def test_a_newer_format_is_refused(tmp_path):
    run = stored_run("paper", tmp_path)
    (run / "run.json").write_text('{"format": 2}')
    assert "has format 2; this release reads 1" in extractor("recover", run).err
