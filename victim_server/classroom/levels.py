"""A class's levels: each is one secret victim per student, with its own defences and goal.

The folder keeps them in levels.json, format 1, so that a restart and the grading see the same.
A class that was started without levels has one, whose name is empty.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from attention_core.errors import InputError, excerpt
from attention_core.io.console import count
from attention_core.io.files import read_text, write_atomically
from attention_core.io.toml_files import read_toml
from attention_core.models.heads import Model
from attention_core.models.random import random_model
from victim_server.victim import DEFAULT_PRECISION, Victim

FORMAT = 1
LEVELS_FILE = "levels.json"
USUAL_QUOTA, USUAL_TRIES = 20_000, 5
_SHAPE = ("dim", "heads", "rank", "ffn", "bias")
_RULES = ("name", "goal", "quota", "tries")
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_MOST_LEVELS = 20


class Level(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

    name: str = Field(max_length=30)
    goal: Literal["weights", "function"] = "weights"
    quota: int = Field(default=USUAL_QUOTA, ge=0)
    tries: int = Field(default=USUAL_TRIES, ge=0, le=100)  # each tells the student one bit
    dim: int = 3
    heads: int = 2
    rank: int | None = None
    ffn: int | None = None
    bias: bool = False
    precision: str = DEFAULT_PRECISION
    compute: str | None = None
    noise: float | None = None
    noise_mode: str = "fresh"
    max_norm: float | None = None
    max_length: int | None = None
    input_precision: str | None = None
    rate: float | None = None

    @field_validator("quota", mode="before")
    @classmethod
    def _as_people_write_it(cls, value: Any) -> Any:
        return count(value) if isinstance(value, str) else value

    @property
    def defences(self) -> dict[str, Any]:
        """Arguments of `Victim`, without the quota."""
        return self.model_dump(exclude={*_SHAPE, *_RULES})

    @property
    def attacker_is_told(self) -> dict[str, Any]:
        """Arguments of `extractor.attack`."""
        shape = {"heads": self.heads, "rank": self.rank, "bias": self.bias}
        return shape | {"transformer": self.ffn is not None}

    def new_model(self, seed: int | None = None) -> Model:
        return random_model(**self.model_dump(include=set(_SHAPE)), seed=seed)

    def check(self) -> None:
        Victim(self.new_model(), **self.defences)


STANDARD = (
    Level(name="digits", precision="digits:180"),
    Level(name="float32", precision="float32"),
    Level(name="rounded", precision="decimals:2"),
    Level(name="noisy", precision="float32", noise=0.05, max_norm=1, goal="function"),
)


def read_levels(source: str) -> tuple[Level, ...]:
    """`standard`, or a TOML file of [[level]] tables. Settings above them are their defaults."""
    if source.strip().lower() == "standard":
        return STANDARD
    path = Path(source)
    shared = _spelled(read_toml(path, lambda word: word.lower() in Level.model_fields))
    shared.pop("title", None)
    tables = shared.pop("level", None) or shared.pop("levels", None)
    if not (isinstance(tables, list) and all(isinstance(table, dict) for table in tables)):
        raise InputError(f"{path} needs a [[level]] table for each level")
    if len(tables) > _MOST_LEVELS:
        raise InputError(f"{path} has {len(tables)} levels; the limit is {_MOST_LEVELS}")
    levels: list[Level] = []
    for number, table in enumerate(tables, 1):
        try:
            levels.append(_checked(shared | _spelled(table), levels))
        except InputError as error:
            raise InputError(f"{path}, level {number}: {error}") from None
    return tuple(levels)


def stored_levels(folder: Path) -> tuple[Level, ...]:
    path = folder / LEVELS_FILE
    if not path.exists():
        return ()
    try:
        data = json.loads(read_text(path))
        if data["format"] != FORMAT:
            raise InputError(f"{path} has format {data['format']}; this release reads {FORMAT}")
        return tuple(Level(**level) for level in data["levels"])
    except (ValidationError, json.JSONDecodeError, KeyError, TypeError):
        raise InputError(
            f"{path} is damaged: delete it, and start the class with its flags"
        ) from None


def store_levels(folder: Path, levels: Sequence[Level]) -> None:
    data = {"format": FORMAT, "levels": [level.model_dump() for level in levels]}
    write_atomically(folder / LEVELS_FILE, json.dumps(data, indent=1) + "\n")


def _spelled(table: dict[str, Any]) -> dict[str, Any]:
    spelled = {re.sub(r"[\s_-]+", "_", key.strip().lower()): value for key, value in table.items()}
    if len(spelled) < len(table):
        raise InputError("a setting is given twice")
    return spelled


def _checked(settings: dict[str, Any], earlier: Sequence[Level]) -> Level:
    for key in settings.keys() & {"name", "goal"}:
        settings[key] = "-".join(str(settings[key]).lower().replace("_", " ").split())
    try:
        level = Level(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        known = f"; use {', '.join(Level.model_fields)}" * (first["type"] == "extra_forbidden")
        raise InputError(f"{first['loc'][0]}: {first['msg'].lower()}{known}") from None
    if not _NAME.fullmatch(level.name):
        raise InputError(f"the name {excerpt(level.name)} may have only a-z, digits and hyphens")
    if level.name in (other.name for other in earlier):
        raise InputError(f"the name {level.name} is taken")
    level.check()
    return level
