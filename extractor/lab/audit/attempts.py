"""One attack of an audit: a sweep's trial, in which the whole budget goes to the attack."""

from dataclasses import dataclass, replace

from attacks.conversation import Target
from attention_core.data.defence_settings import DefenceSettings
from attention_core.data.queries import Queries
from attention_core.errors import InputError
from attention_core.models.protocol import AnyModel
from attention_core.numbers.precision import Precision
from attention_core.truth.closeness import fidelity_bar, is_working_copy
from extractor.errors import Stopped
from extractor.lab.audit.records import Attempt, Order, Subject
from extractor.lab.audit.service import Service
from extractor.lab.sweep.records import Cell
from extractor.lab.sweep.trials import Supplied, attack_cell, judged, was_cut_off
from extractor.run.judging import verification_size


@dataclass(frozen=True)
class Job:
    order: Order
    subject: Subject
    today: DefenceSettings

    def __call__(self, own: Supplied) -> Attempt:
        order, subject, model = self.order, self.subject, own.model
        assert model is not None and own.inputs is not None
        cell = Cell(subject.shape, order.defence, order.method, self._with_verification(model))
        # The attack judges its copy on the sample, which then has to be the user's own.
        told = own if subject.inputs else replace(own, inputs=None)
        try:
            _, result, copies = attack_cell(
                cell, order.index, subject.seed, told, input_range=_range_of(model, told.inputs)
            )
        except InputError as error:
            raise InputError(f"no attack applies to {order.defence}: {error}") from None
        if was_cut_off(result):
            raise Stopped(
                f"the attack on {order.defence} broke off: {result.cause}", result.advice or ""
            )
        trial = judged(cell, order.index, model, result, told, copies)
        curve, bar = trial.curve, fidelity_bar(trial.service_error, own.fidelity)
        to_copy = trial.queries_to_copy
        if subject.classifier and result.last_copy is not None:
            # A copy that picks the same classes does the job, whatever its probabilities are.
            service = Service(model, own.inputs, self.today, classifier=True)
            sent = service.admitted(order.defence)
            true = model.outputs(sent).rows()
            curve = tuple(
                (n, service.error(true, copy.outputs(sent).rows()))
                for n, copy in dict([*copies, (result.queries, result.last_copy)]).items()
            )
            bar = fidelity_bar(service.cost(order.defence, within_caps_only=True), own.fidelity)
        # A thief may stop at any good copy, even if a later one is worse.
        working = [n for n, error in curve if is_working_copy(error, bar)]
        to_copy = min(filter(None, [to_copy, *working]), default=None)
        fair = bool(trial.fair_trial)
        return Attempt(order, result.method, bar, curve, to_copy, trial.queries_to_weights, fair)

    def _with_verification(self, model: AnyModel) -> int:
        defence, shape, budget = self.order.defence, self.subject.shape, self.order.budget
        target = Target(shape.dim, 1, Precision.parse(defence.precision), noise=defence.noise or 0)
        target, total = replace(target, arrays=model.gives_arrays), 0
        transformer = shape.ffn is not None
        while total < (
            more := budget + sum(verification_size(target, transformer, total or budget))
        ):
            total = more  # verification takes a share of the total
        return total


def _range_of(model: AnyModel, inputs: Queries | None) -> tuple[float, float] | None:
    """An attacker would know that the inputs are pixels or counts, and ask only about such."""
    if inputs is None or not model.gives_arrays or inputs.tokens.values.min() < 0:
        return None
    return 0.0, float(inputs.tokens.values.max())
