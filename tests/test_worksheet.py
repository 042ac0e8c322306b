"""The worksheet's own code blocks, run in order as a student would run them."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from typer.testing import CliRunner

from extractor.cli import app as extractor_app
from victim_server.cli import app as victim_app
from victim_server.process import victim_process

DOCS = Path(__file__).parents[1] / "docs"
APPS = {"extractor": extractor_app, "victim-server": victim_app}


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```$", (DOCS / page).read_text(), re.M | re.S)
    return [text for language, text in found if language in languages]


def files(page):
    """A block whose first line is `# name.py` is that file."""
    return {text.split()[1]: text for text in blocks(page, "python", "toml")}


def shell(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        ["bash", "-ec", command],
        cwd=folder,
        env=os.environ | {"PATH": path, "no_proxy": "*"},
        capture_output=True,
        text=True,
    )


def run(line):
    """The exit status, stdout and stderr. Our commands run in this process, to start quickly."""
    program, *arguments = shlex.split(line, comments=True)
    if program in APPS:
        done = CliRunner().invoke(APPS[program], arguments, catch_exceptions=False)
        return done.exit_code, done.stdout, done.stderr
    done = shell(line, ".")
    return done.returncode, done.stdout, done.stderr


def follow(shell_blocks):
    """Run each line, with real victims on free ports, and return what was printed."""
    urls, printed = {}, ""
    with ExitStack() as servers:
        for line in "".join(shell_blocks).replace("\\\n", " ").splitlines():
            if line.startswith("victim-server serve"):
                *arguments, _, port = shlex.split(line)[2:]
                urls[port] = servers.enter_context(victim_process(*arguments))
                continue
            status, out, err = run(re.sub(r"http://127\.0\.0\.1:(\d+)", lambda m: urls[m[1]], line))
            expected = re.search(r"# exits with (\d+)", line)
            assert status == (int(expected[1]) if expected else 0), line + out + err
            printed += out
    return printed


def write(folder, contents):
    for name, text in contents.items():
        (folder / name).write_text(text)


def test_every_command_runs_and_gives_the_worked_answers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, files("worksheet.md") | files("worksheet-answers.md"))
    printed = follow(blocks("worksheet.md", "bash"))

    assert '"error":{' not in printed  # curl's status does not show a refusal
    quoted = "".join(blocks("worksheet-answers.md", "text")).splitlines()
    assert quoted and [line for line in quoted if line not in printed] == []
    assert "its weights through 3, and a working copy of its function through 1 more" in printed
    for noise in (0.05, 0.5):
        copied = f"noise {noise} + norm cap 1: The function was copied by fit in 3 of 3 trials"
        (finding,) = (line for line in printed.splitlines() if copied in line)
        assert "The weights were not recovered within 5,000 queries" in finding
    assert (tmp_path / "paper-run/report.html").exists()
    assert (tmp_path / "defences/report.html").exists()


@pytest.mark.parametrize("page", ["worksheet.md", "worksheet-answers.md"])
def test_no_block_escapes_the_run(page):
    assert not blocks(page, "", "sh", "shell", "console")


def test_the_unfinished_attack_is_not_taken_for_a_solution(tmp_path):
    write(tmp_path, files("worksheet.md"))
    assert "H = 1: recovered is False" in shell("python try_attack.py", tmp_path).stdout


def test_the_unfinished_decoder_runs_as_far_as_its_gap(tmp_path):
    write(tmp_path, files("worksheet.md"))
    done = shell("python -c 'import decoder; decoder.decode([])'", tmp_path)
    assert "NotImplementedError" in done.stderr


def test_every_question_has_an_answer():
    asked, answered = (
        re.findall(r"^\*\*(\d[a-z])\.\*\*", (DOCS / page).read_text(), re.M)
        for page in ("worksheet.md", "worksheet-answers.md")
    )
    assert asked == answered and len(asked) > 10
