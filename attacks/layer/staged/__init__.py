"""The staged routes of the method `layer` (ours), for layers that return a vector per token.

Descent from random weights stalls at pretrained sizes, so algebra finds a start for it. There is
one route for an attention block (`block`), and one for a whole post-norm layer (`whole`).
"""

from collections.abc import Callable

from numpy.linalg import LinAlgError
from scipy.sparse.linalg import ArpackError

from attacks.causes import CauseCode
from attacks.conversation import Asking, AttackFailure, Target
from attacks.layer.reading import Reading
from attacks.layer.staged import block, whole
from attacks.layer.staged.asking import Prober
from attacks.layer.staged.found import StagedCopy
from attention_core.models.architecture import Architecture

Route = Callable[[Prober, int], Asking[StagedCopy]]

# Below these dimensions, descent does as well with fewer queries.
_LEAST_BLOCK, _LEAST_WHOLE = 48, 128
_LEAST_HEAD = 8  # dimensions
_LEAST_LENGTH = 8
_DIGITS_FOR_WHOLE = 6


def route(target: Target, reading: Reading, room: int) -> Route | None:
    """The one that suits the architecture, the endpoint's limits and a budget of `room`."""
    layer = target.architecture
    if not isinstance(layer, Architecture) or layer.outputs or reading.top_k:
        return None
    vectors = layer.pooling == layer.link == "none" and target.precision.kind != "label"
    apart = layer.head_dim >= _LEAST_HEAD and layer.heads * layer.head_dim <= layer.dim
    confined = target.length or target.input_range or (target.max_length or 8) < _LEAST_LENGTH
    if confined or not (vectors and apart):
        return None
    if layer.norm == "none" and not layer.ffn and layer.dim >= _LEAST_BLOCK:
        return block.fit_block if room >= block.least_queries(layer) else None
    bert = (layer.norm, layer.norm_position, layer.residual, layer.bias) == (
        "layer",
        "post",
        True,
        True,
    )
    bert &= layer.ffn > 0 and layer.kv_heads == layer.heads and not (layer.causal or layer.gated)
    precise = target.digits >= _DIGITS_FOR_WHOLE and not (reading.noise or target.max_norm)
    if bert and precise and layer.dim >= _LEAST_WHOLE and room >= whole.least_queries(layer):
        return whole.fit_whole
    return None


def attack(
    route: Route, target: Target, reading: Reading, room: int
) -> Asking[tuple[StagedCopy, int]]:
    """What it found, and how many queries that took."""
    assert isinstance(target.architecture, Architecture)
    prober = Prober(target, target.architecture, reading.noise)
    try:
        return (yield from route(prober, room)), prober.asked
    except (LinAlgError, ArpackError):
        cause = "the answers show no heads that could be told apart"
        advice = "checking the architecture, or --inputs with a sample of real inputs"
        raise AttackFailure("fit", cause, advice, CauseCode.NO_SIGNAL) from None
