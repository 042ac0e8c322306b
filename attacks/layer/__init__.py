"""The method `layer` (ours): fit a student of the declared architecture to the answers.

1. A first round shows how to read the answers (`reading`).
2. Random probes follow (`probes`), in rounds that double. A quick fit after each gives a copy so
   far. If a classifier's answers are coarse, it also picks probes near the class boundaries.
3. A full attempt widens the student, descends, and narrows it again (`search`). Second-order steps
   then take it to the answers' own error (`newton`).
4. While it misses the answers, it is tried again. While it explains them, and they leave its
   activations open (`evidence`), more are asked.

A layer of pretrained size takes another route after step 1 (`staged`).
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Asking,
    NetworkRecovery,
    NoMoreQueries,
    Reply,
    Round,
    Target,
)
from attacks.layer import evidence, newton, probes, staged
from attacks.layer.losses import ValueLoss
from attacks.layer.reading import first_round, lessons_from, read
from attacks.layer.search import CHEAP_UNKNOWNS, FAR_OFF, Fit, Tutor
from attacks.layer.student import LayerStudent, Student, first_student
from attention_core.numbers.decimals import rms

_NUMBERS_PER_UNKNOWN = 25  # before the first full attempt
_EARLY_SHARES = (1 / 8, 1 / 4, 1 / 2)  # of those queries, after which there is a quick fit
_FEWEST_QUERIES = 200
_SMALLEST_ROUND = 8
_GROWTH = 3
_MOST_NUMBERS = 20_000_000  # in all answers, which are kept in memory
_COARSE = 4e-3  # of the answers' spread: descent copes better with a larger error than stages do
_MOST_FOR_DESCENT = 100_000  # weights; from a random start it stalls on larger ones


def attack(target: Target) -> Asking[NetworkRecovery]:
    first = yield first_round(target)
    with _one_thread():
        schooling = _Schooling(target, first)
        reading, may_descend = schooling.reading, target.unknowns <= _MOST_FOR_DESCENT
        room = (OPEN_ENDED_LIMIT if target.budget is None else target.budget) - len(first.queries)
        route = target.version >= 2 and staged.route(target, reading, room)
        coarse = (
            math.hypot(rms(first.rounding), reading.noise) > _COARSE * first.answers.values.std()
        )
        if route and not (coarse and may_descend):
            found, asked = yield from staged.attack(route, target, reading, room)
            stalled = found.misfit > FAR_OFF + 2 * found.floor
            if not (stalled and may_descend and room - asked >= _FEWEST_QUERIES):
                return found.recovery(reading)
            schooling.limit = min(schooling.limit, room - asked)
        return (yield from schooling.run())


class _Schooling:
    """The answers so far, and what to do next."""

    tutor: Tutor

    def __init__(self, target: Target, first: Reply) -> None:
        self.target, self.replies = target, [first]
        self.blank = first_student(target, first, "blank")
        self.reading = read(first, self.blank, target)
        per_query = len(first.answers) / len(first.queries)
        limit = OPEN_ENDED_LIMIT if target.budget is None else target.budget
        self.limit = min(limit, int(_MOST_NUMBERS / per_query))
        self.enough = max(_FEWEST_QUERIES, int(_NUMBERS_PER_UNKNOWN * target.unknowns / per_query))
        if not isinstance(self.reading.loss(target), ValueLoss):
            # Most of what labels tell comes from probes that a good copy has chosen.
            self.enough = min(self.enough, max(_FEWEST_QUERIES, self.limit // 2))

    def run(self) -> Asking[NetworkRecovery]:
        yield from self._first_probes()
        best, attempts = self.tutor.attempt(self._fresh("start"), "attempt 1", fresh=True), 1
        while True:
            self.target.checkpoint(best.student.model())
            error = evidence.activation_error(best, self.tutor.lessons, self.target)
            may_retry, explained = attempts < self._most_attempts(), best.explains
            if self._is_settled(best, error) or not (best.explains or may_retry):
                break
            if (yield from self._ask(self._within_limit(_GROWTH * self._asked), best.student)):
                name = f"round {len(self.replies)}"
                best = (
                    self.tutor.refreshed(best, name)
                    if explained
                    else self.tutor.fit_of(best.student)
                )
                attempts += explained and not best.explains
            elif best.explains:
                break
            if may_retry and not (explained or best.explains):
                attempts += 1
                best = min(best, self._again(best, attempts), key=lambda f: f.misfit)
        return evidence.recovery(best, error, self.tutor.lessons, self.reading, attempts)

    def _first_probes(self) -> Asking[None]:
        guide, total = None, self._within_limit(self.enough)
        for number, share in enumerate(_EARLY_SHARES, 1):
            if share * total >= _FEWEST_QUERIES and (yield from self._ask(share * total, guide)):
                guide = self.tutor.quick(guide or self._fresh("guide"), f"quick fit {number}")
                self.target.checkpoint(guide.model())
        if not (yield from self._ask(total, guide)) and not guide:
            raise NoMoreQueries

    def _again(self, best: Fit, number: int) -> Fit:
        """A layer that is far off is in a minimum that new units do not lead out of."""
        lessons = self.tutor.lessons
        stuck = isinstance(best.student, LayerStudent) and isinstance(lessons.loss, ValueLoss)
        fresh = stuck and best.misfit > FAR_OFF + lessons.floor
        name = f"attempt {number}"
        start = self._fresh(name) if fresh else best.student
        return self.tutor.attempt(start, name, fresh=fresh, small_heads=number % 2 == 0)

    def _ask(self, total: float, guide: Student | None) -> Asking[bool]:
        """Bring the queries up to `total`. False if none could be added."""
        target, name, count = self.target, f"probes/{len(self.replies)}", int(total) - self._asked
        if count < _SMALLEST_ROUND:
            return False
        if guide and self.tutor.lessons.are_coarse_classes:
            loss = self.tutor.lessons.loss
            queries = probes.near_boundaries(target, count, target.random(name), guide, loss)
        else:
            queries = probes.draw(target, count, target.random(name))
        try:
            self.replies.append((yield Round(name, queries, optional=True)))
        except NoMoreQueries:
            return False
        self.tutor = Tutor(lessons_from(self.replies, self.reading, self.blank, target), target)
        return True

    @property
    def _asked(self) -> int:
        return sum(len(reply.queries) for reply in self.replies)

    def _within_limit(self, total: float) -> int:
        """A small rest of the budget is not worth a round of its own."""
        return self.limit if 1.5 * total > self.limit else int(total)

    def _fresh(self, name: str) -> Student:
        return first_student(self.target, self.replies[1], name).linked_by(self.reading.pending)

    def _most_attempts(self) -> int:
        """Fewer where each is long."""
        if isinstance(self.blank, LayerStudent):
            return 2 if self.tutor.lessons.pooled else 3
        return 2 if self.target.unknowns < CHEAP_UNKNOWNS or self._asked < self.limit else 1

    def _is_settled(self, fit: Fit, error: float | None) -> bool:
        if error is not None:
            return evidence.is_pinned(error) and error <= (self.target.tolerance or error)
        # Only the function is left to gain, unless a better fit would show a layer's activations.
        small = self.target.unknowns <= newton.MOST_UNKNOWNS
        hopeful = isinstance(fit.student, LayerStudent) and small and not fit.explains
        good = fit.misfit < (self.target.tolerance or evidence.GOOD_FUNCTION)
        return good and not (hopeful or self.tutor.lessons.are_coarse)


@contextmanager
def _one_thread() -> Iterator[None]:
    """The tensors are small, and the result must not depend on the number of cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)
