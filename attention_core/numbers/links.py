"""Links, which turn a model's scores into probabilities, and what `--top-k` leaves of either."""

import math

import numpy as np
from numpy.typing import NDArray

from attention_core.numbers.decimals import Floats

LINKS = ("none", "softmax", "log_softmax", "sigmoid")

_NEARLY_ALL = 0.9
_SUM_SLACK = 0.006  # per entry: probabilities may be rounded to 2 decimals, or to bfloat16


def linked(scores: NDArray[np.floating], link: str) -> NDArray[np.floating]:
    if link == "none":
        return scores
    if link == "sigmoid":
        return np.asarray(np.exp(-np.logaddexp(0, -scores)))
    scores = scores - scores.max(axis=-1, keepdims=True)
    total = np.exp(scores).sum(axis=-1, keepdims=True)
    return np.asarray(np.exp(scores) / total if link == "softmax" else scores - np.log(total))


def apparent_link(rows: Floats, k: int | None = None) -> str:
    """Guess the link that vectors of outputs have passed through, if `k` of each are shown."""
    width = rows.shape[1]
    for link, p in (
        ("softmax", rows),
        ("log_softmax", np.exp(np.minimum(rows, 1)) * (rows != 0 if k else 1)),
    ):
        excess = p.sum(axis=1) - 1
        sum_to_one = (excess if k else np.abs(excess)).max() <= min(0.1, _SUM_SLACK * width)
        if width > 1 and p.min() >= 0 and sum_to_one:
            return link
    return "sigmoid" if 0 <= rows.min() < rows.max() <= 1 else "none"


def apparent_top_k(rows: Floats) -> int | None:
    """Guess k from the zeros. Rounding makes some too, but not as many in nearly every row."""
    shown = np.count_nonzero(rows, axis=1)
    k = int(shown.max())
    if k == 1 and not np.isin(rows, (0, 1)).all():
        return None
    return k if 0 < k < rows.shape[1] and np.mean(shown == k) > _NEARLY_ALL else None


def as_vectors(
    values: Floats, shape: tuple[int, ...], *, other_classes: bool = False
) -> Floats | None:
    """Give flat answers a model's shape, or return None. A class's number becomes one-hot.

    With `other_classes`, one that the model lacks gives a vector of zeros.
    """
    if values.size == math.prod(shape):
        return values.reshape(shape)
    classes = np.arange(shape[-1])
    known = np.minimum(values, classes[-1]) if other_classes and shape[-1] > 1 else values
    if values.size == math.prod(shape[:-1]) and np.isin(known, classes).all():
        return np.asarray(values.reshape(*shape[:-1], 1) == classes, dtype=np.float64)
    return None


def top_k(rows: Floats, k: int) -> Floats:
    """Zero all but the k largest of each row. For k = 1 that one becomes 1: the label alone."""
    ranks = np.argsort(np.argsort(-rows, axis=1, kind="stable"), axis=1)
    return np.where(ranks < k, rows if k > 1 else 1.0, 0.0)


def why_not_one_number(rows: Floats) -> str:
    """What to tell a user whose method reads one number, where the answers are these."""
    link = apparent_link(rows)
    if link.endswith("softmax"):
        return (
            f"{rows.shape[1]} numbers per query, which look like probabilities; give --link {link} "
            "to read their log-ratio, --architecture to fit them all, or choose one with "
            "--output-index"
        )
    return (
        f"{rows.shape[1]} numbers per query; choose one with --output-index or --link none:I, "
        "or give --architecture to fit them all"
    )
