"""The demo, with its real servers."""

import json

import pytest
from typer.testing import CliRunner

from attention_core import InputError, random_model
from extractor import compare
from extractor.cli import app
from victim_server import Victim, create_app
from victim_server.serving import serve_in_thread


def demo(*flags, status=0, typed=None):
    result = CliRunner().invoke(app, ["demo", *flags], input=typed, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def outcomes(folder):
    return [
        trial["outcome"] for trial in json.loads((folder / "results.json").read_text())["trials"]
    ]


@pytest.mark.slow
def test_the_four_acts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs/demo").mkdir(parents=True)
    result, out = demo("--step", typed="\n\n\n"), tmp_path / "runs/demo-2"
    assert result.stderr.count("Press Enter") == 3
    assert outcomes(out) == ["extracted", "not extracted", "extracted", "copied"]
    assert compare(out / "victim.json", out / "paper-180-digits/model.json").error < 1e-100
    assert result.stdout.count("recovered   difference") == 2
    for text in (result.stdout, (out / "report.html").read_text()):
        assert "The function was copied" in text and "Cost to honest users" in text
    assert (out / "paper-180-digits/plots/weights.png").exists()


@pytest.mark.slow
def test_a_running_victim_is_copied_and_the_copy_plays_the_other_acts(tmp_path, monkeypatch):
    from extractor.lab import demo as module

    monkeypatch.setattr(module, "ACTS", module.ACTS[::2])  # one local act shows the hand-over
    model = random_model(3, 2, seed=4)
    with serve_in_thread(create_app(Victim(model))) as url:
        printed = demo(f"--url={url}", f"--out={tmp_path}").stdout
    assert compare(model, tmp_path / "running-victim/model.json").error < 1e-50
    assert outcomes(tmp_path) == ["extracted"]
    first_act = printed[: printed.index("Act 2")]
    assert "victim" in first_act and "weight  " not in first_act and "means that copy" in first_act


def test_a_running_victim_that_is_not_extracted_ends_the_demo(tmp_path):
    with serve_in_thread(create_app(Victim(random_model(3, 2, seed=4), quota=10))) as url:
        printed = demo(f"--url={url}", f"--out={tmp_path}", status=3).stdout
    assert "quota" in printed and "Act 2" not in printed
    assert (tmp_path / "running-victim/report.html").exists()


def test_a_folder_in_use_is_refused(tmp_path):
    (tmp_path / "victim.json").write_text("mine")
    with pytest.raises(InputError, match="in use"):
        demo(f"--out={tmp_path}")
    assert (tmp_path / "victim.json").read_text() == "mine"
