"""The staged route of the method `layer` (ours), for an attention block that returns vectors.

Descent from random weights stalls at pretrained sizes, so algebra finds a start for it.

1. One-token queries give the sum of the heads' value maps (`asking`).
2. Two-token queries split that sum into heads (`values`).
3. Long sequences give each head's scores (`scores`).
4. All weights are fitted together (`joint`). While rounding leaves them open, more is asked.
5. Fresh sequences show how far each head's attention is from the endpoint's (`checking`).
"""

from dataclasses import replace

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import Asking, AttackFailure, NetworkRecovery, Target
from attacks.layer import evidence
from attacks.layer.reading import Reading
from attacks.layer.staged import asking, checking
from attacks.layer.staged.asking import Answered, Asker
from attacks.layer.staged.joint import BlockFit, joined
from attacks.layer.staged.quasi_newton import solve
from attacks.layer.staged.scores import READABLE, ScoreFit
from attacks.layer.staged.values import value_maps
from attention_core.models.architecture import QKV, Architecture
from attention_core.models.layer import LayerModel

_LEAST_DIM = 48  # below it, descent does as well with fewer queries
_LEAST_HEAD = 8  # in dimensions
_PAIRS_PER_DIM, _PAIRS_PER_HEAD = 1.8, 100
_TOKENS_PER_DIM = 64  # in the first round of long sequences
_LONGEST = 128
_SPARE = 100  # queries, for finding the size of the scores and for the check
_GROWTH = 3
_MOST_NUMBERS = 80_000_000  # in all long sequences
_SCORE_LEGS, _JOINT_LEGS = 7, 14
_CLOSE_SCORES, _CLOSE_OUTPUTS = 1e-4, 3e-5  # misfits that are far within every bar
_WEAKNESS = "Other probes may get more from these answers than the staged route's do."


def suits(target: Target, reading: Reading, room: int) -> bool:
    """Whether the answers are a large block's own outputs, whose heads can be read apart."""
    layer = target.architecture
    if not isinstance(layer, Architecture):
        return False
    bare = not (layer.ffn or layer.outputs) and layer.norm == layer.pooling == layer.link == "none"
    large = layer.dim >= max(_LEAST_DIM, layer.heads * layer.head_dim)
    whole = not reading.top_k and target.precision.kind != "label"
    free = not (target.length or target.input_range) and (target.max_length or 8) >= 8
    if not (bare and large and layer.head_dim >= _LEAST_HEAD and whole and free):
        return False
    return room >= layer.dim + _pair_count(layer) + _SPARE + layer.dim // 2


def attack(target: Target, reading: Reading, room: int) -> Asking[tuple[NetworkRecovery, int]]:
    """It may ask `room` queries. It also returns how many it did."""
    layer = target.architecture
    assert isinstance(layer, Architecture)
    asker, bare = Asker(target, layer, reading.noise), replace(layer, residual=False)
    linear = yield from asking.one_token(asker)
    size = yield from asking.size_of_scores(asker, linear)
    pairs = yield from asking.heads_apart(asker, linear, size, _pair_count(layer))
    heads = value_maps(layer, linear.M, pairs, target)
    fresh = yield from checking.fresh_sequences(asker)
    long = yield from asker.sequences("long/1", *_first_long(asker, room - asker.asked), size)
    scores = ScoreFit(layer, heads, long.X, long.Y - linear.c)
    weights = solve(scores, _CLOSE_SCORES, _SCORE_LEGS, target, "fitting the scores")[0]
    weights, before = joined(layer, weights, heads, linear.c), np.inf
    del scores
    for number in range(2, 10):
        problem = BlockFit(bare, weights, long, linear.c)
        weights, misfit = solve(problem, _CLOSE_OUTPUTS, _JOINT_LEGS, target, "fitting all weights")
        copy = LayerModel(layer, weights | {QKV + "weight": weights[QKV + "weight"] / asker.units})
        target.checkpoint(copy)
        inside, outside = checking.errors(LayerModel(bare, weights), fresh, target)
        good = evidence.is_pinned(inside) or outside < evidence.GOOD_FUNCTION
        if target.tolerance:
            good = inside <= target.tolerance
        more = _more(long, room - asker.asked)
        if good or not more or misfit < _CLOSE_OUTPUTS or outside > 0.9 * before:
            break
        long += yield from asker.sequences(f"long/{number}", more, long.X.shape[1], size)
        before = outside
    doubt = None if evidence.is_pinned(inside) else _doubt(inside, misfit, problem.floor)
    diagnostics = {"route": "staged", "misfit": misfit, "error_of_the_answers": problem.floor}
    diagnostics |= {"link": "none", "weak_attack": _WEAKNESS}
    return NetworkRecovery(copy, inside, doubt, reading.noise, None, (), diagnostics), asker.asked


def _pair_count(layer: Architecture) -> int:
    return int(max(_PAIRS_PER_DIM * layer.dim, _PAIRS_PER_HEAD * (layer.heads + 2)))


def _first_long(asker: Asker, room: int) -> tuple[int, int]:
    """How many sequences, and how long. Under a causal mask, length makes up for few queries."""
    layer, length = asker.layer, int(READABLE * asker.layer.head_dim)
    tokens = _TOKENS_PER_DIM * layer.dim
    if layer.causal:
        length = max(length, tokens // room)
    length = min(length, _LONGEST, asker.target.max_length or _LONGEST)
    return min(room, tokens // length), length


def _more(long: Answered, room: int) -> int:
    """A small rest of the budget is not worth a round of its own."""
    count = len(long.X)
    more = min((_GROWTH - 1) * count, room, _MOST_NUMBERS // long.X[0].size - count)
    return more if more > count / 4 else 0


def _doubt(inside: float, misfit: float, floor: float) -> AttackFailure:
    if misfit > max(2 * floor, _CLOSE_OUTPUTS):
        return evidence.misses_the_answers(misfit, floor)
    cause = f"the answers show each head's attention only to about {inside:.2g} of its size"
    advice = "a larger --max-queries, for a closer copy"
    return AttackFailure("estimate", cause, advice, CauseCode.UNDETERMINED)
