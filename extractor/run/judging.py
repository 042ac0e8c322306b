"""The end of a run: asking the fresh queries, and having the copy judged on them.

All of it happens in the attack's own units (`attacks.units`), where its error estimates hold.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any

import numpy as np

from attacks.conversation import OPEN_ENDED_LIMIT, NoMoreQueries, Recovery, Reply, Round, Target
from attacks.units import converted, sendable, target_in_units
from attention_core.models.protocol import Model
from attention_core.models.rescaling import rescaled
from attention_core.numbers import Floats, Numbers
from attention_core.queries import Queries
from extractor.judge import conclusion
from extractor.judge.fidelity import Fidelity, Pool, estimate_fidelity
from extractor.judge.honest_inputs import standard_inputs, within_caps
from extractor.judge.verification import Verdict, stress_queries, verify

VERIFY, VERIFY_MORE = "verify", "verify/more"

_USUAL_HALF = 32
_LARGE_HALF = 128  # a label tells little, and a neuron may rarely fire
_NOISY_SHARE, _MOST_NOISY = 16, 192  # under noise, one query in so many of the budget is added
_MORE = 768  # honest inputs, if the first cannot tell whether the copy is good enough
_STANDARD_EVERY = 5  # in a round without notes, every fifth query is of standard normal tokens


@dataclass(frozen=True)
class Judgement:
    model: Model  # in the endpoint's units
    verdict: Verdict
    fidelity: Fidelity
    bar: float
    did_its_best: bool
    error: Decimal  # the estimate, in the endpoint's units
    miss: Decimal  # the largest, on the honest inputs
    diagnostics: dict[str, Any]


def verification_size(target: Target, transformer: bool, limit: int | None) -> tuple[int, int]:
    """How many queries strain the copy, and how many are honest inputs."""
    if transformer or target.precision.kind == "label":
        return _LARGE_HALF, _LARGE_HALF
    noisy = min(_MOST_NOISY, (limit or OPEN_ENDED_LIMIT) // _NOISY_SHARE) if target.noise else 0
    return _USUAL_HALF, _USUAL_HALF + noisy


@dataclass(frozen=True)
class Examiner:
    """`ask` gets the answers to a round, from the store or the endpoint."""

    target: Target
    ask: Callable[[Round], Reply]
    size: tuple[int, int]
    inputs: Queries | None  # the user's own
    asked_bar: float | None

    def fresh_reply(self, scale: tuple[float, float] | None, units: Floats) -> Reply:
        """Queries that strain the copy, and then honest inputs."""
        honest = self._honest(0, self.size[1])
        count = sum(self.size) - len(honest)
        inner = stress_queries(target_in_units(self.target, units), count, scale)
        queries = Queries.concatenate([sendable(inner, units, self.target), honest])
        return self.ask(Round(VERIFY, queries, {"honest": len(honest)}))

    def examine(self, recovery: Recovery) -> Judgement:
        units = np.ones(self.target.dim) if recovery.units is None else recovery.units
        recovery, inner = _canonical(recovery), target_in_units(self.target, units)

        def inward(reply: Reply) -> Reply:
            return replace(reply, queries=converted(reply.queries, 1 / units, self.target))

        fresh = inward(self.fresh_reply(recovery.scale, units))
        verdict, positions = verify(recovery, inner, fresh), np.arange(len(fresh.queries))
        count = fresh.notes.get("honest")
        positions = positions[-count:] if count else positions[::_STANDARD_EVERY]
        sent = self._pool
        sent, seen = (converted(q, 1 / units, self.target) for q in (sent, self._as_seen(sent)))
        pool = Pool(sent, seen, own=self.inputs is not None)
        honest = fresh.take(positions)
        fidelity = estimate_fidelity(recovery, inner, honest, pool)
        bar = conclusion.fidelity_bar(fidelity.service_error, self.asked_bar)
        if verdict.status != "recovered" and conclusion.is_undecided(fidelity, bar):
            with suppress(NoMoreQueries):
                more = self._honest(len(positions), _MORE)
                honest += inward(self.ask(Round(VERIFY_MORE, more, optional=True)))
                fidelity = estimate_fidelity(recovery, inner, honest, pool)
        verdict = conclusion.unless_unfaithful(verdict, fidelity, bar)
        verdict = conclusion.unless_open_at_scale(verdict, recovery, units)
        finest = Decimal(float(units.min()))
        figures = {
            "bar": bar,
            "undecided": conclusion.is_undecided(fidelity, bar),
            "own_inputs": self.inputs is not None,
            "units": units.tolist(),
        }
        return Judgement(
            rescaled(recovery.model, 1 / units),
            verdict,
            fidelity,
            bar,
            conclusion.did_its_best(recovery, fidelity),
            verdict.error / min(finest, finest**2),
            max(verdict.misses[n] for n in positions),
            {"verification": verdict.diagnostics, "fidelity": vars(fidelity) | figures},
        )

    @cached_property
    def _pool(self) -> Queries:
        target = self.target
        inputs = self.inputs or standard_inputs(target.dim, target.random("honest inputs"))
        return within_caps(inputs, target.max_norm, target.max_length)

    def _honest(self, start: int, count: int) -> Queries:
        pool = self._pool
        if start >= len(pool):
            raise NoMoreQueries
        return self._as_seen(pool.take(np.arange(start, min(len(pool), start + count))))

    def _as_seen(self, inputs: Queries) -> Queries:
        return replace(inputs, tokens=Numbers(self.target.admissible(inputs.tokens.values)))


def _canonical(recovery: Recovery) -> Recovery:
    """Draws of the error fit the model only if no head was merged."""
    model = recovery.model.canonical()
    draws = recovery.error_draws if model.heads == recovery.model.heads else ()
    return replace(recovery, model=model, error_draws=draws)
