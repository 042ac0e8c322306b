"""Any JSON: a template for the request, and a JMESPath selector for the answers in the reply."""

import json
import shlex
from decimal import Decimal
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError

from attention_core.data.queries import Queries
from attention_core.errors import InputError
from extractor.endpoints.http.faults import WrongShape
from extractor.endpoints.http.protocols.base import Protocol, Tensors, dense
from extractor.endpoints.http.protocols.selectors import is_numeric, outline, suggestions
from extractor.endpoints.http.protocols.template import SEQUENCE, Template

_LONGEST_DOUBLE = 24  # characters


class AnyJson(Protocol):
    where_to_look = "the URL, which is the whole prediction URL, and --request"

    def __init__(self, path: str, tensors: Tensors, request: Template, response: str) -> None:
        if tensors.input_name or tensors.output_name:
            raise InputError("with --protocol json, names go into --request and --response")
        super().__init__(path, tensors)
        self._template, self._batched = request, request.placeholder != SEQUENCE
        self.max_batch = None if self._batched else 1
        try:
            self._selector = jmespath.compile(response)
        except (JMESPathError, RecursionError) as error:
            cause = str(error).splitlines()[0].removesuffix(", for expression:").rstrip(":")
            raise InputError(
                f"--response is not JMESPath ({cause}). It looks like result.scores, or like "
                "predictions[*].score"
            ) from None

    def _request(self, batch: Queries) -> Any:
        return self._template.filled(dense(batch) if self._batched else dense(batch)[0])

    def _parsed(self, body: bytes) -> Any:
        return json.loads(body, parse_float=_double_if_exact, parse_constant=str)

    def _rows(self, reply: Any, count: int) -> list[Any]:
        try:
            found = self._selector.search(reply)
        except (JMESPathError, TypeError):
            raise self._no_fit(reply, count, "cannot be applied") from None
        # Servers often squeeze the axis of a batch of one away.
        whole_answer = count == 1 and not (isinstance(found, list) and len(found) == 1)
        rows = [found] if whole_answer or not self._batched else found
        if not (isinstance(rows, list) and (is_numeric(rows) or _all_failed(found))):
            raise self._no_fit(reply, count, f"selects {outline(found)}")
        return rows

    def _no_fit(self, reply: Any, count: int, result: str) -> WrongShape:
        fitting = suggestions(reply, count if self._batched else None)
        advice = " or ".join(f"--response {shlex.quote(path)}" for path in fitting)
        return WrongShape(
            f"--response {result}; {f'try {advice}; ' * bool(advice)}its form is {outline(reply)}"
        )


def _all_failed(found: Any) -> bool:
    """NaN is written in many ways. It is the model's fault, and not the selector's."""
    while isinstance(found, list) and found:
        found = found[0]
        if found is None:
            return True
    return isinstance(found, str) and found.lower().lstrip("+-") in ("nan", "inf", "infinity")


def _double_if_exact(text: str) -> float | str:
    """A selector may compare doubles. A longer number stays text, and keeps its digits."""
    value = float(text) if len(text) <= _LONGEST_DOUBLE else 0.0
    is_equal = 1e-300 < abs(value) < 1e300 and Decimal(repr(value)) == Decimal(text)
    return value if is_equal or repr(value) == text else text
