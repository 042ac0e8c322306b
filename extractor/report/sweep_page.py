"""The report on a sweep."""

from itertools import groupby
from pathlib import Path

from extractor.report import sweep_plots, wording
from extractor.report.findings import RELIABLE, find, tally_cells
from extractor.report.page import plot_style, write_page
from extractor.report.records import SUCCESS
from extractor.report.sweep_directory import SweepDirectory


def write_sweep_page(directory: Path, out: Path) -> Path:
    sweep = SweepDirectory(directory).read()
    findings, tallies = find(sweep), tally_cells(sweep)
    by_shape = [(shape, list(group)) for shape, group in groupby(findings, lambda f: f.shape)]
    with plot_style():
        plots = [
            *sweep_plots.precision_plots(findings),
            *sweep_plots.tradeoff_plots(findings),
            *sweep_plots.digits_plots(tallies),
        ]
        return write_page(
            "sweep.html",
            out,
            plots,
            grid=sweep.grid,
            by_shape=by_shape,
            tallies=tallies,
            trials=[trial for tally in tallies for trial in tally.trials],
            warnings=wording.warnings(findings, tallies),
            threshold=SUCCESS,
            reliable=RELIABLE,
        )
