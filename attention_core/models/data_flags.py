"""Reading the user's data for a model. Attacks, audits and sweeps take the same flags for it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any, Self, TypeVar

import numpy as np

from attention_core.data.input_files import Hints, read_inputs
from attention_core.data.queries import Queries
from attention_core.data.real_data import RealData
from attention_core.data.sampling import positions_to_read
from attention_core.data.space import SEQUENCES, InputSpace, parse_shape
from attention_core.errors import InputError, excerpt
from attention_core.models.files import ModelSource, as_model
from attention_core.models.own.module import ModuleModel
from attention_core.models.own.opening import is_own_model, opened, own_model
from attention_core.models.protocol import AnyModel

M = TypeVar("M", bound=AnyModel)


@dataclass(frozen=True)
class DataFlags:
    inputs: Any = None
    attacker_inputs: Any = None
    targets: Any = None
    input_shape: Any = None
    ignore_columns: Any = None

    @classmethod
    def among(cls, values: Mapping[str, Any]) -> Self:
        return cls(**{field.name: values.get(field.name) for field in fields(cls)})

    @property
    def denies_the_attacker(self) -> bool:
        """An empty list says that the attacker is to have no inputs, not even half of these."""
        return isinstance(self.attacker_inputs, tuple | list) and not self.attacker_inputs

    def read(
        self, dim: int | None = None, *, sequences: bool = False, space: InputSpace | None = None
    ) -> RealData:
        """With `sequences`, a 2-D array is one sequence. The data is not split yet."""
        shape = None if self.input_shape is None else parse_shape(self.input_shape)
        ignored = [] if self.ignore_columns is None else np.ravel(self.ignore_columns).tolist()
        hints = Hints(shape, dim, sequences, ignored, space)
        data = RealData(space=space or SEQUENCES)
        if self.inputs is not None:
            read = read_inputs(self.inputs, hints, self.targets, positions_to_read)
            notes, names = read.notes, read.space.names
            if names and self.targets is None and not ignored:
                ends = f"from {excerpt(names[0])} to {excerpt(names[-1])}"
                notes += (f"The columns {ends} are inputs; --targets takes a label out.",)
            data = RealData(read.queries, read.targets, None, False, read.space, notes)
            hints = replace(hints, space=read.space, dim=read.queries.dim)
        elif self.targets is not None:
            raise InputError("--targets are the true labels or values of --inputs: give both")
        if self.attacker_inputs is not None and not self.denies_the_attacker:
            read = read_inputs(
                self.attacker_inputs, hints, None, positions_to_read, "attacker_inputs"
            )
            notes = (*data.notes, *(f"--attacker-inputs: {note}" for note in read.notes))
            data = replace(data, attacker_inputs=read.queries, space=read.space, notes=notes)
        if shape and not (data.inputs or data.attacker_inputs):
            return replace(data, space=SEQUENCES.shaped(shape, dim))
        return data

    def read_tokens(self, dim: int | None) -> RealData:
        """Read it for a model that is known to take sequences of any real tokens."""
        data = self.read(dim, sequences=True)
        return replace(data, space=data.space.of_any_numbers())

    def read_for(
        self, build: Callable[[InputSpace, Queries | None], M], dim: int | None = None
    ) -> tuple[M, RealData]:
        """Read it for a user's own model. To a module that refuses rows, they are one sequence."""

        def built(data: RealData) -> tuple[M, RealData]:
            model = build(data.space, data.inputs or data.attacker_inputs)
            return model, replace(data, space=model.space)

        data = self.read(dim)
        try:
            return built(data)
        except InputError as error:
            if len(data.space.shape or ()) == 1 and not (self.input_shape or data.space.names):
                with suppress(InputError):
                    model, as_one = built(self.read(dim, sequences=True))
                    if isinstance(model, ModuleModel):
                        return model, as_one
            if not str(error).startswith("on shape") or "--input" in str(error):
                raise
            flags = ", --targets and --ignore-columns" * bool(data.space.names)
            advice = f"If the model takes another shape, check --input-shape{flags}."
            raise InputError("\n".join([str(error), *data.notes, advice])) from None

    def with_model(self, source: ModelSource) -> tuple[AnyModel, RealData]:
        """Open the true model of an audit or a sweep, and read the data as it needs."""
        if is_own_model(source):
            thing = opened(source)
            model, data = self.read_for(lambda space, inputs: own_model(thing, space, inputs))
        elif (model := as_model(source)).space != SEQUENCES:
            data = self.read(model.dim, space=model.space)
        else:  # it is served as tokens, whatever their layout in the file
            data = replace(self.read_tokens(model.dim), space=SEQUENCES)
        data.check_dimension(model.dim)
        return model, data
