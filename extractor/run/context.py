"""What all methods of a run share: the endpoint as far as it is known, and the count of queries."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from attacks import methods
from attacks.conversation import OPEN_ENDED_LIMIT, Attack, Checkpoints, Reply, Round
from attacks.recipe import Recipe
from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.ordinary_inputs import USUAL_LENGTHS
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.models.module import ModuleModel
from attention_core.numbers.decimals import Floats
from attention_core.numbers.precision import Precision
from extractor.judge.honest_inputs import check_dimension, of_length, units_of
from extractor.run import survey
from extractor.run.collector import Collector
from extractor.run.contact import Contact
from extractor.run.linking import Link, probability_hint
from extractor.run.progress import Progress
from extractor.run.settings import Settings
from extractor.run.store import Store
from extractor.run.target import UNKNOWN_PRECISION, build_target

_INPUTS = "inputs"  # the store keeps the user's inputs as a round that is never asked
_SHARED_ROUNDS = (_INPUTS, survey.SURVEY, survey.LARGE_SURVEY)


@dataclass(frozen=True)
class Supplied:
    """What the user gives a run besides its settings."""

    plugin: Attack | None = None  # an attack of their own, in place of a named method
    inputs: Queries | None = None
    module: ModuleModel | None = None
    device: str = "cpu"
    recipe: Recipe = field(default_factory=Recipe)


class NarrowerThanThought(Exception):
    """The endpoint refuses entries that the attack's next round has."""


class Context:
    def __init__(
        self,
        settings: Settings,
        info: EndpointInfo,
        collector: Collector,
        store: Store | None,
        progress: Progress,
        supplied: Supplied,
    ) -> None:
        self.settings, self.collector, self.progress = settings, collector, progress
        self.plugin, self._store, self._quota = supplied.plugin, store, info.quota
        self._link = Link.parse(settings.link or "none")
        told = build_target(settings, info, progress, supplied.module)
        self.contact = Contact(told, collector, store, progress)
        self.target = replace(
            told,
            notebook=store or Checkpoints(),
            online=collector.is_online,
            device=supplied.device,
            recipe=supplied.recipe,
        )
        self.needs_contact = collector.meets_a_stranger(info) and self.contact.is_due
        self.needs_survey = info.precision is None
        self._noise = told.noise
        self._serve_at(told.precision)
        self.inputs = self._kept(supplied.inputs)
        self.hint: str | None = None  # if the answers look like probabilities
        self._adopt_findings()

    def get_acquainted(self) -> None:
        """Make the first contact and read the precision, where those are due."""
        if self.needs_contact and self.contact.made(self.inputs):
            self.needs_contact = False
            self.start_afresh()
        if self.needs_survey:
            self._survey()

    def start_afresh(self) -> None:
        """Set all methods' rounds aside, and keep to what the first contact has just found."""
        used = self.collector.used
        if self._store:
            self._store.set_rounds_aside(_SHARED_ROUNDS)
            self._store.remember("methods", None)
        self.contact.write_off(sum(used.pop(name) for name in used.keys() - _SHARED_ROUNDS))
        self._adopt_findings()

    def prepared(self, proposed: Round, reserve: int = 0) -> Round:
        if proposed.name not in self.stored_rounds and self.contact.finds_bounds(proposed.queries):
            raise NarrowerThanThought
        return self.collector.prepare(proposed, reserve)

    def reply(self, prepared: Round) -> Reply:
        answers, precision = self.collector.answers(prepared), self.precision
        queries, notes, values = prepared.queries, prepared.notes, answers.numbers.values
        if precision.kind == "label" and not np.isin(values, (0, 1)).all():
            raise InputError(f"the answers are not 0 or 1, so {precision} is wrong")
        if self.target.arrays:
            rounding = precision.step(values) / 12**0.5
            return Reply(queries, answers.numbers, notes, rounding, answers.offsets)
        numbers, rounding = self._link.read(answers, precision, self._noise)
        return Reply(queries, numbers, notes, rounding)

    def watch_for_probabilities(self, reply: Reply) -> None:
        if self.hint is None and (hint := probability_hint(reply, self.target)) is not None:
            self.hint = "" if self._link.bends else hint
            if self.hint:
                self.progress.note(self.hint)

    def settled(self, name: str, decide: Callable[[], Any]) -> Any:
        """Decide once per run, so that a later release resumes it the same way."""
        value = self._store.fact(name) if self._store else None
        if value is None:
            value = decide()
            if self._store:
                self._store.remember(name, value)
        return value

    def versions(self) -> dict[str, int]:
        """A run that holds a method's rounds and no versions was made with the first of each."""
        begun = set(self.stored_rounds).difference(_SHARED_ROUNDS)
        return dict(self.settled("versions", dict if begun else methods.current_versions))

    @property
    def stored_rounds(self) -> list[str]:
        return self._store.round_names() if self._store else []

    @property
    def rounds(self) -> dict[str, int]:
        """The answers used so far, by round."""
        contact = self.contact.findings.queries
        return ({"first contact": contact} if contact else {}) | self.collector.used

    @property
    def limit(self) -> int | None:
        """The budget or the quota, whichever binds."""
        limit = self.settings.max_queries
        if self._quota is not None and self._quota < (limit or OPEN_ENDED_LIMIT):
            return self._quota
        return limit

    @property
    def units(self) -> Floats | None:
        return units_of(self.inputs, self.target.max_norm) if self.inputs else None

    @property
    def is_linked(self) -> bool:
        """Whether the attack gets one number that a link has made of each answer."""
        return self._link.bends and not self.target.arrays

    def _adopt_findings(self) -> None:
        self.target = self.contact.findings.applied_to(self.target)
        self.inputs = self.inputs and of_length(self.inputs, self.target.length)
        if self.target.arrays:  # the other methods are put into units from outside
            lengths = tuple(self.inputs.lengths.tolist()) if self.inputs else USUAL_LENGTHS
            self.target = replace(self.target, honest_lengths=lengths, units=self.units)

    def _serve_at(self, precision: Precision) -> None:
        """Through a link, the attack sees numbers with other errors than the endpoint's."""
        self.precision, self.target = precision, replace(self.target, precision=precision)
        if self.is_linked and precision is not UNKNOWN_PRECISION:
            linked = self._link.precision_of(precision)
            self.target = replace(self.target, precision=linked, noise=0.0, combined=True)

    def _kept(self, inputs: Queries | None) -> Queries | None:
        """Return the user's inputs, which a stored run keeps for `collect` and `recover`."""
        if stored := self._store and self._store.round(_INPUTS):
            return stored[0]
        if inputs:
            check_dimension(inputs, self.target.dim)
            if self._store:
                self._store.add_round(_INPUTS, inputs, {})
        elif self._store and self.settings.inputs:
            raise InputError("this run lacks its inputs: give its command again, with --inputs")
        return inputs

    def _survey(self) -> None:
        asked = self.prepared(survey.survey_round(self.target))
        answers = self.collector.answers(asked)
        if survey.needs_larger_tokens(asked, answers.numbers):
            larger = self.prepared(survey.survey_round(self.target, survey.LARGE_SURVEY))
            answers = Answers.concatenate([answers, self.collector.answers(larger)])
        classes = self.target.top_k == 1 or not answers.are_single
        precision = self.settled(
            "precision", lambda: str(survey.infer_precision(answers.numbers, classes=classes))
        )
        self._serve_at(Precision.parse(precision))
        self.needs_survey = False
        self.progress.note(f"The answers look like {precision}; --precision overrides this.")
