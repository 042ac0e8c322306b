"""The one runner: it drives any attack against any endpoint or stored run."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from attacks import methods
from attacks.causes import CauseCode
from attacks.conversation import (
    OPEN_ENDED_LIMIT,
    Attack,
    AttackFailure,
    Conversation,
    NoMoreQueries,
    Recovery,
    Reply,
    Round,
    Target,
)
from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, Refusal
from attention_core.numbers import Numbers
from attention_core.precision import Precision
from extractor.errors import Stopped
from extractor.judge.verification import fresh_queries, judge, verification_size
from extractor.run.collector import Collector
from extractor.run.progress import Progress
from extractor.run.results import Cost, Result, Status
from extractor.run.settings import Settings
from extractor.run.store import Store
from extractor.run.survey import infer_precision, survey_round

_MAX_UNKNOWNS = 20_000_000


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
    ) -> None:
        self._settings = settings
        self._collector = collector
        self._store = store
        self._progress = progress
        self._plugin = plugin
        self._quota = info.quota
        self._needs_survey = info.precision is None
        self._target = _target(settings, info, progress)
        self._choice: methods.Choice = (settings.method, "as asked")

    def plan(self) -> Cost:
        """Store the first round, and send nothing."""
        if self._needs_survey:
            self._choice = (self._settings.method, "the first answers will show the precision")
            return self._cost(self._collector.prepare(survey_round(self._target)))
        self._choice = self._choices()[0]
        try:
            return self._cost(self._collector.prepare(self._named(next(self._start()))))
        except AttackFailure as failure:
            raise InputError(str(failure)) from None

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
            return result
        except Stopped as stop:
            return self.stopped(stop)
        except AttackFailure as failure:
            return self._result("failed", failure)

    def _survey(self) -> None:
        answers = self._collector.answers(self._collector.prepare(survey_round(self._target)))
        precision = self._settled("precision", lambda: str(infer_precision(answers)))
        self._target = replace(self._target, precision=Precision.parse(precision))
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
        target = replace(self._target, budget=self._budget())
        method = self._plugin or self._choice[0]
        return methods.start(method, target, self._settings.transformer, self._versions())

    def _versions(self) -> dict[str, int]:
        """A run that holds a method's rounds and no versions was made with the first of each."""
        begun = self._store is not None and set(self._store.round_names()) - {"survey"}
        return dict(self._settled("versions", dict if begun else methods.current_versions))

    def _budget(self) -> int | None:
        """What this method may spend. Offline too, it must see the limit that it saw online."""
        limit = self._settings.max_queries
        if self._quota is not None and self._quota < (limit or OPEN_ENDED_LIMIT):
            limit = self._quota
        if limit is None:
            return None
        limit = int(min(limit, self._collector.sent + self._collector.room))
        return max(0, limit - sum(self._collector.used.values()) - self._verification_size)

    def _attempt(self, stop_after_final: bool) -> Result | None:
        conversation, shortage = self._start(), None
        try:
            proposed = next(conversation)
            self._progress.note(str(self._cost(proposed)))
            while True:
                try:
                    prepared = self._collector.prepare(
                        self._named(proposed), reserve=self._verification_size
                    )
                except NoMoreQueries as refusal:
                    shortage = self._collector.shortage()
                    proposed = conversation.throw(refusal)
                    continue
                reply = self._reply(prepared)
                if prepared.final and stop_after_final:
                    self._fresh_reply(None)
                    return None
                proposed = conversation.send(reply)
        except StopIteration as finished:
            result = self._judged(finished.value)
        except AttackFailure as failure:
            result = self._result("failed", failure)
        except NoMoreQueries:
            raise self._collector.shortage() from None
        if shortage and result.status != "recovered":
            cause = f"{shortage.cause}; so far, {result.cause}"
            return replace(
                result,
                status="incomplete",
                cause=cause,
                cause_code=str(shortage.code),
                advice=shortage.advice,
            )
        return result

    def _named(self, proposed: Round) -> Round:
        if not isinstance(proposed, Round) or proposed.queries.dim != self._target.dim:
            raise InputError(f"an attack must yield Rounds of {self._target.dim}-entry tokens")
        name = f"{self._choice[0]}/{proposed.name}"
        if name in self._collector.used or proposed.name == "verify":
            raise InputError(f"the round name {proposed.name!r} is already taken")
        return replace(proposed, name=name)

    def _reply(self, prepared: Round) -> Reply:
        answers: Numbers = self._collector.answers(prepared)
        if self._target.precision.kind == "label" and not np.isin(answers.values, (0, 1)).all():
            raise InputError(f"the answers are not 0 or 1, so {self._target.precision} is wrong")
        rounding = self._target.precision.step(answers.values) / 12**0.5
        return Reply(prepared.queries, answers, prepared.notes, rounding)

    def _fresh_reply(self, scale: tuple[float, float] | None) -> Reply:
        name = f"{self._choice[0]}/verify"
        queries = fresh_queries(self._target, self._verification_size, scale, name)
        return self._reply(self._collector.prepare(Round(name, queries)))

    def _judged(self, recovery: Recovery) -> Result:
        if not isinstance(recovery, Recovery):
            raise InputError("an attack must return a Recovery")
        recovery = replace(recovery, model=recovery.model.canonical())
        fresh = self._fresh_reply(recovery.scale)
        try:
            verdict = judge(recovery, self._target, fresh.queries, fresh.answers)
        except Refusal:
            failure = AttackFailure(
                "verify", "the copy's outputs overflow", "another --seed", CauseCode.OVERFLOW
            )
            return self._result("failed", recovery.doubt or failure)
        return replace(
            self._result(verdict.status, verdict.failure),
            heads=recovery.model.heads,
            model=None if verdict.status == "failed" else recovery.model,
            _rejected=recovery.model,
            error_estimate=verdict.error,
            relative_error_estimate=verdict.relative_error,
            verification_error=verdict.miss,
            remarks=recovery.remarks,
            diagnostics={**recovery.diagnostics, "verification": verdict.diagnostics},
        )

    def _result(self, status: Status, failure: AttackFailure | None) -> Result:
        used = dict(self._collector.used)
        verification = sum(count for name, count in used.items() if name.endswith("/verify"))
        unread = self._needs_survey and self._target.precision is _UNKNOWN
        return Result(
            status=status,
            method=self._choice[0],
            queries=sum(used.values()) - verification,
            verification_queries=verification,
            queries_sent=self._collector.sent,
            stage=failure.stage if failure else None,
            cause=failure.cause if failure else None,
            cause_code=str(failure.code) if failure else None,
            advice=failure.advice if failure else None,
            why_method=self._choice[1],
            dim=self._target.dim,
            precision=None if unread else str(self._target.precision),
            rounds=used,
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
    def _verification_size(self) -> int:
        return verification_size(self._target, self._settings.transformer)


_UNKNOWN = Precision.parse("float64")  # stands in until the survey's answers are read


def _target(settings: Settings, info: EndpointInfo, progress: Progress) -> Target:
    if info.dim is None:
        raise InputError("the endpoint does not state its token dimension: give it with --dim")
    if settings.rank and settings.rank > info.dim:
        raise InputError(f"--rank {settings.rank} is above the dimension, {info.dim}")
    target = Target(
        dim=info.dim,
        heads=settings.heads or settings.max_heads or 1,
        precision=Precision.parse(info.precision or _UNKNOWN),
        heads_known=settings.heads is not None,
        rank=settings.rank,
        bias=settings.bias,
        max_length=info.max_length,
        max_norm=info.max_norm,
        input_precision=Precision.parse(info.input_precision) if info.input_precision else None,
        compute=Precision.parse(info.compute) if info.compute else None,
        noise=info.noise or 0.0,
        tolerance=settings.tolerance,
        direct=settings.direct,
        probe_scale=settings.probe_scale,
        weight_bound=settings.weight_bound,
        seed=settings.seed,
        progress=progress.update,
    )
    if target.heads * target.dim**2 > _MAX_UNKNOWNS:
        raise InputError(f"a model with more than {_MAX_UNKNOWNS:,} weights is out of reach")
    return target
