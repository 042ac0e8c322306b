"""Interruptions, damage and changes: a run resumes, or says why not, and nothing is lost."""

import json
import math
import os
import random
import shutil
import signal
import sqlite3
import threading
import time
from contextlib import closing

import pytest

from attention_core import random_model
from extractor.run.identity import CHECKS
from tests.support.client import (
    PAPER,
    PAPER_QUERIES,
    extractor,
    files_in,
    finish,
    small_victim,
    start_extractor,
    stored_answers,
)
from tests.support.scripted_server import answer, describe, not_found, scripted_server, stall
from victim_server import Victim

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def server():
    with scripted_server(small_victim()) as running:
        yield running


def attack(server, run, *flags):
    return extractor("attack", server.url, "--run", run, *PAPER, *flags)


@posix_only
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
@pytest.mark.slow
def test_stopping_at_10_random_moments_changes_nothing(stop, tmp_path):
    rng, run, batch, workers = random.Random(stop), tmp_path / "run", 4, 3
    flags = ("--heads", 4, "--method", "paper", "--json")
    due = threading.Event()

    def counted(script):
        def handle(exchange):
            if len(server.seen) + len(server.gets) >= moment:
                due.set()
            if len(server.seen) + len(server.gets) > moment + 6:
                stopped.wait(60)  # so that a slow test cannot let the run finish early
            script(exchange)

        return handle

    with scripted_server(Victim(random_model(8, 4, seed=2), "digits:80")) as server:
        clean = extractor("attack", server.url, "--run", tmp_path / "clean", *flags).json
        command = ("attack", server.url, "--run", run, *flags)
        command += ("--batch-size", batch, "--concurrency", workers)
        server.seen.clear()
        server.script, server.on_get = counted(answer), counted(describe)
        for turn in range(10):
            # The first moments fall while the directory and the store are being made.
            moment = len(server.seen) + len(server.gets) + (1 if turn < 3 else rng.randint(1, 8))
            stopped = threading.Event()
            due.clear()
            process = start_extractor(*command)
            assert due.wait(60), finish(process).text
            time.sleep(rng.uniform(0, 0.03))
            process.send_signal(getattr(signal, stop))
            outcome = finish(process)
            stopped.set()
            assert outcome.status in (130, -getattr(signal, stop)), outcome.text
            assert "Traceback" not in outcome.err
            # The short message is for a Ctrl-C that an import turned into another error.
            messages = ("the same command resumes", "interrupted\n")
            assert stop == "SIGKILL" or any(message in outcome.err for message in messages)
        server.script, server.on_get = answer, describe
        resumed = extractor(*command).json
    assert resumed | {"queries_sent": 0} == clean | {"queries_sent": 0}
    assert (run / "model.json").read_bytes() == (tmp_path / "clean/model.json").read_bytes()
    repeats = 10 * (batch * workers + CHECKS)
    assert server.queries <= resumed["queries_sent"] <= clean["queries_sent"] + repeats


@pytest.mark.slow
@posix_only
def test_a_second_process_is_turned_away_and_ctrl_c_ends_a_stall(server, tmp_path):
    stalled = threading.Event()

    def script(exchange):
        if exchange.number == 0:
            answer(exchange)
        else:
            stalled.set()
            stall(exchange)

    server.script = script
    first = start_extractor("attack", server.url, "--run", tmp_path, *PAPER, "--timeout", 1000)
    try:
        assert stalled.wait(60)
        others = [attack(server, tmp_path), attack(server, tmp_path, "--fresh")]
        others += [extractor(command, tmp_path) for command in ("collect", "recover")]
    finally:
        first.send_signal(signal.SIGINT)
        assert finish(first).status == 130
    assert all(o.status == 2 and "another process is using" in o.err for o in others)
    assert len(stored_answers(tmp_path)) == 4
    server.script = answer
    assert attack(server, tmp_path).status == 0


@pytest.mark.slow
@posix_only
@pytest.mark.parametrize("room", [0, 2_000, 100_000])
def test_a_full_disk_is_named_and_the_run_resumes(room, server, tmp_path):
    command = ("attack", server.url, "--run", tmp_path, *PAPER, "--batch-size", 4)
    outcome = finish(start_extractor(*command, max_file_bytes=room))
    assert outcome.status in (2, 3), outcome.text
    assert "cannot write" in outcome.text
    kept = len(stored_answers(tmp_path)) if room == 100_000 else 0
    assert bool(kept) == (room == 100_000)
    server.seen.clear()
    assert extractor(*command).status == 0
    assert server.queries == PAPER_QUERIES - kept + CHECKS * bool(kept)


def test_a_disk_that_fills_while_saving_keeps_the_old_result(server, tmp_path, monkeypatch):
    attack(server, tmp_path)
    before, calls = files_in(tmp_path), []

    def fsync(_):
        calls.append(1)
        if len(calls) > 1:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    outcome = extractor("recover", tmp_path)
    assert outcome.status == 3
    assert "No space left" in outcome.out
    assert files_in(tmp_path) == before


def _change_an_answer(path):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute("UPDATE answers SET answer = answer || '1' WHERE position = 15")


DAMAGE = {
    "not SQLite": ("answers.sqlite", lambda p: p.write_bytes(b"junk" * 2000)),
    "cut in half": ("answers.sqlite", lambda p: os.truncate(p, p.stat().st_size // 2)),
    "emptied": ("answers.sqlite", lambda p: os.truncate(p, 0)),
    "deleted": ("answers.sqlite", lambda p: p.unlink()),
    "one answer": ("answers.sqlite", _change_an_answer),
    "half of run.json": ("run.json", lambda p: os.truncate(p, 100)),
    "run.json without settings": ("run.json", lambda p: p.write_text('{"format": 1}')),
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_left_alone(kind, server, tmp_path):
    attack(server, tmp_path)
    name, damage = DAMAGE[kind]
    damage(tmp_path / name)
    before = files_in(tmp_path)
    outcome = extractor("recover", tmp_path)
    assert (outcome.status, files_in(tmp_path)) == (2, before)
    assert f"{name} is damaged" in outcome.err
    assert f"{name} is damaged" in attack(server, tmp_path).err
    assert attack(server, tmp_path, "--fresh").status == 0
    assert files_in(tmp_path / "previous-1")["model.json"] == before["model.json"]


@pytest.mark.slow
def test_no_flipped_byte_gives_a_crash_or_another_model(server, tmp_path):
    attack(server, tmp_path / "sound")
    sound, rng, statuses = files_in(tmp_path / "sound"), random.Random(3), set()
    used = [n for n, byte in enumerate(sound["answers.sqlite"]) if byte]
    for trial in range(60):
        run = shutil.copytree(tmp_path / "sound", tmp_path / str(trial))
        data = bytearray(sound["answers.sqlite"])
        data[rng.choice(used[:900] if trial % 2 else used)] ^= 1 << rng.randrange(8)
        (run / "answers.sqlite").write_bytes(data)
        outcome = extractor("recover", run)
        statuses.add(outcome.status)
        assert (run / "model.json").read_bytes() == sound["model.json"], outcome.text
    assert {2} <= statuses <= {0, 2, 3}


def test_a_finished_run_asks_only_the_identity_checks(server, tmp_path):
    attack(server, tmp_path)
    outcome = attack(server, tmp_path, "--json")
    assert outcome.status == 0
    assert server.queries == outcome.json["queries_sent"] == PAPER_QUERIES + CHECKS


CHANGES = {
    "other weights": {"seed": 2},
    "fewer digits": {"precision": "digits:30"},
    "float64": {"precision": "float64"},
    "noise": {"noise": 1e-9},
}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_victim_is_noticed(change, declared, server, tmp_path):
    server.on_get = describe if declared else not_found
    assert attack(server, tmp_path, "--dim", 3).status == 0
    answers, model = stored_answers(tmp_path), (tmp_path / "model.json").read_bytes()
    server.victim = small_victim(**CHANGES[change])
    for outcome in (attack(server, tmp_path, "--dim", 3), extractor("collect", tmp_path)):
        assert outcome.status == 2, outcome.text
        assert "--fresh" in outcome.err
    assert stored_answers(tmp_path) == answers
    assert attack(server, tmp_path, "--dim", 3, "--fresh").status in (0, 1)
    assert stored_answers(tmp_path / "previous-1") == answers != stored_answers(tmp_path)
    assert (tmp_path / "previous-1/model.json").read_bytes() == model


@pytest.mark.parametrize("declared", [True, False])
def test_the_same_noisy_victim_is_not_taken_for_another(declared, server, tmp_path):
    server.victim = Victim(random_model(3, 2, seed=1), "float64", noise=1e-3, seed=4)
    server.on_get = describe if declared else not_found
    flags = ("--dim", 3, "--precision", "float64", "--max-queries")
    assert attack(server, tmp_path, *flags, 20).status == 3
    assert attack(server, tmp_path, *flags, 60).status == 3
    assert len(stored_answers(tmp_path)) > 20


def test_float_error_that_depends_on_the_batch_is_not_a_changed_victim(server, tmp_path):
    def script(exchange):
        error = 1e-7 * math.sin(exchange.seen.count)
        exchange.reply(200, {"outputs": [float(y) * (1 + error) for y in exchange.outputs()]})

    server.script, server.on_get = script, not_found
    flags = ("--dim", 3, "--precision", "float64", "--max-queries")
    assert attack(server, tmp_path, *flags, 20).status == 3
    assert attack(server, tmp_path, *flags, 60).status == 3
    assert len(stored_answers(tmp_path)) > 20


@pytest.mark.slow
def test_an_adaptive_attack_resumes_to_the_same_model(server, tmp_path):
    server.victim = small_victim("float32")
    command = ("attack", server.url, "--heads", 2, "--method", "fit", "--json", "--run")
    clean = extractor(*command, tmp_path / "clean").json
    assert len(clean["rounds"]) > 2
    for _ in range(200):
        last = len(server.seen) + 3  # the identity check, and two requests more
        server.script = lambda e, last=last: answer(e) if e.number < last else e.reply(403, b"")
        if (resumed := extractor(*command, tmp_path / "run").json)["status"] != "incomplete":
            break
    assert resumed["queries_sent"] > clean["queries_sent"]
    assert resumed | {"queries_sent": 0} == clean | {"queries_sent": 0}
    assert files_in(tmp_path / "run")["model.json"] == files_in(tmp_path / "clean")["model.json"]


def test_other_settings_are_another_run_unless_nothing_was_asked(server, tmp_path):
    assert extractor("plan", server.url, "--run", tmp_path, "--heads", 5).status == 0
    assert attack(server, tmp_path).status == 0
    outcome = attack(server, tmp_path, "--seed", 9)
    assert outcome.status == 2
    assert "--seed was 0, and is now 9" in outcome.err


def test_the_budget_is_used_up_and_may_be_raised(server, tmp_path):
    for sent in (50, 50):
        outcome = attack(server, tmp_path, "--max-queries", 50, "--json")
        assert (outcome.status, outcome.json["queries_sent"], server.queries) == (3, sent, sent)
        assert "--max-queries" in outcome.json["advice"]
    assert extractor("recover", tmp_path).status == 3
    assert extractor("collect", tmp_path, "--max-queries", PAPER_QUERIES + CHECKS).status == 0
    assert not (tmp_path / "result.json").exists()
    assert extractor("recover", tmp_path, "--json").json["queries_sent"] == server.queries
    assert server.queries == PAPER_QUERIES + CHECKS


def test_a_quota_is_used_up_but_never_hit(server, tmp_path):
    server.victim = small_victim(quota=50)
    outcome = attack(server, tmp_path, "--json")
    assert (outcome.status, server.queries, len(stored_answers(tmp_path))) == (3, 50, 50)
    assert "quota" in outcome.json["reason"]
    server.victim = small_victim(quota=500)
    assert attack(server, tmp_path).status == 0


def test_a_run_follows_its_victim_to_another_port(server, tmp_path):
    attack(server, tmp_path, "--max-queries", 50)
    with scripted_server(small_victim()) as moved:
        assert extractor("collect", tmp_path, "--url", moved.url, "--max-queries", 999).status == 0
    assert json.loads((tmp_path / "run.json").read_text())["endpoint"]["url"] == moved.url


def test_a_folder_with_somebody_s_model_is_not_overwritten(server, tmp_path):
    (tmp_path / "model.json").write_text("mine")
    assert attack(server, tmp_path).status == 2
    assert files_in(tmp_path) == {"model.json": b"mine"}
