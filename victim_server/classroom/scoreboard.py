"""The page for the projector. It is one self-contained document without scripts."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from attention_core.io.console import printable
from victim_server.classroom.ledger import Ledger
from victim_server.classroom.levels import Level
from victim_server.classroom.naming import Naming
from victim_server.classroom.roster import Enrolment

_ROWS_PER_COLUMN = 16
_LONGEST_NAME = 40
_PAGES = Environment(
    loader=PackageLoader("victim_server.classroom"), autoescape=True, undefined=StrictUndefined
)


@dataclass(frozen=True)
class Row:
    name: str
    solved: list[bool]
    queries: int


def shown_name(entry: Enrolment, key: str, naming: Naming) -> str:
    """Name a student on the scoreboard. One without an alias is a number that only they know."""
    number = int.from_bytes(hashlib.sha256(f"alias/{key}".encode()).digest()) % 90_000 + 10_000
    chosen = {Naming.NAMES: entry.name, Naming.IDS: entry.id}.get(naming, entry.alias)
    return printable(chosen or f"Student {number}")[:_LONGEST_NAME]


def scoreboard(ledger: Ledger, levels: Sequence[Level], names: dict[str, str]) -> str:
    """Render the page, with `names` by id. More levels rank first, then fewer queries."""
    solved, spent = ledger.solved(), ledger.spent()
    rows = [
        Row(
            name,
            [(student, level.name) in solved for level in levels],
            sum(spent.get((student, level.name), 0) for level in levels),
        )
        for student, name in names.items()
    ]
    rows.sort(key=lambda row: (-sum(row.solved), row.queries * any(row.solved), row.name))
    columns = min(3, -(-len(rows) // _ROWS_PER_COLUMN))
    return _PAGES.get_template("scoreboard.html").render(
        levels=levels, rows=list(enumerate(rows, 1)), columns=columns
    )
