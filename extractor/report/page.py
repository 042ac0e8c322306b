"""What all pages share: the templates, the look of the plots, and writing them out."""

import base64
import io
import re
from collections.abc import Mapping, Sequence, Sized
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib.style
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from attention_core.io.console import printable
from attention_core.io.files import write_atomically
from extractor.run import wording

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
BLUE, RED, GREEN, ORANGE, PURPLE, SKY = (
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#e69f00",
    "#cc79a7",
    "#56b4e9",
)
GREY = "#66707a"

_MOST_HEADS = 12
_OUR_FILES = re.compile(
    r"(curves|precision|tradeoff|digits|weights|attention|poles|residuals|verification)"
    r"(-\d+)?\.(png|svg)"
)
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": "#aab2ba",
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 11,
    "axes.titleweight": "bold",
    "axes.unicode_minus": False,
    "figure.constrained_layout.use": True,
    "font.size": 10,
    "grid.color": "#e6e9ec",
    "legend.frameon": False,
    "svg.hashsalt": "report",  # the same results give the same files
    "text.parse_math": False,
    "xtick.minor.size": 0,
    "ytick.minor.size": 0,
}


@dataclass(frozen=True)
class Plot:
    name: str  # of its files
    title: str
    caption: str
    figure: Figure


def plot_style() -> AbstractContextManager[None]:
    """Draw and save inside this, whatever the user's own matplotlib settings are."""
    return matplotlib.style.context(_STYLE, after_reset=True)


def count_ticks(axis: Axis, *, wide: bool) -> None:
    """Label a logarithmic axis of queries. A `wide` one gets only the powers of ten."""
    axis.set_major_locator(LogLocator(subs=(1,) if wide else (1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda n, _: f"{n:,.0f}"))
    axis.set_minor_formatter(NullFormatter())


def head_grid(rows: Mapping[str, Sized], widest: float, aspect: float = 1) -> tuple[Figure, Any]:
    """Lay out named rows with a panel for each head, at most `widest` inches wide."""
    columns = min(max(map(len, rows.values())), _MOST_HEADS)
    height = 0.15 + aspect * min(widest, 7.2 / columns)
    figure = Figure((9, 0.4 + len(rows) * height), layout="compressed")
    grid = figure.subplots(len(rows), columns, squeeze=False)
    for line, (name, panels) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(name)
        for axes in line[len(panels) :]:
            axes.set_visible(False)
    for h, axes in enumerate(grid[0]):
        axes.set_title(f"head {h + 1}", loc="center", fontweight="normal", fontsize=9)
    return figure, grid


def heads_left_out(rows: Mapping[str, Sized]) -> str:
    heads = max(map(len, rows.values()))
    return f" Only the first {_MOST_HEADS} of {heads} heads are shown." * (heads > _MOST_HEADS)


def write_page(template: str, out: Path, plots: Sequence[Plot], **content: Any) -> Path:
    """Write each plot as SVG and PNG, and the page with the plots inside it."""
    environment = Environment(
        loader=PackageLoader("extractor.report"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["count"] = lambda n: f"{n:,}" if isinstance(n, int) else "-"
    for old in out.glob("plots/*"):  # a plot of an earlier result must not outlive it
        if _OUR_FILES.fullmatch(old.name):
            old.unlink()
    images = [(plot, _saved(plot, out / "plots")) for plot in plots]
    page = environment.get_template(template).render(content, plots=images, words=wording)
    write_atomically(out / "report.html", page)
    return out / "report.html"


def _saved(plot: Plot, folder: Path) -> str:
    """Returns the PNG as a data URL."""
    svg, png = io.BytesIO(), io.BytesIO()
    plot.figure.savefig(png, format="png", dpi=180)
    plot.figure.set_layout_engine("none")  # laying out takes most of the time, and is done
    plot.figure.savefig(svg, format="svg", metadata={"Date": None})
    write_atomically(folder / f"{plot.name}.svg", svg.getvalue())
    write_atomically(folder / f"{plot.name}.png", png.getvalue())
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
