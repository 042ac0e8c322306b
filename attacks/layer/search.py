"""Attempts at a better student, and how good a student is."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from attacks.conversation import Target
from attacks.layer import newton, widening
from attacks.layer.descent import Rates, descend
from attacks.layer.lessons import Lessons
from attacks.layer.losses import ValueLoss
from attacks.layer.reflection import reflected
from attacks.layer.rotary import with_planes_righted
from attacks.layer.soap import Array
from attacks.layer.student import LayerStudent, Student
from attention_core.models.architecture import Architecture
from attention_core.numbers.decimals import rms

S = TypeVar("S", bound=Student)

# The schedules and penalties were tuned on trained models of about 2,000 weights.
_QUICK = Rates(steps=250, rate=1e-2, fall=5)
_WIDE = Rates(steps=2000, rate=1e-2, fall=30)
_WIDE_POOLED = Rates(steps=2800, rate=1e-2, fall=100)
_NARROW = Rates(steps=700, rate=3e-3, fall=10)
_SETTLE = Rates(steps=500, rate=1e-3, fall=100, level=0.1)
_FINE = Rates(steps=1000, rate=1e-3, fall=300, level=0.0)
_MODULE = Rates(steps=3000, rate=1e-2, fall=100, level=0.5)
_USUAL_UNKNOWNS = 5000  # a larger student takes more steps, by a root of its size
# On the units' norms. It grows with the numbers in an answer, as the gradient grows clearer.
_PENALTY, _PENALTY_GROWTH = 1.2e-5, 0.85
_ALL_PENALTIES = 0.05  # at most: among many units, each gains too little to pay for more
_DECAY = 2e-4  # of a module's weights, which keeps them as small as trained ones are
_DECAY_FOR_LABELS = 1e-3  # of all that get the labels right, it picks one with wide margins
# A module cannot be widened, so it needs more steps. These are cheap up to about this size.
CHEAP_UNKNOWNS, _MOST_TIMES_LONGER = 4300, 5

_ROUNDOFF = 3e-6  # the misfit that float32 arithmetic may leave
_NEAR = 1.2  # times the floor
_FEW_WRONG = 0.02  # of the labels, most of which were chosen to be hard
_WORTH_POLISHING = 1e-3
FAR_OFF = 0.03
_FINE_ENOUGH = 3e-4  # for a large layer, which is judged by its function alone
_GAIN = 1.3  # a polish that gains less is the last
_MOST_POLISHES = 6
_MOST_MIRRORS = 3


@dataclass(frozen=True)
class Fit:
    student: Student
    misfit: float  # the RMS residual, relative to the answers' spread
    explains: bool  # whether it misses the answers by no more than their own error


@dataclass(frozen=True)
class Tutor:
    """It trains students on the answers so far.

    Each `name` must be unique in a run, since checkpoints bear it.
    """

    lessons: Lessons
    target: Target

    def fit_of(self, student: Student) -> Fit:
        lessons, residuals = self.lessons, self.lessons.residuals(student)
        misfit = rms(residuals)
        if isinstance(lessons.loss, ValueLoss):
            return Fit(student, misfit, bool(misfit <= np.hypot(_NEAR * lessons.floor, _ROUNDOFF)))
        return Fit(student, misfit, bool(np.sum(residuals > 1) <= _FEW_WRONG * lessons.labels))

    def quick(self, student: Student, name: str) -> Student:
        return self._descended(student, _QUICK, name)

    def attempt(self, start: Student, name: str, *, fresh: bool, small_heads: bool = False) -> Fit:
        """Descend from `start`, whose weights may still be `fresh` from the generator."""
        if isinstance(start, LayerStudent):
            rng = self.target.random(name)
            wide = widening.widened(start, rng, fresh=fresh, small_heads=small_heads)
            student: Student = self._narrowed(wide, start.layer, name)
        else:
            times = (
                1
                if fresh
                else np.clip((CHEAP_UNKNOWNS / len(start.theta)) ** 2, 1, _MOST_TIMES_LONGER)
            )
            schedule = replace(_MODULE, steps=round(times * _MODULE.steps))
            student = self._descended(start, schedule, f"{name}/descent")
        return self._polished(student, name)

    def refreshed(self, fit: Fit, name: str) -> Fit:
        """A student that explained fewer answers, fitted to these."""
        student = fit.student
        if not isinstance(self.lessons.loss, ValueLoss):  # labels are explained by many students
            return self.attempt(student, name, fresh=False)
        if not self._is_worth_polishing(self.fit_of(student)):
            student = self._descended(student, _NARROW, f"{name}/narrow")
            student = self._descended(student, _SETTLE, f"{name}/settle")
        return self._polished(student, name)

    def _narrowed(self, wide: LayerStudent, layer: Architecture, name: str) -> LayerStudent:
        lessons = self.lessons
        weight = _PENALTY * (lessons.numbers / lessons.counts.sum()) ** _PENALTY_GROWTH
        weight = min(weight, _ALL_PENALTIES / (wide.layer.kv_heads + wide.layer.ffn))
        schedule = _WIDE_POOLED if lessons.pooled else _WIDE
        penalty = widening.unit_penalty(wide, weight)
        wide = self._descended(wide, schedule, f"{name}/wide", penalty)
        # A small layer has enough spare neurons to get round a mirror.
        for number in range(1, 1 + _MOST_MIRRORS * (layer.size > newton.MOST_UNKNOWNS)):
            misfit = lessons.misfit(wide)
            other = misfit > FAR_OFF + lessons.floor and reflected(wide, lessons)
            if not other:
                break
            other = self._descended(other, schedule, f"{name}/mirror {number}", penalty)
            if lessons.misfit(other) > misfit:
                break
            wide = other
        narrow = with_planes_righted(widening.narrowed(wide, layer, lessons), lessons)
        narrow = with_planes_righted(self._descended(narrow, _NARROW, f"{name}/narrow"), lessons)
        return self._descended(widening.unmirrored(narrow), _SETTLE, f"{name}/settle")

    def _descended(
        self,
        student: S,
        schedule: Rates,
        stage: str,
        penalty: Callable[[Array], Array] | None = None,
    ) -> S:
        is_layer = isinstance(student, LayerStudent)
        times = max(1.0, self.target.unknowns / _USUAL_UNKNOWNS) ** (0.25 if is_layer else 0.5)
        longer = replace(schedule, steps=round(times * schedule.steps))
        decay = 0.0 if is_layer else _DECAY
        if not isinstance(self.lessons.loss, ValueLoss):
            decay = _DECAY_FOR_LABELS

        def pull(theta: Array) -> Array:
            return decay * theta + penalty(theta) if penalty else decay * theta

        return student.at(descend(student, self.lessons, longer, self.target, stage, pull))

    def _polished(self, student: Student, name: str) -> Fit:
        fit = self.fit_of(student)
        for number in range(1, _MOST_POLISHES + 1):
            if not self._is_worth_polishing(fit):
                break
            before, fit = fit, self.fit_of(self._polish(fit, f"{name}/polish {number}"))
            if fit.explains or before.misfit < _GAIN * fit.misfit:
                return min(before, fit, key=lambda f: f.misfit)
        return fit

    def _polish(self, fit: Fit, stage: str) -> Student:
        """One that is too large for second-order steps descends, at a rate to suit its misfit."""
        if len(fit.student.theta) > newton.MOST_UNKNOWNS:
            return self._descended(
                fit.student, replace(_FINE, rate=min(fit.misfit, _FINE.rate)), stage
            )
        return fit.student.at(newton.polish(fit.student, self.lessons, self.target, stage))

    def _is_worth_polishing(self, fit: Fit) -> bool:
        """Polishing gains little until the student is nearly right."""
        if not isinstance(self.lessons.loss, ValueLoss):
            return False
        beyond = fit.misfit - 2 * self.lessons.floor
        if len(fit.student.theta) <= newton.MOST_UNKNOWNS:
            return beyond < _WORTH_POLISHING
        return isinstance(fit.student, LayerStudent) and _FINE_ENOUGH < beyond < FAR_OFF
