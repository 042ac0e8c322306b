"""The one test of success against the true model, for sweeps, grades, reports and benchmarks."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from attention_core.closeness import WEIGHT_BAR, shortfall, size_of_scores, unit_free
from attention_core.models.attention import AttentionModel
from attention_core.models.protocol import Model
from attention_core.models.rescaling import rescaled
from attention_core.numbers import Floats, rms, row_norm
from attention_core.precision import Precision
from attention_core.queries import Queries
from extractor.judge.comparison import Comparison, compare
from extractor.judge.fidelity import as_share, served_error


@dataclass(frozen=True)
class Score:
    comparison: Comparison
    # The largest error of a weight. Where the values are not unique, of W or of an output.
    error: Decimal | None
    unit_free_error: Decimal | None

    def passes(self, bar: float = WEIGHT_BAR) -> bool:
        return self.unit_free_error is not None and shortfall(self.unit_free_error, bar=bar) < 1


def score(
    truth: Model, copy: Model, precision: str = "float64", units: Floats | None = None
) -> Score:
    """Judge the weights, in the inputs' `units`, as far as such answers can show them."""
    answers = Precision.parse(precision)
    truth, copy = (_knowable(model, answers).canonical() for model in (truth, copy))
    if units is not None:
        truth, copy = rescaled(truth, units), rescaled(copy, units)
    found = compare(truth, copy)
    scores = found.score_error
    values = found.output_error if truth.unique_values is None else found.value_error
    if scores is None or values is None:
        return Score(found, None, None)
    sizes = (
        size_of_scores(row_norm(truth.W.values), row_norm(truth.b.values)),
        truth.in_floats().value_size,
    )
    return Score(found, max(scores, values), max(map(unit_free, (scores, values), sizes)))


def true_fidelity(truth: Model, copy: Model, inputs: Queries, precision: str) -> float:
    """The copy's RMS error over the outputs' spread. For labels, the share that differ."""
    answers = Precision.parse(precision)
    wanted, given = (model.in_floats().outputs(inputs) for model in (truth, copy))
    if answers.kind == "label":
        return float(np.mean((wanted > answers.threshold) != (given > answers.threshold)))
    return as_share(rms(np.nan_to_num(given - wanted, nan=np.inf)), rms(wanted - wanted.mean()))


def true_service_error(
    truth: Model, inputs: Queries, precision: str, noise: float | None, input_precision: str | None
) -> float | None:
    """The same for the endpoint's own answers. Labels have none."""
    answers, floats = Precision.parse(precision), truth.in_floats()
    if answers.kind == "label":
        return None
    wanted = seen = floats.outputs(inputs)
    if input_precision:
        tokens = Precision.parse(input_precision).round_numbers(inputs.tokens)
        seen = floats.outputs(Queries(tokens, inputs.indices, inputs.offsets))
    return as_share(served_error(wanted, seen, answers, noise or 0.0), rms(wanted - wanted.mean()))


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
