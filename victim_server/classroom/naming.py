"""What the scoreboard calls students. It stands apart, so that `--help` imports little."""

from enum import StrEnum


class Naming(StrEnum):
    ALIASES = "aliases"
    NAMES = "names"
    IDS = "ids"
    NOBODY = "nobody"  # there is no scoreboard
