"""What a large fit knows so far: each tile's entries, and what they are to the tiles after it."""

import math

import numpy as np

from attacks.fit.large.assembly import Assembled, Entries, assemble
from attacks.fit.large.design import USUAL_REACH, Freedom, Reach, TileGuess, choose
from attacks.fit.large.sampling import TileSampler
from attacks.fit.large.tiles import NOTHING, Given, tile_problem
from attacks.fit.large.tiling import ANCHOR, Tile
from attacks.solvers.head_problem import Unknowns
from attacks.solvers.probes import Probes
from attacks.solvers.sigmoids import SigmoidSum
from attention_core.numbers.decimals import Floats


class TileState:
    def __init__(self, sampler: TileSampler, anchor: Unknowns) -> None:
        self._sampler = sampler
        self._tiling = sampler.tiling
        self.entries = Entries.empty(self._tiling, len(anchor))
        self.misfits: dict[Tile, float] = {}  # of the tiles that are fitted
        self._baselines = {ANCHOR: anchor.t}
        rows = self._tiling.blocks[0]
        self.entries.a[0, :, rows, 0], self.entries.v[0, :, rows] = anchor.a.T, anchor.v.T

    @property
    def heads(self) -> int:
        return int(self.entries.v.shape[1])

    def given(self, tile: Tile) -> Given:
        """A block is given its column's anchor, and a later column all of its v."""
        if tile == ANCHOR:
            return NOTHING
        rows = self._tiling.blocks[tile.block]
        anchor = self._tiling.blocks[0] if tile.block else rows[:0]
        known_v = np.append(anchor, rows) if tile.column else anchor
        return Given(self.entries.a[:, :, anchor, tile.column], self.entries.v[:, :, known_v])

    def problem(self, tile: Tile) -> SigmoidSum:
        return tile_problem(self._sampler.samples[tile], self.given(tile))

    def unknowns(self, tile: Tile) -> Unknowns:
        """As fitted, or else a start: the first column's scores, if this column leans on it."""
        rows = self._tiling.blocks[tile.block]
        origin = tile.column if tile in self.misfits or self._tiling.noisy else 0
        return Unknowns(
            self.entries.a[0][:, rows, origin],
            self.entries.v[0][:, rows[:0] if tile.column else rows],
            self._baselines.get(tile, np.zeros(1)),
        )

    def keep(self, tile: Tile, heads: Unknowns, errors: Floats, misfit: float) -> None:
        """Each row of `errors` is a draw, in the order of the unknowns."""
        stacked, rows = [heads, *map(heads.shaped_like, errors)], self._tiling.blocks[tile.block]
        self.entries.a[:, :, rows, tile.column] = [draw.a for draw in stacked]
        if tile.column == 0:
            self.entries.v[:, :, rows] = [draw.v for draw in stacked]
        if tile.block == 0:
            self.entries.t[:, tile.column] = [draw.t[0] for draw in stacked]
        self._baselines[tile], self.misfits[tile] = heads.t, misfit

    @property
    def unfitted(self) -> list[Tile]:
        return [tile for tile in self._tiling.tiles if tile not in self.misfits]

    def assembled(self) -> Assembled:
        """From the columns before the first unfitted tile."""
        tiling, columns, rows = self._tiling, len(self._tiling.columns), self._tiling.target.dim
        if unfitted := self.unfitted:
            columns = max(1, unfitted[0].column)
            if unfitted[0].column == 0:
                rows = int(tiling.blocks[unfitted[0].block][0])
        return assemble(tiling, self.entries, columns, rows)

    def chosen_probes(
        self,
        tile: Tile,
        count: int,
        rng: np.random.Generator,
        *,
        ridge: Floats | float = 0.0,
        repeats: int = 1,
        reach: Reach = USUAL_REACH,
    ) -> Probes:
        """The probes that will tell most about a fitted tile."""
        tiling, heads = self._tiling, self.unknowns(tile)
        target, floor, signal = tiling.target, tiling.calibration.floor, tiling.calibration.signal
        self._sampler.tactics.add("probes chosen by optimal design")
        information = self.problem(tile).normal_equations(heads)[0]
        information[np.diag_indices_from(information)] += ridge

        def error_of(expected: Floats) -> Floats:
            rounding = target.precision.step(expected * signal) / 12**0.5
            return floor.sd(rounding) / (signal * math.sqrt(repeats))

        freedom = Freedom(
            lambda u: tiling.within_cap(tile, u), error_of, target.max_length, reach, tiling.noisy
        )
        u, copies = choose(TileGuess(self.given(tile), heads, information), freedom, count, rng)
        return tiling.probes(tile, u, copies[:, 0], copies[:, 1])
