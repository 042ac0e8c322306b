"""Two small experiments that name the cause of a misfit, and stop a hopeless search early."""

from dataclasses import replace
from decimal import Decimal

import numpy as np

from attacks.causes import CauseCode
from attacks.conversation import Asking, AttackFailure, Round
from attacks.transformer.heads import HeadStage, largest_norms, pooling, score_reach
from attacks.transformer.odd_part import differences, with_negatives
from attention_core.evaluation.rounded import Evaluator
from attention_core.numbers import Floats, Numbers
from attention_core.precision import MAX_DIGITS, Precision
from attention_core.queries import Queries

_PAIRS = 24
_SLACK = 100  # these checks only save time, so they must never stop a run that could succeed


def check_odd_part(heads: HeadStage) -> Asking[None]:
    """Hold the heads to fresh differences, at full precision: some methods ask nothing twice."""
    target, model = heads.target, heads.recovery.model
    reply = differences((yield Round("odd-check", with_negatives(heads.draw(_PAIRS, "odd")))))
    queries, digits = reply.queries, min(MAX_DIGITS, max(11, int(target.digits) + 4))
    outputs = Evaluator(model).answers(queries, Precision.parse(f"digits:{digits}"))
    magnitude = model.in_floats().magnitude(queries) + np.abs(reply.answers.values)
    noise = 8 * (reply.rounding + 2 * heads.noise) + _SLACK * heads.roundoff * magnitude
    to_scores = score_reach(queries) * np.linalg.norm(model.value_maps.values)
    to_values = largest_norms(queries) * model.heads
    last_digit = Decimal(10) ** (6 - digits)  # stands in where `rounding` underflows
    wrong = sum(
        abs(miss)
        > Decimal(n)
        + _SLACK * last_digit * Decimal(m if digits > 300 else 0)
        + 20 * (heads.score_error * Decimal(s) + heads.value_error * Decimal(v))
        for miss, n, m, s, v in zip(
            (outputs - reply.answers).decimals(),
            *(part.tolist() for part in (noise, magnitude, to_scores, to_values)),
            strict=True,
        )
    )
    if wrong > 1:
        raise AttackFailure(
            "heads",
            f"the heads miss T(X) - T(-X) on {wrong} of {len(queries)} fresh sequences",
            "a larger --heads, --max-heads or --rank, or checking that the endpoint is one "
            "Transformer layer without biases",
            CauseCode.WRONG_MODEL,
        )


def check_for_hidden_head(heads: HeadStage, noise: float) -> Asking[None]:
    """Ask about twins: other tokens with the same z_h, which only a further head can tell apart.

    `noise` is the typical error of one answer.
    """
    length = len(heads.W) + 3
    if length > (heads.target.max_length or length):
        return
    reply = yield Round("twins", _twins(heads, length))
    answers, queries = reply.answers.values, reply.queries
    Z = pooling(heads.W.values).pooled(queries).reshape(len(queries), -1)
    apart = np.linalg.norm(Z[::2] - Z[1::2], axis=1)
    apart += (float(heads.score_error) * score_reach(queries) + 1e-15 * largest_norms(queries))[::2]
    slope = np.linalg.norm(answers) / np.linalg.norm(largest_norms(queries))
    allowed = _SLACK * slope * apart + 12 * (noise + reply.rounding[::2])
    if (np.abs(answers[::2] - answers[1::2]) > allowed).sum() > _PAIRS / 4:
        raise hidden_head("sequences that all known heads pool alike get different answers")


def hidden_head(evidence: str) -> AttackFailure:
    return AttackFailure(
        "feed-forward",
        f"{evidence}, so the odd part hides a head (A_h w = 0, or nearly so)",
        "a larger --heads or --max-heads if one head is merely weak; no method here recovers a "
        "head that is wholly hidden",
        CauseCode.HIDDEN_HEAD,
    )


def _twins(heads: HeadStage, length: int) -> Queries:
    target, W = heads.target, heads.W.values
    rng = target.random("transformer/twins")
    X = np.array(heads.draw(_PAIRS, "twin starts", length).arrays())
    if target.max_norm:
        X[:, :-1] /= 2  # leaves room to move
    twin = X.copy()
    twin[:, :-1] += (
        0.3 * X[:, :-1].std(axis=(1, 2), keepdims=True) * rng.normal(size=X.shape)[:, 1:]
    )
    goal, size = _pooled_and_slopes(W, X)[0], np.linalg.norm(X[:, :-1], axis=(1, 2))
    for _ in range(30):
        Z, slopes = _pooled_and_slopes(W, twin)
        step = (np.linalg.pinv(slopes) @ (goal - Z)[:, :, None])[:, :, 0]
        step /= np.maximum(1, 5 * np.linalg.norm(step, axis=1) / (size + 1e-300))[:, None]
        twin[:, :-1] += step.reshape(len(X), length - 1, -1)
    pairs = Queries.of(np.stack([X, twin], axis=1).reshape(-1, length, target.dim))
    return replace(pairs, tokens=Numbers(target.admissible(pairs.tokens.values)))


def _pooled_and_slopes(W: Floats, X: Floats) -> tuple[Floats, Floats]:
    """Z for equally long sequences, and its derivative in all tokens but the last."""
    (count, length, d), queries = X.shape, Queries.of(X)
    alpha = pooling(W).attention_weights(queries).reshape(count, length, len(W))
    z, a = np.einsum("nih,nie->nhe", alpha, X), np.einsum("hef,nf->nhe", W, X[:, -1])
    # dz_h / dx_i = alpha_hi (I + (x_i - z_h) a_h^T)
    bend = np.einsum("nhie,nhf->nheif", X[:, None] - z[:, :, None], a) + np.eye(d)[:, None]
    slopes = np.einsum("nih,nheif->nheif", alpha, bend)[:, :, :, :-1]
    return z.reshape(count, -1), slopes.reshape(count, len(W) * d, -1)
