"""The one runner: it drives any attack against any endpoint or stored run."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from attacks import methods
from attacks.causes import WRONG_ASSUMPTIONS, CauseCode
from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Attack,
    AttackFailure,
    Conversation,
    NetworkRecovery,
    NoMoreQueries,
    Notebook,
    Recovery,
    Reply,
    Round,
)
from attention_core.data.answers import Answers
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.ordinary_inputs import USUAL_LENGTHS
from attention_core.data.queries import Queries
from attention_core.errors import InputError, NotFinite, Refusal
from attention_core.models.module import ModuleModel
from attention_core.numbers.decimals import Floats
from attention_core.numbers.precision import Precision
from extractor.errors import Stopped
from extractor.judge.conclusion import conclude
from extractor.judge.honest_inputs import check_dimension, of_length, units_of
from extractor.judge.verification import Status
from extractor.run import identity
from extractor.run.collector import Collector
from extractor.run.contact import Contact
from extractor.run.judging import VERIFY, VERIFY_MORE, Examiner, verification_size
from extractor.run.linking import Link, probability_hint
from extractor.run.progress import Progress
from extractor.run.results import Cost, Result
from extractor.run.settings import Settings
from extractor.run.store import Store
from extractor.run.survey import (
    LARGE_SURVEY,
    SURVEY,
    infer_precision,
    needs_larger_tokens,
    survey_round,
)
from extractor.run.target import UNKNOWN_PRECISION, build_target

_INPUTS = "inputs"  # the store keeps the user's inputs as a round that is never asked
_NEARLY_ALL = 0.97
_VERIFYING = (VERIFY, VERIFY_MORE, identity.RECHECK)


class _NarrowerThanThought(Exception):
    """The endpoint refuses entries that the attack's next round has."""


class Runner:
    """One pass over a run. `plugin` is a user's own attack, in place of a named method."""

    def __init__(
        self,
        settings: Settings,
        info: EndpointInfo,
        collector: Collector,
        store: Store | None,
        progress: Progress,
        plugin: Attack | None = None,
        inputs: Queries | None = None,
        module: ModuleModel | None = None,
    ) -> None:
        self._settings = settings
        self._collector = collector
        self._store = store
        self._progress = progress
        self._plugin = plugin
        self._quota = info.quota
        self._needs_survey = info.precision is None
        self._link = Link.parse(settings.link or "none")
        told = build_target(settings, info, progress, module)
        self._contact = Contact(told, collector, store, progress)
        self._target = self._contact.findings.applied_to(told)
        self._needs_contact = collector.meets_a_stranger(info) and self._contact.is_due
        self._serve_at(self._target.precision, self._target.noise)
        self._choice: methods.Choice = (settings.method, "as asked")
        self._first_reply: Reply | None = None
        self._changes: dict[str, AttackFailure | None] = {}  # by method: each checks once
        self._inputs = self._kept(inputs)
        self._hint: str | None = None
        self._adopt_findings()

    def _adopt_findings(self) -> None:
        self._target = self._contact.findings.applied_to(self._target)
        self._inputs = self._inputs and of_length(self._inputs, self._target.length)
        if self._settings.architecture:
            lengths = tuple(self._inputs.lengths.tolist()) if self._inputs else USUAL_LENGTHS
            self._target = replace(
                self._target,
                honest_lengths=lengths,
                units=self._units,
                notebook=self._store or Notebook(),
            )

    def _serve_at(self, precision: Precision, noise: float) -> None:
        """Through a link, the attack sees numbers with other errors than the endpoint's."""
        self._served = precision, noise
        self._target = replace(self._target, precision=precision)
        if self._is_linked and precision is not UNKNOWN_PRECISION:
            linked = self._link.precision_of(precision)
            self._target = replace(self._target, precision=linked, noise=0.0, combined=True)

    @property
    def _is_linked(self) -> bool:
        return self._link.bends and not self._settings.architecture

    def _kept(self, inputs: Queries | None) -> Queries | None:
        """The user's inputs, which a stored run keeps for `collect` and `recover`."""
        stored = self._store.round(_INPUTS) if self._store else None
        if stored:
            return stored[0]
        if inputs:
            check_dimension(inputs, self._target.dim)
            if self._store:
                self._store.add_round(_INPUTS, inputs, {})
        elif self._store and self._settings.inputs:
            raise InputError("this run lacks its inputs: give its command again, with --inputs")
        return inputs

    def plan(self) -> Cost:
        """Send nothing. The first round is stored, unless a first contact may yet change it."""
        prepare = (lambda proposed: proposed) if self._needs_contact else self._collector.prepare
        if self._needs_survey:
            self._choice = (self._settings.method, "the first answers will show the precision")
            return self._cost(prepare(survey_round(self._target)))
        self._choice = self._choices()[0]
        try:
            return self._cost(prepare(self._named(next(self._start()))))
        except AttackFailure as failure:
            raise InputError(str(failure)) from None
        except NoMoreQueries:
            raise InputError("--max-queries, or the quota, leaves no room for a query") from None

    def run(self) -> Result:
        """Ask, recover and verify."""
        result = self._try_methods(collect_only=False)
        assert result is not None
        return result

    def collect(self) -> Result | None:
        """As `run`, but return None once all answers are stored, if that needs no recovery."""
        return self._try_methods(collect_only=True)

    def stopped(self, stop: Stopped) -> Result:
        return self._result(
            "incomplete", AttackFailure("collect", stop.cause, stop.advice, stop.code)
        )

    def _try_methods(self, *, collect_only: bool) -> Result | None:
        try:
            if self._needs_contact and self._contact.made(self._inputs):
                self._needs_contact = False
                self._start_afresh()
            if self._needs_survey:
                self._survey()
            choices = self._choices()
            earlier: list[str] = []
            for choice in choices:
                self._choice = choice
                # One thread keeps float results the same on any number of cores.
                with threadpool_limits(1), np.errstate(all="ignore"):
                    result = self._attempt(collect_only and len(choices) == 1)
                if result is None:
                    return None
                result = replace(result, remarks=(*earlier, *result.remarks))
                if result.status in ("recovered", "incomplete"):
                    break
                earlier.append(f"`{result.method}` was tried first. {result.reason}")
            assert result is not None
            if self._hint and result.conclusion == "none":
                result = replace(result, remarks=(*result.remarks, self._hint))
            return self._unless_the_victim_changed(result)
        except _NarrowerThanThought:
            self._start_afresh()
            return self._try_methods(collect_only=collect_only)
        except Stopped as stop:
            return self.stopped(stop)
        except AttackFailure as failure:
            return self._result("failed", failure)

    def _start_afresh(self) -> None:
        """Within the limits that the first contact has just found."""
        kept, used = (_INPUTS, SURVEY, LARGE_SURVEY), self._collector.used
        if self._store:
            self._store.set_rounds_aside(kept)
            self._store.remember("methods", None)
        self._contact.write_off(sum(used.pop(name) for name in list(used) if name not in kept))
        self._first_reply, self._changes = None, {}
        self._adopt_findings()

    def _prepared(self, proposed: Round, reserve: int = 0) -> Round:
        is_stored = self._store and proposed.name in self._store.round_names()
        if not is_stored and self._contact.finds_bounds(proposed.queries):
            raise _NarrowerThanThought
        return self._collector.prepare(proposed, reserve)

    def _survey(self) -> None:
        asked = self._prepared(survey_round(self._target))
        answers = self._collector.answers(asked)
        if needs_larger_tokens(asked, answers.numbers):
            larger = self._prepared(survey_round(self._target, LARGE_SURVEY))
            answers = Answers.concatenate([answers, self._collector.answers(larger)])
        classes = self._target.top_k == 1 or not answers.are_single
        precision = self._settled(
            "precision", lambda: str(infer_precision(answers.numbers, classes=classes))
        )
        self._serve_at(Precision.parse(precision), self._served[1])
        self._needs_survey = False
        self._progress.note(f"The answers look like {precision}; --precision overrides this.")

    def _choices(self) -> list[methods.Choice]:
        asked, transformer = self._settings.method, self._settings.transformer
        chosen = self._settled("methods", lambda: methods.choose(asked, self._target, transformer))
        return [(method, why) for method, why in chosen]

    def _settled(self, name: str, decide: Callable[[], Any]) -> Any:
        """Decide once per run, so that a later release resumes it the same way."""
        value = self._store.fact(name) if self._store else None
        if value is None:
            value = decide()
            if self._store:
                self._store.remember(name, value)
        return value

    def _start(self) -> Conversation:
        target = replace(
            self._target,
            budget=self._budget(),
            checkpoint=lambda copy: self._progress.checkpoint(self._counts()[0], copy),
        )
        method = self._plugin or self._choice[0]
        return methods.start(
            method, target, self._settings.transformer, self._versions(), self._units
        )

    def _versions(self) -> dict[str, int]:
        """A run that holds a method's rounds and no versions was made with the first of each."""
        before = {SURVEY, LARGE_SURVEY, _INPUTS}
        begun = self._store is not None and set(self._store.round_names()) - before
        return dict(self._settled("versions", dict if begun else methods.current_versions))

    def _budget(self) -> int | None:
        """What this method may spend. Offline too, it must see the limit that it saw online."""
        limit = self._limit
        if limit is None:
            return None
        limit = int(min(limit, self._collector.sent + self._collector.room))
        return max(0, limit - sum(self._counts()) - self._verification_size)

    def _attempt(self, stop_after_final: bool) -> Result | None:
        conversation, shortage = self._start(), None
        try:
            proposed = next(conversation)
            self._progress.note(str(self._cost(proposed)))
            while True:
                try:
                    prepared = self._prepared(
                        self._named(proposed), reserve=self._verification_size
                    )
                except NoMoreQueries as refusal:
                    shortage = self._collector.shortage()
                    proposed = conversation.throw(refusal)
                    continue
                reply = self._reply(prepared)
                self._first_reply = self._first_reply or reply
                self._watch_for_probabilities(reply)
                if prepared.final and stop_after_final:
                    self._examiner.fresh_reply(
                        None, np.ones(self._target.dim) if self._units is None else self._units
                    )
                    return None
                proposed = conversation.send(reply)
        except StopIteration as finished:
            result = self._judged(finished.value, out_of_queries=shortage is not None)
        except AttackFailure as failure:
            result = self._result("failed", failure)
        except NotFinite as error:
            if not self._plugin:
                raise
            cause = f"your attack computed something that is not a number ({error})"
            advice = "looking for a logarithm or a division that these answers do not allow"
            result = self._result("failed", AttackFailure("attack", cause, advice))
        except NoMoreQueries:
            raise self._collector.shortage() from None
        if (
            shortage
            and result.status != "recovered"
            and result.cause_code != CauseCode.VICTIM_CHANGED
        ):
            cause = f"{shortage.cause}; so far, {result.cause}"
            advice = shortage.advice
            if result.cause_code in WRONG_ASSUMPTIONS:  # more queries are then the lesser hope
                advice = f"{result.advice}; or {advice}"
            return replace(
                result,
                status="incomplete",
                cause=cause,
                cause_code=str(shortage.code),
                advice=advice,
            )
        return result

    def _watch_for_probabilities(self, reply: Reply) -> None:
        if self._hint is None and (hint := probability_hint(reply, self._target)) is not None:
            self._hint = "" if self._link.bends else hint
            if self._hint:
                self._progress.note(self._hint)

    def _named(self, proposed: Round) -> Round:
        if not isinstance(proposed, Round) or proposed.queries.dim != self._target.dim:
            raise InputError(f"an attack must yield Rounds of {self._target.dim}-entry tokens")
        name = f"{self._choice[0]}/{proposed.name}"
        if name in self._collector.used or proposed.name in _VERIFYING:
            raise InputError(f"the round name {proposed.name!r} is already taken")
        return replace(proposed, name=name)

    def _reply(self, prepared: Round) -> Reply:
        answers, (precision, noise) = self._collector.answers(prepared), self._served
        values = answers.numbers.values
        if precision.kind == "label" and not np.isin(values, (0, 1)).all():
            raise InputError(f"the answers are not 0 or 1, so {precision} is wrong")
        if self._settings.architecture:
            rounding = precision.step(values) / 12**0.5
            return Reply(
                prepared.queries, answers.numbers, prepared.notes, rounding, answers.offsets
            )
        numbers, rounding = self._link.read(answers, precision, noise)
        return Reply(prepared.queries, numbers, prepared.notes, rounding)

    def _ask_to_verify(self, asked: Round) -> Reply:
        name, queries = f"{self._choice[0]}/{asked.name}", self._contact.within_taken(asked.queries)
        named = replace(asked, name=name, queries=queries)
        return self._reply(self._collector.prepare(named))

    def _judged(self, recovery: Recovery | NetworkRecovery, *, out_of_queries: bool) -> Result:
        if not isinstance(recovery, Recovery | NetworkRecovery):
            raise InputError("an attack must return a Recovery")
        # An attack that plans within its budget, or its own limit, ends without being refused.
        limit, spent = self._limit or OPEN_ENDED_LIMIT, self._counts()[0] + self._verification_size
        out_of_queries |= spent >= _NEARLY_ALL * limit
        examiner = self._examiner
        if recovery.doubt and recovery.doubt.code in WRONG_ASSUMPTIONS:
            if change := self._victim_change():
                return self._result("failed", change)
            # That check is paid for by verification, which has little left to show.
            examiner = replace(
                examiner, size=(examiner.size[0] - 2 * identity.CHECKS, examiner.size[1])
            )
        try:
            found = examiner.examine(recovery)
        except Refusal:
            cause = "the copy's outputs overflow"
            failure = AttackFailure("verify", cause, "another --seed", CauseCode.OVERFLOW)
            return self._result("failed", recovery.doubt or failure)
        fair_trial = found.did_its_best and out_of_queries and methods.adapts(self._choice[0])
        fair_trial &= not self._is_linked  # it has read only a part of each answer
        fair_trial &= not self._contact.findings.bounded  # the true bounds may be wider
        status = found.verdict.status
        conclusion = conclude(status == "recovered", found.fidelity, found.bar, fair_trial)
        if status == "failed" and conclusion == "function":  # a working copy is worth keeping
            status = "approximate"
        found.diagnostics["fidelity"]["fair_trial"] = fair_trial
        return replace(
            self._result(status, found.verdict.failure),
            conclusion=conclusion,
            fidelity_error=found.fidelity.error,
            heads=found.model.heads,
            model=None if status == "failed" else found.model,
            _rejected=found.model,
            error_estimate=found.error,
            relative_error_estimate=None if found.error is None else found.verdict.relative_error,
            verification_error=found.miss,
            remarks=(*self._contact.findings.remarks, *recovery.remarks, *found.remarks),
            diagnostics={**recovery.diagnostics, **found.diagnostics},
        )

    def _unless_the_victim_changed(self, result: Result) -> Result:
        if result.cause_code not in WRONG_ASSUMPTIONS:
            return result
        if change := self._victim_change():
            return self._result("failed", change)
        counts = self._result(result.status, None)
        return replace(
            result,
            rounds=counts.rounds,
            verification_queries=counts.verification_queries,
            queries_sent=counts.queries_sent,
        )

    def _victim_change(self) -> AttackFailure | None:
        """Answers from two models look like those of a model that the attack does not know."""
        method = self._choice[0]
        if self._first_reply and method not in self._changes:
            self._changes[method] = None
            with suppress(NoMoreQueries, Stopped):
                again = self._ask_to_verify(identity.recheck_round(self._first_reply))
                self._changes[method] = identity.change_within_run(again, self._target.noise)
        return self._changes.get(method)

    def _counts(self) -> tuple[int, int]:
        """The answers used so far: by the attack, and to verify."""
        used = self._rounds
        verifying = sum(n for name, n in used.items() if name.partition("/")[2] in _VERIFYING)
        return sum(used.values()) - verifying, verifying

    def _result(self, status: Status, failure: AttackFailure | None) -> Result:
        queries, verification = self._counts()
        unread = self._needs_survey
        return Result(
            status=status,
            method=self._choice[0],
            queries=queries,
            verification_queries=verification,
            queries_sent=self._collector.sent,
            stage=failure.stage if failure else None,
            cause=failure.cause if failure else None,
            cause_code=str(failure.code) if failure else None,
            advice=failure.advice if failure else None,
            why_method=self._choice[1],
            dim=self._target.dim,
            precision=None if unread else str(self._served[0]),
            rounds=self._rounds,
            remarks=self._contact.findings.remarks,
        )

    def _cost(self, first: Round) -> Cost:
        return Cost(
            *self._choice,
            queries=len(first.queries),
            fixed=first.final,
            verification_queries=self._verification_size,
            longest=int(first.queries.lengths.max()),
            unknowns=self._target.unknowns,
        )

    @property
    def _rounds(self) -> dict[str, int]:
        contact = self._contact.findings.queries
        return ({"first contact": contact} if contact else {}) | self._collector.used

    @property
    def _verification_size(self) -> int:
        return sum(self._examiner.size)

    @property
    def _limit(self) -> int | None:
        """The budget or the quota, whichever binds."""
        limit = self._settings.max_queries
        if self._quota is not None and self._quota < (limit or OPEN_ENDED_LIMIT):
            return self._quota
        return limit

    @property
    def _units(self) -> Floats | None:
        return units_of(self._inputs, self._target.max_norm) if self._inputs else None

    @property
    def _examiner(self) -> Examiner:
        size = verification_size(
            self._target, self._settings.transformer, self._limit, bool(self._settings.architecture)
        )
        return Examiner(
            self._target, self._ask_to_verify, size, self._inputs, self._settings.fidelity
        )
