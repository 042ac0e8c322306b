"""Whether a copy works, judged with the true model. Sweeps and audits share these rules."""

from dataclasses import dataclass

import numpy as np

from attention_core.data.defence_settings import DefenceSettings
from attention_core.data.profile import ordinary
from attention_core.data.queries import Queries
from attention_core.models.protocol import AnyModel
from attention_core.numbers.decimals import Floats, Integers
from attention_core.numbers.precision import Precision
from attention_core.truth.closeness import fidelity_bar, is_working_copy
from attention_core.truth.outputs import labels_of
from attention_core.truth.scoring import fidelity_of, paired_outputs, true_service_error
from attention_core.truth.usefulness import (
    Accuracy,
    accuracy,
    classes_of,
    keeps_classes,
    threshold_of,
)


@dataclass(frozen=True)
class Assessment:
    error: float
    works: bool  # both with and without the most extreme inputs
    may_work: bool  # with or without them, and so the defence cannot be said to hold
    accuracy: Accuracy | None


class Assessor:
    """If the inputs are `real`, a verdict must also stand without the most extreme of them."""

    def __init__(
        self,
        truth: AnyModel,
        inputs: Queries,
        targets: Floats | None,
        defence: DefenceSettings,
        asked_bar: float | None,
        *,
        real: bool,
    ) -> None:
        self._truth, self._inputs, self._targets, self._defence = truth, inputs, targets, defence
        self._subsets = [np.arange(len(inputs))] + [np.flatnonzero(ordinary(inputs))] * real
        served = defence.precision, defence.noise, defence.input_precision, defence.top_k
        errors = [true_service_error(truth, inputs.take(rows), *served) for rows in self._subsets]
        self.service_error, self._bars = errors[0], [fidelity_bar(x, asked_bar) for x in errors]
        self._found: list[tuple[AnyModel, Assessment]] = []

    def assess(self, copy: AnyModel) -> Assessment:
        if known := [found for other, found in self._found if other is copy]:
            return known[0]
        found = [self._on(copy, *subset) for subset in zip(self._subsets, self._bars, strict=True)]
        errors, verdicts, accuracies = zip(*found, strict=True)
        assessment = Assessment(errors[0], all(verdicts), any(verdicts), accuracies[0])
        self._found.append((copy, assessment))
        return assessment

    def _on(
        self, copy: AnyModel, rows: Integers, bar: float
    ) -> tuple[float, bool, Accuracy | None]:
        inputs, defence = self._inputs.take(rows), self._defence
        true, given = paired_outputs(self._truth, copy, inputs)
        precision = Precision.parse(defence.precision)
        error = fidelity_of(true, given, precision, defence.top_k)
        works = is_working_copy(error, bar)
        if works and labels_of(true, precision, defence.top_k) is not None:
            threshold = precision.threshold if precision.kind == "label" else None
            works = keeps_classes(classes_of(true, threshold), classes_of(given, threshold))
        if self._targets is None or true.size % len(inputs):
            return error, works, None
        true, given = (x.reshape(len(inputs), -1) for x in (true, given))
        threshold = precision.threshold if precision.kind == "label" else threshold_of(true)
        found = accuracy(true, given, self._targets[rows], threshold)
        return error, works or bool(found and found.as_accurate), found
