"""The staged route for a whole post-norm layer of pretrained size, as in BERT.

1. The value maps come first, read through the rest of the layer (`linearised`).
2. With them, one-token queries reach the neurons directly (`neurons`).
3. With both, descent on short sequences finds the scores. From a random start it would stall.
"""

import numpy as np

from attacks.conversation import Asking
from attacks.layer import evidence
from attacks.layer.descent import Rates, descend
from attacks.layer.soap import Array
from attacks.layer.staged.asking import Asker
from attacks.layer.staged.found import Found
from attacks.layer.staged.linearised import values_behind_norms
from attacks.layer.staged.neurons import neurons
from attacks.layer.staged.values import pair_count
from attacks.layer.staged.vectors import Vectors, round_sizes
from attacks.layer.student import LayerStudent, Sizes, drawn
from attention_core.models.architecture import DOWN, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.numbers import rms

# Tuned on layer 0 of all-MiniLM-L6-v2.
_SCORES = Rates(steps=1200, rate=3e-3, fall=100, level=0.35)
_RATE_OF_VALUES = 0.15  # times that of the scores, since they are nearly right
_TOKENS_PER_NEURON, _SEQUENCES_PER_DIM = 200, 60
_LENGTH, _SIZES = 6, (0.35, 1.0)


def least_queries(layer: Architecture) -> int:
    return sum(_usual_queries(layer)) // 4 + 3 * pair_count(layer)


def _usual_queries(layer: Architecture) -> tuple[int, int]:
    return _TOKENS_PER_NEURON * layer.ffn, _SEQUENCES_PER_DIM * layer.dim


def fit_whole(asker: Asker, room: int) -> Asking[Found]:
    """It may ask `room` queries."""
    layer, target, lessons = asker.layer, asker.target, Vectors()
    outputs, values, A = yield from values_behind_norms(asker)
    share = min(1.0, (room - asker.asked) / sum(_usual_queries(layer)))
    alone, sequences = (int(share * count) for count in _usual_queries(layer))
    rest = yield from neurons(asker, A, alone)
    for number, count in enumerate(round_sizes(sequences, _LENGTH * layer.dim)):
        name = f"scores/{number}"
        sizes = target.random(f"{name}/sizes").uniform(*_SIZES, (count, 1, 1))
        answered = yield from asker.ask(name, sizes * asker.sphere(name, count, _LENGTH))
        lessons.add(answered.X * asker.units, answered.Y)

    weights, known = drawn(layer.shapes(), target.random("scores")), (NORM1, UP, DOWN, NORM2)
    weights |= {n: w for n, w in rest.named(rest.theta).items() if n.startswith(known)}
    weights[QKV + "weight"][-len(values) :], weights[OUT + "weight"] = values, outputs
    student = LayerStudent(layer, weights, Sizes(asker.units, rest.sizes.scores))
    rates = student.by_stem({OUT + "weight": _RATE_OF_VALUES})
    student.named(rates)[QKV + "weight"][-len(values) :] = _RATE_OF_VALUES

    def move(theta: Array, step: Array) -> None:
        theta -= rates * step

    theta = descend(
        student, lessons, _SCORES, target, "finding the scores", move=move, frozen=known
    )
    student = student.at(theta)
    target.checkpoint(student.model())
    misfit = lessons.misfit(student, 0.1) / rms(np.std(lessons.some_outputs, axis=0))
    return Found(student.model(), misfit, 0.0, None, evidence.too_large())
