"""The manual's links, paths, command lines and examples. The worksheet has its own tests."""

import re
import shlex
import sys
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import pytest
import typer.main

from attacks.causes import CauseCode
from attacks.methods import METHODS
from attention_core import load_model
from attention_core.models.kinds import KINDS
from extractor.experiments.sweep.spec import read_grid
from tests.support.following import APPS, follow
from victim_server.classroom.levels import read_levels

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("**/*.md"))]
PROGRAMS = {name: typer.main.get_command(app) for name, app in APPS.items()}
FENCED = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
SHELL = ("sh", "bash")


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, *languages):
    return [text for language, text in FENCED.findall(page.read_text()) if language in languages]


def prose(page):
    return FENCED.sub("", page.read_text())


def inline_code(page):
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(page))]


def shell_lines(page):
    steps = re.findall(r"- run: (.*)", "".join(blocks(page, "yaml")))
    return "".join(blocks(page, *SHELL)).replace("\\\n", " ").splitlines() + steps


def links(page):
    """Each relative link, as the file that it leads to and its anchor."""
    found = re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@each(PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_the_readme_leads_to_every_page():
    readme, *manual = (page.resolve() for page in PAGES)
    assert set(manual) <= {target for target, _ in links(readme)}


@each(PAGES)
def test_the_source_files_that_are_named_exist(page):
    folders = "attacks|attention_core|benchmarks|examples|extractor|tests|victim_server"
    for text in inline_code(page) + shell_lines(page):
        for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/.-]*", text):
            assert (ROOT / path).exists(), path
        for module in re.findall(r"python -m benchmarks\.(\w+)", text):
            assert (ROOT / "benchmarks" / f"{module}.py").exists(), module


@each(PAGES)
def test_no_block_escapes_the_checks(page):
    languages = {language for language, _ in FENCED.findall(page.read_text())}
    assert languages <= {"python", *SHELL, "json", "toml", "yaml", "csv", "text"}
    assert "```" not in prose(page)  # as an indented block would


def flags_of(command):
    return {flag for p in command.params for flag in (*p.opts, *p.secondary_opts)} | {"--help"}


def check_command_line(line):
    """Parse the line as the real program would, and run nothing."""
    line = line.partition(" > ")[0]
    words = shlex.split(line.removeprefix("docker compose run --rm extractor"), comments=True)
    if words and words[0] in PROGRAMS:
        program, name, *arguments = words
        context = PROGRAMS[program].commands[name].make_context(name, arguments)
        assert not context.args, line


@each(PAGES)
def test_command_lines_parse(page):
    for line in shell_lines(page):
        check_command_line(line)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("extractor steal localhost:8000", "steal"),
        ("extractor attack localhost:8000 --run r --head-count 4", "No such option"),
        ("extractor attack localhost:8000 --heads 4", "Missing"),
        ("extractor attack localhost:8000 stray --run r", "stray"),
        ("docker compose run --rm extractor extractor report docker --true x", "No such option"),
    ],
)
def test_a_wrong_command_line_is_caught(line, complaint):
    with pytest.raises(Exception, match=complaint):
        check_command_line(line)


@each(PAGES)
def test_commands_and_flags_in_the_text_exist(page):
    """These have placeholders or lack arguments, so only their names can be checked."""
    commands = [command for program in PROGRAMS.values() for command in program.commands.values()]
    for text in inline_code(page):
        first, *rest = text.split()
        if first in PROGRAMS and rest:
            program = PROGRAMS[first]
            known = flags_of(program if rest[0].startswith("-") else program.commands[rest[0]])
        elif first.startswith("--"):
            known = set().union(*map(flags_of, commands))
        else:
            continue
        assert set(re.findall(r"(?<!\S)--?[a-z][\w-]*", text)) <= known, text


def test_every_cause_code_is_explained():
    assert set(CauseCode) <= set(inline_code(DOCS / "reference/extractor.md"))


def needs_torch(block):
    return "import torch" in block


def run_examples(examples):
    """Run them as one script. A block whose first line is `# package/name.py` is that module."""
    script = {}
    with patch.dict(KINDS), patch.dict(METHODS), pytest.MonkeyPatch.context() as patches:
        for block in examples:
            if path := re.match(r"# (\S+)\.py\n", block):
                module = ModuleType(path[1].replace("/", "."))
                patches.setitem(sys.modules, module.__name__, module)
                exec(block, vars(module))
            else:
                exec(block, script)
    return script


API_PAGE = DOCS / "reference/python-api.md"
RUN_ELSEWHERE = (API_PAGE, DOCS / "worksheet.md", DOCS / "worksheet-answers.md")


def test_the_api_examples_run(capsys):
    run_examples(blocks(API_PAGE, "python"))
    assert capsys.readouterr().out.startswith("fit ")


@pytest.mark.slow_after_first
@each([page for page in PAGES if blocks(page, "python") and page not in RUN_ELSEWHERE])
def test_the_other_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = run_examples(block for block in blocks(page, "python") if not needs_torch(block))
    for name in filter(lambda name: name.startswith("test_"), script):
        script[name]()


@pytest.mark.slow
@each([page for page in PAGES if any(map(needs_torch, blocks(page, "python")))])
def test_the_pytorch_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(filter(needs_torch, blocks(page, "python")))


def test_the_example_model_files_load(tmp_path):
    kinds = set()
    for text in blocks(DOCS / "reference/files.md", "json"):
        (tmp_path / "model.json").write_text(text)
        kinds.add(load_model(tmp_path / "model.json").kind)
    assert kinds >= {"attention", "transformer", "layer"}


def test_the_example_levels_file_is_read(tmp_path):
    (text,) = blocks(DOCS / "reference/class-mode.md", "toml")
    (tmp_path / "levels.toml").write_text(text)
    assert [level.dim for level in read_levels(str(tmp_path / "levels.toml"))] == [4, 4]


def test_the_example_sweep_file_is_read(tmp_path):
    (text,) = blocks(DOCS / "reference/sweeps.md", "toml")
    (tmp_path / "sweep.toml").write_text(text)
    grid, _ = read_grid(tmp_path / "sweep.toml", {})
    assert grid.entries


@pytest.mark.slow
def test_the_tutorial_runs_against_a_real_victim(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = DOCS / "tutorial.md"
    printed = follow(blocks(page, *SHELL))

    assert '{"outputs":[' in printed  # curl's status does not show a refusal
    quoted = "".join(blocks(page, "text")).splitlines()
    assert quoted and [line for line in quoted if line not in printed] == []
    assert (tmp_path / "runs/fitted/report.html").exists()
    assert (tmp_path / "runs/noisy/model.json").exists()


def without_figures(text):
    """Training gives other figures on another processor, and so other widths of columns."""
    return " ".join(re.sub(r">?\d[\d.,]*(e-\d+)?%?( to >?[\d,]+)?", "#", text).split())


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    return tmp_path


@pytest.mark.slow
def test_the_audit_guide_shows_the_real_output(clone):
    page = DOCS / "guides/audit.md"
    printed = follow(blocks(page, *SHELL)[:1])
    for quoted in blocks(page, "text"):
        assert without_figures(quoted) in without_figures(printed)
        assert set(re.findall(r">[\d,]+", quoted)) <= set(printed.split())  # where attacks stop
    assert (clone / "runs/audit/report.html").exists()


@pytest.mark.slow
def test_the_guide_to_copies_shows_the_real_output(clone):
    page = DOCS / "guides/layers.md"
    (clone / "encoder.json").write_text(blocks(page, "json")[0])
    offline = [block for block in blocks(page, *SHELL) if "victim-server import" not in block]
    printed = without_figures(follow(offline))
    for line in "".join(blocks(page, "text")).splitlines():
        assert without_figures(line) in printed
    assert (clone / "predictions.csv").exists() and (clone / "copy.safetensors").exists()


@pytest.mark.slow
def test_the_guide_to_black_boxes_shows_the_real_output(clone):
    page = DOCS / "guides/black-box.md"
    printed = without_figures(follow(blocks(page, *SHELL)[:2]))
    for line in blocks(page, "text")[0].splitlines():
        assert without_figures(line) in printed


@pytest.mark.slow
def test_the_readmes_sweep_shows_where_each_method_stops(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = blocks(DOCS / "reference/sweeps.md", *SHELL)[0]
    assert command.partition(" --out")[0] in (ROOT / "README.md").read_text()
    printed = follow([f"{command.strip()} --methods paper,lean,fit"])  # the others are not quoted
    quoted = "".join(blocks(DOCS / "reference/sweeps.md", "text")).splitlines()
    stable = [line.partition(", and its weight error")[0] for line in quoted]  # on any processor
    assert len(quoted) == 4 and all(line in printed for line in stable)
