"""A model behind its defences. The HTTP app is a thin shell around this."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from attention_core.endpoint_info import EndpointInfo
from attention_core.errors import InputError, Refusal
from attention_core.evaluation import Evaluator
from attention_core.models import Model
from attention_core.numbers import Numbers
from attention_core.precision import Precision
from attention_core.queries import Queries
from attention_core.random_models import random_stream
from victim_server import defences
from victim_server.limits import DEFAULT_MAX_LENGTH, MAX_BATCH

DEFAULT_PRECISION = "digits:180"


class Victim:
    """Answers queries about `model`. The arguments are the flags of `victim-server serve`.

    `seed` fixes the noise, for experiments; without it the noise cannot be predicted.
    """

    def __init__(
        self,
        model: Model,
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
        seed: int | None = None,
        _extra_defences: Sequence[defences.Defence] = (),
    ) -> None:
        asked = EndpointInfo.from_json(
            {
                "compute": compute,
                "noise": noise,
                "noise_mode": noise_mode.strip().lower(),
                "max_norm": max_norm,
                "max_length": max_length,
                "input_precision": input_precision,
                "quota": quota,
                "rate": rate,
            }
        )
        if asked.compute not in (None, "float32", "float64"):
            raise InputError(f"compute must be float32 or float64, not {asked.compute}")
        self._model = model
        self._precision = Precision.parse(precision)
        self._compute = asked.compute
        self._evaluator = Evaluator(model, asked.compute)
        self._defences = [*_build_defences(asked, seed), *_extra_defences]
        self._accounts = threading.Lock()

    @property
    def dim(self) -> int:
        return self._model.dim

    def describe(self) -> EndpointInfo:
        """What `/v1/info` says."""
        stated: dict[str, Any] = {"precision": str(self._precision), "compute": self._compute}
        for defence in self._defences:
            stated |= defence.describe()
        stated["max_batch"] = min(MAX_BATCH, stated.get("max_batch", MAX_BATCH))
        return EndpointInfo(dim=self._model.dim, **stated)

    def answer(self, sequences: Queries | Iterable[Any]) -> Numbers:
        """One rounded answer per sequence. Raises `Refusal` where the server would send a 4xx."""
        queries = sequences if isinstance(sequences, Queries) else Queries.of(sequences)
        return self._evaluate(self._accept(queries))

    def answer_in_slices(self, queries: Queries) -> Iterator[list[str]]:
        """The answers as they go on the wire, a short stretch of work at a time."""
        queries = self._accept(queries)
        for span in queries.spans(10_000):
            yield self._precision.render(self._evaluate(queries.take(span)))

    def _accept(self, queries: Queries) -> Queries:
        """Check and charge a whole request, and return it as the model will see it."""
        if queries.dim != self._model.dim:
            message = f"tokens have {queries.dim} entries, but the model needs {self._model.dim}"
            raise Refusal("wrong_dimension", message)
        if len(queries) > MAX_BATCH:
            message = f"the request has {len(queries)} sequences; the limit is {MAX_BATCH}"
            raise Refusal("batch_too_large", message, status=413)
        for defence in self._defences:
            queries = defence.admit(queries)
        with self._accounts:
            for defence in self._defences:
                defence.check_allowance(len(queries))
            for defence in self._defences:
                defence.charge(len(queries))
        return queries

    def _evaluate(self, queries: Queries) -> Numbers:
        """Answer an accepted request, or any part of one."""
        draws = [defence.noise(queries) for defence in self._defences]
        noise = next((draw for draw in draws if draw is not None), None)
        return self._evaluator.answers(queries, self._precision, noise)


def _build_defences(asked: EndpointInfo, seed: int | None) -> list[defences.Defence]:
    chosen: list[defences.Defence] = [defences.LengthCap(asked.max_length or DEFAULT_MAX_LENGTH)]
    if asked.max_norm:
        chosen.append(defences.NormCap(float(asked.max_norm)))
    if asked.input_precision:
        rounding = Precision.parse(asked.input_precision)
        if rounding.kind == "label":
            raise InputError("inputs cannot be rounded to labels: use digits, decimals or a float")
        chosen.append(defences.InputRounding(rounding))
    rng = random_stream("noise", seed)
    if asked.noise and asked.noise_mode == "fixed":
        chosen.append(defences.FixedNoise(asked.noise, rng.bytes(32)))
    elif asked.noise:
        chosen.append(defences.FreshNoise(asked.noise, rng))
    if asked.quota is not None:
        chosen.append(defences.Quota(asked.quota))
    if asked.rate:
        chosen.append(defences.RateLimit(asked.rate))
    return chosen
