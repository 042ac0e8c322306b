"""A model behind its defences. The HTTP app is a thin shell around this."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

from attention_core.data.answers import Answers
from attention_core.data.defence_settings import DefenceSettings
from attention_core.data.endpoint_info import EndpointInfo
from attention_core.data.queries import Queries
from attention_core.data.space import NO_NORMS, SEQUENCES, parse_shape
from attention_core.errors import InputError, Refusal
from attention_core.models.files import ModelSource, as_model
from attention_core.models.random import random_stream
from attention_core.numbers.decimals import Numbers
from attention_core.numbers.precision import Precision, input_format
from victim_server import defences, limits
from victim_server.engines import Engine, engine_for
from victim_server.steps import Steps, build_in_steps
from victim_server.work import NearTieWatch, SliceTooSlow

T = TypeVar("T")

DEFAULT_PRECISION = "digits:180"


class Victim:
    """A victim answers queries about `model`. It takes the flags of `victim-server serve`.

    `seed` fixes the noise, for experiments; without it the noise is as secret as the weights.
    `input_shape` is that of one input to a model of your own.
    """

    def __init__(
        self,
        model: ModelSource,
        precision: str = DEFAULT_PRECISION,
        *,
        compute: str | None = None,
        noise: float | None = None,
        noise_mode: str = "fresh",
        max_norm: float | None = None,
        max_length: int | None = None,
        input_precision: str | None = None,
        quota: int | None = None,
        rate: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        input_shape: Sequence[int | str] | str | None = None,
        _extra_defences: Sequence[defences.Defence] = (),
    ) -> None:
        flags = DefenceSettings.among(locals()).flags(without=["precision"])
        asked = EndpointInfo.from_json(flags | {"noise_mode": noise_mode.strip().lower()})
        if asked.compute not in (None, "float32", "float64"):
            raise InputError(f"compute must be float32 or float64, not {asked.compute}")
        space = SEQUENCES if input_shape is None else SEQUENCES.shaped(parse_shape(input_shape))
        self._model = as_model(model, space)
        if asked.max_norm and not self._model.space.has_norms:
            raise InputError(NO_NORMS)
        self._engine = engine_for(self._model, Precision.parse(precision), asked)
        longest = asked.max_length or max(limits.DEFAULT_MAX_LENGTH, self._model.intake.length or 0)
        cap = defences.LengthCap(min(longest, self._model.intake.max_length or longest))
        self._defences = [cap, *_build_defences(asked, self._engine, seed), *_extra_defences]
        self._accounts = threading.Lock()

    @property
    def dim(self) -> int:
        return self._model.dim

    def describe(self) -> EndpointInfo:
        """Return what `/v1/info` says: the dimension, the precision and the defences."""
        engine = self._engine
        stated: dict[str, Any] = {"precision": str(engine.precision), "compute": engine.compute}
        for defence in self._defences:
            stated |= defence.describe()
        stated["max_batch"] = min(limits.MAX_BATCH, stated.get("max_batch", limits.MAX_BATCH))
        return EndpointInfo(dim=self._model.dim, **stated)

    def answer(self, sequences: Queries | Iterable[Any]) -> Numbers | Answers:
        """Give one rounded answer per sequence: a number, or from a layer an array.

        Raises `Refusal` where the server would send a 4xx.
        """
        queries = sequences if isinstance(sequences, Queries) else Queries.of(sequences)
        self._check(queries)
        queries = replace(queries, tokens=self._admit(queries.tokens))
        self._charge(len(queries))
        answers = self._engine.answers(queries, self._defences, None)
        return answers if answers.shape else answers.numbers

    def answer_in_steps(self, queries: Queries) -> Steps[list[Any]]:
        """Answer for the server: within the limit on work, and as text for the wire."""
        render = self._engine.precision.render
        parts = yield from self._in_steps(queries, lambda part: part.nested(render(part.numbers)))
        return list(chain.from_iterable(parts))

    def _floats_in_steps(self, queries: Queries) -> Steps[Answers]:
        """The same for the binary form."""
        return Answers.concatenate((yield from self._in_steps(queries, Answers.of)))

    def _in_steps(self, queries: Queries, write: Callable[[Answers], T]) -> Steps[list[T]]:
        self._check(queries)
        schedule, sent = self._engine.work.schedule(queries), queries.tokens
        seen = yield from build_in_steps(
            lambda rows: self._admit(sent[rows]), len(sent), schedule.tokens_per_step
        )
        queries = replace(queries, tokens=seen)
        self._charge(len(queries))
        pending, parts, spent = schedule.slices[::-1], [], 0.0
        while True:
            span, start = pending.pop(), time.thread_time()
            watch = NearTieWatch()
            try:
                parts.append(write(self._engine.answers(queries.take(span), self._defences, watch)))
            except SliceTooSlow:
                size = max(1, watch.settled // 2)
                pending += [span[i : i + size] for i in range(0, len(span), size)][::-1]
            if not pending:
                return parts
            spent += time.thread_time() - start
            if spent > limits.MAX_CPU_SECONDS:
                used = f"the request used over {limits.MAX_CPU_SECONDS:g} seconds of processor time"
                raise Refusal("out_of_time", f"{used}; send a smaller batch", status=413)
            yield

    def _check(self, queries: Queries) -> None:
        if queries.dim != self._model.dim:
            message = f"tokens have {queries.dim} entries, but the model needs {self._model.dim}"
            raise Refusal("wrong_dimension", message)
        limits.check_batch(len(queries))
        for defence in self._defences:
            defence.check(queries)

    def _admit(self, tokens: Numbers) -> Numbers:
        for defence in self._defences:
            tokens = defence.admit(tokens)
        return tokens

    def _charge(self, count: int) -> None:
        with self._accounts:
            for defence in self._defences:
                defence.check_allowance(count)
            for defence in self._defences:
                defence.charge(count)


def _build_defences(
    asked: EndpointInfo, engine: Engine, seed: int | None
) -> list[defences.Defence]:
    chosen: list[defences.Defence] = []
    if asked.max_norm:
        chosen.append(defences.NormCap(float(asked.max_norm)))
    if asked.input_precision:
        chosen.append(defences.InputRounding(str(input_format(asked.input_precision))))
    rng = random_stream("noise", seed)
    if asked.noise and asked.noise_mode == "fixed":
        key = engine.secret() if seed is None else rng.bytes(32)
        chosen.append(defences.FixedNoise(asked.noise, key, exact_inputs=not engine.compute))
    elif asked.noise:
        chosen.append(defences.FreshNoise(asked.noise, rng))
    if asked.top_k:
        chosen.append(defences.TopK(asked.top_k))
    if asked.quota is not None:
        chosen.append(defences.Quota(asked.quota))
    if asked.rate:
        chosen.append(defences.RateLimit(asked.rate))
    return chosen
