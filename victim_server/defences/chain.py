"""The defences of one service, in the order in which a request meets them.

check, admit    refuse or round the inputs
charge          quotas and the rate; the detector
(the model)
changed         the user's own functions; the watermark
noise, reveal   noise; top-k; rounding
(the log)
"""

import hashlib
import logging
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.errors import InputError, Refusal
from attention_core.models.rounded import rounded_outputs
from attention_core.numbers.decimals import Floats, Integers, Numbers
from attention_core.numbers.precision import Precision, input_format
from attention_core.numbers.streams import random_stream
from victim_server.defences import rules
from victim_server.defences.detector import FLAGS_AT, Detector, Seen
from victim_server.defences.evidence import Benign, Evidence
from victim_server.defences.log import Log, Receipt
from victim_server.defences.policy import Policy
from victim_server.defences.state import Account, State, logger

ANYONE = "anonymous"
_LONGEST_NAME = 200
_BLIND = (
    "The detector cannot tell these inputs from synthetic ones that are made of them, so it will "
    "flag only crude probes. More inputs may help; columns that are independent do not."
)
_FLAGGED = "Alarm: the detector flagged client %r for synthetic queries, at its query %d."


class Chain:
    """Without a `state`, there is no watermark, detector or quota per client."""

    def __init__(
        self,
        policy: Policy,
        defences: Sequence[rules.Defence],
        state: State | None,
        benign: Benign | None,
        *,
        quiet: bool = False,
    ) -> None:
        self._level = logging.DEBUG if quiet else logging.WARNING
        self.policy, self.state, self._lock = policy, state, threading.Lock()
        self.detector = self._log = self.evidence = None
        self.rules = list(defences)
        if policy.has_alarm:
            if benign is None:
                raise InputError("the detector (alarm) needs inputs like those of benign users")
            self.detector = Detector(benign.inputs, benign.space)
            if not self.detector.is_useful:
                logger.log(self._level, _BLIND)
        if state and policy.mark:
            if benign:  # it goes on top of the user's own functions, which would distort it
                outputs = benign.outputs
                benign = replace(benign, outputs=lambda x: self._unmarked(x, outputs(x)))
            self._log, self.evidence = Log(state), Evidence.made(state, benign, policy.mark)
        elif state and state.fact("mark"):
            logger.warning("%s has served a watermark before, but now none is set.", state.folder)
        self._quota = next((x for x in self.rules if isinstance(x, rules.Quota)), None)
        self._rate = next((x for x in self.rules if isinstance(x, rules.RateLimit)), None)

    @property
    def changes_answers(self) -> bool:
        changes = (type(x).change is not rules.Defence.change for x in self.rules)
        return bool(self.evidence) or any(changes)

    def describe(self) -> dict[str, Any]:
        if self.state and self._quota:
            ((self._quota.used,),) = self.state.select("SELECT used FROM totals")
        return {name: x for defence in self.rules for name, x in defence.describe().items()}

    def check(self, queries: Queries) -> None:
        for defence in self.rules:
            defence.check(queries)

    def admit(self, tokens: Numbers) -> Numbers:
        for defence in self.rules:
            tokens = defence.admit(tokens)
        return tokens

    def charge(
        self, queries: Queries, client: object = None, odd: NDArray[np.bool_] | None = None
    ) -> Receipt:
        """A request that is refused costs its sender nothing. For `odd`, see `Batch`."""
        name, count = name_of(client), len(queries)
        if self.state is None:
            with self._lock:
                self._check_allowance(count)
                self._spend(count)
            return Receipt(name, 0, np.zeros(count, bool))
        new = self.detector.seen(queries, odd) if self.detector else None
        with self.state.account(name) as account:
            if self.policy.client_quota is not None:
                rules.Quota(self.policy.client_quota, account.used).check_allowance(count)
            if self._quota:
                self._quota.used = account.used_by_all
            if self._rate:
                self._rate.full_at = account.full_at
            self._check_allowance(count)
            receipt = Receipt(name, account.used, self._watch(account, new, name, count))
            if not (is_barred := account.alarmed_at and self.policy.alarm == "refuse"):
                self._spend(count)
                account.used += count
                account.used_by_all += count
                account.full_at = self._rate.full_at if self._rate else 0.0
        if is_barred:  # only now, so that the flag is saved
            raise Refusal("client_refused", "this client's requests are not answered", status=403)
        return receipt

    def refund(self, receipt: Receipt) -> None:
        assert self.state is not None
        with self.state.account(receipt.client) as account:
            account.used -= len(receipt.strange)
            account.used_by_all -= len(receipt.strange)

    def changed(self, queries: Queries, answers: Answers, receipt: Receipt) -> Answers:
        """For exact answers, which add the change themselves and are never refused after it."""
        unmarked = self._unmarked(queries, answers)
        self._record(queries, unmarked, receipt)
        return self._marked(queries, unmarked)

    def noise(self, queries: Queries, sizes: Integers | None) -> Floats | None:
        draws = [x for defence in self.rules if (x := defence.draw(queries, sizes)) is not None]
        return np.sum(draws, axis=0) if draws else None

    def served(
        self, queries: Queries, answers: Answers, receipt: Receipt, precision: Precision
    ) -> Answers:
        """Take answers in floats through all that comes after the model."""
        unmarked = self._unmarked(queries, answers)
        marked = self._marked(queries, unmarked).rows()
        noise = self.noise(queries, answers.sizes)
        rows = marked if noise is None else marked + noise.reshape(marked.shape)
        if np.isfinite(rows).all():  # or else top-k would hide the overflow
            for defence in self.rules:
                rows = defence.reveal(rows, marked)
        served = rounded_outputs(unmarked.with_values(rows), precision)
        self._record(queries, unmarked, receipt)  # only now, since the rounding may refuse
        return served

    def _marked(self, queries: Queries, answers: Answers) -> Answers:
        return self.evidence.watermark.change(queries, answers) if self.evidence else answers

    def _record(self, queries: Queries, answers: Answers, receipt: Receipt) -> None:
        if self._log:
            self._log.add(queries, answers, receipt)

    def _unmarked(self, queries: Queries, answers: Answers) -> Answers:
        for defence in self.rules:
            answers = defence.change(queries, answers)
        return answers

    def _check_allowance(self, count: int) -> None:
        for defence in self.rules:
            defence.check_allowance(count)

    def _spend(self, count: int) -> None:
        for defence in self.rules:
            defence.charge(count)

    def _watch(
        self, account: Account, new: Seen | None, name: str, count: int
    ) -> NDArray[np.bool_]:
        if self.detector is None or new is None:
            return np.zeros(count, bool)
        seen, flagged_at = self.detector.follow(Seen.from_bytes(account.seen), new)
        account.seen = seen.to_bytes()
        if flagged_at and not account.alarmed_at:
            account.alarmed_at = account.used + flagged_at
            logger.log(self._level, _FLAGGED, name, account.alarmed_at)
        return np.asarray(seen.suspicion[-count:] > FLAGS_AT / 2)


def name_of(client: object) -> str:
    text = ANYONE if client is None else str(client).encode(errors="backslashreplace").decode()
    if len(text) <= _LONGEST_NAME:
        return text
    return f"{text[:100]}... {hashlib.sha256(text.encode()).hexdigest()}"


def rules_for(
    policy: Policy, own: Any, secret: Callable[[], bytes], seed: int | None, *, exact: bool
) -> list[rules.Defence]:
    """`secret` gives the key of fixed noise. With `exact`, the model sees more than doubles."""
    chosen: list[rules.Defence] = []
    if policy.max_norm:
        chosen.append(rules.NormCap(float(policy.max_norm)))
    if policy.input_precision:
        chosen.append(rules.InputRounding(str(input_format(policy.input_precision))))
    rng = random_stream("noise", seed)
    if policy.noise and policy.noise_mode == "fixed":
        key = secret() if seed is None else rng.bytes(32)
        chosen.append(rules.FixedNoise(policy.noise, key, exact_inputs=exact))
    elif policy.noise:
        chosen.append(rules.FreshNoise(policy.noise, None if seed is None else rng))
    if policy.top_k:
        chosen.append(rules.TopK(policy.top_k))
    if policy.quota is not None:
        chosen.append(rules.Quota(policy.quota))
    if policy.rate:
        chosen.append(rules.RateLimit(policy.rate))
    functions = rules.own_functions(own)
    return chosen + [x if isinstance(x, rules.Defence) else rules.OwnFunction(x) for x in functions]
