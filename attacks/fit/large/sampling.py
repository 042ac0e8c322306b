"""Getting samples for the tiles of a large fit: plainly, or by bisection."""

from typing import Any

import numpy as np

from attacks.conversation import Asking, Round, Target
from attacks.fit import rounding_steps
from attacks.fit.calibration import Calibration
from attacks.fit.large.tiles import TileSamples
from attacks.fit.large.tiling import Tile, Tiling
from attacks.solvers import bisection
from attacks.solvers.probes import Probes, Samples

# Of the signal. Tiles build on each other, so coarse answers are refined from the start.
_TOO_COARSE, _FINE_ENOUGH = 2.5e-3, 2e-5


class TileSampler:
    """Every round is named `cells/N`; its notes list the tiles, and the first holds the tiling."""

    def __init__(self, target: Target, calibration: Calibration) -> None:
        self._target = target
        self._calibration = calibration
        self._rounds = 0
        coarseness = calibration.floor.rounding / calibration.signal
        steps = rounding_steps.steps_for(coarseness / _FINE_ENOUGH, target, calibration)
        self._steps = steps if coarseness > _TOO_COARSE else 0
        self.tiling = Tiling.draw(target, calibration)
        self.samples: dict[Tile, TileSamples] = {}
        self.spent = 0
        self.tactics: set[str] = set()

    def refine(self, shortfall: float) -> bool:
        """Bisect further from here, if that costs less than asking `shortfall`^2 times as much."""
        gain = shortfall * 2.0 ** max(0, self._steps - 2)
        steps = rounding_steps.steps_for(gain, self._target, self._calibration)
        cheaper = steps > self._steps and (self._steps > 0 or shortfall**2 > steps + 4)
        self._steps = steps if cheaper else self._steps
        return cheaper

    def ask(self, counts: dict[Tile, int], optional: bool) -> Asking[Probes]:
        """Add about so many samples to each tile, and return their probes."""
        self._rounds += 1
        reply = yield self._round(counts, optional)
        if self._rounds == 1:
            self.tiling = self.tiling.from_notes(reply.notes)
        self.spent += len(reply.queries)
        floor, steps = self._calibration.floor, reply.notes["steps"]
        if steps:
            self.tactics.add(rounding_steps.TACTIC)
            found = yield from bisection.bisect(
                self._target, f"bisect/{self._rounds}", reply, steps
            )
            self.spent += steps * len(found.line)
            new, asked_at = (
                bisection.rounding_boundaries(self._target, found, floor.excess),
                2 * found.line,
            )
        else:
            probes = Probes.from_queries(reply.queries)
            new = Samples(probes, reply.answers.values, floor.sd(reply.rounding))
            asked_at = np.arange(len(new))
        ends = np.searchsorted(asked_at, np.cumsum([count for *_, count in reply.notes["cells"]]))
        for (column, block, _), start, end in zip(
            reply.notes["cells"], [0, *ends], ends, strict=False
        ):
            self._keep(Tile(column, block), new, slice(start, end))
        return new.probes

    def _round(self, counts: dict[Tile, int], optional: bool) -> Round:
        name, drawn = f"cells/{self._rounds}", []
        rng, length = self._target.random(name), rounding_steps.line_length(self._calibration)
        for tile, count in counts.items():
            # Some lines cross no step.
            probes = self.tiling.draw_probes(tile, count * 4 // 3 if self._steps else count, rng)
            if self._steps:
                probes = bisection.line_ends(
                    probes, self.tiling.line_ends(tile, probes, length, rng)
                )
            drawn.append(probes)
        tiles = [[*tile, len(probes)] for tile, probes in zip(counts, drawn, strict=True)]
        notes: dict[str, Any] = {"cells": tiles, "steps": self._steps}
        if self._rounds == 1:
            notes |= self.tiling.to_notes()
        return Round(name, Probes.concatenate(drawn).to_queries(), notes, optional=optional)

    def _keep(self, tile: Tile, new: Samples, part: slice) -> None:
        probes, signal = new.probes[part], self._calibration.signal
        u = self.tiling.coordinates(tile, probes)
        added = TileSamples(u, probes.log_odds, new.y[part] / signal, new.sd[part] / signal)
        self.samples[tile] = self.samples[tile] + added if tile in self.samples else added
