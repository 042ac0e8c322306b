"""A sweep as files for other programs: three CSV tables, and all of them in results.json."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any

from attention_core.files import write_atomically
from attention_core.tables import write_csv
from extractor.lab.sweep import wording
from extractor.lab.sweep.directory import FORMAT, Sweep
from extractor.lab.sweep.findings import Finding, Tally, find, tally_cells
from extractor.lab.sweep.records import DefenceSettings, Shape, Trial

Row = dict[str, Any]


def write_exports(sweep: Sweep, directory: Path) -> None:
    findings, tallies = find(sweep), tally_cells(sweep)
    tables = {
        "defences": [_finding_row(finding) for finding in findings],
        "cells": [_cell_row(tally) for tally in tallies],
        "trials": [_trial_row(trial) for tally in tallies for trial in tally.trials],
    }
    for name, rows in tables.items():
        if rows:
            write_csv(directory / f"{name}.csv", list(rows[0]), [list(r.values()) for r in rows])
    head = {"format": FORMAT, "seed": sweep.grid.seed, "model": sweep.grid.model_name}
    results = head | {"warnings": wording.warnings(findings, tallies)} | tables
    write_atomically(directory / "results.json", json.dumps(results, indent=1) + "\n")


def _subject(shape: Shape, defence: DefenceSettings) -> Row:
    return {"defence": str(defence), **asdict(defence), **asdict(shape)}


def _finding_row(finding: Finding) -> Row:
    attack, cost = finding.attack, finding.cost
    return {
        "name": finding.name,
        **_subject(finding.shape, finding.defence),
        "verdict": finding.verdict,
        "method": attack and attack.cell.method,
        "budget": attack and attack.cell.budget,
        **_statistics(attack),
        "honest_error": cost and cost.error,
        "honest_error_within_caps": cost and cost.error_within_caps,
        "honest_inputs_altered": cost and cost.altered,
        "summary": wording.outcome(finding),
    }


def _cell_row(tally: Tally) -> Row:
    return {
        **_subject(tally.cell.shape, tally.cell.defence),
        "method": tally.cell.method,
        "budget": tally.cell.budget,
        **_statistics(tally if tally.judged else None),
        "claimed": tally.claims,
        "false_claims": tally.false_claims,
        "not_applicable": tally.count("not applicable"),
        "errors": tally.count("error"),
        "pending": tally.pending,
    }


def _statistics(tally: Tally | None) -> Row:
    return {
        "trials": len(tally.judged) if tally else 0,
        "successes": tally and tally.successes,
        "success_rate": tally and tally.rate,
        "success_low": tally and round(tally.interval[0], 4),
        "success_high": tally and round(tally.interval[1], 4),
        "median_queries": tally and tally.queries,
        "median_error": tally.error if tally and math.isfinite(tally.error) else None,
    }


def _trial_row(trial: Trial) -> Row:
    cell = trial.cell
    return {
        **_subject(cell.shape, cell.defence),
        "method": cell.method,
        "budget": cell.budget,
        **{name: value for name, value in vars(trial).items() if name != "cell"},
    }
