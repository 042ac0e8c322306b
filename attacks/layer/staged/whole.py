"""The staged route for a whole post-norm layer of pretrained size, as in BERT.

1. The value maps come first, read through the rest of the layer (`linearised`).
2. With them, one-token queries reach the neurons directly (`neurons`).
3. With both, descent on short sequences finds the scores. From a random start it would stall.
"""

import numpy as np

from attacks.conversation import Asking, Target
from attacks.layer import evidence
from attacks.layer.descent import Rates, descend
from attacks.layer.soap import Array
from attacks.layer.staged.asking import Prober
from attacks.layer.staged.found import StagedCopy
from attacks.layer.staged.linearised import values_behind_norms
from attacks.layer.staged.neurons import neurons
from attacks.layer.staged.values import pair_count
from attacks.layer.staged.vectors import Vectors, round_sizes
from attacks.layer.student import LayerStudent, Sizes, drawn
from attention_core.models.architecture import DOWN, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.numbers.decimals import rms

# Tuned on layer 0 of all-MiniLM-L6-v2.
_SCORES = Rates(steps=1000, rate=6e-3, fall=4, level=0.6)
_ATTENTION = Rates(steps=1600, rate=1.5e-3, fall=50, level=0.4)
_RATE_OF_VALUES = 0.4  # times that of the scores, since they are nearly right
_TOKENS_PER_NEURON, _SEQUENCES_PER_DIM = 200, 100
_KNOWN = (NORM1, UP, DOWN, NORM2)
_LENGTH, _SIZES = 4, (0.4, 1.1)
_AFTER_ALL_QUERIES = "another --seed, or judging the copy on real inputs, where it may be closer"


def least_queries(layer: Architecture) -> int:
    return sum(_usual_queries(layer)) // 4 + 3 * pair_count(layer)


def _usual_queries(layer: Architecture) -> tuple[int, int]:
    return _TOKENS_PER_NEURON * layer.ffn, _SEQUENCES_PER_DIM * layer.dim


def fit_whole(prober: Prober, room: int) -> Asking[StagedCopy]:
    """It may ask `room` queries."""
    layer, target, lessons = prober.layer, prober.target, Vectors()
    outputs, values, A = yield from values_behind_norms(prober)
    share = min(1.0, (room - prober.asked) / sum(_usual_queries(layer)))
    alone, sequences = (int(share * count) for count in _usual_queries(layer))
    rest = yield from neurons(prober, A, alone)
    for number, count in enumerate(round_sizes(sequences, _LENGTH * layer.dim)):
        name = f"scores/{number}"
        sizes = target.random(f"{name}/sizes").uniform(*_SIZES, (count, 1, 1))
        answered = yield from prober.ask(name, sizes * prober.sphere(name, count, _LENGTH))
        lessons.add(answered.X * prober.units, answered.Y)

    weights = drawn(layer.shapes(), target.random("scores"))
    weights |= {n: w for n, w in rest.named(rest.theta).items() if n.startswith(_KNOWN)}
    weights[QKV + "weight"][-len(values) :], weights[OUT + "weight"] = values, outputs
    student = LayerStudent(layer, weights, Sizes(prober.units, rest.sizes.scores))
    student = _descended(student, lessons, _SCORES, 0.0, target, "finding the scores")
    student = _descended(
        student, lessons, _ATTENTION, _RATE_OF_VALUES, target, "settling the heads"
    )
    misfit = lessons.misfit(student, 0.1) / rms(np.std(lessons.some_outputs, axis=0))
    doubt = evidence.too_large(evidence.MORE_QUERIES if share < 1 else _AFTER_ALL_QUERIES)
    return StagedCopy(student.model(), misfit, 0.0, None, doubt)


def _descended(
    student: LayerStudent,
    lessons: Vectors,
    schedule: Rates,
    rate_of_values: float,
    target: Target,
    stage: str,
) -> LayerStudent:
    rates = student.by_stem({OUT + "weight": rate_of_values})
    student.named(rates)[QKV + "weight"][sum(student.layer.qkv_rows[:2]) :] = rate_of_values

    def move(theta: Array, step: Array) -> None:
        theta -= rates * step

    moved = student.at(descend(student, lessons, schedule, target, stage, move=move, frozen=_KNOWN))
    target.checkpoint(moved.model())
    return moved
