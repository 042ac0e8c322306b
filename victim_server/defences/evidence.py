"""What a state folder holds for a trace: the mark as it was first made, and the log."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from attention_core.data.answers import Answers
from attention_core.data.queries import Queries
from attention_core.data.space import InputSpace
from attention_core.errors import InputError
from attention_core.models.own.calling import TableFunction, as_array
from attention_core.models.own.code import in_words, is_module
from attention_core.numbers.decimals import Numbers
from attention_core.numbers.links import apparent_link
from victim_server.defences.features import Features
from victim_server.defences.log import Log
from victim_server.defences.mark import Mark, Outputs
from victim_server.defences.state import State, logger
from victim_server.defences.trace import Trace, tested

Model = Callable[[Queries], Answers]

_SAMPLE, _AT_ONCE = 2000, 1024  # inputs
_FEW = 0.1


@dataclass(frozen=True)
class Honest:
    """Honest users' inputs, and the model that answers them."""

    inputs: Queries
    space: InputSpace
    outputs: Model
    may_give_probabilities: bool = True

    @property
    def dim(self) -> int:
        return self.inputs.dim

    @property
    def sample(self) -> Queries:
        return self.inputs.take(np.random.default_rng(0).permutation(len(self.inputs))[:_SAMPLE])


@dataclass(frozen=True)
class Evidence:
    state: State
    mark: Mark
    space: InputSpace

    @classmethod
    def made(cls, state: State, honest: Honest | None, share: float) -> Self:
        """The cosines stay as the first start made them, or older copies could not be traced."""
        if state.fact("mark") is None:
            if honest is None:
                raise InputError("a mark needs inputs like those of honest users")
            state.remember("mark", _described(state, honest), replace=False)
        state.remember("share", share)
        evidence = cls.of(state)
        if honest:
            evidence._check(honest)
        return evidence

    def _check(self, honest: Honest) -> None:
        """A trace with another model's cosines or link would find nothing, and not say why."""
        other = f"{self.state.folder} was made for another model, whose"
        if (honest.dim, honest.space.names) != (self.dim, self.space.names):
            raise InputError(f"{other} inputs differ from these: give each model its own folder")
        ours, rows = self.mark.outputs, honest.outputs(honest.sample).rows()
        link = apparent_link(rows) if ours.link.endswith("softmax") else ours.link
        if (rows.shape[1], link) != (ours.width, ours.link):
            raise InputError(f"{other} answers differ in kind: give each model its own folder")
        if ours.link != "none" and (certain := np.isin(rows, (0, 1)).all(axis=1).mean()) > _FEW:
            logger.warning("%.0f%% of the answers are 0 or 1, and carry no mark.", 100 * certain)

    @classmethod
    def of(cls, state: State) -> Self:
        if (stored := state.fact("mark")) is None:
            raise InputError("no answer has been served with a mark, so nothing can be traced")
        try:
            arrays: dict[str, Any] = {name: np.array(x) for name, x in stored["features"].items()}
            outputs = Outputs(**stored["outputs"])
            size = state.fact("share") * outputs.spread
            mark = Mark(state.key, Features(**arrays), outputs, size, stored["gain"])
            return cls(state, mark, InputSpace.from_json(stored["space"]))
        except (KeyError, TypeError, ValueError, AttributeError):
            raise state.damaged("its mark cannot be read") from None

    @property
    def dim(self) -> int:
        return int(self.mark.features.mean.shape[1])

    def trace(self, suspect: Model, most: int | None = None) -> Trace:
        """Ask the suspect about the log, or about `most` of its queries."""
        if (logged := Log(self.state).read(self.dim, most)) is None:
            raise InputError("the log is empty, so nothing can be traced")
        return tested(self.mark, logged, suspect(logged.queries), self.state.key_hash)


def as_model(function: Callable[[Any], Any], space: InputSpace, what: str) -> Model:
    """Let a function of batches, in the user's own form, answer queries."""
    fed = TableFunction(on_arrays(function), space)

    def outputs(queries: Queries) -> Answers:
        parts = []
        for positions, X in queries.by_length():
            for rows in np.array_split(np.arange(len(X)), -(-len(X) // _AT_ONCE)):
                try:
                    given = fed(X[rows])
                except Exception as error:
                    raise InputError(f"{what} raised {in_words(error)}") from error
                parts.append((positions[rows], as_answers(given, len(rows), what)))
        return Answers.in_order(parts)

    return outputs


def on_arrays(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """A PyTorch module is given tensors."""
    if not is_module(function):
        return function
    import torch

    like = next(function.parameters(), torch.zeros(1))  # type: ignore[attr-defined]
    return torch.no_grad()(lambda batch: function(torch.as_tensor(batch).to(like)))


def as_answers(given: Any, count: int, what: str) -> Answers:
    try:
        array = as_array(given).astype(np.float64)
    except (TypeError, ValueError):
        array = np.empty(0)
    if array.shape[:1] != (count,) or not array.size:
        raise InputError(f"{what} must return an array of numbers, with one answer for each input")
    return Answers.of(Numbers(array))


def _described(state: State, honest: Honest) -> dict[str, Any]:
    inputs = honest.sample
    features = Features.of(inputs)
    outputs = Outputs.of(honest.outputs(inputs), may_be_probabilities=honest.may_give_probabilities)
    # One key's pattern is larger on these inputs than another's.
    pattern = Mark(state.key, features, outputs, 1.0).pattern(inputs)
    return {
        "features": {name: np.asarray(x).tolist() for name, x in vars(features).items()},
        "outputs": vars(outputs),
        "gain": 1 / outputs.size_of(pattern),
        "space": honest.space.to_json(),
    }
