"""The `extractor` command: its flags, its output and what it loads."""

import inspect
import io
import json
import subprocess
import sys
from dataclasses import fields
from importlib.metadata import version

import pytest

from attention_core import random_model, save_model
from extractor import HttpEndpoint
from extractor.cli.commands import attack_or_plan
from extractor.run.settings import Settings
from extractor.terminal import TerminalProgress
from tests.support.client import PAPER, PAPER_QUERIES, extractor, small_victim
from tests.support.scripted_server import scripted_server


@pytest.fixture
def server():
    with scripted_server(small_victim()) as running:
        yield running


def packages_loaded_by(*args):
    command = [sys.executable, "-X", "importtime", "-m", "extractor", *map(str, args)]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return {line.split("|")[-1].strip().split(".")[0] for line in log.splitlines()}


@pytest.mark.parametrize("args", [["--help"], ["attack", "--help"]])
def test_help_loads_no_numerical_stack(args):
    loaded = packages_loaded_by(*args)
    assert "typer" in loaded
    assert not loaded & {"numpy", "scipy", "flint", "mpmath", "httpx", "fastapi"}


@pytest.mark.slow
def test_recover_loads_only_what_it_needs(server, tmp_path):
    extractor("attack", server.url, "--run", tmp_path, *PAPER)
    loaded = packages_loaded_by("recover", tmp_path)
    assert "flint" in loaded
    assert not loaded & {"torch", "scipy", "httpx", "matplotlib", "fastapi"}


def test_version():
    assert extractor("--version").out == f"attention-extractor {version('attention-extractor')}\n"


def test_every_setting_and_connection_option_has_a_flag():
    library = {f.name for f in fields(Settings)} | set(inspect.signature(HttpEndpoint).parameters)
    flags = set(inspect.signature(attack_or_plan).parameters)
    assert flags - {"context", "run", "ignore_columns", "device", "fresh", "json"} == library


def test_plan_sends_nothing_and_recover_needs_no_server(tmp_path):
    with scripted_server(small_victim()) as server:
        planned = extractor("plan", server.url, "--run", tmp_path, *PAPER)
        assert (planned.status, server.seen) == (0, [])
        assert "69 fixed queries" in planned.out
        cost = extractor("plan", server.url, "--run", tmp_path, *PAPER, "--json").json
        assert cost["queries"] + cost["verification_queries"] == PAPER_QUERIES
        assert "extractor collect" in extractor("recover", tmp_path).out
        assert extractor("collect", tmp_path).status == 0
        assert server.queries == PAPER_QUERIES
    outcome = extractor("recover", tmp_path, "--json")
    assert (outcome.status, outcome.json["status"]) == (0, "recovered")
    assert outcome.json == json.loads((tmp_path / "result.json").read_text())


def test_the_result_goes_to_stdout_and_progress_to_stderr(server, tmp_path):
    outcome = extractor("attack", server.url, "--run", tmp_path, "--heads", 2)
    assert outcome.out.startswith("recovered: attention, d = 3, H = 2\n")
    assert str(tmp_path / "model.json") in outcome.out
    assert "Method: lean (answers carry about 60 digits" in outcome.err


def test_formats_and_names_in_other_spellings(server, tmp_path):
    flags = ("--precision", "FP32", "--compute", "fp32", "--input-precision", "BF16")
    flags += ("--method", " Paper", "--protocol", "Native")
    assert extractor("plan", server.url, "--run", tmp_path, "--heads", 1, *flags).status == 0
    info = json.loads((tmp_path / "run.json").read_text())["info"]
    assert (info["precision"], info["input_precision"]) == ("float32", "bfloat16")


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["--method", "fit"], "--heads"),
        (["--heads", 0], "--heads must be"),
        (["--heads", 2, "--max-heads", 3], "not both"),
        (["--heads", 2, "--bias", "--transformer"], "no biases"),
        (["--heads", 2, "--method", "magic"], "unknown method"),
        (["--heads", 2, "--precision", "float8"], "unknown precision"),
        (["--heads", 2, "--rank", 9], "above the dimension"),
        (["--heads", 2, "--tolerance", "nan"], "--tolerance"),
        (["--heads", 2, "--protocol", "grpc"], "unknown protocol"),
        (["--heads", 2, "--concurrency", 0], "--concurrency"),
        (["--heads", 2, "--batch-size", 0], "--batch-size"),
        (["--heads", 2, "--retries", -1], "--retries"),
        (["--heads", 2, "--timeout", "nan"], "--timeout"),
        (["--heads", 2, "--output-name", "y"], "another --protocol"),
        (["--heads", 2, "--protocol", "mlflow", "--input-type", "int8"], "--input-type"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(flags, said, server, tmp_path):
    outcome = extractor("attack", server.url, "--run", tmp_path / "run", *flags, "--json")
    assert (outcome.status, outcome.out, server.seen) == (2, "", [])
    assert said in outcome.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "url", ["", "ftp://localhost", "http://", "localhost:99999", "localhost:x", "http://[::1"]
)
def test_a_bad_url_is_refused(url, tmp_path):
    outcome = extractor("attack", url, "--run", tmp_path, *PAPER)
    assert outcome.status == 2
    assert "should look like" in outcome.err


@pytest.mark.parametrize("command", ["collect", "recover"])
def test_a_folder_that_is_no_run_is_named(command, tmp_path):
    outcome = extractor(command, tmp_path / "absent")
    assert outcome.status == 2
    assert "absent is not a run directory" in outcome.err


def test_compare_gives_null_with_a_reason_where_no_figure_exists(tmp_path):
    for heads in (2, 3):
        save_model(random_model(3, heads, seed=1), tmp_path / f"{heads}.json")
    same = extractor("compare", tmp_path / "2.json", tmp_path / "2.json", "--json").json
    assert (same["error"], same["relative_error"], same["output_error"]) == ("0", "0", "0")
    other = extractor("compare", tmp_path / "2.json", tmp_path / "3.json", "--json").json
    assert other["error"] is None
    assert other["reason"] in extractor("compare", tmp_path / "2.json", tmp_path / "3.json").out


def test_foreign_text_stays_text_on_a_terminal(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    monkeypatch.setenv("TERM", "xterm")
    with TerminalProgress() as progress:
        progress.update("[bold]oops", 1, 2)
        progress.note("[red]:smile: \x1b]0;title\x07")
    assert "[red]:smile: \\x1b]0;title\\x07" in screen.getvalue()
    assert "[bold]oops" in screen.getvalue()


def test_progress_lines_name_no_internal_step(monkeypatch, capsys):
    monkeypatch.setattr("extractor.terminal._SECONDS_BETWEEN_LINES", 0)
    with TerminalProgress() as progress:
        progress.update("attempt 1/regrowth 2/wide", 1200, 2000)
    assert capsys.readouterr().err == "attempt 1: 1,200 of 2,000\n"
