"""`Guard`: the victim's defences, around any prediction function."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from attention_core.data.input_files import Hints, read_inputs
from attention_core.data.sampling import positions_to_read
from attention_core.data.space import NO_NORMS, SEQUENCES, parse_shape
from attention_core.errors import InputError, Refusal
from attention_core.models.own.calling import as_array
from attention_core.models.rounded import rounded_outputs, within_float64
from attention_core.numbers.precision import Precision
from victim_server.defences import batches, rules
from victim_server.defences.alarm import TooFewInputs
from victim_server.defences.chain import Chain, name_of, rules_for
from victim_server.defences.evidence import Evidence, Honest, as_answers, as_model, on_arrays
from victim_server.defences.policy import Policy
from victim_server.defences.state import State, logger
from victim_server.defences.trace import Trace

_UNROUNDED = "float64"
# The victim's own messages state its limits.
_MESSAGES = {
    "too_long": "an input is too long",
    "norm_too_large": "an input is out of range",
    "quota_exceeded": "the quota does not cover this request",
    "batch_too_large": "the batch is too large",
    "rate_limited": "too many requests",
    "overflow": "an input is out of range",
}


class Guard:
    """A guard limits, watches and marks the answers of `predict`, and keeps its key in `state`.

        guard = Guard(model.predict_proba, "guard-state", inputs=X, mark=0.02, quota=100_000)
        answers = guard(batch, client="acme")  # may raise Refusal
        guard.alarms()
        guard.trace(suspect).p_value

    `inputs` are like those of honest users. With them, the alarm reports unless it is told to
    `"refuse"` or is `"off"`. `policy` is an audit's file, and the other keywords override it. Each
    of `defences` is a function from a batch of answers to the same, changed.
    """

    def __init__(
        self,
        predict: Callable[[Any], Any],
        state: str | Path,
        *,
        inputs: Any = None,
        policy: str | Path | None = None,
        mark: float | str | None = None,
        alarm: str | bool | None = None,
        quota: int | None = None,
        client_quota: int | None = None,
        rate: float | None = None,
        precision: str | None = None,
        noise: float | None = None,
        noise_mode: str | None = None,
        top_k: int | None = None,
        max_norm: float | None = None,
        max_length: int | None = None,
        input_precision: str | None = None,
        defences: Sequence[Callable[[Any], Any]] = (),
        input_shape: Sequence[int | str] | str | None = None,
        ignore_columns: Sequence[str] | str = (),
    ) -> None:
        if not callable(predict):
            raise InputError("a guard needs a function from a batch of inputs to their answers")
        chosen = Policy.of(locals(), _UNROUNDED, optional=True)
        self._predict, self._precision = (
            on_arrays(predict),
            within_float64(Precision.parse(chosen.precision)),
        )
        honest, shape = None, None if input_shape is None else parse_shape(input_shape)
        self._state = State(state)
        if inputs is not None:
            # The log and the mark keep the columns and the categories of the first start.
            stored = Evidence.of(self._state).space if self._state.fact("mark") else None
            hints = Hints(shape, ignored=ignore_columns, space=stored)
            read = read_inputs(inputs, hints, None, positions_to_read)
            honest = Honest(read.queries, read.space, as_model(predict, read.space, "predict"))
            for note in read.notes:
                logger.info(note)
            if chosen.max_norm and not read.space.has_norms:
                raise InputError(NO_NORMS)
        made = rules_for(chosen, defences, lambda: self._state.secret("noise"), None, exact=False)
        made += [rules.LengthCap(chosen.max_length)] if chosen.max_length else []
        try:
            usual = chosen.alarm or ("report" if honest else None)
            self._chain = Chain(replace(chosen, alarm=usual), made, self._state, honest)
        except TooFewInputs as error:
            if chosen.alarm:
                raise
            logger.warning("There is no alarm: %s.", error)
            self._chain = Chain(chosen, made, self._state, honest)
        known = honest or self._chain.evidence
        space = known.space if known else SEQUENCES.shaped(shape) if shape else None
        self._batches = batches.Reader(space, known.dim if known else None)
        self._rounds_inputs = bool(chosen.input_precision)
        self._reads_answers = bool(
            chosen.mark
            or defences
            or chosen.noise
            or chosen.top_k
            or chosen.precision != _UNROUNDED
        )

    def __repr__(self) -> str:
        return f"<Guard with the key hash {self.key_hash}>"

    def __call__(self, batch: Any, client: object = None) -> NDArray[Any]:
        """Answer a batch for a client, who is named by anything that the server has verified."""
        try:
            return self._answer(batch, client)
        except Refusal as refusal:
            message = _MESSAGES.get(refusal.code, refusal.message)
            raise Refusal(refusal.code, message, refusal.status, refusal.retry_after) from None

    @property
    def key_hash(self) -> str:
        """This is the SHA-256 of the key. Publish it before you need a trace."""
        return self._state.key_hash

    def alarms(self) -> list[str]:
        """List the clients whose queries have been unlike honest ones."""
        return list(self._state.alarms())

    def clear_alarm(self, client: object) -> None:
        """Forget that a client has rung the alarm."""
        with self._state.account(name_of(client)) as account:
            account.alarmed_at, account.seen = None, b""

    def trace(self, suspect: Callable[[Any], Any], max_queries: int | None = None) -> Trace:
        """Test a function like `predict` for the mark. It is given logged inputs of your users."""
        evidence = Evidence.of(self._state)
        return evidence.trace(as_model(suspect, evidence.space, "the suspect"), max_queries)

    def _answer(self, batch: Any, client: object) -> NDArray[Any]:
        chain, queries = self._chain, self._batches.queries(batch)
        chain.check(queries)
        queries = replace(queries, tokens=chain.admit(queries.tokens))
        if self._rounds_inputs:
            batch = self._batches.like(batch, queries)
        receipt = chain.charge(queries, client)
        try:
            given = as_array(self._predict(batch))
            if given.shape[:1] != (len(queries),):  # or else the quota would count too few
                raise InputError(f"predict gave the shape {given.shape} for {len(queries)} inputs")
            if not self._reads_answers:
                return given
            answers = as_answers(given, len(queries), "predict")
            served = rounded_outputs(chain.served(queries, answers, receipt), self._precision)
        except Exception:  # the client gets no answer
            with suppress(InputError):
                chain.refund(receipt)
            raise
        keeps_type = given.dtype.kind == "f" and self._precision.kind == "float"
        return served.values.astype(given.dtype) if keeps_type else served.values
