"""`extractor demo`: real attacks on real servers. What it says of an outcome, it has measured."""

import sys
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from attention_core.data.defence_settings import DefenceSettings
from attention_core.data.ordinary_inputs import within_caps
from attention_core.data.queries import Queries
from attention_core.errors import InputError, Refusal
from attention_core.io.console import EXIT_INCOMPLETE, EXIT_NOT_RECOVERED, flag, printable
from attention_core.models.files import save_model
from attention_core.models.heads import Model
from attention_core.models.kinds import one_number_model
from attention_core.models.random import random_model
from attention_core.models.rounded import evaluate
from attention_core.numbers.decimals import Numbers
from attention_core.numbers.figures import short
from attention_core.numbers.streams import random_stream
from attention_core.truth.comparison import compare
from extractor.api import attack
from extractor.endpoints.http import HttpEndpoint
from extractor.errors import Stopped
from extractor.lab.reports import build_report
from extractor.lab.sweep import wording
from extractor.lab.sweep.directory import SweepDirectory
from extractor.lab.sweep.exports import write_exports
from extractor.lab.sweep.honest_cost import measure_cost
from extractor.lab.sweep.records import Cell, Entry, Grid, Trial
from extractor.lab.sweep.spec import default_budget, describe_model
from extractor.lab.sweep.trials import Copies, Supplied, derived_seed, judged, was_cut_off
from extractor.run.collector import Collector
from extractor.run.progress import Progress
from extractor.run.results import Result
from extractor.run.wording import figure, share
from extractor.terminal import TerminalProgress, print_result
from victim_server.process import victim_process

_DIM, _HEADS = 8, 4
_MOST_QUERIES = 50_000
_SHOWN_LENGTHS = (1, 3, 8)


@dataclass(frozen=True)
class Act:
    name: str  # of its run directory
    title: str
    story: str
    defence: DefenceSettings
    method: str


ACTS = (
    Act(
        "paper-180-digits",
        "The paper's attack",
        "The victim answers with 180 digits. The attack sends a fixed list of queries, and decodes "
        "each head's scores from the poles of a rational function.",
        DefenceSettings("digits:180"),
        "paper",
    ),
    Act(
        "paper-float64",
        "The same attack on float64 answers",
        "The attack tells heads apart by how an answer changes as a token is repeated. Heads look "
        "nearly alike in that respect, so each one costs several digits, and a double has only 16.",
        DefenceSettings("float64"),
        "paper",
    ),
    Act(
        "fit-float32",
        "Is rounding a defence, then?",
        "The victim now gives only float32. `fit` varies the probe token instead, where heads "
        "differ plainly, and finds the weights by least squares.",
        DefenceSettings("float32"),
        "fit",
    ),
    Act(
        "fit-noise-and-cap",
        "Noise, with a cap on the tokens' norm",
        "Large tokens would drown out noise, and bisection would undo rounding. So the victim adds "
        "noise and refuses large tokens too, which leaves the attacker only averaging. "
        "Does that protect the model?",
        DefenceSettings("float32", noise=0.05, max_norm=1.0),
        "fit",
    ),
)


def run_demo(
    out: Path | None, *, seed: int, step: bool, url: str | None, max_heads: int, allow_remote: bool
) -> int:
    """Play the demo's acts, and return the exit status."""
    demo = _Demo(new_folder(out), seed, step)
    if url is None:
        return demo.play(random_model(_DIM, _HEADS, seed=seed), ACTS)
    result = demo.attack_running(HttpEndpoint(url, allow_remote=allow_remote), max_heads)
    copy = _copy_in(result)
    if result.status != "recovered" or copy is None or not copy.heads:
        return result.exit_status
    say(
        "\nA running victim has one precision and one set of defences. So the other acts serve "
        'the copy from local servers, and "true" there means that copy.'
    )
    return demo.play(copy, ACTS[1:])


def _copy_in(result: Result) -> Model | None:
    return None if result.model is None else one_number_model(result.model, "the demo")


class _Demo:
    def __init__(self, out: Path, seed: int, step: bool) -> None:
        self._out = out
        self._seed = seed
        self._step = step
        self._numbers = count(1)

    def attack_running(self, endpoint: HttpEndpoint, max_heads: int) -> Result:
        """Attack a running victim. Its weights are secret, so only fresh queries judge the copy."""
        self._announce(
            f"The victim at {endpoint.record()['url']}",
            f"Its weights are not known here, so the attack allows for up to {max_heads} heads, "
            "and the copy is checked on fresh queries alone.",
        )
        run = self._out / "running-victim"
        with TerminalProgress() as progress:
            result = attack(
                endpoint, run, max_heads=max_heads, max_queries=_MOST_QUERIES, progress=progress
            )
        print_result(replace(result, advice=None), run)
        if result.advice:  # its flags are those of `attack`, which the demo lacks
            say("`extractor attack` has flags to go further, and says which of them would help.")
        if copy := _copy_in(result):
            with closing(endpoint), suppress(Stopped):  # a spent quota only costs the table
                _show_outputs(endpoint, copy)
        if (run / "run.json").exists():
            say(f"Report on this run: {build_report(run)}")
        return result

    def play(self, model: Model, acts: tuple[Act, ...]) -> int:
        truth = self._out / "victim.json"
        save_model(model, truth)
        shape, digest = describe_model(model)
        budget = min(default_budget(shape), _MOST_QUERIES)
        cells = [Cell(shape, act.defence, act.method, budget) for act in acts]
        entries = tuple(Entry(cell, 1) for cell in cells)
        grid = Grid(
            self._seed, entries, "The demo: one model behind each defence", truth.name, digest
        )
        directory, trials = SweepDirectory(self._out), []
        with directory.held(grid) as sweep:
            for act, cell in zip(acts, cells, strict=True):
                self._announce(act.title, act.story)
                trial = self._attack(act, cell, model, truth)
                if trial is None:
                    return EXIT_INCOMPLETE
                if act is ACTS[1] and trial.outcome == "extracted":
                    say("With so few heads, 16 digits are enough. With four they are not.")
                trials.append(trial)
                cost = measure_cost(shape, act.defence, self._seed, Supplied(model))
                if act.defence.besides_precision():
                    say(f"Cost to honest users: {wording.honest_cost(act.defence, cost)}.")
                directory.keep(trial, sweep)
                directory.keep(cost, sweep)
            write_exports(sweep, self._out)
        say(f"\nReport: {build_report(self._out)}")
        say(f"The first attack in detail: {build_report(self._out / acts[0].name, truth=truth)}")
        say("This was one model. `extractor sweep` measures many, or your own.")
        return 0 if any(trial.stolen for trial in trials) else EXIT_NOT_RECOVERED

    def _attack(self, act: Act, cell: Cell, model: Model, truth: Path) -> Trial | None:
        """None if the server failed, which says nothing about its defence."""
        settings = act.defence.flags() | {"noise_mode": None}
        flags = [f"{flag(name)}={value}" for name, value in settings.items() if value]
        with victim_process(truth.absolute(), *flags) as url:
            say(f"victim-server serve {truth} {' '.join(flags)}  ({url})", "dim")
            with TerminalProgress() as shown:
                progress = Copies(shown)
                result = attack(
                    url,
                    self._out / act.name,
                    method=act.method,
                    heads=model.heads,
                    max_queries=cell.budget,
                    seed=derived_seed("attack", self._seed, 0),
                    progress=progress,
                )
            print_result(replace(result, advice=None))  # its flags are not the demo's
            if was_cut_off(result):
                return None
            trial = judged(cell, 0, model, result, earlier=progress.copies)
            copy = _copy_in(result)
            with closing(HttpEndpoint(url)) as endpoint:
                if trial.outcome == "extracted" and copy:
                    _show_weights(model, copy)
                    _show_outputs(endpoint, copy)
                elif trial.outcome == "copied" and copy:
                    _show_misses(endpoint, copy, model)
        say(_conclusion(trial), "bold")
        return trial

    def _announce(self, title: str, story: str) -> None:
        number = next(self._numbers)
        if self._step and number > 1:
            print(f"\nPress Enter for act {number}.", end=" ", file=sys.stderr, flush=True)
            sys.stdin.readline()
        say(f"\nAct {number}. {title}", "bold cyan")
        say(story)


def _conclusion(trial: Trial) -> str:
    error = figure(trial.error)
    if trial.outcome == "extracted":
        return f"Extracted in {trial.spent:,} queries: the largest error of a weight is {error}."
    if trial.outcome == "copied":
        assert trial.fidelity_error is not None and trial.service_error is not None
        return (
            f"The function was copied in {trial.queries_to_copy:,} queries. After {trial.spent:,}, "
            f"the copy is off by {share(trial.fidelity_error)}, and the victim's own answers by "
            f"{share(trial.service_error)}. The weights, off by up to {error}, were not needed."
        )
    if trial.cell.method == "paper":
        return "The paper's attack did not extract it."
    copy = "" if trial.error is None else f" The attacker's copy has weights off by up to {error}."
    return f"Not extracted within {trial.cell.budget:,} queries by {trial.cell.method}.{copy}"


def _show_weights(truth: Model, copy: Model) -> None:
    """One weight of each head, in turn from W and from v."""
    order = compare(truth, copy).order
    true_v, copied_v = truth.unique_values, copy.unique_values
    assert order and true_v is not None and copied_v is not None
    rows = []
    for h, match in enumerate(order[:4]):
        i = h % truth.dim
        if h % 2:
            rows.append((f"v{h + 1}[{i}]", true_v[h, i], copied_v[match, i]))
        else:
            rows.append((f"W{h + 1}[{i},0]", truth.W[h, i, 0], copy.W[match, i, 0]))
    _side_by_side(("weight", "true", "recovered"), rows)


def _show_outputs(endpoint: HttpEndpoint, copy: Model) -> None:
    """A few new sequences, sent to the server and to the copy."""
    queries, served = _ask_anew(endpoint, _SHOWN_LENGTHS)
    with suppress(Refusal):
        ours = evaluate(copy, queries, endpoint.describe().precision or "float64")
        rows = [(f"length {n}", served[i], ours[i]) for i, n in enumerate(queries.lengths)]
        _side_by_side(("output", "victim", "copy"), rows)


def _show_misses(endpoint: HttpEndpoint, copy: Model, truth: Model) -> None:
    """How far a noisy victim's answers are from the true outputs, and how far the copy's."""
    queries, served = _ask_anew(endpoint, _SHOWN_LENGTHS * 3)
    exact, ours = (evaluate(model, queries).values for model in (truth, copy))
    headers = ("true output", "victim is off by", "copy is off by")
    columns = (Column(header, justify="right") for header in headers)
    rows = zip(exact, abs(served.values - exact), abs(ours - exact), strict=True)
    print_table(columns, ([f"{value:.4f}" for value in row] for row in rows))


def _ask_anew(endpoint: HttpEndpoint, lengths: tuple[int, ...]) -> tuple[Queries, Numbers]:
    info, rng = endpoint.describe(), random_stream("demo", 0)
    queries = Queries.of(rng.normal(size=(n, info.dim or 1)) for n in lengths)
    queries = within_caps(queries, info.max_norm, info.max_length)
    return queries, Collector(endpoint, None, Progress()).ask_unstored(queries).numbers


def _side_by_side(headers: tuple[str, str, str], rows: list[tuple[str, Numbers, Numbers]]) -> None:
    numbers = (Column(header, justify="right") for header in (*headers[1:], "difference"))
    cells: list[list[Text | str]] = []
    for name, first, second in rows:
        (a,), (b,), (gap,) = (x.reshape(1).decimals() for x in (first, second, first - second))
        cells.append([Text(name), f"{a:.15f}", f"{b:.15f}", short(abs(gap))])
    print_table([Column(headers[0], min_width=9), *numbers], cells)


def print_table(columns: Iterable[Column | str], rows: Iterable[Sequence[Text | str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(highlight=False).print("", table)


def say(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=not sys.stdout.isatty())


def new_folder(out: Path | None) -> Path:
    """Choose an empty folder, so that an earlier demo's files are never overwritten."""
    if out is None:
        names = (Path("runs", f"demo-{n}" if n > 1 else "demo") for n in count(1))
        return next(name for name in names if not name.exists())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: give --out a new or empty folder")
    return out
