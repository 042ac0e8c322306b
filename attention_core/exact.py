"""The model's true value, rounded once.

Scores and values are exact fractions; only the softmax runs in ball arithmetic. An answer is
final when both ends of its ball round alike. A ball can never settle an exact tie or zero, so
those queries are split into an exact fraction and a remainder whose sign decides.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flint import arb, arb_mat, fmpq, fmpz, fmpz_mat

from attention_core.arithmetic import bits_for, to_balls, working_bits
from attention_core.models import Model, TransformerModel
from attention_core.numbers import MIN_EXPONENT, Floats, Numbers
from attention_core.precision import Precision
from attention_core.queries import Queries

_GUARD_BITS = 48
_NEGLIGIBLE_BITS = 2 * bits_for(-MIN_EXPONENT)  # far below anything that a format can show


@dataclass(frozen=True)
class _Scaled:
    """Exact numbers as an integer matrix over one denominator."""

    integers: Any
    denominator: Any

    @classmethod
    def of(cls, numbers: Numbers, rows: int, columns: int) -> "_Scaled":
        integers, places = numbers.scaled_integers()
        return cls(fmpz_mat(rows, columns, integers.ravel().tolist()), fmpz(10) ** places)


@dataclass(frozen=True)
class _Projections:
    """Per token, the numerators of its H scores and H * M values under one attention query."""

    scores: dict[int, list[Any]]
    values: dict[int, list[Any]]
    score_denominator: Any
    value_denominator: Any


class ExactModel:
    """A model's weights as integers, ready to give correctly rounded answers."""

    def __init__(self, model: Model) -> None:
        H, d, M = self._heads, self._dim, self._width = model.value_maps.shape
        self._W = _Scaled.of(model.W.transpose(1, 0, 2), d * H, d)
        self._b = _Scaled.of(model.b.transpose(1, 0), d * H, 1)
        self._A = _Scaled.of(model.value_maps.transpose(1, 0, 2), d, H * M)
        self._offset = fmpq(*model.offset.decimals()[0].as_integer_ratio())
        self._w = model.w if isinstance(model, TransformerModel) else None

    def rounded(
        self,
        queries: Queries,
        precision: Precision,
        noise: Floats | None = None,
        on_near_tie: Callable[[], None] | None = None,
    ) -> list[str]:
        """Each true output, plus its `noise`, rounded to `precision`.

        `on_near_tie` is called before each answer that needs the slow path. It may raise.
        """
        shifts = [self._offset] * len(queries)
        if noise is not None:
            shifts = [self._offset + fmpq(*x.as_integer_ratio()) for x in noise.tolist()]
        groups: dict[int, dict[int, Counter[int]]] = defaultdict(dict)
        for position, sequence in enumerate(queries.index_lists()):
            groups[sequence[-1]][position] = Counter(sequence)
        integers, places = queries.tokens.scaled_integers()
        bits = bits_for(max(precision.digits, 16)) + _GUARD_BITS
        answers = [""] * len(queries)
        for last, group in groups.items():
            used = list({token for counts in group.values() for token in counts})
            projections = self._project(integers, fmpz(10) ** places, used, last)
            with working_bits(bits):
                balls = self._balls(projections, list(group.values()), last)
                for (position, counts), ball in zip(group.items(), balls, strict=True):
                    shift = shifts[position]
                    answer = _round_ball(ball + shift, precision)
                    if not answer and on_near_tie:
                        on_near_tie()
                    answers[position] = answer or self._settle(
                        projections, counts, shift, precision, bits
                    )
        return answers

    def _project(self, integers: Any, denominator: Any, used: list[int], last: int) -> _Projections:
        d, W, b = self._dim, self._W, self._b
        x = fmpz_mat(len(used), d, integers[used].ravel().tolist())
        q = fmpz_mat(d, 1, integers[last].tolist())
        a = W.integers * q * b.denominator + b.integers * (W.denominator * denominator)
        scores = x * fmpz_mat(d, self._heads, a.entries())
        return _Projections(
            dict(zip(used, scores.tolist(), strict=True)),
            dict(zip(used, (x * self._A.integers).tolist(), strict=True)),
            W.denominator * b.denominator * denominator**2,
            self._A.denominator * denominator,
        )

    def _balls(self, seen: _Projections, group: list[Counter[int]], last: int) -> list[Any]:
        """The outputs, less the offset, of sequences that share their last token."""
        unit, base = 1 / arb(seen.score_denominator), seen.scores[last]
        odds = {
            token: [((s - s0) * unit).exp() for s, s0 in zip(scores, base, strict=True)]
            for token, scores in seen.scores.items()
        }
        if self._w is not None:
            return self._transformer_balls(seen, group, odds, to_balls(self._w))
        weighted = {
            token: [r * c for r, c in zip(odds[token], values, strict=True)]
            for token, values in seen.values.items()
        }
        scale, zero = 1 / arb(seen.value_denominator), arb(0)
        return [
            sum(map(arb.__truediv__, _total(weighted, counts), _total(odds, counts)), zero) * scale
            for counts in group
        ]

    def _transformer_balls(
        self,
        seen: _Projections,
        group: list[Counter[int]],
        odds: dict[int, list[Any]],
        w: list[Any],
    ) -> list[Any]:
        H, M = self._heads, self._width
        values = {token: arb_mat(H, M, row) for token, row in seen.values.items()}
        balls = []
        for counts in group:
            totals, hidden = _total(odds, counts), arb_mat(1, M)
            for token, n in counts.items():
                alpha = [n * r / total for r, total in zip(odds[token], totals, strict=True)]
                hidden += arb_mat(1, H, alpha) * values[token]
            twice = sum(w_j * (y + abs(y)) for w_j, y in zip(w, hidden.entries(), strict=True))
            balls.append(twice / (2 * seen.value_denominator))
        return balls

    def _settle(
        self, seen: _Projections, counts: Counter[int], shift: Any, precision: Precision, bits: int
    ) -> str:
        """Round a value that lies on or very near a rounding boundary."""
        ceiling = 4 * bits + 2 * (seen.score_denominator.bit_length() + 512)
        while True:
            with working_bits(bits):
                fraction, remainder = self._split(seen, counts)
                fraction += shift
                ends = (remainder.lower(), remainder.upper())
                if bits >= ceiling:  # heads cancel each other exactly, as W and -W can
                    ends = (arb(0) if remainder.contains(0) else remainder.mid(),) * 2
                low, high = (fraction + _as_fraction(end) for end in ends)
            answer = precision.round_ratio(int(low.p), int(low.q))
            if low == high or answer == precision.round_ratio(int(high.p), int(high.q)):
                return answer
            bits = min(ceiling, 4 * bits)

    def _split(self, seen: _Projections, counts: Counter[int]) -> tuple[Any, Any]:
        """The output as the mean value of each head's top-scoring tokens, and what is left."""
        M = self._width
        fractions, remainders = [fmpq(0)] * M, [arb(0)] * M
        for h in range(self._heads):
            levels: dict[Any, list[int]] = defaultdict(list)
            for token in counts:
                levels[seen.scores[token][h]].append(token)
            top = max(levels)
            sizes = {s: sum(counts[token] for token in tokens) for s, tokens in levels.items()}
            odds = {s: sizes[s] * arb(fmpq(s - top, seen.score_denominator)).exp() for s in levels}
            total = sum(odds.values())
            for j in range(M):
                means = {
                    s: fmpq(
                        sum(counts[token] * seen.values[token][h * M + j] for token in tokens),
                        sizes[s] * seen.value_denominator,
                    )
                    for s, tokens in levels.items()
                }
                fractions[j] += means[top]
                remainders[j] += sum(odds[s] * (means[s] - means[top]) for s in levels) / total
        if self._w is None:
            return fractions[0], remainders[0]
        fraction, remainder = fmpq(0), arb(0)
        for weight, exact, rest in zip(self._w.decimals(), fractions, remainders, strict=True):
            w_j, y = fmpq(*weight.as_integer_ratio()), rest + exact
            if y > 0:
                fraction, remainder = fraction + w_j * exact, remainder + rest * w_j
            elif not y <= 0:
                remainder += (y + abs(y)) * w_j / 2
        return fraction, remainder


def _total(rows: dict[int, list[Any]], counts: Counter[int]) -> list[Any]:
    """Per head, the sum of a row for each token of the sequence."""
    total: list[Any] | None = None
    for token, n in counts.items():
        row = rows[token] if n == 1 else [x * n for x in rows[token]]
        total = row if total is None else list(map(arb.__add__, total, row))
    return total or []


def _round_ball(ball: Any, precision: Precision) -> str | None:
    if not ball.is_finite() or ball.rel_accuracy_bits() < 8:
        return None
    (low, low_shift), (high, high_shift) = ball.lower().man_exp(), ball.upper().man_exp()
    if not -_NEGLIGIBLE_BITS < low_shift < _NEGLIGIBLE_BITS:
        return None
    answer = precision.round_ratio(*_ratio(int(low), int(low_shift)))
    return answer if answer == precision.round_ratio(*_ratio(int(high), int(high_shift))) else None


def _ratio(mantissa: int, shift: int) -> tuple[int, int]:
    return (mantissa << shift, 1) if shift >= 0 else (mantissa, 1 << -shift)


def _as_fraction(point: Any) -> Any:
    """An exact ball's value. Of a vanishing one only the sign matters, and only that is kept."""
    mantissa, shift = map(int, point.man_exp())
    if shift + mantissa.bit_length() < -_NEGLIGIBLE_BITS:
        mantissa, shift = (1 if mantissa > 0 else -1), -_NEGLIGIBLE_BITS
    return fmpq(*_ratio(mantissa, shift))
