"""The method `layer` (ours): fit a student of the declared architecture to the answers.

1. A first round shows how to read the answers (`learning.reading`).
2. Random probes follow, in rounds that double. A quick fit after each gives a copy so far. If a
   classifier's answers are coarse, that copy also picks probes near the class boundaries.
3. A full attempt over-parameterises every layer of the student, descends, and prunes it (`search`).
   Second-order steps then take it to the answers' own error.
4. While it misses the answers, it is tried again. While it explains them, and they leave its
   activations unidentified (`evidence`), more are asked.

A layer of pretrained size takes another route after step 1 (`staged`). A deep pre-norm stack gets
the start of its first attempt from `flattening`. Without an architecture, `inference` finds one.
"""

import math
from dataclasses import replace

from attacks.conversation import Asking, NetworkRecovery, NoMoreQueries, Reply, Target
from attacks.gradient.layer import evidence, flattening, inference, staged
from attacks.gradient.layer.inference.sizing import SizingSearch
from attacks.gradient.layer.search import Fit, Search
from attacks.gradient.learning.oracle import Oracle, Source
from attacks.gradient.learning.reading import dataset_from, first_reply, read
from attacks.gradient.learning.sources import (
    Mixture,
    Mixups,
    NearBoundaries,
    OwnInputs,
    RandomProbes,
)
from attacks.gradient.learning.students.base import CopyStudent
from attacks.gradient.learning.students.layer import LayerStudent
from attacks.gradient.learning.students.module import ModuleStudent
from attacks.gradient.learning.trainer import one_thread
from attacks.recipe import Recipe
from attention_core.data.profile import Profile
from attention_core.models.architecture import Architecture
from attention_core.models.own.module import ModuleModel
from attention_core.numbers.decimals import rms

_MOST_NUMBERS = 20_000_000  # in all answers, which are kept in memory
_TO_SHOW_LENGTHS = 200  # queries, which are drawn and not asked


def attack(target: Target) -> Asking[NetworkRecovery]:
    target = replace(target, recipe=_recipe_for(target))
    if target.architecture is None or flattening.suits(target.architecture, target):
        target = flattening.with_usual_units(target)
    oracle, recipe = Oracle(target), target.recipe
    first = yield from first_reply(oracle)
    with one_thread():
        if target.architecture is None:
            layer, replies, tiny, flat = yield from inference.guess(oracle, first)
            oracle.target = replace(target, architecture=layer, heads=layer.heads)
            running = _Descent(oracle, replies, SizingSearch).run(flat)
            return inference.qualified((yield from running), tiny)
        descent = _Descent(oracle, [first])
        reading, may_descend = descent.reading, target.unknowns <= recipe.stages.most_for_descent
        route = staged.route(oracle, reading)
        error = math.hypot(rms(first.rounding), reading.noise)
        if route and not (
            may_descend and error > recipe.stages.coarse * first.answers.values.std()
        ):
            found = yield from staged.attack(route, oracle, reading)
            stalled = found.rms_residual > recipe.attempts.far_off + 2 * found.floor
            more = oracle.room if target.online else math.inf if oracle.unread() else 0
            if not (stalled and may_descend and more >= recipe.probes.fewest):
                return found.recovery(reading)
        flat = yield from flattening.ask(oracle, reading, target.architecture)
        return (yield from descent.run(flat))


def _recipe_for(target: Target) -> Recipe:
    layer, recipe = target.architecture, target.recipe
    pooled = isinstance(layer, Architecture) and layer.layers > 1 and layer.pooling != "none"
    small = target.unknowns <= recipe.stages.most_for_descent
    return recipe.for_pooled_and_deep() if pooled and small else recipe


def _declared_student(target: Target, reply: Reply, name: str) -> CopyStudent:
    """Make a student of the declared architecture, with the fresh weights of stream `name`."""
    kind = ModuleStudent if isinstance(target.architecture, ModuleModel) else LayerStudent
    return kind.fresh(target, reply, target.random(name))


class _Descent:
    """The usual route. It holds the answers so far, and decides what to do next."""

    search: Search
    _flattened = False

    def __init__(self, oracle: Oracle, replies: list[Reply], kind: type[Search] = Search) -> None:
        self.oracle, self.replies, self._kind, first = oracle, replies, kind, replies[0]
        self.target = target = oracle.target
        self.recipe = target.recipe.probes
        self.blank = _declared_student(target, first, "blank")
        self._layer = self.blank.layer if isinstance(self.blank, LayerStudent) else None
        self.reading = read(first, self.blank, target)
        self.per_query = len(first.answers) / len(first.queries)
        self._most_queries = self._queries_for_memory(first)
        self._added(len(replies) - 1)

    def run(self, flat: flattening.Answers | None) -> Asking[NetworkRecovery]:
        best, attempts = yield from self._first_attempts(flat)
        while True:
            self.target.checkpoint(best.student.model())
            error = evidence.activation_error(best, self.search.dataset, self.target)
            if improved := (yield from self._improved(best, error, attempts)):
                best, attempts = improved
            elif self._added((yield from self.oracle.read("", self.replies.append))):
                best = self.search.refreshed(best.student, "all stored answers")
            else:
                break
        found = evidence.recovery(best, error, self.search.dataset, self.reading, attempts)
        return replace(found, remarks=(*flattening.remarks(flat, self.target), *found.remarks))

    def _first_attempts(self, flat: flattening.Answers | None) -> Asking[tuple[Fit, int]]:
        if flat and self._layer:
            return (yield from self._from_flattened(flat, self._layer)), 1
        yield from self._first_probes()
        # While more queries may come, the last attempt is kept for them.
        starts = self._most_attempts() - (self._asked < self._limit)
        return self.search.from_fresh_weights(self._fresh, max(1, starts))

    def _from_flattened(self, flat: flattening.Answers, layer: Architecture) -> Asking[Fit]:
        start = flattening.start(flat, layer, self.target, exact=True)
        self.target.checkpoint(start)
        self.target = replace(self.target, recipe=self.target.recipe.for_flattened())
        enough = self.recipe.numbers_per_unknown * layer.size / self.per_query
        yield from self._ask(self._within_limit(enough), None)
        self.replies.append(flat.between)
        self._flattened = self._added(len(flat.between.queries))
        student = LayerStudent.fresh(self.target, self.replies[1], self.target.random("start"))
        return self.search.from_flattened(student.holding(start), layer, 1)

    def _improved(
        self, best: Fit, error: float | None, attempts: int
    ) -> Asking[tuple[Fit, int] | None]:
        """Ask more, or try again. Return the new fit and attempts, or None if neither can help."""
        if self._is_settled(best, error) or not (best.explains or attempts < self._most_attempts()):
            return None
        total = self._within_limit(self.recipe.growth * self._asked)
        grown = yield from self._ask(total, best.student)
        if best.explains:
            if not grown:
                return None
            best = self.search.refreshed(best.student, f"round {len(self.replies)}")
            return best, attempts + (not best.explains)
        if (best := self.search.fit_of(best.student)).explains:
            return best, attempts
        number, fresh = attempts + 1, self.search.is_stuck(best)
        start = self._fresh(f"attempt {number}") if fresh else best.student
        self._flattened &= not fresh
        if self._flattened and isinstance(start, LayerStudent):
            again = self.search.from_flattened(start, start.layer, number)
        else:
            again = self.search.attempt(start, number, fresh=fresh)
        return min(best, again, key=lambda fit: fit.rms_residual), number

    def _first_probes(self) -> Asking[None]:
        recipe, guide = self.recipe, None
        enough = int(recipe.numbers_per_unknown * self.target.unknowns / self.per_query)
        enough *= self._layer.layers if self._layer else 1
        if self.reading.loss(self.target).of_labels:
            # Most of what labels tell comes from probes that a good copy has chosen.
            enough = min(enough, self._limit // 2)
        total = self._within_limit(max(recipe.fewest, enough))
        for number, share in enumerate(recipe.early_shares, 1):
            if share * total >= recipe.fewest and (yield from self._ask(share * total, guide)):
                guide = self.search.quick(guide or self._fresh("guide"), f"quick fit {number}")
                self.target.checkpoint(guide.model())
        if not (yield from self._ask(total, guide)) and len(self.replies) == 1:
            raise NoMoreQueries

    def _queries_for_memory(self, first: Reply) -> int:
        """The first queries are short, and later ones may have far more answers each."""
        numbers, length = self.per_query, int(first.queries.lengths[0])
        if len(self.blank.answer_shape(length)) > 1:
            later = self._source()(_TO_SHOW_LENGTHS, self.target.random("lengths"))
            numbers *= float(later.lengths.mean()) / length
        return max(int(_MOST_NUMBERS / numbers), len(first.queries) + self.recipe.fewest)

    def _source(self) -> Source:
        source: Source = RandomProbes(self.target)
        if self._layer and self._layer.max_length and self.blank.is_small:
            # A pooled answer may hang on a late position, and is all that a long query tells.
            source = RandomProbes(
                self.target, self._layer.max_length, self._layer.pooling == "none"
            )
        if own := self.target.attacker_inputs:
            mixups = Mixups(self.target, own, Profile.of(own))
            real = OwnInputs(own, [reply.queries for reply in self.replies], mixups)
            source = Mixture(real, self.recipe.real_share, source)
        return source

    def _ask(self, total: float, guide: CopyStudent | None) -> Asking[bool]:
        """Bring the queries up to `total`. Return False if none could be added."""
        source = self._source()
        if guide and self.search.dataset.has_coarse_classes:
            loss, recipe = self.search.dataset.loss, self.recipe
            times = recipe.candidates_for_labels if loss.of_labels else recipe.candidates
            source = NearBoundaries(source, guide, loss, times)
        count = int(total) - self._asked
        return self._added((yield from self.oracle.sample("", source, count, self.replies.append)))

    def _added(self, queries: int) -> bool:
        if queries:
            dataset = dataset_from(self.replies, self.reading, self.blank, self.target)
            self.search = self._kind(dataset, self.target)
        return bool(queries)

    @property
    def _asked(self) -> int:
        return sum(len(reply.queries) for reply in self.replies)

    @property
    def _limit(self) -> int:
        return min(self._asked + self.oracle.room, self._most_queries)

    def _within_limit(self, total: float) -> int:
        """A small rest of the budget is not worth a round of its own."""
        return self._limit if 1.5 * total > self._limit else int(total)

    def _fresh(self, name: str) -> CopyStudent:
        return _declared_student(self.target, self.replies[1], name).linked_by(self.reading.pending)

    def _most_attempts(self) -> int:
        """There are fewer where each is long."""
        recipe = self.target.recipe.attempts
        if self._layer and not self.search.dataset.is_pooled:
            return recipe.most
        cheap = self.target.unknowns < recipe.cheap_unknowns
        return recipe.most_if_long if cheap or self._asked < self._limit else 1

    def _is_settled(self, fit: Fit, error: float | None) -> bool:
        if error is not None:
            return evidence.is_identified(error) and error <= (self.target.tolerance or error)
        good = evidence.GOOD_FUNCTION
        if self._layer and not fit.explains:
            if self.blank.is_small:  # a better fit would show its activations
                return False
            good = self.target.recipe.attempts.fine_enough  # above it, a few neurons are lacking
        return (
            fit.rms_residual < (self.target.tolerance or good) and not self.search.dataset.is_coarse
        )
