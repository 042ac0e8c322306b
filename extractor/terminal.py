"""What the commands show: progress on stderr, results on stdout. Foreign text stays text."""

import json
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from attacks.causes import WRONG_ASSUMPTIONS
from attacks.methods import reads_arrays
from attacks.properties import Fingerprint
from attention_core.io.console import printable
from attention_core.numbers.figures import short
from extractor.run.progress import Progress
from extractor.run.results import Result
from extractor.run.wording import (
    conclusion_in_words,
    fidelity_in_words,
    findings_in_words,
    inferred_in_words,
)

if TYPE_CHECKING:
    import rich.progress

    from attention_core.metrics.comparison import Comparison

_SECONDS_BETWEEN_LINES = 5.0
_TOLD_NOTHING = "It was given the URL, and nothing about the model."
_COLOURS = {"recovered": "green", "approximate": "yellow", "incomplete": "yellow", "failed": "red"}


class TerminalProgress(Progress):
    """A context manager. It draws a bar on a terminal, and writes a line now and then to a log."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bar = _new_bar() if sys.stderr.isatty() else None
        self._stage: str | None = None
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def note(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False, emoji=False)
        else:
            print(printable(text), file=sys.stderr, flush=True)

    def update(self, stage: str, done: int, total: int) -> None:
        words = printable(stage.partition("/")[0])
        with self._lock:
            if self._bar:
                (task,) = self._bar.task_ids
                if stage != self._stage:
                    self._stage = stage
                    self._bar.reset(task, description=words, visible=True)
                self._bar.update(task, completed=done, total=total)
            elif time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES:
                self._last_line = time.monotonic()
                self.note(f"{words}: {done:,} of {total:,}")


def print_json(record: dict[str, Any]) -> None:
    print(json.dumps(record, indent=2))


def print_result(result: Result, run: Path | None = None) -> None:
    """Print how a run ended. With `run`, also say where the model was saved."""
    model = result.model
    shape = f": {model.kind}, d = {model.dim}" if model else ""
    if model and model.heads is not None:
        shape += f", H = {model.heads}" + f" in each of {model.layers} layers" * (model.layers > 1)
    _print_headline(result.status + shape, _COLOURS[result.status])
    said = conclusion_in_words(result.conclusion, result.queries, result.diagnostics)
    is_inferred_stack = result.inferred and model and model.kind == "layer"
    method = result.method
    if result.precision:
        method += f", on {result.precision} answers"
    spent = (
        f"{result.queries:,} for the attack, {result.verification_queries:,} to verify; "
        f"{result.queries_sent:,} sent in all"
    )
    _print_rows(
        [
            ("copy", result.summary),
            ("conclusion", f"{result.conclusion}. {said}"),
            ("attacker", _TOLD_NOTHING if result.inferred else None),
            ("inferred", inferred_in_words(result.inferred, result.status)),
            ("cause", result.cause),
            ("try", result.advice),
            ("method", method),
            ("queries", spent if result.queries or result.queries_sent else None),
            *_error_rows(result),
            *(("note", remark) for remark in result.remarks),
            ("model", str(run / "model.json") if run and model else None),
            ("architecture", str(run / "architecture.json") if run and is_inferred_stack else None),
        ]
    )


def print_fingerprint(found: Fingerprint) -> None:
    """Print each property that applies to this form of answers, with its queries and evidence."""
    print(f"fingerprint, from {sum(found.queries.values()):,} queries")
    findings = findings_in_words(found)
    rows = [
        (name, f"{finding:<9}  {found.queries[name]:>7,}  {found.evidence[name]}")
        for name, finding in findings.items()
    ]
    _print_rows([("property", "finding    queries  evidence"), *rows])
    others = ", ".join(name for name in found.evidence if name not in findings)
    print(f"Unknown, since their tests need another form of answers: {others}.")


def print_comparison(comparison: "Comparison") -> None:
    if comparison.fidelity_error is not None:
        _print_rows(
            [
                ("attention error", _figure(comparison.score_error)),
                ("neuron error", _figure(comparison.value_error)),
                ("fidelity error", short(comparison.fidelity_error)),
                ("output error", _figure(comparison.output_error)),
                *_layer_rows(comparison),
                ("note", comparison.reason),
            ]
        )
        return
    _print_rows(
        [
            ("heads", "{} and {}, in canonical form".format(*comparison.heads)),
            ("error", _figure(comparison.error) or "none exists"),
            ("relative error", _figure(comparison.relative_error) or "none exists"),
            ("error in W", _figure(comparison.score_error) if comparison.error is None else None),
            ("output error", _figure(comparison.output_error)),
            ("note", comparison.reason),
        ]
    )


def _layer_rows(comparison: "Comparison") -> Iterator[tuple[str, str]]:
    layers = comparison.layers or ()
    for number, layer in enumerate(layers if len(layers) > 1 else (), 1):
        neurons = "" if layer.value_error is None else f", neurons {short(layer.value_error)}"
        order = " ".join(str(head + 1) for head in layer.order)
        yield (
            f"layer {number}",
            f"attention {short(layer.score_error)}{neurons}; head order {order}",
        )


def _error_rows(result: Result) -> Iterator[tuple[str, str]]:
    if result.fidelity_error is not None:
        yield "copy's error", fidelity_in_words(result.fidelity_error, result.diagnostics)
    estimate, relative = result.error_estimate, result.relative_error_estimate
    # An estimate that rests on wrong assumptions must not read as a fact.
    if estimate is not None and relative is not None and result.cause_code not in WRONG_ASSUMPTIONS:
        if reads_arrays(result.method):
            yield "error inside", f"about {short(estimate)}, relative, in the worst head or neuron"
        else:
            yield "weight error", f"about {short(estimate)} ({short(relative)} relative)"


def _figure(value: Decimal | None) -> str | None:
    return None if value is None else short(value)


def _print_headline(text: str, colour: str) -> None:
    if sys.stdout.isatty():
        from rich.console import Console

        Console().print(text, style=f"bold {colour}", markup=False, highlight=False)
    else:
        print(text)


def _print_rows(rows: Iterable[tuple[str, str | None]]) -> None:
    shown = [(name, printable(value.replace("\n", " "))) for name, value in rows if value]
    if not sys.stdout.isatty():  # unwrapped lines can be searched, and Rich is slow to load
        width = max(len(name) for name, _ in shown)
        print("\n".join(f"  {name:<{width}}  {value}" for name, value in shown))
        return
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(Column(style="dim"), Column(overflow="fold"), box=None, show_header=False)
    for name, value in shown:
        table.add_row(name, Text(value))
    Console().print(table)


def _new_bar() -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    bar = progress.Progress(
        progress.SpinnerColumn(finished_text=" "),
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    bar.add_task("starting", total=None, visible=False)
    return bar
