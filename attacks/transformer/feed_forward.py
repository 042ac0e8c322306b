"""The rounds of the feed-forward stage.

Each round is random sequences. It first tests the copy, then joins the answers to be fitted, so
nothing is wasted, and no round depends on an earlier answer for more than its size.
"""

from decimal import Decimal
from typing import Any

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import (
    AttackFailure,
    Conversation,
    NoMoreQueries,
    Recovery,
    Round,
)
from attacks.transformer.checks import check_for_hidden_head, hidden_head
from attacks.transformer.fitting import LayerFit
from attacks.transformer.heads import HeadStage
from attention_core import closeness
from attention_core.models.transformer import TransformerModel
from attention_core.numbers import rms

_CHECK_SIZE = 2000
_SMALLEST_CHECK = 256  # a round that the budget cuts below this confirms nothing
_MOST_ROUNDS = 8
_MOST_NUMBERS = 20_000_000  # answers times H d, which bounds the memory
_AFFORDABLE = 50_000  # answers spent on sharpening W, if the user sets no budget
_MARGIN = 3.0


def recover_feed_forward(heads: HeadStage) -> Conversation:
    """Ask until a round of fresh sequences confirms the copy, or more answers stop helping."""
    if not len(heads.W):
        return (yield from _without_heads(heads))
    target, D = heads.target, len(heads.W) * heads.target.dim
    size = 256 + 48 * D + (0 if target.rank else 2 * heads.W.values.size)
    fit = LayerFit(heads, (yield Round("neurons/0", heads.draw(size, "0"))))
    fit.improve()
    if not fit.explained:
        yield from check_for_hidden_head(heads, fit.answer_noise)
    history: list[dict[str, Any]] = []
    confirmed = 0
    for n in range(1, _MOST_ROUNDS + 1):
        size = _CHECK_SIZE if fit.explained and not confirmed else max(_CHECK_SIZE, len(fit))
        try:
            fresh = yield Round(f"neurons/{n}", heads.draw(size, str(n)), optional=True)
        except NoMoreQueries:
            break
        missed, miss = fit.misses(fresh)
        history.append({"fitted": len(fit), "width": fit.width, "missed": missed, "miss": miss})
        passed = fit.explained and not missed
        confirmed = confirmed + len(fresh.queries) if passed else 0
        fit.add(fresh)
        # A layer that is merely wide is predicted better with each doubling of the answers.
        if not fit.explained and n > 2 and miss > 0.8 * history[-3]["miss"]:
            break
        if confirmed > len(fresh.queries):
            fit.polish()
        else:
            fit.improve()
        if confirmed >= _SMALLEST_CHECK and fit.explained:
            recovery = _conclusion(heads, fit, confirmed, history)
            if not _worth_more_answers(heads, recovery, fit):
                return recovery
        if 2 * len(fit) * D > _MOST_NUMBERS:
            break
    return _conclusion(heads, fit, confirmed, history)


def _worth_more_answers(heads: HeadStage, recovery: Recovery, fit: LayerFit) -> bool:
    """Whether W is short of the goal, by a factor that affordable answers can make up."""
    error, relative = float(recovery.error), float(recovery.relative_error or 0)
    shortfall = closeness.shortfall(max(error, relative), _MARGIN)
    if heads.target.tolerance:
        shortfall = max(shortfall, error / heads.target.tolerance)
    if shortfall <= 1:
        return False
    refitted = error if fit.refits_W else fit.errors(with_W=True)[0]
    needed = len(fit) * max(2, (shortfall * refitted / error) ** 2)
    return needed <= (heads.target.budget or _AFFORDABLE)


def _conclusion(
    heads: HeadStage, fit: LayerFit, confirmed: int, history: list[dict[str, Any]]
) -> Recovery:
    model, (refitted_error, value_error) = fit.model(), fit.errors(with_W=fit.refits_W)
    score_error = Decimal(refitted_error) if fit.refits_W else heads.score_error
    return Recovery(
        model,
        error=score_error,
        score_error=score_error,
        value_error=value_error,
        relative_error=closeness.relative(score_error, rms(model.W.values)),
        margin=_MARGIN if fit.refits_W else heads.recovery.margin,
        noise=heads.noise,
        roundoff=fit.roundoff,
        scale=heads.scale,
        doubt=_doubt(fit, confirmed),
        remarks=(*heads.recovery.remarks, *_remarks(fit, model)),
        diagnostics={
            **heads.recovery.diagnostics,
            "feed_forward": {
                "neurons": fit.width,
                "units": len(model.w),
                "residual": fit.residual,
                "floor": fit.floor,
                "neuron_error": value_error,
                "refitted_W": fit.refits_W,
                "confirmed_on": confirmed,
                "checks": history,
            },
        },
    )


def _doubt(fit: LayerFit, confirmed: int) -> AttackFailure | None:
    if not fit.explained:
        return AttackFailure(
            "feed-forward",
            f"the best layer found, of {fit.width} neurons, misses {len(fit):,} answers by "
            f"{fit.residual:.1e} of their size, where their precision explains {fit.floor:.1e}",
            "checking that the layer is a ReLU without biases, --compute or --noise if the "
            "answers are rougher than their format, a larger --max-heads, or another --seed",
            CauseCode.NOT_CONVERGED,
        )
    if confirmed < _SMALLEST_CHECK:
        cause = "no round of fresh sequences has confirmed the layer, so a neuron may be missing"
        return AttackFailure("feed-forward", cause, "another --seed", CauseCode.UNDETERMINED)
    return None


def _remarks(fit: LayerFit, model: TransformerModel) -> list[str]:
    remarks = [
        f"The copy has {fit.width} neurons. It is the same function, not the same A and w; the "
        "error estimate is that of W."
    ]
    if len(model.w) > fit.width:
        remarks.append("Two more units carry a linear term that the neurons' signs leave over.")
    return remarks


def _without_heads(heads: HeadStage) -> Conversation:
    """The odd part is zero. So is the whole function, unless every head is hidden."""
    reply = yield Round("neurons/0", heads.draw(_SMALLEST_CHECK, "0"))
    if (np.abs(reply.answers.values) > 6 * heads.noise + 4 * reply.rounding).any():
        raise hidden_head("T(X) - T(-X) is zero but T(X) is not")
    model = TransformerModel(heads.W, np.zeros((0, heads.target.dim, 1)), [0])
    return Recovery(model, error=0.0, noise=heads.noise)
