"""The picture of a layer: where each head looks, in the true model and in the copy."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from attention_core.models.protocol import AnyModel
from attention_core.numbers.decimals import Floats
from attention_core.truth.activations import sequences_for_activations
from extractor.report.page import Plot, head_grid, heads_left_out


def attention_plot(
    copy: AnyModel | None,
    truth: AnyModel | None,
    order: Sequence[int] | None,
    units: Floats | None,
) -> Plot | None:
    """Draw the attention of the models that show it. `order` has each true head's match."""
    models = {name: model for name, model in (("true", truth), ("copied", copy)) if model}
    X = sequences_for_activations(next(iter(models.values())).dim)[:1] * (
        1 if units is None else units
    )
    shown = {name: model.activations(X) for name, model in models.items()}
    if not (maps := {name: found.attention[0] for name, found in shown.items() if found}):
        return None
    caption = (
        f"Each head's attention on one sequence of {X.shape[1]} random tokens, which the attack "
        "never saw. A row shows where one token looks."
    )
    if order:
        maps["copied"] = maps["copied"][list(order)]
        caption += " Heads are matched, and the difference has its own scale."
    caption += heads_left_out(maps)
    return Plot("attention", "The attention maps", caption, maps_figure(maps, matched=bool(order)))


def maps_figure(maps: dict[str, Floats], *, matched: bool) -> Figure:
    """Draw a row of heads per model, and one of differences if two models are `matched`."""
    limits = dict.fromkeys(maps, max(float(alpha.max()) for alpha in maps.values()))
    if matched:
        maps = maps | {"difference": np.abs(np.subtract(*maps.values()))}
        limits["difference"] = float(maps["difference"].max()) or 1.0
    figure, grid = head_grid(maps, widest=1.7)
    for line, (name, panels) in zip(grid, maps.items(), strict=True):
        for axes, panel in zip(line, panels, strict=False):
            colours = "Oranges" if name == "difference" else "Blues"
            image = axes.imshow(panel, cmap=colours, vmin=0, vmax=limits[name])
            axes.set(xticks=[], yticks=[])
            axes.spines[:].set_visible(True)
        bar = figure.colorbar(image, ax=list(line), aspect=12, pad=0.03)
        bar.set_ticks([0, limits[name]], labels=["0", f"{limits[name]:.2g}"], fontsize=8)
    return figure
