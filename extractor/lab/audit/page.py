"""The report on an audit: the decision first, and then its evidence."""

from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from extractor.lab.audit import result
from extractor.lab.audit.records import Attempt, Setting
from extractor.lab.audit.result import Audit
from extractor.report.page import BLUE, GREY, RED, Plot, count_ticks, plot_style, write_page
from extractor.run.wording import share

_SIZE = (5.4, 3.5)  # inches; small, so that its text can be read on a phone
_LEAST_ERROR = 1e-4


def write_audit_page(audit: Audit, out: Path) -> Path:
    settings = [audit.today, *audit.choices]
    advised = next(s for s in settings if s.defence == audit.recommendation.without_quota)
    with plot_style():
        plots = [_attackers(audit), _curves(audit, advised), _frontier(audit, settings, advised)]
        return write_page(
            "audit.html", out, plots, audit=audit, say=result, settings=settings, advised=advised
        )


def _attackers(audit: Audit) -> Plot:
    figure = Figure(_SIZE)
    axes = figure.subplots()
    for data, knew in product((True, False), repeat=2):
        alike = [
            a
            for a in audit.today.attempts
            if (a.used_data, a.knew_the_architecture) == (data, knew)
        ]
        name = ("real inputs" if data else "no inputs") + (", architecture" if knew else "")
        _draw_best(axes, alike, RED if data else BLUE, name, "-" if knew else "--")
    _label(audit, axes)
    _finish(figure, axes, columns=2)
    caption = (
        "The best copy so far of the model as it is served today, by what the attacker has. A copy "
        "that is below the dotted level is as close as the service."
    )
    return Plot("attackers", "What the attacker needs", caption, figure)


def _draw_best(axes: Axes, attempts: Sequence[Attempt], colour: str, name: str, line: str) -> None:
    if points := sorted(point for attempt in attempts for point in attempt.curve):
        queries, errors = np.maximum(points, (1, _LEAST_ERROR)).T
        axes.plot(queries, errors, "o", color=colour, markersize=3, alpha=0.45)
        best = np.minimum.accumulate(errors)
        axes.step(queries, best, where="post", color=colour, label=name, linestyle=line)
        axes.axhline(max(attempt.bar for attempt in attempts), color=colour, linestyle=":")


def _label(audit: Audit, axes: Axes) -> None:
    measure = "labels that differ" if audit.subject.classifier else "the copy's error"
    axes.set(xscale="log", yscale="log", xlabel="attacker's queries", ylabel=measure)
    count_ticks(axes.xaxis, wide=axes.get_xlim()[1] > 100 * axes.get_xlim()[0])
    axes.yaxis.set_major_formatter(FuncFormatter(lambda error, _: share(error)))
    axes.yaxis.set_minor_formatter(NullFormatter())


def _curves(audit: Audit, advised: Setting) -> Plot:
    figure = Figure(_SIZE)
    axes = figure.subplots()
    shown = [(audit.today, RED, "today")]
    shown += [(advised, BLUE, "best setting")] * (advised.defence != audit.today.defence)
    for setting, colour, name in shown:
        _draw_best(axes, setting.attempts, colour, name, "-")
    axes.axvline(max(1, audit.recommendation.quota), color=GREY, linestyle="--", label="quota")
    _label(audit, axes)
    _finish(figure, axes)
    caption = (
        "Each dot is one copy, and a line follows the best so far. A copy works once it is below "
        f"the dotted level of its colour. Errors below {share(_LEAST_ERROR)} are raised to it."
    )
    return Plot("curves", "The copy's error against queries", caption, figure)


def _frontier(audit: Audit, settings: list[Setting], advised: Setting) -> Plot:
    figure = Figure(_SIZE)
    axes = figure.subplots()
    attacked = [(n, s) for n, s in enumerate(settings, 1) if s.attempts]
    points = {n: (100 * s.cost, max(1, s.price or s.tried)) for n, s in attacked}
    costs, prices = np.array(sorted(points.values())).T
    axes.step(costs, np.maximum.accumulate(prices), where="post", color=GREY, linewidth=1)
    for n, setting in attacked:
        colour = BLUE if setting is advised else RED if setting is audit.today else GREY
        name = {BLUE: "best setting", RED: "today"}.get(colour)
        marker = "o" if setting.price else "^"
        axes.plot(*points[n], marker, color=colour, label=name, zorder=4 if name else 3)
        together = [str(k) for k in points if _overlap(points[k], points[n], 100 * audit.max_error)]
        if together[0] == str(n):
            axes.annotate(
                ", ".join(together), points[n], (0, 6), textcoords="offset points", ha="center"
            )
    axes.axvline(100 * audit.max_error, color=GREY, linestyle="--", label="your allowance")
    axes.axhline(audit.queries, color=RED, linestyle=":", label="attacker's queries")
    measure = "labels changed" if audit.subject.classifier else "error"
    ends = min(prices.min(), audit.queries) / 2, max(prices.max(), audit.queries) * 2
    axes.set(yscale="log", ylim=ends, xlabel=f"cost to honest users: {measure} (%)")
    axes.set_ylabel("queries for a working copy")
    count_ticks(axes.yaxis, wide=ends[1] > 100 * ends[0])
    _finish(figure, axes)
    caption = (
        "The numbers are the rows of the table below. Up and to the left is better. "
        "A triangle marks the largest budget tried against a setting that gave no copy."
    )
    return Plot("tradeoff", "Cost against protection", caption, figure)


def _overlap(a: tuple[float, float], b: tuple[float, float], width: float) -> bool:
    return abs(a[0] - b[0]) <= 0.08 * width and 0.75 < a[1] / b[1] < 1 / 0.75


def _finish(figure: Figure, axes: Axes, columns: int = 4) -> None:
    axes.grid()
    figure.legend(
        loc="outside upper right", ncols=columns, fontsize=9, columnspacing=1, handlelength=1.4
    )
