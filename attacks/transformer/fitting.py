"""One least-squares fit of the feed-forward layer, and of W where the answers improve on it."""

from dataclasses import dataclass, replace

import numpy as np

from attacks.conversation import Reply
from attacks.solvers.outer_products import LEAST_DAMPING, OuterJacobian, fitted, solve
from attacks.transformer.heads import HeadStage, largest_norms, pooling
from attacks.transformer.neurons import Layer, Search
from attacks.transformer.orientation import relu_units
from attention_core.models.transformer import TransformerModel
from attention_core.numbers import Floats, rms
from attention_core.queries import Queries

MAX_WIDTH = 512
_ANSWERS_PER_UNKNOWN = 2.5
_MOST_CYCLES = 30
_ERROR_DRAWS = 5


@dataclass(frozen=True)
class _ScoresAndLayer:
    W: Floats
    layer: Layer


class LayerFit:
    """The answers so far, and the best Transformer for them.

    The layer is homogeneous, so a point and its answer may be scaled together. That evens out the
    sequences' sizes; residuals and noise are in those units, in which answers have size about 1.
    """

    def __init__(self, heads: HeadStage, first: Reply) -> None:
        self._heads, self._rng = heads, heads.target.random("transformer/search")
        self._queries, self._answers = first.queries, first.answers.values
        self._rounding = first.rounding
        self._usual_norm = float(np.median(largest_norms(first.queries))) or 1.0
        weights = self._weights(first.queries)
        self._unit = rms(self._answers * weights) or 1.0
        Z = pooling(heads.W.values).pooled(first.queries).reshape(len(weights), -1)
        _, spread, axes = np.linalg.svd(Z * weights[:, None], full_matrices=False)
        self._whitening = axes.T * len(Z) ** 0.5 / np.maximum(spread, 1e-9 * spread[0] + 1e-100)
        D = Z.shape[1]
        self._state = _ScoresAndLayer(
            heads.W.values, Layer(np.zeros((0, D)), np.zeros(0), np.zeros(D))
        )
        self.refits_W = False

    def __len__(self) -> int:
        return len(self._answers)

    @property
    def width(self) -> int:
        return self._state.layer.width

    @property
    def residual(self) -> float:
        """The rms misfit, allowing for the noise that the unknowns absorb."""
        return rms(self._residuals(self._state)) * self._inflation

    @property
    def floor(self) -> float:
        """The rms misfit that rounding, noise and the error of a fixed W explain."""
        return rms(self._deviations(self._queries, self._rounding))

    @property
    def answer_noise(self) -> float:
        """`floor`, in the endpoint's own units."""
        return self.floor * self._unit

    @property
    def explained(self) -> bool:
        """Whether the misfit is noise: a rarely firing neuron shows only in the worst answer."""
        deviations = self._deviations(self._queries, self._rounding)
        at_floor = self.residual <= 1.5 * rms(deviations)
        return at_floor and not _outliers(self._residuals(self._state), deviations)

    @property
    def roundoff(self) -> float:
        """As a share of `magnitude`, which adds up H M d terms whose errors partly cancel."""
        terms = max(1, self.width) * len(self._whitening)
        return float(max(self._heads.roundoff / terms**0.5, 2.0**-53))

    def add(self, reply: Reply) -> None:
        self._queries = Queries.concatenate([self._queries, reply.queries])
        self._answers = np.append(self._answers, reply.answers.values)
        self._rounding = np.append(self._rounding, reply.rounding)

    def improve(self) -> None:
        """Add neurons for as long as they help and the answers can determine them."""
        D, idle = len(self._whitening), 0
        capacity = min(MAX_WIDTH, int(len(self) / (_ANSWERS_PER_UNKNOWN * D)) - 1)
        self._settle(self._state.layer)
        for _ in range(_MOST_CYCLES):
            self._heads.target.progress("neurons found, of the most that fit", self.width, capacity)
            search, before = self._search(), self._state
            goal, each = search.loss(before.layer), search.insignificant(before.layer)
            count = min(1 if self.explained else max(6, self.width // 2), capacity - self.width)
            if count < 1 or goal <= each:
                break
            self._settle(search.grown(before.layer, count))
            loss = rms(self._residuals(self._state)) ** 2
            idle = idle + 1 if loss > 0.8 * goal else 0
            added = self.width - before.layer.width
            useless = loss > goal - min(goal / 2, each * max(1, added))
            if useless:
                self._state = before
            if idle >= (1 if useless and self.explained else 3):
                break
        if self.explained:
            self._settle(self._search().thinned(self._state.layer))

    def polish(self) -> None:
        """Take new answers into account, with the neurons that there are."""
        self._settle(self._state.layer)

    def misses(self, fresh: Reply) -> tuple[int, float]:
        """How many fresh answers the copy misses by more than noise explains, and its rms miss."""
        outputs = self.model().in_floats().outputs(fresh.queries)
        missed = (outputs - fresh.answers.values) * self._weights(fresh.queries) / self._unit
        return _outliers(missed, self._deviations(fresh.queries, fresh.rounding)), rms(missed)

    def model(self) -> TransformerModel:
        negligible = 2 * min(self.floor, max(self.residual, 1e-14))
        return self._transformer(*relu_units(self._state.layer, negligible))

    def errors(self, *, with_W: bool) -> tuple[float, float]:
        """The likely largest errors of W (0 unless `with_W`) and of a neuron's weights.

        The residuals, with random signs, are as good a draw of the noise as the real one was.
        """
        residuals = self._residuals(self._state) * self._inflation
        steps = self._score_steps(self._state)
        blocks = self._blocks(self._state, steps)
        draws = []
        for _ in range(_ERROR_DRAWS):
            noise = residuals * self._rng.choice([-1, 1], len(self))
            changes = solve(blocks[: 1 + with_W], noise, LEAST_DAMPING, iterations=150)
            scores = np.abs(changes[1] * steps[:, None]).max() if with_W else 0.0
            draws.append((scores, np.abs(2 * self._unit * changes[0] @ self._whitening.T).max()))
        scores, values = np.sqrt(np.mean(np.square(draws), axis=0))
        return float(scores), float(values)

    def _settle(self, layer: Layer) -> None:
        """Descend in the neurons, then in W too if its error could be what is left."""
        search = self._search()
        self._state = state = replace(self._state, layer=search.settled(layer))
        before = rms(self._residuals(state))
        if len(self) < 2 * (self._unknowns + state.W.size * (not self.refits_W)):
            return
        if not self.refits_W and 100 * rms(self._score_deviations(self._queries)) < before:
            return
        steps = self._score_steps(state)

        def moved(old: _ScoresAndLayer, changes: list[Floats]) -> _ScoresAndLayer:
            W = old.W + (changes[1] * steps[:, None]).reshape(old.W.shape)
            return _ScoresAndLayer(W, old.layer.moved(changes[0]))

        joint = fitted(state, self._residuals, lambda s: self._blocks(s, steps), moved, 15)
        # Fitting pure noise gains a share of (unknowns / answers). Unless it gains clearly more,
        # the head stage knew W better than these answers do.
        gain = 1 - (rms(self._residuals(joint)) / max(before, 1e-300)) ** 2
        by_chance = (state.W.size + 4) / (len(self) - self._unknowns)
        if self.refits_W or (gain > min(0.8, 2.5 * by_chance) and before > 1e-14):
            self._state, self.refits_W = joint, True

    @property
    def _unknowns(self) -> int:
        return (self.width + 1) * len(self._whitening) + self.refits_W * self._state.W.size

    @property
    def _inflation(self) -> float:
        return float(max(0.1, 1 - self._unknowns / len(self)) ** -0.5)

    def _weights(self, queries: Queries) -> Floats:
        return 1 / np.maximum(1.0, largest_norms(queries) / self._usual_norm)

    def _points(self, W: Floats, queries: Queries) -> Floats:
        Z = pooling(W).pooled(queries).reshape(len(queries), -1)
        return np.asarray((Z * self._weights(queries)[:, None]) @ self._whitening)

    def _outputs(self) -> Floats:
        return np.asarray(self._answers * self._weights(self._queries) / self._unit)

    def _search(self) -> Search:
        return Search(self._points(self._state.W, self._queries), self._outputs(), self._rng)

    def _residuals(self, state: _ScoresAndLayer) -> Floats:
        return self._outputs() - state.layer.outputs(self._points(state.W, self._queries))

    def _score_factors(self, state: _ScoresAndLayer, queries: Queries) -> tuple[Floats, Floats]:
        """An output's derivative in W_h is m_h q^T: the stacked m_h, and q."""
        (H, d, _), starts = state.W.shape, queries.offsets[:-1]
        x = queries.tokens.values[queries.indices]
        alpha = pooling(state.W).attention_weights(queries)
        slopes = state.layer.gradients(self._points(state.W, queries)) @ self._whitening.T
        slopes = (slopes * self._weights(queries)[:, None]).reshape(-1, H, d)
        c = np.einsum("ihe,ie->ih", np.repeat(slopes, queries.lengths, axis=0), x)
        c -= np.repeat(np.add.reduceat(alpha * c, starts), queries.lengths, axis=0)
        moments = np.add.reduceat((alpha * c)[:, :, None] * x[:, None], starts)
        q = queries.tokens.values[queries.last]
        sizes = np.sqrt(np.mean(q**2, axis=1, keepdims=True)) + 1e-300
        return moments.reshape(len(q), -1) * sizes, q / sizes

    def _score_steps(self, state: _ScoresAndLayer) -> Floats:
        """Per row of W, the change that moves the outputs by about 1."""
        moments = self._score_factors(state, self._queries)[0]
        return np.asarray(1 / (np.sqrt(np.mean(moments**2, axis=0)) + 1e-100))

    def _blocks(self, state: _ScoresAndLayer, steps: Floats) -> list[OuterJacobian]:
        moments, q = self._score_factors(state, self._queries)
        neurons = state.layer.block(self._points(state.W, self._queries))
        return [neurons, OuterJacobian(moments * steps, q)]

    def _score_deviations(self, queries: Queries) -> Floats:
        """How far the head stage's error in W may move each output."""
        moments, q = self._score_factors(self._state, queries)
        reach = np.linalg.norm(moments, axis=1) * np.linalg.norm(q, axis=1)
        return np.asarray(float(self._heads.score_error) * reach)

    def _deviations(self, queries: Queries, rounding: Floats) -> Floats:
        """The standard deviation of each output's misfit, if the model is right."""
        layer, heads = self._state.layer, self._heads
        units = 2 * np.vstack([layer.kinks, layer.linear / 2])
        magnitude = self._transformer(units, np.ones(len(units))).in_floats().magnitude(queries)
        noise = np.hypot(np.hypot(rounding, heads.noise), self.roundoff * magnitude)
        scores = 0.0 if self.refits_W else self._score_deviations(queries)
        return np.asarray(np.hypot(noise * self._weights(queries) / self._unit, scores) + 1e-15)

    def _transformer(self, units: Floats, w: Floats) -> TransformerModel:
        A = (self._unit * self._whitening @ units.T).reshape(*self._state.W.shape[:2], -1)
        return TransformerModel(self._state.W if self.refits_W else self._heads.W, A, w)


def _outliers(misses: Floats, deviations: Floats) -> int:
    """The copy's own error is spread over all answers, so the typical deviation is added."""
    return int((~(np.abs(misses) <= 8 * np.hypot(deviations, rms(deviations)))).sum())
