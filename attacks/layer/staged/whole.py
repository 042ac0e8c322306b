"""The staged route for a whole post-norm layer of pretrained size, as in BERT.

1. The value maps come first (`linearised`). With them, descent no longer stalls on the attention.
2. One-token queries are chosen so that the neurons' inputs point in all directions alike. Short
   sequences show the scores. A student with spare neurons descends on both.
3. A neuron that rarely fires on such probes may matter most on real inputs. So further probes lean
   towards the student's own neurons.
4. The spare neurons are dropped, and the student settles.
"""

import hashlib
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from attacks.conversation import Asking, Target
from attacks.layer import evidence, widening
from attacks.layer.descent import Rates, descend
from attacks.layer.lessons import Batch, Lessons
from attacks.layer.losses import Loss
from attacks.layer.soap import Array
from attacks.layer.staged.asking import Asker
from attacks.layer.staged.found import Found
from attacks.layer.staged.linearised import values_behind_norms
from attacks.layer.staged.values import pair_count
from attacks.layer.student import LayerStudent, Sizes, drawn
from attention_core.models.architecture import DOWN, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.numbers import Floats, rms
from attention_core.torch_layer import MIRRORED

# Tuned on layer 0 of all-MiniLM-L6-v2.
_FINDING = Rates(steps=1300, rate=5e-3, fall=4, level=0.7)
_LEANING = Rates(steps=700, rate=3e-3, fall=20, level=0.3)
_NARROW = Rates(steps=400, rate=1e-3, fall=5, level=0.3)
_SETTLE = Rates(steps=900, rate=5e-4, fall=50, level=0.1)
_RATES = {QKV: 0.4, OUT: 0.2, MIRRORED: 5.0, NORM1: 3.0, NORM2: 3.0}  # times the usual rate
_WIDER = 4 / 3
_ALONE_PER_NEURON = (80, 50)  # one-token queries, in steps 2 and 3
_SEQUENCES_PER_DIM = (50, 25)
_LENGTH, _SIZES = 4, (0.5, 1.4)
_LEAN = 8.0  # at most, in standard deviations of a neuron's input
_ROUND_NUMBERS = 8_000_000
_BATCH_TOKENS = 1024


class _Plain(Loss):
    def wanted(self, y: Floats, sd: Floats) -> Floats:
        return y

    def residuals(self, outputs: Tensor, wanted: Tensor) -> Tensor:
        return outputs - wanted


class _Vectors(Lessons):
    """Precise answers, kept in float32 and with nothing beside them, since they are so many."""

    def __init__(self) -> None:
        self.loss, self._groups, self.digest = _Plain("none", "none"), [], ""

    def add(self, X: Floats, Y: Floats) -> None:
        self._groups.append((torch.tensor(X, dtype=torch.float32), torch.tensor(Y).float()))
        self.digest = hashlib.sha256(self.digest.encode() + Y[-1].tobytes()).hexdigest()[:16]
        self.counts = np.array([len(X) for X, _ in self._groups])

    def sample(self, rng: np.random.Generator) -> Batch:
        tokens = np.array([X[..., 0].numel() for X, _ in self._groups])
        X, Y = self._groups[rng.choice(len(tokens), p=tokens / tokens.sum())]
        chosen = torch.from_numpy(rng.integers(len(X), size=_BATCH_TOKENS // X.shape[1]))
        return X[chosen], Y[chosen]

    @property
    def some_outputs(self) -> Floats:
        return self._groups[0][1].flatten(0, 1).double().numpy()


def least_queries(layer: Architecture) -> int:
    return _usual_probes(layer) // 4 + pair_count(layer)


def _usual_probes(layer: Architecture) -> int:
    return layer.ffn * sum(_ALONE_PER_NEURON) + layer.dim * sum(_SEQUENCES_PER_DIM)


def fit_whole(asker: Asker, room: int) -> Asking[Found]:
    """It may ask `room` queries."""
    layer, target, lessons = asker.layer, asker.target, _Vectors()
    outputs, values, A = yield from values_behind_norms(asker)
    share, to_tokens = (
        min(1.0, (room - asker.asked) / _usual_probes(layer)),
        np.linalg.pinv(A, 1e-3).T,
    )

    def ask(step: int, directions: Floats) -> Asking[None]:
        rng = target.random(f"probes/{step}")
        counts = layer.ffn * _ALONE_PER_NEURON[step], layer.dim * _SEQUENCES_PER_DIM[step]
        for length, count in zip((1, _LENGTH), counts, strict=True):
            count, most = int(share * count), _ROUND_NUMBERS // (length * layer.dim)
            for start in range(0, count, most):
                X = rng.normal(size=(n := min(most, count - start), length, layer.dim))
                if length == 1:
                    leaning = rng.uniform(0, _LEAN, (n, 1)) * rng.choice(directions, n)
                    X = ((X[:, 0] + leaning) @ to_tokens)[:, None]
                X *= rng.uniform(*_SIZES, (n, 1, 1))
                answered = yield from asker.ask(f"probes/{step}-{length}-{start}", X)
                lessons.add(answered.X * asker.units, answered.Y)

    yield from ask(0, np.zeros((1, layer.dim)))
    student = _first_student(asker, outputs, values, lessons.some_outputs)
    student = _descended(student, lessons, _FINDING, target, "finding the neurons", longest=1.0)
    yield from ask(1, _neuron_directions(student))
    student = _descended(student, lessons, _LEANING, target, "sharpening the neurons")
    student = widening.narrowed(widening.unmirrored(student), layer, lessons)
    student = _descended(student, lessons, _NARROW, target, "dropping spare neurons")
    student = _descended(widening.unmirrored(student), lessons, _SETTLE, target, "settling")
    misfit = lessons.misfit(student, 0.05) / rms(lessons.some_outputs.std(axis=0))
    return Found(student.model(), misfit, 0.0, None, evidence.too_large())


def _first_student(asker: Asker, outputs: Floats, values: Floats, Y: Floats) -> LayerStudent:
    wide = replace(asker.layer, ffn=int(_WIDER * asker.layer.ffn))
    weights = drawn(wide.shapes(), asker.target.random("start"))
    weights[QKV + "weight"][-len(values) :], weights[OUT + "weight"] = values, outputs
    weights[DOWN + "weight"] *= 0.04  # small neurons turn towards the true ones before they grow
    weights[UP + "bias"] -= 1  # trained neurons are mostly off, and a wrong sign must be undone
    weights[NORM2 + "weight"], weights[NORM2 + "bias"] = (
        Y.std(axis=0) / rms(Y),
        Y.mean(axis=0) / rms(Y),
    )
    return LayerStudent(wide, weights | {MIRRORED: np.zeros(wide.ffn)}, Sizes(asker.units, rms(Y)))


def _neuron_directions(student: LayerStudent) -> Floats:
    weights = student.named(student.theta)
    rows = weights[UP + "weight"] * weights[NORM1 + "weight"]
    rows = np.where(weights[MIRRORED][:, None] > 0.5, -rows, rows)
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30))


def _descended(
    student: LayerStudent,
    lessons: Lessons,
    schedule: Rates,
    target: Target,
    stage: str,
    longest: float | None = None,
) -> LayerStudent:
    """With `longest`, no neuron's input grows beyond that size. Noisy steps would inflate them."""
    rates = np.ones_like(student.theta)
    for name, rate in student.named(rates).items():
        rate *= next((times for stem, times in _RATES.items() if name.startswith(stem)), 1.0)

    def move(theta: Array, step: Array) -> None:
        theta -= rates * step
        if longest:
            weights = student.named(theta)
            gain = rms(weights[NORM1 + "weight"])  # the second norm hides this common factor
            for name in (NORM1 + "weight", NORM1 + "bias", DOWN + "weight", DOWN + "bias"):
                weights[name] /= gain
            weights[UP + "weight"] *= gain
            sizes = np.linalg.norm(weights[UP + "weight"] * weights[NORM1 + "weight"], axis=1)
            shrink = np.minimum(1, longest / sizes)
            weights[UP + "weight"] *= shrink[:, None]
            weights[UP + "bias"] *= shrink

    student = student.at(descend(student, lessons, schedule, target, stage, np.zeros_like, move))
    target.checkpoint(widening.unmirrored(student).model())
    return student
