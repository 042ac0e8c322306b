"""Fitting a large model in tiles of fixed size, so that cost grows in line with the unknowns.

A column is one attention query q_j, for which a_h = W_h q_j + b_h is sought; a block is up to 16
directions of a random basis for u. The first block, the anchor, is part of every tile: it keeps
the heads' labels. The first column also gives v. At low rank, only the leading rows and columns
are fitted, and the rest follows from them.
"""

from collections.abc import Iterator

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Asking,
    AttackFailure,
    Conversation,
    NoMoreQueries,
    Target,
)
from attacks.fit import failures
from attacks.fit.calibration import Calibration, measured_errors
from attacks.fit.large.sampling import TileSampler
from attacks.fit.large.tiles import Given, fit_tile, tile_problem, with_error_draws
from attacks.fit.large.tiling import Tile, Tiling
from attacks.solvers.head_problem import Unknowns
from attacks.solvers.joint import residual_sample
from attacks.solvers.search import AT_THE_FLOOR, Found, fewest, search

_ROUND_NUMBERS = 4_000_000  # token entries per round, which bounds the memory
_ANCHOR_SAMPLES, _TILE_SAMPLES = 6, 3  # per unknown
_MOST_PASSES = 8


def fit_in_blocks(target: Target, calibration: Calibration) -> Conversation:
    fit = _BlockFit(target, calibration)
    yield from fit.find_anchor()
    yield from fit.sweep(1.0)
    weights, estimate, doubt = fit.tiling.assemble(fit.a, fit.v, fit.t)
    limit = max(OPEN_ENDED_LIMIT, 4 * fit.sampler.spent) if target.budget is None else np.inf
    for _ in range(_MOST_PASSES):
        shortfall = estimate.shortfall(target.tolerance)
        if doubt or shortfall <= 1 or 1.3 * fit.sampler.spent > limit:
            break
        room = min(limit, target.budget or np.inf) / fit.sampler.spent - 1
        try:
            more = 1.0 if fit.sampler.refine(shortfall) else min(1.2 * shortfall**2 - 1, 3, room)
            yield from fit.sweep(max(0.25, more))
        except NoMoreQueries:
            break
        weights, estimate, doubt = fit.tiling.assemble(fit.a, fit.v, fit.t)
    H = len(weights.v)
    if doubt is None and estimate.shortfall() > 1:
        doubt = failures.not_pinned(estimate, fit.sampler.spent)
    misfit = float(np.median(list(fit.misfits.values())))
    return estimate.recovery(
        weights,
        fit.tiling.scale,
        doubt=doubt,
        remarks=tuple(failures.remarks(target, estimate, H)),
        diagnostics={
            "residuals": fit.residuals,
            "misfit": misfit,
            "tactics": sorted(fit.sampler.tactics),
            **calibration.diagnostics(),
        },
        **measured_errors(calibration, weights.to_model(), fit.anchor_probes, misfit),
    )


class _BlockFit:
    """The arrays hold a value and then draws of its error, along their first axis."""

    def __init__(self, target: Target, calibration: Calibration) -> None:
        self._target = target
        self.sampler = TileSampler(target, calibration)
        self._samples = self.sampler.samples
        self._floor = 1.0
        self.misfits: dict[Tile, float] = {}
        self.residuals: list[float] = []

    @property
    def tiling(self) -> Tiling:
        return self.sampler.tiling

    def find_anchor(self) -> Asking[None]:
        """Search for the heads in the first tile, with more samples if that fails."""
        target, tile = self._target, Tile(0, 0)
        count = _ANCHOR_SAMPLES * 2 * target.heads * len(self.tiling.blocks[0]) + 16
        for attempt in range(3):
            self.anchor_probes = (yield from self.sampler.ask({tile: count << attempt}, False))[
                :200
            ]
            if len(self._samples[tile].y) < count / 4:
                raise failures.no_signal()
            problem = tile_problem(self._samples[tile], Given(*np.zeros((2, 1, 1, 0))))
            rng = target.random(f"anchor/{attempt}")
            found = search(problem, target.heads, target.heads_known, rng)
            if found.converged or found.heads_needed:
                break
        if not found.converged:
            raise failures.not_converged(target, found)
        H = len(found.heads)
        if np.median(problem.sd) < 1e-5 and (enough := len(fewest(problem, found.heads))) < H:
            raise failures.spare_heads(H, enough)
        self._floor = max(1.0, found.misfit)
        self.a, self.v, self.t = self.tiling.empty(H)
        rows = self.tiling.blocks[0]
        self.a[0, :, rows, 0], self.v[0, :, rows] = found.heads.a.T, found.heads.v.T
        self._fit(tile)

    def sweep(self, share: float) -> Asking[None]:
        """Sample and fit every tile. A later sweep adds `share` times the samples so far."""
        first, H = len(self.misfits) == 1, self.v.shape[1]
        counts = {}
        for tile in self.tiling.tiles()[first:]:
            unknowns = H * len(self.tiling.blocks[tile.block]) * (2 if tile.column == 0 else 1)
            base = (
                len(self._samples[tile].y)
                if tile in self._samples
                else _TILE_SAMPLES * unknowns + 12
            )
            counts[tile] = max(1, int(share * base))
        done = 0
        for group in _groups(counts, _ROUND_NUMBERS // self._target.dim):
            yield from self.sampler.ask(group, optional=not first)
            for tile in group:
                self._target.progress("fitting", done := done + 1, len(counts))
                yield from self._settle(tile)

    def _settle(self, tile: Tile) -> Asking[None]:
        for _ in range(2):
            found = self._fit(tile)
            if found.misfit <= AT_THE_FLOOR * self._floor:
                return
            yield from self.sampler.ask({tile: 2 * len(self._samples[tile].y)}, False)
        found = self._fit(tile)
        if found.misfit > AT_THE_FLOOR * self._floor:
            where = f" in column {tile.column + 1}, block {tile.block + 1}"
            raise failures.not_converged(self._target, found, where)

    def _fit(self, tile: Tile) -> Found:
        if tile not in self._samples:
            raise AttackFailure(
                "fit",
                "the stored rounds belong to another plan",
                "--fresh",
                CauseCode.ANSWERS_MISSING,
            )
        j, rows = tile.column, self.tiling.blocks[tile.block]
        anchor = self.tiling.blocks[0] if tile.block else rows[:0]
        known_v = np.append(anchor, rows) if j else anchor
        given = Given(self.a[:, :, anchor, j], self.v[:, :, known_v])
        samples = self._samples[tile]
        problem = tile_problem(samples, given)
        origin = j if tile in self.misfits else 0
        start = Unknowns(
            self.a[0][:, rows, origin], self.v[0][:, rows[:0] if j else rows], np.zeros(1)
        )
        rng = self._target.random(f"cell/{j}/{tile.block}")
        heads = fit_tile(problem, start, self._floor, rng)
        a, v, t = with_error_draws(problem, samples, given, heads, rng)
        self.a[:, :, rows, j] = a
        if j == 0:
            self.v[:, :, rows] = v
        if tile == Tile(0, 0):
            self.t, self.residuals = t[:, 0], residual_sample(problem, heads)
        self.misfits[tile] = problem.misfit(heads)
        return Found(heads, self.misfits[tile])


def _groups(counts: dict[Tile, int], most: int) -> Iterator[dict[Tile, int]]:
    group: dict[Tile, int] = {}
    for tile, count in counts.items():
        if group and sum(group.values()) + count > most:
            yield group
            group = {}
        group[tile] = count
    if group:
        yield group
