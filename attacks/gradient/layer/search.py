"""Attempts at a better student, and how good a student is."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from attacks.conversation import Target
from attacks.gradient.layer import growing, overparameterisation, pruning, relocation, stream
from attacks.gradient.layer.mirrors import mirrored_direction, reflected, with_planes_righted
from attacks.gradient.layer.relocation import Move
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.optimisers import curvature
from attacks.gradient.learning.parallel import in_turn
from attacks.gradient.learning.students.base import CopyStudent
from attacks.gradient.learning.students.layer import LayerStudent
from attacks.gradient.learning.trainer import Penalty, Trainer
from attacks.recipe import Descent
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.numbers.decimals import rms

S = TypeVar("S", bound=CopyStudent)

_ROUNDOFF = 3e-6  # the RMS residual that float32 arithmetic may leave
_NEAR = 1.2  # times the floor
_FEW_WRONG = 0.02  # of the labels, most of which were chosen to be hard


@dataclass(frozen=True)
class Fit:
    student: CopyStudent
    rms_residual: float  # relative to the answers' spread
    explains: bool  # whether it misses the answers by no more than their own error


class Search:
    """It trains students on the answers so far."""

    def __init__(self, dataset: Dataset, target: Target) -> None:
        self.dataset, self._target = dataset, target
        self._recipe, self._trainer = target.recipe.attempts, Trainer(target)

    def fit_of(self, student: CopyStudent) -> Fit:
        dataset, residuals = self.dataset, student.residuals(self.dataset)
        rms_residual = rms(residuals)
        if dataset.loss.of_labels:
            return Fit(
                student, rms_residual, bool(np.sum(residuals > 1) <= _FEW_WRONG * dataset.labels)
            )
        return Fit(
            student, rms_residual, bool(rms_residual <= np.hypot(_NEAR * dataset.floor, _ROUNDOFF))
        )

    def is_stuck(self, fit: Fit) -> bool:
        """Such a layer is in a minimum that new units do not lead out of."""
        return (
            self._may_stick(fit.student)
            and fit.rms_residual > self._recipe.stuck + self.dataset.floor
        )

    def quick(self, student: CopyStudent, name: str) -> CopyStudent:
        return self._descended(student, self._recipe.quick, name)

    def from_fresh_weights(self, fresh: Callable[[str], CopyStudent], most: int) -> tuple[Fit, int]:
        """Make attempts until one is not stuck. Return the best, and how many there were."""
        starts = [fresh("start")]
        if self._may_stick(starts[0]):
            starts += [fresh(f"attempt {number}") for number in range(2, most + 1)]
        jobs = [
            partial(_attempt, type(self), self.dataset, start, n)
            for n, start in enumerate(starts, 1)
        ]
        fits = []
        with closing(in_turn(jobs, self._target)) as attempts:
            for fit in attempts:
                fits.append(fit)
                if not self.is_stuck(fit):
                    break
        return min(fits, key=lambda fit: fit.rms_residual), len(fits)

    def attempt(self, start: CopyStudent, number: int, *, fresh: bool) -> Fit:
        """Descend from `start`, whose weights may still be `fresh` from the generator."""
        return self._attempt(start, f"attempt {number}", fresh, small_heads=number % 2 == 0)

    def from_flattened(self, start: LayerStudent, layer: Architecture, number: int) -> Fit:
        """Fit a start from `flattening`, or an earlier such fit, and prune it to `layer`.

        Nearly all its units are in their places. So the descents are short and gentle, and the
        costly second-order steps wait until the spare units are gone.
        """
        recipe, name, student = self._target.recipe.flattening, f"attempt {number}", start
        moves = []
        if start.layer != layer:
            wide = self._with_lasso(start, recipe.stack, f"{name}/wide")
            student = self._narrowed(wide, layer, name)
        elif start.block_width and self._is_nearly_right(self.fit_of(start)):  # so it was refined
            moves = relocation.misplaced(start, self.dataset, recipe.misplaced)
        # Blocks make second-order steps so cheap that they pay after each regrowth.
        regrowths = 1 if student.block_width else recipe.most_regrowths
        for count in range(1, regrowths + 1):
            before, student = student, self._regrown(student, moves, f"{name}/regrowth {count}")
            if not growing.has_new_neurons(student, before):
                break
        student = self._descended(student, recipe.narrow, f"{name}/narrow")
        student = with_planes_righted(student, self.dataset)
        self._target.checkpoint(student.model())
        return self._polished(student, name)

    def _regrown(self, student: LayerStudent, moves: list[Move], name: str) -> LayerStudent:
        """Chosen spare units first descend with no lasso, which would empty the faint ones."""
        recipe, rng = self._target.recipe.flattening, self._target.random(name)
        wide = overparameterisation.overparameterised(
            student, recipe.regrowth, rng, fresh=False, small_heads=False
        )
        wide = growing.with_chosen_spares(wide, student.layer.ffn, self.dataset, rng)
        wide = relocation.relocated(wide, moves, student.layer.ffn, self.dataset)
        wide = self._descended(pruning.with_mirror_shares(wide), recipe.with_spares, f"{name}/wide")
        return self._narrowed(wide, student.layer, name)

    def _narrowed(self, wide: LayerStudent, layer: Architecture, name: str) -> LayerStudent:
        """Prune in two steps, so that a unit which several layers share can settle in one."""
        dataset, recipe = self.dataset, self._target.recipe
        how = recipe.overparameterisation
        spared = overparameterisation.with_spares(layer, how)
        wide = with_planes_righted(pruning.pruned(wide, spared, dataset, how), dataset)
        wide = self._with_lasso(wide, recipe.flattening.with_spares, f"{name}/recover")
        narrow = pruning.pruned(wide, self._sized(wide, layer, spared.ffn), dataset, how)
        return with_planes_righted(narrow, dataset)

    def _with_lasso(self, student: LayerStudent, schedule: Descent, stage: str) -> LayerStudent:
        recipe, student = self._target.recipe, pruning.with_mirror_shares(student)
        penalty = overparameterisation.group_lasso(
            student, self.dataset, recipe.overparameterisation
        )
        share = recipe.flattening.for_stack(student.layer.layers, student.layer.dim).penalty
        penalty = replace(penalty, weight=share * penalty.weight)
        return self._descended(student, schedule, stage, penalty)

    def refreshed(self, student: CopyStudent, name: str) -> Fit:
        """Fit a student that was fitted to fewer answers to these."""
        if self.dataset.loss.of_labels:  # labels are explained by many students
            return self._attempt(student, name, fresh=False, small_heads=False)
        if not self._is_worth_polishing(self.fit_of(student)):
            student = self._settled(student, name)
        return self._polished(student, name)

    def _may_stick(self, student: CopyStudent) -> bool:
        return isinstance(student, LayerStudent) and not self.dataset.loss.of_labels

    def _is_far_off(self, rms_residual: float) -> bool:
        return rms_residual > self._recipe.far_off + self.dataset.floor

    def _attempt(self, start: CopyStudent, name: str, fresh: bool, small_heads: bool) -> Fit:
        recipe = self._recipe
        if isinstance(start, LayerStudent):
            rng, how = self._target.random(name), self._target.recipe.overparameterisation
            wide = overparameterisation.overparameterised(
                start, how, rng, fresh=fresh, small_heads=small_heads
            )
            if fresh and stream.shows_embedding(wide.layer):
                wide = self._embedding_fitted(wide, name)
            return self._polished(self._pruned(wide, start.layer, name), name)
        times = np.clip(
            (recipe.cheap_unknowns / len(start.theta)) ** 2, 1, recipe.most_times_longer
        )
        schedule = replace(
            recipe.module, steps=round((1 if fresh else times) * recipe.module.steps)
        )
        return self._polished(self._descended(start, schedule, f"{name}/descent"), name)

    def _embedding_fitted(self, student: LayerStudent, name: str) -> LayerStudent:
        """Let the residual path explain what it can, before the neurons learn to imitate it.

        They would otherwise make up for an embedding that is turned or mirrored, and hold it so.
        """
        rates = np.zeros(len(student.theta))
        parts = Parts(student.named(rates))
        for part in (parts.input, parts.positions, parts.cls, parts.final_norm):
            for array in part.arrays.values():
                array[:] = 1
        schedule, stage = self._recipe.embedding, f"{name}/embedding"
        return self._trainer.descend(student, self.dataset, schedule, stage, rates=rates)

    def _pruned(self, wide: LayerStudent, layer: Architecture, name: str) -> LayerStudent:
        dataset, recipe, how = self.dataset, self._recipe, self._target.recipe.overparameterisation
        schedule = recipe.wide if wide.is_small else recipe.wide_large
        schedule = recipe.wide_pooled if dataset.is_pooled else schedule
        penalty = overparameterisation.group_lasso(wide, dataset, how)
        wide = self._descended(wide, schedule, f"{name}/wide", penalty)
        # A small layer has enough spare neurons to get round a mirror.
        for number in range(1, 1 + recipe.most_mirrors * (not wide.is_small)):
            if not self._is_far_off(rms_residual := wide.rms_residual(dataset)):
                break
            if (direction := mirrored_direction(wide, dataset, recipe.mirror_stands_out)) is None:
                break
            other = self._descended(
                reflected(wide, direction), schedule, f"{name}/mirror {number}", penalty
            )
            if other.rms_residual(dataset) > rms_residual:
                break
            wide = other
        layer = self._sized(wide, layer, int(wide.layer.ffn / (1 + how.spare_neurons)))
        # Faint units are often still missing, and signs unidentified. Spare units find them.
        wide = pruning.pruned(
            wide, overparameterisation.with_spares(layer, how), dataset, how, last=False
        )
        wide = self._with_shares(with_planes_righted(wide, dataset))
        if self._converges(wide):
            wide = self._descended(wide, recipe.recover, f"{name}/recover")
            wide = self._trainer.converge(wide, dataset, recipe.with_spares, f"{name}/narrow")
        else:
            wide = self._descended(wide, recipe.narrow, f"{name}/narrow")
        layer = self._sized(wide, layer, wide.layer.ffn)
        narrow = with_planes_righted(pruning.pruned(wide, layer, dataset, how), dataset)
        narrow = self._settled(narrow, name)
        # Sign flips in RoPE's low frequencies appear only near convergence.
        righted = with_planes_righted(narrow, dataset)
        return narrow if righted is narrow else self._settled(righted, f"{name}/righted")

    def _with_shares(self, student: LayerStudent) -> LayerStudent:
        """Add weights that settle the choices which descent cannot make."""
        return pruning.with_mirror_shares(student)

    def _sized(self, wide: LayerStudent, layer: Architecture, most: int) -> Architecture:
        """Return the architecture to prune to, which has at `most` so many neurons."""
        return layer

    def _settled(self, student: S, name: str) -> S:
        """Fit a student of the declared size that is roughly right."""
        stage = f"{name}/settle"
        if self._converges(student):
            return self._trainer.converge(student, self.dataset, self._recipe.exact, stage)
        student = self._descended(student, self._recipe.narrow, f"{name}/descent")
        return self._descended(student, self._recipe.settle, stage)

    def _converges(self, student: CopyStudent) -> bool:
        return self._may_stick(student) and student.is_small

    def _descended(
        self, student: S, schedule: Descent, stage: str, penalty: Penalty | None = None
    ) -> S:
        recipe, is_layer = self._recipe, isinstance(student, LayerStudent)
        times = max(1.0, self._target.unknowns / recipe.usual_unknowns) ** (
            0.25 if is_layer else 0.5
        )
        robust = not self.dataset.loss.of_labels  # most of those are missed by exactly 0
        longer = replace(schedule, steps=round(times * schedule.steps), robust=robust)
        if self._target.space.length == 1:  # a row is one token here, and may be many to its module
            tokens = min(self._target.dim, recipe.tokens_in_a_row)
            longer = replace(longer, tokens=schedule.tokens // tokens)
        penalty = penalty or Penalty(decay=0.0 if is_layer else recipe.decay)
        if self.dataset.loss.of_labels:
            penalty = replace(penalty, decay=recipe.decay_for_labels)
        rates = np.ones(len(student.theta))
        if is_layer and not student.is_small:
            for name, part in student.named(rates).items():
                part *= recipe.rate_of_norms if "norm" in name else 1
        return self._trainer.descend(student, self.dataset, longer, stage, penalty, rates)

    def _polished(self, student: CopyStudent, name: str) -> Fit:
        fit = self.fit_of(student)
        for number in range(1, self._recipe.most_polishes + 1):
            if not self._is_worth_polishing(fit):
                break
            if fit.student.block_width and self._is_nearly_right(fit):
                refined = self.fit_of(self._refined(fit.student, f"{name}/refine"))
                return min(fit, refined, key=lambda f: f.rms_residual)
            before, fit = fit, self.fit_of(self._polish(fit, f"{name}/polish {number}"))
            exact = fit.rms_residual <= np.hypot(_NEAR * self.dataset.floor, self._recipe.polished)
            if exact or before.rms_residual < self._recipe.polish_gain * fit.rms_residual:
                return min(before, fit, key=lambda f: f.rms_residual)
        return fit

    def _polish(self, fit: Fit, stage: str) -> CopyStudent:
        """A student that is too large for second-order steps descends, at a rate to suit it."""
        if fit.student.is_small:
            return self._trainer.polish(fit.student, self.dataset, stage)
        fine = self._recipe.fine
        return self._descended(
            fit.student, replace(fine, rate=min(fit.rms_residual, fine.rate)), stage
        )

    def _refined(self, student: CopyStudent, stage: str) -> CopyStudent:
        recipe = self._recipe
        estimate = partial(
            curvature.overlapping,
            width=student.block_width,
            rows_per_unknown=recipe.deep_rows,
            rng=self._target.random(stage),
        )
        dataset = self.dataset.thinned(recipe.deep_numbers * len(student.theta))
        return self._trainer.refine(student, dataset, recipe.deep, stage, estimate)

    def _beyond_floor(self, fit: Fit) -> float:
        return fit.rms_residual - 2 * self.dataset.floor

    def _is_nearly_right(self, fit: Fit) -> bool:
        return self._beyond_floor(fit) < self._recipe.worth_polishing

    def _is_worth_polishing(self, fit: Fit) -> bool:
        recipe, beyond = self._recipe, self._beyond_floor(fit)
        if self.dataset.loss.of_labels:
            return False
        if fit.student.is_small:
            return self._is_nearly_right(fit)
        return (
            isinstance(fit.student, LayerStudent) and recipe.fine_enough < beyond < recipe.far_off
        )


def _attempt(
    kind: type[Search], dataset: Dataset, start: CopyStudent, number: int, target: Target
) -> Fit:
    return kind(dataset, target).attempt(start, number, fresh=True)
