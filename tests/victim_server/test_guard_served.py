"""The guard and a marked victim behind real servers, and `extractor trace`."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import httpx
import psutil
import pytest

import extractor as api
from attention_core import random_model, save_model
from tests.support.client import extractor
from victim_server import Victim, create_app
from victim_server.defences.state import State
from victim_server.server.process import victim_process
from victim_server.server.serving import serve_in_thread

MODEL = random_model(6, 3, seed=1)
APP = """
import numpy as np
from fastapi import FastAPI, Response
from victim_server import Guard, Refusal

X = np.random.default_rng(0).normal(size=(200, 3))
guard, app = Guard(np.sin, "state", inputs=X, mark=0.02, quota=600), FastAPI()

@app.post("/")
def predict(row: int):
    try:
        return [guard.key_hash, *guard(X[[row % 200]], client=row % 7)[0].tolist()]
    except Refusal as refusal:
        return Response(status_code=refusal.status)
"""


@contextmanager
def four_workers(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        flags = "--workers", "4", "--fd", str(listener.fileno()), "--log-level", "warning"
        command = [sys.executable, "-m", "uvicorn", "app:app", *flags]
        server = subprocess.Popen(
            command, cwd=folder, pass_fds=[listener.fileno()], start_new_session=True
        )
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/", psutil.Process(server.pid)
        finally:
            os.killpg(server.pid, signal.SIGKILL)
            server.wait()


@pytest.mark.slow
def test_four_workers_keep_one_exact_quota_and_one_key_through_a_kill(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    replies, limits = [], httpx.Limits(max_keepalive_connections=0)
    for count in (250, 450):
        with (
            four_workers(tmp_path) as (url, server),
            httpx.Client(trust_env=False, timeout=60, limits=limits) as client,
            ThreadPoolExecutor(8) as pool,
        ):
            replies += pool.map(lambda n: client.post(url, params={"row": n}), range(count))
            assert len(server.children()) >= 4
    answered = [reply.json() for reply in replies if reply.status_code == 200]
    assert len(answered) == 600 and {reply.status_code for reply in replies} == {200, 403}
    assert len({answer[0] for answer in answered}) == 1


@pytest.mark.slow
def test_a_kill_in_mid_traffic_never_lets_more_through_than_the_quota(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    statuses = []

    def ask_until_refused(url):
        try:
            while 403 not in statuses:
                statuses.append(httpx.post(url + "?row=1", trust_env=False, timeout=60).status_code)
        except httpx.TransportError:
            pass

    with ThreadPoolExecutor(4) as pool:
        with four_workers(tmp_path) as (url, _):
            asking = [pool.submit(ask_until_refused, url) for _ in range(4)]
            while len(statuses) < 100 and not any(future.done() for future in asking):
                time.sleep(0.01)
        [future.result() for future in asking]
        with four_workers(tmp_path) as (url, _):
            list(pool.map(ask_until_refused, [url] * 4))
    assert 600 - 4 <= statuses.count(200) <= 600  # those in flight were charged, and not answered


@pytest.fixture(scope="module")
def stolen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    save_model(MODEL, folder / "truth.json")
    with patch("secrets.token_bytes", bytes):  # a key of zeros, so that the trace repeats
        Victim(MODEL, state=folder / "state")
    flags = "--precision", "float32", "--mark", "2%", "--alarm", "report"
    with victim_process(
        str(folder / "truth.json"), *flags, "--state", str(folder / "state")
    ) as url:
        info = httpx.get(f"{url}/v1/info", trust_env=False).text
        endpoint = api.HttpEndpoint(url, headers={"X-Client": "<b>thief"})
        api.attack(endpoint, folder / "run", heads=3, method="fit", max_queries=900)
    return folder, info


def test_a_served_victim_states_neither_mark_nor_alarm_and_remembers_the_thief(stolen):
    folder, info = stolen
    assert "mark" not in info and "alarm" not in info
    assert Victim(MODEL, state=folder / "state").alarms() == ["<b>thief"]


def test_a_run_is_traced_and_its_page_holds_no_key(stolen, tmp_path):
    state = stolen[0] / "state"
    done = extractor("trace", state, stolen[0] / "run", "--out", tmp_path)
    page, record = (tmp_path / "report.html").read_text(), (tmp_path / "trace.json").read_text()
    assert done.status == 0 and json.loads(record)["p_value"] < 1e-6 and "&lt;b&gt;thief" in page
    assert json.loads(record)["key_hash"] in done.out
    assert (state / "key").read_bytes().hex()[:16] not in page + record + done.text


def test_a_url_is_traced_and_the_true_model_is_not_called_innocent(stolen, tmp_path):
    folder = stolen[0]
    with serve_in_thread(create_app(Victim(folder / "run/model.json", "float32"))) as url:
        assert extractor("trace", folder / "state", url, "--out", tmp_path, "--json").json["traced"]
    done = extractor("trace", folder / "state", folder / "truth.json", "--out", tmp_path)
    assert json.loads((tmp_path / "previous-1/trace.json").read_text())["traced"]
    assert "The proof" not in (page := (tmp_path / "report.html").read_text()) and "leaked" in page
    assert done.status == 1 and "does not clear the suspect" in " ".join(done.out.split())


@pytest.mark.parametrize(
    ("state", "suspect", "said"),
    [
        ("absent", "truth.json", "no state folder"),
        ("run", "truth.json", "is damaged, or is none"),
        ("state", "other.json", "takes 2 entries, and the log has 6"),
        ("state", "http://example.invalid/", "--allow-remote"),
    ],
)
def test_a_trace_that_cannot_be_made_is_told_why(state, suspect, said, stolen, monkeypatch):
    monkeypatch.chdir(stolen[0])
    save_model(random_model(2, 1, seed=0), "other.json")
    done = extractor("trace", state, suspect)
    assert done.status == 2 and said in done.err and not Path("absent").exists()


def test_serving_a_mark_needs_a_state_folder():
    command = [sys.executable, "-m", "victim_server", "serve", "--mark", "2%", "--port", "0"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and "--state" in done.stderr


def test_a_server_says_which_defences_are_on():
    flags = ["--precision", "float16", "--max-norm", "12", "--client-quota", "5000", "--port", "0"]
    command = [sys.executable, "-m", "victim_server", "serve", *flags, "--stop-with-stdin"]
    done = subprocess.run(command, input="", capture_output=True, text=True, timeout=60)
    said = "Defences: float16 + norm cap 12 + quota 5,000 per client\n"
    assert done.returncode == 0 and said in done.stderr


def test_a_sweep_reports_the_alarm_and_the_trace(tmp_path):
    done = extractor(
        *("sweep", "--shapes", "6x3", "--precision", "float32", "--mark", "2%", "--methods", "fit"),
        *(
            "--alarm",
            "report,refuse",
            "--budgets",
            900,
            "--models",
            1,
            "--workers",
            1,
            "-o",
            tmp_path,
        ),
    )
    told, refused = json.loads((tmp_path / "results.json").read_text())["trials"]
    assert told["alarm_at"] <= 30 and told["trace_p_value"] < 1e-6
    assert (refused["outcome"], refused["trace_p_value"]) == ("not extracted", None)
    assert "1 of 1 copies were traced" in done.out and "inconclusive" in done.out


@pytest.mark.slow
def test_the_example_is_guarded_in_five_lines_attacked_and_traced(tmp_path):
    example = Path(__file__).parents[2] / "examples/guard"
    assert (example / "app.py").read_text().count("# guard\n") == 5
    for _ in range(2):  # a second run finds the first one's files
        done = subprocess.run(
            [sys.executable, example / "run.py", tmp_path], capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
    flagged_at = State(tmp_path / "guard-state").alarms()
    assert (
        flagged_at["attacker with noise"] < 40 and flagged_at.get("attacker with real", 999) > 400
    )
    copy, twin = (
        json.loads((tmp_path / f"trace-of-{x}/trace.json").read_text()) for x in ("copy", "twin")
    )
    assert copy["traced"] and not twin["traced"]
