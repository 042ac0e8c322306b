"""Calling a user's model on tokens: in the form that it takes, and with a check of its batches."""

import inspect
import warnings
from collections.abc import Callable, Mapping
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
        self._forms = ["cells"] * space.has_categories or ["numbers"]
        self._forms += ["frame"] * bool(space.names and find_spec("pandas"))
        self._forms += ["numbers"] * space.has_categories

    def __call__(self, X: Floats) -> Any:
        for action in ("error", "ignore") if len(self._forms) > 1 else ():
            for form in self._forms:
                with suppress(Exception), warnings.catch_warnings():
                    warnings.simplefilter(action, UserWarning)
                    outputs, self._forms = self._function(self._batch(X, form)), [form]
                    return outputs
        return self._function(self._batch(X, "frame" if "frame" in self._forms else self._forms[0]))

    def _batch(self, X: Floats, form: str) -> Any:
        if form == "frame":
            return import_module("pandas").DataFrame(self._space.records(X))
        if form == "cells":
            return self._space.cells(X)
        numbers = np.array(self._space.arrays(X))
        is_whole = bool(self._space.columns) and all(c.kind != "real" for c in self._space.columns)
        return numbers.astype(np.int64) if is_whole and not self._space.names else numbers


def module_outputs(
    module: "torch.nn.Module",
    space: InputSpace,
    X: "torch.Tensor",
    forward: Callable[..., Any] | None = None,
) -> "torch.Tensor":
    """Run the module, or `forward` in its place. Of several outputs, the first counts."""
    import torch

    forward, batch = forward or module, space.arrays(X, torch).contiguous()
    arguments = _arguments(module, space, batch)
    try:
        outputs = forward(*arguments)
    except RuntimeError:
        if not space.columns or any(column.kind == "real" for column in space.columns):
            raise
        outputs = forward(batch.long())  # an embedding wants whole numbers
    if isinstance(outputs, Mapping | tuple | list) and outputs:
        outputs = next(iter(outputs.values() if isinstance(outputs, Mapping) else outputs))
    if not (isinstance(outputs, torch.Tensor) and outputs.shape[:1] == X.shape[:1]):
        raise TypeError("it must return a tensor with one answer per input")
    return outputs


def _arguments(module: "torch.nn.Module", space: InputSpace, batch: "torch.Tensor") -> list[Any]:
    """A tabular module often has one argument for numbers, and one for categories' codes."""
    names: list[str] = []
    if space.columns and batch.ndim == 2:
        with suppress(ValueError):  # TorchScript has no signature
            names = list(inspect.signature(module.forward).parameters)[:2]
    takes_codes = ["cat" in name.lower() for name in names]
    if sorted(takes_codes) != [False, True]:
        return [batch]
    is_text = np.array([bool(column.categories) for column in space.columns])
    numbers, codes = batch[:, np.flatnonzero(~is_text)], batch[:, np.flatnonzero(is_text)].long()
    parts = (codes if wants else numbers for wants in takes_codes)
    return [part if part.shape[1] else None for part in parts]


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
