"""An ONNX file, run by onnxruntime. It takes one tensor, or one for each column of a table."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attention_core.data.queries import Queries
from attention_core.data.space import ANY, InputSpace, Shape, spelled
from attention_core.errors import InputError, excerpt
from attention_core.numbers.decimals import Floats

_TYPES = {"float": "float32", "double": "float64", "string": "object"}  # others are as in numpy
_COMPARED = 256  # inputs


class OnnxFile:
    def __init__(self, path: Path, space: InputSpace) -> None:
        self._path, self._space = path.expanduser().absolute(), space

    def __getstate__(self) -> dict[str, Any]:
        """A worker process opens a session of its own."""
        return {name: value for name, value in vars(self).items() if name != "_session"}

    @cached_property
    def _session(self) -> Any:
        try:
            import onnxruntime
        except ImportError:
            raise InputError("ONNX needs the extra `onnx`: run pip install '.[onnx]'") from None
        if not self._path.is_file():
            raise InputError(f"cannot read {self._path}: there is no such file")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4  # errors are raised too
        try:
            return onnxruntime.InferenceSession(self._path, options, ["CPUExecutionProvider"])
        except Exception as error:  # its errors have no common class
            cause = " ".join(str(error).split())[-200:]
            raise InputError(f"onnxruntime cannot load {self._path.name}: {cause}") from None

    @property
    def shape(self) -> Shape | None:
        """That of one input, if the file states it."""
        first, *others = self._session.get_inputs()
        shape = tuple(size if isinstance(size, int) else ANY for size in first.shape[1:])
        return shape if shape and shape.count(ANY) < 2 and not others else None

    def __call__(self, X: Floats) -> NDArray[Any]:
        size = next(iter(self._session.get_inputs()[0].shape), None)
        if not isinstance(size, int):
            return self._outputs(X)
        # An export has its example's batch size, unless it was told otherwise.
        filled = np.resize(X, (-(-len(X) // size), size, *X.shape[1:]))
        return np.concatenate([self._outputs(batch) for batch in filled])[: len(X)]

    def check_matches(self, outputs: Callable[[Floats], NDArray[Any]], inputs: Queries) -> None:
        """Raise unless `outputs` computes what the file does, to the roundoff of float32."""
        spread_out = np.linspace(0, len(inputs) - 1, min(len(inputs), _COMPARED)).astype(int)
        for _, X in inputs.take(spread_out).by_length():
            wanted, given = self(X).astype(float), outputs(X)
            allowed = 1e-4 * wanted.std(axis=0).max() + 1e-5 * np.abs(wanted).max()
            if given.shape != wanted.shape or not np.abs(given - wanted).max() <= allowed:
                raise InputError("in PyTorch its answers differ from onnxruntime's")

    def _outputs(self, X: Floats) -> NDArray[Any]:
        outputs = [_as_array(output) for output in self._session.run(None, self._feed(X))]
        # A classifier may give its label before its probabilities.
        return next((output for output in outputs if output.dtype.kind == "f"), outputs[0])

    def _feed(self, X: Floats) -> dict[str, NDArray[Any]]:
        inputs, space = self._session.get_inputs(), self._space
        if len(inputs) == 1:
            cells = space.cells(X) if "string" in inputs[0].type else space.arrays(X)
            _check_axes(cells.shape[1:], self.shape)
            return {inputs[0].name: _typed(cells, inputs[0], (len(X), *(self.shape or ())))}
        # Exporters write a space or a hyphen in a column's name as an underscore.
        names = ["".join(c if c.isalnum() else "_" for c in name) for name in space.names]
        if not names or any(x.name not in [*names, *space.names] for x in inputs):
            raise InputError(
                f"{self._path.name} has the inputs {excerpt([x.name for x in inputs], 200)}. It "
                "needs one, or one for each column of a table: export a wrapper that fills the rest"
            )
        columns = list(space.cells(X).reshape(len(X), -1).T)
        named = dict(zip([*names, *space.names], columns * 2, strict=True))
        return {x.name: _typed(named[x.name], x, (len(X), 1)[: len(x.shape)]) for x in inputs}


def _check_axes(given: Shape, stated: Shape | None) -> None:
    """A flat input may be folded, or a folded one flattened. Other axes would be scrambled."""
    ours, theirs = ([size for size in shape if size != 1] for shape in (given, stated or ()))
    same = len(ours) == len(theirs) and all(
        b in (a, ANY) for a, b in zip(ours, theirs, strict=True)
    )
    if min(len(ours), len(theirs)) > 1 and not same:
        raise InputError(
            f"the file takes the shape {spelled(stated or ())}, but an input has {spelled(given)}: "
            "save the inputs with their axes in the model's order"
        )


def _typed(cells: NDArray[Any], stated: Any, shape: Shape) -> NDArray[Any]:
    kind = stated.type.removeprefix("tensor(").removesuffix(")")
    cells = cells.astype(str) if kind == "string" else cells
    return cells.astype(_TYPES.get(kind, kind)).reshape(shape if len(shape) > 1 else cells.shape)


def _as_array(output: Any) -> NDArray[Any]:
    if isinstance(output, list) and output and isinstance(output[0], dict):  # keyed by label
        return np.array([[row[label] for label in sorted(row)] for row in output])
    return np.asarray(output)
