"""Grading zips as course platforms export them, and running the students' own attacks."""

import io
import zipfile

import pytest

from attention_core import InputError
from extractor.lab.grading.inbox import Inbox
from extractor.lab.grading.own_work import Limits
from extractor.lab.grading.sheet import grade
from tests.support.classroom import classroom, read_csv
from victim_server.classroom.ledger import model_path
from victim_server.classroom.levels import Level
from victim_server.classroom.roster import Enrolment
from victim_server.classroom.server import open_classroom


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def marks(folder, files, code=None):
    (folder / "export.zip").write_bytes(zipped(files))
    grade(folder / "class", folder / "export.zip", folder / "grades.csv", code=code)
    return read_csv(folder / "grades.csv")


def test_the_forms_of_course_platforms(tmp_path):
    words = ("One", "Two", "Three", "Four", "Five", "Six", "Seven", "Eight", "Nine")
    roster = [Enrolment(f"s{n}", f"Student {word}", None) for n, word in enumerate(words, 1)]
    with open_classroom(tmp_path / "class", roster, Level(name="")):
        truth = {n: model_path(tmp_path / "class", f"s{n}").read_bytes() for n in range(1, 10)}
    link = zipfile.ZipInfo("s8.json")
    link.external_attr = 0o120777 << 16
    rows = marks(
        tmp_path,
        {
            "Week 3/Student One_4711_assignsubmission_file_/s9.json": truth[1],
            "twostudent_LATE_123_456_model.json": truth[2],
            "Week 3_s3_attempt_2026-01-01-10-00-00_copy.json": truth[3],
            "Week 3_s3_attempt_2026-01-01-10-00-00.txt": "a receipt",
            "123-456 - Student Four - Jan 1, 2026/run.zip": zipped(
                {"r/model.json": truth[4], "r/run.json": "{}"}
            ),
            "__MACOSX/._s5.json": "litter",
            "..\\..\\s5.json": truth[5],
            f"{tmp_path}/outside/s6.json": truth[6],
            "s7.json": b" " * (65 * 2**20),
            link: str(model_path(tmp_path / "class", "s8")),
            "s9.zip": b"PK damaged",
        },
    )
    assert [row["status"] for row in rows.values()] == ["pass"] * 6 + ["unreadable"] * 3
    assert [rows[s]["note"].split()[3] for s in ("s7", "s8", "s9")] == ["than", "link", "damaged"]
    assert {path.name for path in tmp_path.iterdir()} == {"class", "export.zip", "grades.csv"}


def test_a_zip_of_too_many_files_is_refused(tmp_path):
    with classroom(tmp_path / "class", ["a"]), pytest.raises(InputError, match="over 20,000 files"):
        marks(tmp_path, dict.fromkeys(map(str, range(20_001)), ""))


def test_a_file_goes_to_the_level_that_it_names(tmp_path, capsys):
    with classroom(tmp_path / "class", ["a"], levels=[Level(name="low"), Level(name="low-2")]):
        truth = model_path(tmp_path / "class", "a", "low-2").read_bytes()
    marks(tmp_path, {"a_Low 2.json": truth})
    assert "a low    missing\na low-2  pass" in capsys.readouterr().out


ONE_HEAD = """
import os
import numpy as np
from attacks import Recovery, Round
from attention_core import AttentionModel, Queries

def attack(target):
    assert "COURSE_SECRET" not in os.environ
    basis = np.eye(target.dim)
    v = (yield Round("v", Queries.of(basis[:, None]))).answers.values
    y = (yield Round("W", Queries.of([[q + u, q] for u in basis for q in basis]))).answers.values
    p = (y.reshape(target.dim, -1) - v) / v[:, None]
    return Recovery(AttentionModel([np.log(p / (1 - p))], [v]), error=1e-9)
"""


def test_code_is_never_run_without_the_flag(tmp_path):
    with classroom(tmp_path / "class", ["a"]):
        rows = marks(tmp_path, {"a.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    assert rows["a"]["status"] == "unreadable" and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_each_attack_is_run_within_its_limits(tmp_path, monkeypatch):
    monkeypatch.setenv("COURSE_SECRET", "x")
    expected = {
        "good": (ONE_HEAD, "1 of 1"),
        "stock": ("from attacks.lean import attack", "the project's own attacks"),
        "greedy": (ONE_HEAD.replace("basis[:, None]", "np.ones((500, 1, 2))"), "quota"),
        "endless": ("while True: __import__('time').sleep(1)", "ran for over"),
        "hungry": ("x = bytearray(2**31)", "memory"),
        "quits": ("import os; os._exit(0)", "without a model"),
    }
    with classroom(tmp_path / "class", list(expected), heads=1):
        files = {f"{name}/attack.py": code for name, (code, _) in expected.items()}
        rows = marks(tmp_path, files, Limits(trials=1, seconds=12, megabytes=1024))
    for name, (_, said) in expected.items():
        assert said in rows[name]["note"], rows[name]
        assert rows[name]["status"] == ("pass" if name == "good" else "fail")


def test_a_zip_with_any_byte_changed_is_read_or_named_as_damaged(tmp_path):
    whole = zipped({"model.json": "{}" * 50} | {f".git/{n}": "" for n in range(2)})
    (tmp_path / "in").mkdir()
    for at in range(len(whole)):
        damaged = whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]
        (tmp_path / "in" / f"{at}.zip").write_bytes(damaged)
    (tmp_path / "in" / "litter.zip").write_bytes(
        zipped({"model.json": "{}"} | {f".git/{n}": "" for n in range(600)})
    )
    (tmp_path / "in" / "many.zip").write_bytes(zipped({f"{n}.py": "" for n in range(600)}))
    faults = {str(item.name): item.fault for item in Inbox(tmp_path / "in", tmp_path).items}
    assert faults["litter.zip/model.json"] is None and "over 500 files" in faults["many.zip"]
    assert sum("damaged" in (fault or "") for fault in faults.values()) > 20
