"""Changing a model's weights by the names of its layout, whatever its kind."""

from collections.abc import Mapping

import numpy as np

from attention_core.models.heads import Model
from attention_core.numbers.decimals import Floats


def rescaled(model: Model, units: Floats) -> Model:
    """Return the same function of tokens that are divided by `units`, which are powers of two."""
    if (units == 1).all():
        return model
    shapes = {**model.layout.per_head, **model.layout.shared}
    weights = {}
    for name, array in model.weights().items():
        factors = np.ones(())
        for axis in shapes[name]:
            factors = np.multiply.outer(factors, units if axis == "d" else np.ones(1))
        weights[name] = array.times(factors, exactly=array.text is not None)
    return type(model)(**weights)


def shifted(model: Model, change: Mapping[str, Floats], times: float) -> Model:
    """Add `times` the `change` to the weights, in doubles. A name that is left out stays."""
    names = [*model.layout.per_head, *model.layout.shared]
    moved = {
        name: getattr(model, name).values + times * np.asarray(change.get(name, 0), np.float64)
        for name in names
    }
    return type(model)(**{name: np.asarray(array) for name, array in moved.items()})
