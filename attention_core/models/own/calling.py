"""Calling a user's model on tokens: in the form that it takes, and with a check of its batches."""

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from attention_core.data.space import InputSpace
from attention_core.errors import InputError
from attention_core.numbers.decimals import Floats, rms

if TYPE_CHECKING:
    import torch

ROUNDOFF = 1e-3  # of the outputs' spread; kernels add up in another order for another batch


class TableFunction:
    """A function may want a table as an array, as a DataFrame, or with codes for its categories.

    The first of these forms that it takes, if possible without a warning, is kept.
    """

    def __init__(self, function: Callable[[Any], Any], space: InputSpace) -> None:
        self._function, self._space = function, space
        estimator = getattr(function, "__self__", None)
        self.classes = list(getattr(estimator, "classes_", ()))
        self._names = [n for n in getattr(estimator, "feature_names_in_", ()) if n in space.names]
        kinds = {type(c.categories[0]) if c.categories else c.kind for c in space.columns}
        self._forms = ["cells"] if str in kinds else ["float64"]
        if kinds == {"whole"} and not space.names:
            low, high = np.transpose([column.bounds or (-1, 0) for column in space.columns])
            self._forms = [
                "int64",
                *["uint8"] * bool(low.min() >= 0 and high.max() < 256),
                "float64",
            ]
        self._forms += ["frame"] * bool(space.names and find_spec("pandas"))
        self._forms = ["frame"] if self._names else self._forms + ["float64"] * (str in kinds)

    def __call__(self, X: Floats) -> Any:
        # An estimator that warns of missing names would take the columns in whatever order.
        for fatal in ("", ".*not have valid feature names") if len(self._forms) > 1 else ():
            for form in self._forms:
                with suppress(Exception), warnings.catch_warnings():
                    warnings.filterwarnings("error", fatal, UserWarning)
                    outputs, self._forms = self._function(self._batch(X, form)), [form]
                    return outputs
        return self._function(self._batch(X, "frame" if "frame" in self._forms else self._forms[0]))

    def _batch(self, X: Floats, form: str) -> Any:
        if form == "frame":
            return import_module("pandas").DataFrame(
                self._space.records(X), columns=self._names or None
            )
        return self._space.cells(X) if form == "cells" else self._space.arrays(X).astype(form)


def as_array(given: Any) -> NDArray[Any]:
    return np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)


def module_outputs(
    module: "torch.nn.Module",
    space: InputSpace,
    X: "torch.Tensor",
    forward: Callable[..., Any] | None = None,
) -> "torch.Tensor":
    """Run the module, or `forward` in its place. Of several outputs, the first counts."""
    import torch

    forward, batch = forward or module, space.arrays(X, torch).contiguous()
    errors: list[Exception] = []
    for arguments in _ways_to_call(module, space, batch):
        try:
            outputs = forward(*arguments)
            break
        except (RuntimeError, TypeError) as error:
            errors.append(error)
    else:
        raise errors[0]
    if isinstance(outputs, Mapping | tuple | list) and outputs:
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    if isinstance(outputs, torch.Tensor) and len(X) == 1 and outputs.shape[:1] != (1,):
        outputs = outputs[None]  # it has squeezed the batch away
    if not (isinstance(outputs, torch.Tensor) and outputs.shape[:1] == X.shape[:1]):
        raise TypeError("it must return a tensor with one answer per input")
    return outputs


def _ways_to_call(
    module: "torch.nn.Module", space: InputSpace, batch: "torch.Tensor"
) -> Iterator[list[Any]]:
    """A tabular module often has one argument for numbers, and one for categories' codes."""
    names: list[str] = []
    if space.columns and batch.ndim == 2:
        with suppress(ValueError):  # TorchScript has no signature
            names = list(inspect.signature(module.forward).parameters)[:2]
    takes_codes = [bool(re.search(r"(?i)(^|_|^x)cat(s?($|_)|eg)", name)) for name in names]
    if sorted(takes_codes) == [False, True]:
        text = np.array([bool(column.categories) for column in space.columns])
        few = np.array([column.kind == "whole" and bool(column.values) for column in space.columns])
        for coded in (text, text | few):  # the second, if the table has the codes already
            numbers, codes = batch[:, np.flatnonzero(~coded)], batch[:, np.flatnonzero(coded)]
            parts = (codes.long() if wants else numbers for wants in takes_codes)
            yield [part if part.shape[1] else None for part in parts]
    else:
        yield [batch]
        if space.columns and all(column.kind != "real" for column in space.columns):
            yield [batch.long()]  # for an embedding


def batch_dependence(outputs: Callable[[Floats], NDArray[Any]], X: Floats) -> float:
    """Measure how far answers move with the rest of their batch, over their spread."""
    together = outputs(X)
    alone = np.concatenate([outputs(x[None]) for x in X])
    if not (np.isfinite(together).all() and together.shape == alone.shape):
        return 0.0
    size = rms(together - together.mean(axis=0)) + 1e-2 * rms(together)
    return rms(together - alone) / (size or 1.0)


class DependsOnBatch(InputError):
    """Such a model is no function of one input, so it can be neither served nor copied."""

    @classmethod
    def of(cls, model: Any) -> "DependsOnBatch":
        parts = model.named_modules() if hasattr(model, "named_modules") else ()
        found = (name for name, part in parts if getattr(part, "batch_first", True) is False)
        cause = "dropout may be on, or it may take the batch along another axis than the first"
        if (name := next(found, None)) is not None:
            cause = f"{name or 'it'} has batch_first=False. Build it with batch_first=True"
        return cls(f"the model's answer to an input depends on the others in its batch: {cause}")
