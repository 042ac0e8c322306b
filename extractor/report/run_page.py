"""The report on one run. It reads run.json, result.json and model.json, and never the victim."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError

from attacks.causes import WRONG_ASSUMPTIONS
from attention_core.errors import InputError
from attention_core.models.files import as_model, load_model
from attention_core.models.kinds import AnyModel
from attention_core.models.layer import LayerModel
from attention_core.models.network import Network
from attention_core.numbers.decimals import Floats
from attention_core.truth.closeness import WEIGHT_BAR
from attention_core.truth.comparison import compare
from attention_core.truth.scoring import score
from extractor.judge.conclusion import Conclusion
from extractor.judge.query_bounds import query_bounds
from extractor.judge.verification import Status
from extractor.report import run_plots
from extractor.report.attention_maps import attention_plot
from extractor.report.page import Plot, plot_style, write_page
from extractor.run.directory import RunDirectory


@dataclass(frozen=True)
class StoredResult:
    """The fields of result.json that the page shows."""

    status: Status
    method: str
    heads: int | None = None
    queries: int = 0
    verification_queries: int = 0
    queries_sent: int = 0
    stage: str | None = None
    cause: str | None = None
    advice: str | None = None
    why_method: str | None = None
    precision: str | None = None
    error_estimate: str | None = None
    relative_error_estimate: str | None = None
    verification_error: str | None = None
    remarks: tuple[str, ...] = ()
    rounds: dict[str, int] = field(default_factory=dict)
    diagnostics: dict[str, Any] = field(default_factory=dict)
    cause_code: str | None = None
    conclusion: Conclusion | None = None  # a result that judged only the weights has none
    fidelity_error: float | None = None


@dataclass
class Stage:
    name: str
    rounds: int = 0
    queries: int = 0


def write_run_page(directory: Path, out: Path, truth_file: Path | None) -> Path:
    folder = RunDirectory(directory)
    record, result = folder.read(), _stored_result(folder)
    described = result is not None and result.heads is not None and result.status != "failed"
    has_copy = described and (directory / "model.json").exists()
    copy = _canonical(load_model(directory / "model.json")) if has_copy else None
    truth = _canonical(as_model(truth_file)) if truth_file else None
    if truth and truth.dim != record.info.dim:
        raise InputError(f"{truth_file} has d = {truth.dim}, but the run has d = {record.info.dim}")
    comparison = compare(truth, copy) if truth and copy else None
    contradicted = False
    units = _units(result, record.info.dim or 0) if result else None
    if truth and copy and result and result.status == "recovered":
        found = score(truth, copy, result.precision or "float64", units)
        contradicted = not found.passes() and truth.kind != "module"
    diagnostics = result.diagnostics if result else {}
    wrong_assumptions = result is not None and result.cause_code in WRONG_ASSUMPTIONS
    subject = truth if comparison else None if wrong_assumptions or record.settings.rank else copy
    with plot_style():
        plots = [
            _model_plot(copy, truth, comparison.order if comparison else None, units),
            run_plots.poles_plot(diagnostics),
            run_plots.residuals_plot(diagnostics),
            run_plots.verification_plot(
                diagnostics, passed=bool(result and result.status == "recovered")
            ),
        ]
        return write_page(
            "run.html",
            out,
            [plot for plot in plots if plot],
            name=directory.resolve().name,
            url=record.endpoint.get("url") if isinstance(record.endpoint, dict) else None,
            info=record.info.to_json(),
            settings={k: v for k, v in record.settings.to_json().items() if v is not False},
            result=result,
            steps=_steps(result) if result else {},
            stages=stages_of(result.rounds if result else {}),
            figures={k: v for k, v in diagnostics.items() if isinstance(v, str | int | float)},
            comparison=comparison and comparison.to_json(),
            contradicted=contradicted,
            wrong_assumptions=wrong_assumptions,
            bounds=None
            if subject is None or isinstance(subject, Network)
            else query_bounds(subject, record.info),
            of_network=bool(record.settings.architecture),
            threshold=WEIGHT_BAR,
        )


def _canonical(model: AnyModel) -> AnyModel:
    return model if isinstance(model, Network) else model.canonical()


def _model_plot(
    copy: AnyModel | None, truth: AnyModel | None, order: Sequence[int] | None, units: Floats | None
) -> Plot | None:
    if isinstance(copy, Network) or isinstance(truth, Network):
        ours, true = (x if isinstance(x, LayerModel) else None for x in (copy, truth))
        return attention_plot(ours, true, order, units)
    return run_plots.weights_plot(copy, truth, order)


def stages_of(rounds: Mapping[str, int]) -> list[Stage]:
    """Rounds such as `fit/anchor/2`, added up under `fit/anchor`, in the order of first use."""
    stages: dict[str, Stage] = {}
    for round_name, queries in rounds.items():
        name = "/".join(round_name.split("/")[:2])
        stage = stages.setdefault(name, Stage(name))
        stage.rounds += 1
        stage.queries += queries
    return list(stages.values())


def _steps(result: StoredResult) -> dict[str, str]:
    """How each step of the run went. A stage that is not the runner's belongs to the attack."""
    steps = ["plan", "collect", "recover", "verify"]
    stage = {"survey": "plan", "connect": "collect", "estimate": "verify"}.get(
        result.stage or "", result.stage
    )
    if stage is None:
        return dict.fromkeys(steps, "done")
    if result.status == "incomplete" and result.verification_error:  # it ran out while asking
        return dict(zip(steps, ("done", "incomplete", "approximate", "not passed"), strict=True))
    stop = steps.index(stage if stage in steps else "recover")
    later = "not passed" if result.verification_error else "not reached"
    return {
        step: result.status if n == stop else "done" if n < stop else later
        for n, step in enumerate(steps)
    }


def _units(result: StoredResult, dim: int) -> Floats | None:
    """Those in which the run judged the weights."""
    with suppress(KeyError, TypeError, ValueError):
        return np.array(result.diagnostics["fidelity"]["units"], dtype=np.float64).reshape(dim)
    return None


def _stored_result(folder: RunDirectory) -> StoredResult | None:
    data = folder.read_result()
    try:
        return None if data is None else TypeAdapter(StoredResult).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(
            f"{folder.path / 'result.json'} is damaged ({first['loc'][0]}: {first['msg']}); "
            "`extractor recover` writes it again"
        ) from None
