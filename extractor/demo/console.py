"""What the demos show in the terminal, and the folder that they write to."""

import sys
import textwrap
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from attention_core.errors import InputError
from attention_core.io.console import printable
from extractor.demo.records import Act
from extractor.terminal import TerminalProgress

_LINE = 72  # characters, which the last row of a room can read


class Bar(TerminalProgress):
    """A progress bar alone, without the notes that a run shows."""

    def note(self, text: str) -> None:
        pass

    def update(self, stage: str, done: int, total: int) -> None:
        super().update("asking" if stage.startswith("sending") else "computing", done, total)


def announce(number: int, title: str, setup: str, *, wait: bool) -> None:
    if wait:
        print(f"\nPress Enter for act {number}.", end=" ", file=sys.stderr, flush=True)
        sys.stdin.readline()
    tell(f"\nAct {number}. {title}", "bold cyan")
    tell(setup, "dim")


def show(act: Act) -> None:
    tell(f"\n{act.sentence}", "bold")
    tell(f"\n{act.figure}", "bold yellow", indent=4)
    tell(act.legend, indent=4)
    if act.table:
        header, *rows = act.table
        columns = (Column(x, justify="right" if n else "left") for n, x in enumerate(header))
        print_table(columns, (list(map(Text, row)) for row in rows))
    if act.remark:
        tell(f"\n{act.remark}", "dim")


def print_table(columns: Iterable[Column | str], rows: Iterable[Sequence[Text | str]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(highlight=False).print("", table)


def say(text: str, style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=not sys.stdout.isatty())


def tell(text: str, style: str = "", indent: int = 0) -> None:
    """Say it in short lines. A path or an address stays whole, so that it can be copied."""
    width, margin = min(_LINE, Console().width), " " * indent
    lines = textwrap.TextWrapper(
        width, margin, margin, break_long_words=False, break_on_hyphens=False
    )
    say("\n".join(map(lines.fill, printable(text).split("\n"))), style)


def new_folder(out: Path | None) -> Path:
    """Choose an empty folder, so that an earlier demo's files are never overwritten."""
    if out is None:
        names = (Path("runs", f"demo-{n}" if n > 1 else "demo") for n in count(1))
        return next(name for name in names if not name.exists())
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is in use: give --out a new or empty folder")
    return out
