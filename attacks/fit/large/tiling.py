"""The columns and blocks of a large fit, and the way from their entries back to the weights."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import AttackFailure, Target
from attacks.fit.calibration import Calibration
from attacks.fit.failures import offset_shows
from attacks.fit.large.tiles import DRAWS, VALUE_UNIT
from attacks.solvers.joint import Estimate, Weights
from attacks.solvers.probes import Probes, Scale, draw_copies
from attention_core.numbers import Floats, Integers, rms

_BLOCK = 16
_SPARE = 4  # rows and columns beyond the rank: they steady the completion and expose a wrong rank
_COLUMN_STEP = 0.5  # small enough that the first column is a good start for the others


class Tile(NamedTuple):
    column: int
    block: int


def saves_queries(target: Target) -> bool:
    """Whether the rank is low enough that most entries need not be fitted."""
    return target.dim > _BLOCK and 2 * _leading(target) <= target.dim


def _leading(target: Target) -> int:
    """How many rows and columns are fitted in full. A bias adds one to the rank of [W b]."""
    return target.rank + target.bias + _SPARE if target.rank else target.dim + 1


def _sendable(target: Target, tokens: Floats, norm: float) -> Floats:
    """Digits that no answer can reflect would only fill the wire and slow the victim."""
    places = 9 - int(np.log10(norm / target.dim**0.5))
    if target.digits < 8 and abs(places) <= 22 and not (target.compute or target.input_precision):
        tokens = tokens.round(places)
    return target.admissible(tokens)


@dataclass(frozen=True)
class Tiling:
    target: Target
    scale: Scale
    signal: float
    basis: Floats  # orthonormal rows, the directions for u
    columns: Floats  # the q_j
    blocks: list[Integers]

    @classmethod
    def draw(cls, target: Target, calibration: Calibration) -> "Tiling":
        d, rng, scale = target.dim, target.random("grid"), calibration.scale
        if target.max_norm:  # shrinking a token to fit the cap would take u out of its block
            q = min(scale.q, 0.55 * target.max_norm)
            scale = Scale(min(scale.u, 0.75 * target.max_norm), q)
        basis, axes = (np.linalg.qr(rng.normal(size=(d, d)))[0] for _ in range(2))
        if target.input_precision and target.input_precision.digits < 7:
            basis = np.eye(d)[rng.permutation(d)]  # so would rounding, but for the axes' blocks
        steps = np.vstack([np.zeros(d), axes[1:], axes[: int(target.bias)]])
        columns = _sendable(target, scale.q * (axes[0] + _COLUMN_STEP * steps), scale.q)
        anchor, leading = min(d, _BLOCK), min(d, max(_BLOCK, _leading(target)))
        blocks = [np.arange(anchor)]
        for part in (np.arange(anchor, leading), np.arange(leading, d)):
            blocks += np.array_split(part, -(-len(part) // _BLOCK)) if len(part) else []
        return cls(target, scale, calibration.signal, basis, columns, blocks)

    def to_notes(self) -> dict[str, Any]:
        return {"basis": self.basis.tolist(), "columns": self.columns.tolist()}

    def from_notes(self, notes: Mapping[str, Any]) -> "Tiling":
        return replace(self, basis=np.array(notes["basis"]), columns=np.array(notes["columns"]))

    def tiles(self) -> list[Tile]:
        """In an order in which each comes after those that it builds on."""
        return [
            Tile(j, block)
            for j in range(len(self.columns))
            for block, rows in enumerate(self.blocks)
            if min(j, rows[0]) < _leading(self.target)
        ]

    def empty(self, H: int) -> tuple[Floats, Floats, Floats]:
        shape = (1 + DRAWS, H, self.target.dim)
        return np.zeros((*shape, len(self.columns))), np.zeros(shape), np.zeros(1 + DRAWS)

    def draw_probes(self, tile: Tile, count: int, rng: np.random.Generator) -> Probes:
        directions = self._directions(tile)
        u = (
            rng.normal(size=(count, len(directions)))
            @ directions
            * self.scale.u
            / len(directions) ** 0.5
        )
        q = self.columns[tile.column]
        if self.target.max_norm:  # the longest multiple of u that stays inside
            size, along = (u * u).sum(axis=1), u @ q
            room = along**2 + size * ((0.999 * self.target.max_norm) ** 2 - q @ q)
            u *= np.minimum(1, (np.sqrt(room) - along) / size)[:, None]
        x = _sendable(self.target, q + u, self.scale.u)
        return Probes(x, np.broadcast_to(q, x.shape), *draw_copies(self.target, count, rng))

    def line_ends(
        self, tile: Tile, starts: Probes, length: float, rng: np.random.Generator
    ) -> Floats:
        """Each line heads for another probe of the tile, so it stays in its block and the cap."""
        towards = self.draw_probes(tile, len(starts), rng).x
        return self.target.admissible(
            starts.x + (towards - starts.x) * min(1, 0.7 * length / self.scale.u)
        )

    def coordinates(self, tile: Tile, probes: Probes) -> Floats:
        return (probes.x - probes.q) @ self._directions(tile).T / self.scale.u

    def assemble(
        self, a: Floats, v: Floats, t: Floats
    ) -> tuple[Weights, Estimate, AttackFailure | None]:
        """The weights, their error, and a doubt if they contradict the rank or show an offset."""
        extended = self.columns
        if self.target.bias:
            extended = np.hstack([extended, np.ones((len(extended), 1))])
        inverse = np.linalg.pinv(extended).T

        def weights(draw: int) -> Weights:
            entries, values, baseline = (p[0] + p[draw] * (draw > 0) for p in (a, v, t))
            scores = self.basis.T @ self._completed(entries) @ inverse / self.scale.u
            values = values @ self.basis * VALUE_UNIT * self.signal / self.scale.u
            offset = baseline * self.signal - values.sum(axis=0) @ self.columns[0]
            return Weights(scores, values, float(offset))

        centre, doubt = weights(0), self._rank_doubt(a)
        sizes, offsets = [], []
        for draw in range(1, len(a)):
            error = weights(draw) - centre
            sizes.append(replace(error, offset=error.offset * self.target.bias).sizes())
            offsets.append(error.offset)
        if not self.target.bias:
            doubt = doubt or offset_shows(centre.offset, 2 * rms(np.array(offsets)))
            centre = replace(centre, offset=0.0)
        estimate = Estimate.from_draws(centre, np.array(sizes))
        # So few draws say little about the tail.
        return centre, replace(estimate, margin=max(3.0, estimate.margin)), doubt

    def _directions(self, tile: Tile) -> Floats:
        anchor = self.blocks[0] if tile.block else self.blocks[0][:0]
        return self.basis[np.append(anchor, self.blocks[tile.block])]

    @property
    def _fitted_rows(self) -> int:
        return max(_BLOCK, _leading(self.target))

    def _completed(self, entries: Floats) -> Floats:
        """The fitted rows give each head's row space; the fitted columns place the rest in it."""
        leading = _leading(self.target)
        if self._fitted_rows >= self.target.dim:
            return entries
        row_space = np.linalg.svd(entries[:, : self._fitted_rows], False)[2][:, : leading - _SPARE]
        completed = entries[:, :, :leading] @ np.linalg.pinv(row_space[:, :, :leading]) @ row_space
        completed[:, : self._fitted_rows] = entries[:, : self._fitted_rows]
        return np.asarray(completed)

    def _rank_doubt(self, a: Floats) -> AttackFailure | None:
        if self._fitted_rows >= self.target.dim:
            return None
        rows = a[:2, :, : self._fitted_rows]
        beyond = np.linalg.svd(rows[0], compute_uv=False)[:, _leading(self.target) - _SPARE]
        if (
            beyond <= 10 * np.linalg.norm(rows[1], axis=(1, 2)) + 1e-6 * np.abs(rows[0]).max()
        ).all():
            return None
        cause = f"the fitted rows of W have a rank above {self.target.rank}"
        return AttackFailure("reconstruct", cause, "a larger --rank", CauseCode.WRONG_RANK)
