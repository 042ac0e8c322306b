"""Where answers come from: the interface that the runner drives, and the in-process kinds."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, Refusal, excerpt
from attention_core.numbers import Integers, Numbers
from attention_core.queries import Queries


class Stopped(Exception):
    """The run cannot go on for now. It ends `incomplete`, and can be resumed."""

    def __init__(self, cause: str, advice: str = "the same command again, which resumes") -> None:
        super().__init__(cause, advice)
        self.cause = cause
        self.advice = advice
        self.queries_sent = 0  # over the whole run, filled in by whoever has it open

    def __str__(self) -> str:
        return self.cause


class Ledger(Protocol):
    """The runner's side of one `Endpoint.ask`. Calls must not overlap."""

    def spend(self, count: int) -> None:
        """Call before each request, retries too. Raises `Stopped` if the budget forbids it."""

    def keep(self, positions: Integers, answers: Numbers) -> None:
        """Call with each checked reply, as soon as it arrives."""


class Endpoint(ABC):
    """A source of answers. Its faults raise `Stopped`; the user's mistakes, `InputError`."""

    why_undescribed: str | None = None  # what came back instead, if `describe` learnt nothing

    @abstractmethod
    def describe(self) -> EndpointInfo:
        """What it says of itself, which may be nothing."""

    @abstractmethod
    def ask(self, queries: Queries, ledger: Ledger) -> None:
        """Get every query answered, in any order."""

    def record(self) -> dict[str, Any] | None:
        """What `run.json` needs to reach it again, if that is possible. Never a secret."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release connections. A closed endpoint may be used again."""


class VictimEndpoint(Endpoint):
    """An in-process victim, reached only through `describe` and `answer`, as over HTTP."""

    def __init__(self, victim: Any) -> None:
        self._describe: Callable[[], EndpointInfo] = victim.describe
        self._answer: Callable[[Queries], Numbers] = victim.answer

    def describe(self) -> EndpointInfo:
        return self._describe()

    def ask(self, queries: Queries, ledger: Ledger) -> None:
        for span in queries.spans(1_000_000, self._describe().max_batch):
            ledger.spend(len(span))
            ledger.keep(np.array(span), self._patiently(queries.take(span)))

    def _patiently(self, batch: Queries) -> Numbers:
        for _ in range(100):
            try:
                return self._answer(batch)
            except Refusal as refusal:
                if refusal.code == "wrong_dimension":
                    raise InputError(str(refusal)) from None
                if refusal.retry_after is None:
                    raise Stopped(f"the victim refused: {refusal}") from None
                time.sleep(refusal.retry_after)
        raise Stopped("the victim's rate limit never let a request through")


class CallableEndpoint(Endpoint):
    """A function from a (length, dim) float64 array to one number.

    With `batched`, it takes (count, length, dim) and returns `count` numbers.
    """

    def __init__(self, function: Callable[[Any], Any], *, batched: bool = False) -> None:
        self._function = function
        self._batched = batched

    def describe(self) -> EndpointInfo:
        return EndpointInfo()

    def ask(self, queries: Queries, ledger: Ledger) -> None:
        lengths = queries.lengths
        for length in np.unique(lengths):
            positions = np.flatnonzero(lengths == length)
            for start in range(0, len(positions), 256):
                batch = positions[start : start + 256]
                ledger.spend(len(batch))
                ledger.keep(batch, self._call(np.stack(queries.take(batch).arrays())))

    def _call(self, batch: Any) -> Numbers:
        try:
            replies = [self._function(x) for x in ([batch] if self._batched else batch)]
        except Exception as error:
            raise Stopped(f"the function raised {type(error).__name__}: {error}") from error
        plain = [reply.tolist() if hasattr(reply, "tolist") else reply for reply in replies]
        try:
            answers = Numbers.of(plain).reshape(-1)
        except InputError as error:
            raise Stopped(f"the function returned something unusable: {error}") from None
        if len(answers) != len(batch):
            raise InputError(
                f"the function must return one number per sequence, not {excerpt(plain[0], 60)}"
            )
        return answers
