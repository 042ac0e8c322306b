"""From trials to findings. A defence is credited only when a strong attack ran in full and failed.

A crash, a method that does not apply and a sweep of weak methods all prove nothing.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist, median, median_low
from typing import Literal

from attacks.methods import adapts
from extractor.lab.sweep.directory import Sweep
from extractor.lab.sweep.records import Cell, DefenceSettings, Entry, HonestCost, Shape, Trial

RELIABLE = 0.9

Verdict = Literal["extracted", "sometimes extracted", "not extracted", "inconclusive"]


def wilson_interval(successes: int, trials: int) -> tuple[float, float]:
    """The 95% interval of a success rate. (scipy.stats has it too, but takes a second to load.)"""
    if not trials:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(0.975)
    half = z * math.sqrt(successes * (trials - successes) / trials + z * z / 4)
    low, high = ((successes + z * z / 2 + side) / (trials + z * z) for side in (-half, half))
    return (low if successes else 0.0), (high if successes < trials else 1.0)


@dataclass(frozen=True)
class Tally:
    """The finished trials of one cell."""

    entry: Entry
    trials: tuple[Trial, ...]

    @property
    def cell(self) -> Cell:
        return self.entry.cell

    @cached_property
    def judged(self) -> list[Trial]:
        return [t for t in self.trials if t.outcome in ("extracted", "not extracted")]

    @property
    def successes(self) -> int:
        return self.count("extracted")

    @property
    def rate(self) -> float:
        return self.successes / len(self.judged) if self.judged else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.successes, len(self.judged))

    @property
    def pending(self) -> int:
        return self.entry.models - len(self.trials)

    @property
    def claims(self) -> int:
        return sum(trial.status == "recovered" for trial in self.judged)

    @property
    def false_claims(self) -> int:
        return sum(trial.false_claim for trial in self.trials)

    @property
    def queries(self) -> int | None:
        """The median over the successes or, without any, over all judged trials."""
        counted = [t for t in self.judged if t.outcome == "extracted"] or self.judged
        return round(median(t.queries for t in counted)) if counted else None

    @property
    def error(self) -> float:
        """The median error, where a trial without a copy counts as infinitely wrong."""
        return _median_or_infinite(t.error for t in self.judged)

    @property
    def output_error(self) -> float:
        return _median_or_infinite(t.output_error for t in self.judged)

    @property
    def method(self) -> str:
        """The method's name, with what `auto` chose."""
        used = sorted({t.method_used for t in self.judged if t.method_used} - {self.cell.method})
        return self.cell.method + (f" ({', '.join(used)})" if used else "")

    def count(self, outcome: str) -> int:
        return sum(trial.outcome == outcome for trial in self.trials)


@dataclass(frozen=True)
class Finding:
    """All that the sweep shows about one defence of one shape of model."""

    shape: Shape
    defence: DefenceSettings
    tallies: tuple[Tally, ...]
    cost: HonestCost | None

    @property
    def name(self) -> str:
        given = next((tally.entry.name for tally in self.tallies if tally.entry.name), None)
        return f"{given} ({self.defence})" if given else str(self.defence)

    @cached_property
    def verdict(self) -> Verdict:
        rate = max(tally.rate for tally in self.tallies)
        if rate:
            return "extracted" if rate >= RELIABLE else "sometimes extracted"
        crashed = any(tally.count("error") for tally in self.tallies)
        return "not extracted" if self._strong and not crashed else "inconclusive"

    @cached_property
    def attack(self) -> Tally | None:
        """The cheapest reliable attack; else the most successful; else the largest that failed."""
        if self.verdict == "inconclusive":
            return None
        if self.verdict == "not extracted":
            return max(self._strong, key=lambda tally: (tally.cell.budget, -tally.error))
        return min(self.tallies, key=lambda t: (-min(t.rate, RELIABLE), t.queries, -t.rate))

    @property
    def limit(self) -> int | None:
        """For a defence that held, the number of queries that it held for."""
        if self.attack is None or self.verdict != "not extracted":
            return None
        quota = self.defence.quota
        return min(self.attack.cell.budget, self.attack.cell.budget if quota is None else quota)

    @property
    def methods(self) -> list[str]:
        """Those that were really run."""
        return list(dict.fromkeys(tally.cell.method for tally in self.tallies if tally.judged))

    @property
    def _strong(self) -> list[Tally]:
        return [
            tally
            for tally in self.tallies
            if adapts(tally.cell.method) and len(tally.judged) == tally.entry.models
        ]


def tally_cells(sweep: Sweep) -> list[Tally]:
    """Every cell, in the grid's order."""
    tallies = []
    for entry in sweep.grid.entries:
        found = (sweep.trials.get((entry.cell, index)) for index in range(entry.models))
        tallies.append(Tally(entry, tuple(trial for trial in found if trial)))
    return tallies


def find(sweep: Sweep) -> list[Finding]:
    """One finding per shape and defence, in the grid's order within each shape."""
    groups: dict[Shape, dict[DefenceSettings, list[Tally]]] = {}
    for tally in tally_cells(sweep):
        if not tally.entry.study:
            groups.setdefault(tally.cell.shape, {}).setdefault(tally.cell.defence, []).append(tally)
    return [
        Finding(shape, defence, tuple(tallies), sweep.costs.get((shape, defence)))
        for shape, defences in groups.items()
        for defence, tallies in defences.items()
    ]


def _median_or_infinite(figures: Iterable[float | None]) -> float:
    return median_low([math.inf if x is None else x for x in figures] or [math.inf])
