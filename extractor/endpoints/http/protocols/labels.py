"""Answers that name their entries. Servers list the best first, so a position means nothing."""

import re
from collections.abc import Collection, Iterable
from typing import Any

from attention_core.errors import excerpt
from extractor.endpoints.http.faults import OtherLabels

Scores = dict[str, Any]

_LABEL = re.compile(r"(\w+_)?(label|class|category|categorie|intent)(e?s)?(_?(name|id)s?)?", re.I)
_SCORE = re.compile(r"(\w+_)?(score|proba?|probability|probabilitie|confidence|logit)s?", re.I)
_OTHER_OUTPUT = re.compile(
    r"id|y|index|value|output|result|pred(icted|iction)?(_\w+)?|\w*(time|latency|_ms)", re.I
)
_NUMBER = re.compile(r"-?[0-9]*\.?[0-9]+([eE][+-]?[0-9]+)?")
_WHOLE = re.compile(r"-?[0-9]+(\.0)?")
_NOT_A_NUMBER = re.compile(r"[+-]?(nan|inf|infinity|null|none|)", re.I)


class Numeral(str):
    """A JSON number, as it was written."""

    __slots__ = ()


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | Numeral) or bool(
        isinstance(value, str) and _NUMBER.fullmatch(value[:100])
    )


def is_class_name(value: Any) -> bool:
    """NaN is written in many ways, and none is the name of a class."""
    return isinstance(value, str) and not (is_number(value) or _NOT_A_NUMBER.fullmatch(value))


def fields_of(names: Collection[str]) -> tuple[str, str] | None:
    """Find the field with the labels and the one with their scores. Plurals are the likelier."""
    found = [
        sorted(filter(kind.fullmatch, names), key=lambda name: not name.endswith(("ls", "es")))
        for kind in (_LABEL, _SCORE)
    ]
    return (found[0][0], found[1][0]) if all(found) else None


def is_best_only(answer: Any) -> bool:
    """Whether this is one label with its score."""
    answer = _unwrapped(answer)
    fields = isinstance(answer, dict) and fields_of(answer)
    return bool(fields and not any(isinstance(_unwrapped(answer[x]), list | dict) for x in fields))


def scores_in(answer: Any, known: Collection[str] = ()) -> Scores | None:
    """Read one query's answer by label, if it has labels. `known` are those of earlier answers."""
    answer = _unwrapped(answer)
    pairs: list[Any]
    if isinstance(answer, list) and answer and _pair(answer[0]):
        pairs = list(map(_pair, answer))
    elif not isinstance(answer, dict):
        return None
    elif answer and (answer.keys() == set(known) or _is_by_label(answer)):
        pairs = list(answer.items())
    elif fields := fields_of(answer):
        labels, scores = (_unwrapped(answer[name]) for name in fields)
        if not (_is_flat(labels) and _is_flat(scores) and len(labels) == len(scores)):
            return None
        pairs = list(zip(labels, scores, strict=True))
    else:
        return None
    found = {str(pair[0]): _unwrapped(pair[1]) for pair in pairs if pair}
    return found if len(found) == len(pairs) and _is_flat(list(found.values())) else None


def by_query(outputs: dict[str, Any], count: int) -> list[Any] | None:
    """Split outputs that each span the batch, if they are labels and scores, or one a class."""
    names = list(fields_of(outputs) or (outputs if _are_whole(outputs) else ()))
    columns = [outputs[name] for name in names]
    if not (columns and all(isinstance(column, list) and column for column in columns)):
        return None
    is_shared = names[0].endswith(("ls", "es")) and _is_flat(columns[0])
    if is_shared and not _is_flat(columns[-1]):  # one list of classes for the whole batch
        columns[0] = [columns[0]] * count
    if any(len(column) != count for column in columns):
        return None
    return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]


def in_order(scores: Scores, labels: list[str]) -> list[Any]:
    """List the scores in the order of `labels`, which a run's first answer fills in."""
    if not labels:  # as scikit-learn sorts its classes
        labels += sorted(scores, key=float if _are_whole(scores) else str)
    if scores.keys() != set(labels):
        raise OtherLabels(
            f"an answer with the labels {excerpt(sorted(scores), 100)}, where an earlier one had "
            f"{excerpt(labels, 100)}; the server must score every label, and not only the best"
        )
    return [scores[label] for label in labels]


def _pair(entry: Any) -> tuple[Any, Any] | None:
    if isinstance(entry, list):  # a matrix has no quotes, or has them throughout
        is_pair = len(entry) == 2 and type(entry[0]) is str and is_number(entry[1])
        is_pair = is_pair and (is_class_name(entry[0]) or _is_whole_then_bare(*entry))
        return (entry[0], entry[1]) if is_pair else None
    if not isinstance(entry, dict):
        return None
    fields: Any = fields_of(entry)
    if not fields and len(entry) == 2:
        fields = sorted(entry, key=lambda name: not is_class_name(entry[name]))
        fields = is_class_name(entry[fields[0]]) and is_number(entry[fields[1]]) and fields
    return (entry[fields[0]], entry[fields[1]]) if fields else None


def _is_whole_then_bare(label: str, score: Any) -> bool:
    return _are_whole([label]) and type(score) is not str


def _is_by_label(answer: dict[str, Any]) -> bool:
    """Tell an object of label to probability from an object of different outputs."""
    if _are_whole(answer):
        return True
    if not all(map(is_number, answer.values())):
        return False
    is_output = (_LABEL.fullmatch, _SCORE.fullmatch, _OTHER_OUTPUT.fullmatch)
    if any(matches(name) for name in answer for matches in is_output):
        return False
    values = (float(x) if isinstance(x, str) else x for x in answer.values())
    return len(answer) == 1 or all(0 <= x <= 1 for x in values)


def _are_whole(names: Iterable[str]) -> bool:
    return all(map(_WHOLE.fullmatch, names))


def _is_flat(value: Any) -> bool:
    return isinstance(value, list) and not any(isinstance(x, list | dict) for x in value)


def _unwrapped(value: Any) -> Any:
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value
