"""The handout: its notebooks in a real kernel, its checks, and the pages made from its source."""

import json
import re
from pathlib import Path

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient

import extractor as api
from attacks import Recovery, Round
from attention_core import AttentionModel, Queries, random_model, save_model
from extractor.lab.handout.writing import pages, worksheet
from extractor.worksheet import NotYet, check
from tests.support.classroom import read_csv, serving
from tests.support.client import extractor
from victim_server import Victim
from victim_server.classroom.ledger import model_path
from victim_server.classroom.levels import STANDARD

DOCS = Path(__file__).parents[1] / "docs"


def executed(path, **options):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    place = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, resources=place, **options).execute()
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.slow
def test_the_solved_notebook_runs_against_a_class_and_is_graded_as_code(tmp_path, monkeypatch):
    folder, handout = tmp_path / "class", tmp_path / "handout"
    for seed, level in enumerate(STANDARD):
        save_model(level.new_model(seed), model_path(folder, "s1", level.name))
    with serving(folder, ["s1"], levels=STANDARD) as client:
        assert extractor("handout", handout, "--url", client.base_url).status == 0
        monkeypatch.setenv("ATTENTION_EXTRACTOR_KEY", read_csv(folder / "keys.csv")["s1"]["key"])
        outputs = [out for cell in executed(handout / "solutions.ipynb") for out in cell.outputs]
    printed = "".join(out.get("text", "") for out in outputs)
    assert printed.count("is right.") == 7 and "On the scoreboard you are Student" in printed
    assert sum("image/png" in out.get("data", {}) for out in outputs) == 3
    assert re.findall(r"^(\w+) Pass\.", printed, re.M) == [x.name for x in STANDARD]
    (handout / "solutions.ipynb").rename(handout / "s1.ipynb")
    graded = extractor(
        "grade", folder, handout, "-o", tmp_path / "g.csv", "--run-code", "--trials", 1
    )
    assert graded.out.count("1 of 1 fresh models") >= 1, graded.text  # these models are not seeded


@pytest.mark.slow
def test_the_unsolved_notebook_fails_every_check(tmp_path):
    assert extractor("handout", tmp_path).status == 0
    cells = executed(tmp_path / "worksheet.ipynb", allow_errors=True)
    checked = [cell.outputs[-1] for cell in cells if "\ncheck(" in cell.source]
    assert [(out.ename, "has a gap" in out.traceback[0]) for out in checked] == [
        ("NotYet", True)
    ] * 7


def test_students_get_hints_but_no_solution(tmp_path):
    extractor("handout", tmp_path)
    text = "".join(
        "".join(c["source"])
        for c in json.loads((tmp_path / "worksheet.ipynb").read_text())["cells"]
    )
    assert "**Answer" not in text and "hankel" not in text and ":::" not in text
    assert re.search(r"Hint 1((?!</details>).)*Hint 2", text, re.S)
    assert extractor("handout", tmp_path).status == 0
    (tmp_path / "worksheet.ipynb").write_text("my work")
    assert "someone's work" in extractor("handout", tmp_path).err
    assert "--allow-remote" in extractor("handout", tmp_path, "--url", "class.example").err


def test_the_manual_s_pages_are_those_of_the_source():
    """If not, run: python -m extractor.lab.handout.writing docs"""
    made = pages()
    assert {name: (DOCS / name).read_text("utf-8") for name in made} == made
    asked, answered = (re.findall(r"^\*\*(\d[a-z])\.\*\*", page, re.M) for page in made.values())
    assert asked == answered and len(asked) > 10


@pytest.mark.parametrize(
    ("name", "right", "wrong", "said"),
    [
        ("sum_of_values", "return ask", "ask", "`return` missing"),
        ("sum_of_values", "return ask(", "ask([np.eye(dim)]); return ask(", "took 3 queries"),
        ("one_head", "(1 - p)), v", "(1 - p)).T, v", "transposed"),
        ("one_head", "np.log(p / (1 - p))", "p", "Invert the sigmoid"),
        ("one_head", "p / (1 - p)", "p - 1", "NaN"),
        ("decode", "1 / mp.fprod(", "1 / math.prod(", "plain float"),
        ("decode", "raise ValueError(", "print(", "raise ValueError"),
        ("predict", "W_h.T", "W_h", "transposed"),
        ("predict", "X[:, -1]", "X[:, 9]", "raised IndexError"),
        ("fit", "max_nfev=40", "max_nfev=2", "misses y by"),
        ("relative_error", " / np.std(true)", "", "Divide by"),
    ],
)
def test_a_check_says_what_is_wrong(name, right, wrong, said, monkeypatch):
    monkeypatch.setattr("mpmath.mp.dps", 15)  # so that the first cell's setting is undone
    first, *cells = re.findall(r"```python\n(.*?)```", worksheet(solved=True), re.S)
    script = {"math": __import__("math")}
    exec(first.replace("import matplotlib.pyplot as plt", ""), script)
    for cell in (cell.partition("\ncheck(")[0] for cell in cells if "\ncheck(" in cell):
        exec(cell.replace(right, wrong) if cell.startswith(f"def {name}(") else cell, script)
    with pytest.raises(NotYet, match=said):
        check(script[name])


def test_an_attack_that_computes_nan_fails_with_that_cause():
    def one_head(target):
        reply = yield Round("values", Queries.of(np.eye(2)[:, None]))
        W = np.log(-np.abs(reply.answers.values))
        return Recovery(AttentionModel([[W, W]], [reply.answers.values]), error=1e-12)

    result = api.attack(Victim(random_model(2, 2, seed=1), "float64"), heads=1, method=one_head)
    assert result.status == "failed" and "not a number" in result.cause
