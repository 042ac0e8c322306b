"""The staged route for an attention block that returns vectors.

1. One-token queries give the sum of the heads' value maps (`asking`).
2. Two-token queries split that sum into heads (`values`).
3. Long sequences give each head's scores (`scores`).
4. All weights are fitted together (`joint`). While rounding leaves them open, more is asked.
5. Fresh sequences show how far each head's attention is from the endpoint's (`checking`).
"""

from dataclasses import replace

import numpy as np

from attacks.conversation import Asking, AttackFailure
from attacks.layer import evidence
from attacks.layer.staged import asking, checking
from attacks.layer.staged.asking import Observed, Prober
from attacks.layer.staged.found import StagedCopy
from attacks.layer.staged.joint import BlockFit, joined
from attacks.layer.staged.quasi_newton import solve
from attacks.layer.staged.scores import READABLE, ScoreFit
from attacks.layer.staged.values import pair_count, value_maps
from attention_core.models.architecture import QKV, Architecture
from attention_core.models.layer import LayerModel

_TOKENS_PER_DIM = 64  # in the first round of long sequences
_LONGEST = 128
_SPARE = 100  # queries, for finding the size of the scores and for the check
_GROWTH = 3
_MOST_NUMBERS = 80_000_000  # in all long sequences
_SCORE_LEGS, _JOINT_LEGS = 7, 14
_CLOSE_SCORES, _CLOSE_OUTPUTS = 1e-4, 3e-5  # misfits that are far within every bar


def least_queries(layer: Architecture) -> int:
    return layer.dim + pair_count(layer) + _SPARE + layer.dim // 2


def fit_block(prober: Prober, room: int) -> Asking[StagedCopy]:
    """It may ask `room` queries."""
    layer, target, bare = prober.layer, prober.target, replace(prober.layer, residual=False)
    linear = yield from asking.one_token(prober)
    size = yield from asking.size_of_scores(prober, linear)
    pairs = yield from asking.heads_apart(prober, linear, size, pair_count(layer))
    heads = value_maps(layer, linear.M, pairs, target)
    fresh = yield from checking.fresh_sequences(prober)
    long = yield from prober.sequences("long/1", *_first_long(prober, room - prober.asked), size)
    scores = ScoreFit(layer, heads, long.X, long.Y - linear.c)
    weights = solve(scores, _CLOSE_SCORES, _SCORE_LEGS, target, "fitting the scores")[0]
    weights, before = joined(layer, weights, heads, pairs, linear.c), np.inf
    del scores
    for number in range(2, 10):
        problem = BlockFit(bare, weights, long, linear.c)
        weights, misfit = solve(problem, _CLOSE_OUTPUTS, _JOINT_LEGS, target, "fitting all weights")
        copy = LayerModel(layer, weights | {QKV + "weight": weights[QKV + "weight"] / prober.units})
        target.checkpoint(copy)
        inside, outside = checking.errors(LayerModel(bare, weights), fresh, target)
        good = evidence.is_pinned(inside) or outside < evidence.GOOD_FUNCTION
        if target.tolerance:
            good = inside <= target.tolerance
        more = _more(long, room - prober.asked)
        if good or not more or misfit < _CLOSE_OUTPUTS or outside > 0.9 * before:
            break
        long += yield from prober.sequences(f"long/{number}", more, long.X.shape[1], size)
        before = outside
    doubt = None if evidence.is_pinned(inside) else _doubt(inside, misfit, problem.floor)
    return StagedCopy(copy, misfit, problem.floor, inside, doubt)


def _first_long(prober: Prober, room: int) -> tuple[int, int]:
    """How many sequences, and how long. Under a causal mask, length makes up for few queries."""
    layer, length = prober.layer, int(READABLE * prober.layer.head_dim)
    tokens = _TOKENS_PER_DIM * layer.dim
    if layer.causal:
        length = max(length, tokens // room)
    length = min(length, _LONGEST, prober.target.max_length or _LONGEST)
    return min(room, tokens // length), length


def _more(long: Observed, room: int) -> int:
    """A small rest of the budget is not worth a round of its own."""
    count = len(long.X)
    more = min((_GROWTH - 1) * count, room, _MOST_NUMBERS // long.X[0].size - count)
    return more if more > count / 4 else 0


def _doubt(inside: float, misfit: float, floor: float) -> AttackFailure:
    if misfit > max(2 * floor, _CLOSE_OUTPUTS):
        return evidence.misses_the_answers(misfit, floor)
    cause = f"the answers show each head's attention only to about {inside:.2g} of its size"
    return evidence.left_open(cause)
