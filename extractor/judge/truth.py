"""The one test of success against the true model, for sweeps, grades, reports and benchmarks."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from attention_core.closeness import WEIGHT_BAR, shortfall
from attention_core.models.attention import AttentionModel
from attention_core.models.protocol import Model
from attention_core.precision import Precision
from extractor.judge.comparison import Comparison, compare


@dataclass(frozen=True)
class Score:
    comparison: Comparison
    # The largest error of a weight. Where the values are not unique, of W or of an output.
    error: Decimal | None

    def passes(self, bar: float = WEIGHT_BAR) -> bool:
        return self.error is not None and shortfall(self.error, bar=bar) < 1


def score(truth: Model, copy: Model, precision: str = "float64") -> Score:
    """Judge the copy on all that answers of this precision can show of the model."""
    answers = Precision.parse(precision)
    comparison = compare(_knowable(truth, answers), _knowable(copy, answers))
    error = comparison.error
    if truth.unique_values is None and comparison.score_error is not None:
        error = max(comparison.score_error, comparison.output_error)
    return Score(comparison, error)


def _knowable(model: Model, precision: Precision) -> Model:
    """Labels at threshold 0, or with an unknown offset, fix only the direction of v."""
    v = model.unique_values
    if precision.kind != "label" or v is None:
        return model
    size = float(np.linalg.norm(v.values))
    if not size or (precision.threshold and not model.has_bias):
        return model
    offset = (float(model.offset.values) - precision.threshold) / size
    return AttentionModel(model.W, v.values / size, model.b, offset)
