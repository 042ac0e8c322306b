"""The plots of a sweep. They name defences by their settings, never by a user's own text."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, NullFormatter

from attacks.methods import AUTO, METHODS
from attention_core.numbers.precision import Precision
from attention_core.truth.closeness import WEIGHT_BAR
from extractor.lab.sweep.findings import RELIABLE, Finding, Tally, grouped
from extractor.report.page import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, SKY, Plot, count_ticks

_LINES = ((SKY, "^"), (BLUE, "s"), (PURPLE, "v"), (RED, "o"), (GREY, "X"), (GREEN, "P"))
_METHOD_STYLES = {AUTO: (ORANGE, "D"), **dict(zip(METHODS, cycle(_LINES)))}
_VERDICT_COLOURS = {
    "extracted": RED,
    "sometimes extracted": ORANGE,
    "copied": PURPLE,
    "not extracted": BLUE,
}
MOST_PLOTS = 12  # of one kind; the tables hold every cell
_LEAST_ERROR, _NO_COPY = -18, 3  # the ends of the error axis, as powers of ten
_LEAST_LOSS = 1e-9


def precision_plots(findings: Sequence[Finding]) -> Iterator[Plot]:
    """Draw one plot per family of defences that differ only in precision."""
    ran = [finding for finding in findings if finding.methods]
    families = grouped(ran, lambda f: (f.shape, f.defence.besides_precision()))
    several = [(key, family) for key, family in families if len(family) > 1] or families[:1]
    several.sort(key=lambda group: bool(group[1][0].defence.besides_precision()))
    for number, ((shape, rest), family) in enumerate(several[:MOST_PLOTS]):
        subject = f"{shape}; {rest or 'no other defence'}"
        yield Plot(
            numbered("precision", number),
            "Success and error against precision" + (f", with {rest}" if rest else ""),
            f"{subject}. Each method is shown at its most successful budget, and bars are 95% "
            "intervals. The bottom row names the cheapest attack that got the weights.",
            _precision_figure(family, subject),
        )


def _precision_figure(family: list[Finding], subject: str) -> Figure:
    family = sorted(family, key=lambda f: _coarseness(f.defence.precision))
    figure = Figure((max(9, 0.8 * len(family) + 1), 6.4))
    rates, errors, cheapest = figure.subplots(3, sharex=True, height_ratios=(4, 5.5, 1))
    methods = [m for m in _METHOD_STYLES if any(m in finding.methods for finding in family)]
    for n, method in enumerate(methods):
        colour, marker = _METHOD_STYLES[method]
        shift = 0.11 * (n - (len(methods) - 1) / 2)
        best = [(x + shift, _best(f, method)) for x, f in enumerate(family) if method in f.methods]
        xs, style = [x for x, _ in best], {"color": colour, "marker": marker, "linewidth": 1.6}
        rates.plot(xs, [100 * tally.rate for _, tally in best], label=method, **style)
        low, high = ([100 * tally.interval[end] for _, tally in best] for end in (0, 1))
        rates.vlines(xs, low, high, color=colour, alpha=0.3, linewidth=2.5)
        errors.plot(xs, [_error_height(tally.error) for _, tally in best], **style)
    sizes = sorted({len(t.judged) for f in family for t in f.tallies if t.judged})
    trials = "-".join(map(str, dict.fromkeys((sizes[0], sizes[-1]))))
    figure.suptitle(
        f"Extraction against the precision of the answers\n{subject}; trials per point: {trials}",
        x=0.01,
        ha="left",
        fontsize=11,
    )
    figure.legend(loc="outside upper right", ncols=min(4, len(methods)), columnspacing=1.2)
    rates.set(ylabel="weights recovered", ylim=(-7, 107))
    rates.set_yticks([0, 50, 100], ["0%", "50%", "100%"])
    _error_axis(errors)
    for x, finding in enumerate(family):
        attack = finding.extractor
        text = f"{attack.queries_to_weights:,}\n{attack.cell.method}" if attack else "none"
        cheapest.text(x, 0.45, text, ha="center", va="center", fontsize=9)
    cheapest.set(yticks=[0.45], yticklabels=["fewest\nqueries"], xlim=(-0.5, len(family) - 0.5))
    cheapest.set_ylim(0, 1)
    cheapest.set_xticks(range(len(family)), [_tick(f.defence.precision) for f in family])
    cheapest.tick_params(length=0)
    cheapest.spines[:].set_visible(False)
    cheapest.set_facecolor("#f3f5f7")
    for axes in (rates, errors):
        axes.grid(axis="y")
    return figure


def _error_axis(axes: Axes) -> None:
    powers = range(-15, 1, 3)
    axes.set_yticks(
        [_LEAST_ERROR, *powers, _NO_COPY],
        [f"≤ 1e{_LEAST_ERROR}", *(f"1e{p}" if p else "1" for p in powers), "no copy"],
    )
    axes.set(ylabel="median error of the weights", ylim=(_LEAST_ERROR - 1.2, _NO_COPY + 1.2))
    line = math.log10(WEIGHT_BAR)
    axes.axhline(line, color=GREY, linestyle="--", linewidth=1)
    place = axes.get_yaxis_transform()
    axes.text(0.005, line + 0.4, "extracted if below", transform=place, color=GREY)


def _error_height(error: float) -> float:
    if math.isinf(error):
        return _NO_COPY
    return min(1.0, max(_LEAST_ERROR, math.log10(error or 1e-300)))


def _best(finding: Finding, method: str) -> Tally:
    ran = (tally for tally in finding.tallies if tally.judged and tally.cell.method == method)
    return max(ran, key=lambda tally: (tally.rate, tally.cell.budget))


def _coarseness(name: str) -> tuple[bool, float]:
    precision = Precision.parse(name)
    return precision.kind == "label", -precision.digits


def _tick(precision: str) -> str:
    kind, _, argument = precision.partition(":")
    if kind == "label":
        return f"yes/no\nat {argument[:8]}"
    return f"{argument}\n{kind}" if argument else kind


def tradeoff_plots(findings: Sequence[Finding]) -> Iterator[Plot]:
    shown = [f for f in findings if f.attack and f.cost and f.cost.error is not None]
    for number, (_, group) in enumerate(grouped(shown, lambda f: f.shape)[:MOST_PLOTS]):
        yield Plot(
            numbered("tradeoff", number),
            "The attacker's cost against the honest user's loss",
            f"{group[0].shape}. A useful defence is high and to the left. Red and orange gave "
            "their weights away too, and purple only the function. A triangle was not "
            "seen to be copied, so its height is only the budget that was tried. Where a defence "
            "has a cap, the marker is for inputs within it, and the dotted line runs to the error "
            "on ordinary inputs that had to be shrunk or cut.",
            _tradeoff_figure(group[:40]),
        )


def _tradeoff_figure(findings: list[Finding]) -> Figure:
    figure = Figure((9, max(4.6, 0.22 * len(findings) + 0.6)))
    axes = figure.subplots()
    labels: dict[tuple[float, float], list[tuple[float, int]]] = {}
    keys, heights = [], []
    for number, finding in enumerate(findings, 1):
        assert finding.attack and finding.cost
        losses = (finding.cost.error_within_caps, finding.cost.error)
        x, far = (max(_LEAST_LOSS, loss or 0) for loss in losses)
        y = max(1, (finding.copier.queries_to_copy if finding.copier else finding.limit) or 0)
        colour = _VERDICT_COLOURS[finding.verdict]
        style: dict[str, Any] = {"color": colour, "marker": "o" if finding.limit is None else "^"}
        if finding.cost.altered:
            axes.plot([x, far], [y, y], ":|", color=colour, markevery=[1], alpha=0.7)
        axes.plot(x, y, markersize=8, markeredgecolor="white", **style)
        keys.append(Line2D([], [], linestyle="", label=f"{number}  {finding.defence}", **style))
        # Markers that nearly coincide share one label.
        near = (p for p in labels if 1 / 3 < p[0] / x < 3 and 0.87 < p[1] / y < 1.15)
        labels.setdefault(next(near, (x, y)), []).append((x, number))
        heights.append(y)
    for place, numbers in labels.items():
        label = ",".join(str(number) for _, number in sorted(numbers))
        axes.annotate(label, place, (0, 7), textcoords="offset points", ha="center", fontsize=9)
    axes.set(xscale="log", yscale="log", ylim=(min(heights) / 2, max(heights) * 2))
    axes.set_xlim(_LEAST_LOSS / 4, max(3, axes.get_xlim()[1]))
    axes.set_xticks([_LEAST_LOSS, 1e-6, 1e-4, 1e-2, 1], ["≤ 1e-9", "1e-6", "0.01%", "1%", "100%"])
    axes.xaxis.set_minor_formatter(NullFormatter())
    count_ticks(axes.yaxis, wide=False)
    axes.set(
        xlabel="honest users' relative output error", ylabel="attacker's queries for a working copy"
    )
    axes.grid()
    figure.legend(handles=keys, loc="outside right upper", fontsize=8.5, handletextpad=0.2)
    return figure


def digits_plots(tallies: Sequence[Tally]) -> Iterator[Plot]:
    """Plot the digits that `paper` needs, from the cells in which only rounding hindered it."""
    usable = [
        tally
        for tally in tallies
        if tally.cell.method == "paper"
        and tally.judged
        and not tally.cell.defence.besides_precision()
        and not tally.cell.defence.precision.startswith("decimals")
        and all(trial.status != "incomplete" for trial in tally.judged)
    ]
    groups = grouped(usable, lambda t: (t.cell.shape.dim, t.cell.shape.rank, t.cell.shape.ffn))
    varied = [group for _, group in groups if len({t.cell.shape.heads for t in group}) > 1]
    for number, group in enumerate(varied[:MOST_PLOTS]):
        yield Plot(
            numbered("digits", number),
            "The digits that paper needs as H grows",
            f"d = {group[0].cell.shape.dim}. Each square is a cell of the sweep, shaded by its "
            f"success rate. The line joins the fewest digits that gave {RELIABLE:.0%} success.",
            _digits_figure(group),
        )


def digits_needed(tallies: Iterable[Tally]) -> dict[int, float]:
    """By head count, the fewest digits at which the attack was reliable."""
    needed: dict[int, float] = {}
    for tally in sorted(tallies, key=_digits):
        if tally.rate >= RELIABLE:
            needed.setdefault(tally.cell.shape.heads, _digits(tally))
    return dict(sorted(needed.items()))


def _digits(tally: Tally) -> float:
    return Precision.parse(tally.cell.defence.precision).digits


def _digits_figure(tallies: list[Tally]) -> Figure:
    figure = Figure((9, 4))
    axes = figure.subplots()
    heads, digits = [t.cell.shape.heads for t in tallies], list(map(_digits, tallies))
    rates = [100 * tally.rate for tally in tallies]
    squares = axes.scatter(
        heads, digits, 90, rates, marker="s", cmap="Blues", vmin=0, vmax=100, edgecolors=GREY
    )
    needed = digits_needed(tallies)
    axes.plot(list(needed), list(needed.values()), color=RED, marker="o", markersize=4)
    for H, least in needed.items():
        axes.annotate(f"{least:.0f}", (H, least), (9, -11), textcoords="offset points", color=RED)
    for name in ("float64", "float32"):
        height = Precision.parse(name).digits
        axes.axhline(height, color=GREY, linestyle="--", linewidth=1, zorder=0)
        axes.text(
            1.005, height, name, transform=axes.get_yaxis_transform(), va="center", color=GREY
        )
    axes.set(xlabel="heads, H", ylabel="significant digits of the answers", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.colorbar(squares, label="weights recovered", format="%.0f%%")
    return figure


def numbered(name: str, number: int) -> str:
    return f"{name}-{number + 1}" if number else name
