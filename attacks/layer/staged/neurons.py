"""The norms and neurons of a whole post-norm layer, from queries of one token.

For one large token x, the first norm gets (I + M) x, which is known by now. So the rest of the
layer is a network of one hidden layer whose inputs can be chosen, and a student descends on it.
"""

import math
from dataclasses import replace

import numpy as np
import torch

from attacks.conversation import Asking, Target
from attacks.layer.descent import Rates, descend
from attacks.layer.soap import Array
from attacks.layer.staged.asking import Prober
from attacks.layer.staged.last_norm import gain_and_shift
from attacks.layer.staged.pruning import pruned
from attacks.layer.staged.refitting import refitted, suspects
from attacks.layer.staged.vectors import Vectors, round_sizes
from attacks.layer.student import LayerStudent, Named, Sizes, drawn
from attention_core.models.architecture import DOWN, NORM1, NORM2, OUT, QKV, UP, Architecture
from attention_core.numbers.decimals import Floats, rms, unit_rows

# Tuned on layer 0 of all-MiniLM-L6-v2.
_FINDING = Rates(steps=1100, rate=5e-3, fall=3, level=0.8)
_SHARPENING = Rates(steps=800, rate=3e-3, fall=15, level=0.4)
_POLISHES, _LEGS_ON_FEW, _LEGS_ON_ALL = 2, 7, 4
_SUSPECT = 1 / 12  # of the neurons
_APART = 0.7  # a new neuron starts this far from a suspect, which may stand for two
_RATES = {NORM1: 3.0}  # times the usual rate
_WIDER, _WIDER_AGAIN = 4 / 3, 17 / 16
_FIRST_SHARE, _RARE_SHARE = 0.4, 0.3  # of the queries
_SEARCHES = 3  # for lacking neurons, which share the other queries
_WORST = 0.01  # of the answers
_ALIKE = 8  # the power of two misses' cosine with which they count for each other
_LEAN = 10.0  # at most, in standard deviations of a neuron's input
_LARGE = 100.0  # tokens, so that the attention's offset does not count


def neurons(prober: Prober, A: Floats, count: int) -> Asking[LayerStudent]:
    """From `count` queries. `A` is I + M. The student's own attention is a stub that adds 0."""
    target, lessons, d = prober.target, Vectors(), prober.layer.dim
    to_tokens = _LARGE * np.linalg.pinv(A, 1e-3).T

    def ask(name: str, share: float, directions: Floats) -> Asking[None]:
        for number, size in enumerate(round_sizes(int(share * count), d)):
            rng = target.random(f"{name}/{number}")
            leaning = rng.uniform(0, _LEAN, (size, 1)) * rng.choice(directions, size)
            tokens = (rng.normal(size=(size, d)) + leaning) @ to_tokens
            answered = yield from prober.ask(f"{name}/{number}", tokens[:, None])
            lessons.add(answered.X[:, 0].dot(A.T / _LARGE)[:, None], answered.Y)

    yield from ask("neurons", _FIRST_SHARE, np.zeros((1, d)))
    stub = replace(prober.layer, heads=1, kv_heads=1, head_dim=2)
    student = _first_student(stub, target, lessons.some_outputs)
    student = _descended(student, lessons, _FINDING, target, "finding the neurons", tamed=True)
    # A neuron that rarely fires on random inputs may matter most on real ones.
    yield from ask("rare neurons", _RARE_SHARE, _directions(student))
    student = _descended(student, lessons, _SHARPENING, target, "sharpening the neurons")
    # Without the spare ones and the wrong signs, the misses show which neurons are still lacking.
    few, everyone = math.ceil(_SUSPECT * stub.ffn), np.arange(stub.ffn)
    for number in range(1, _SEARCHES + 1):
        student = pruned(student, stub.ffn, lessons)
        student = refitted(student, lessons, everyone, 1, target, f"pruned neurons {number}")
        rng, chosen = target.random(f"more neurons/{number}"), suspects(student, lessons, few)
        lacking = rng.choice(_of_worst_misses(student, lessons), few)
        near = _directions(student)[chosen] + _APART * unit_rows(rng.normal(size=(few, d)))
        lacking = np.vstack([lacking, unit_rows(near)])
        yield from ask(f"lacking/{number}", (1 - _FIRST_SHARE - _RARE_SHARE) / _SEARCHES, lacking)
        student = _with_more(student, lacking, rng)
        chosen = np.append(chosen, np.arange(stub.ffn, student.layer.ffn))
        student = refitted(
            student, lessons, chosen, _LEGS_ON_FEW, target, f"lacking neurons {number}"
        )
    student = pruned(student, stub.ffn, lessons)
    for number in range(1, _POLISHES + 1):
        student = refitted(
            student, lessons, everyone, _LEGS_ON_ALL, target, f"all neurons {number}"
        )
        chosen = suspects(student, lessons, few)
        student = refitted(student, lessons, chosen, _LEGS_ON_FEW, target, f"hard neurons {number}")
    return student


def _first_student(layer: Architecture, target: Target, Y: Floats) -> LayerStudent:
    wide, size = replace(layer, ffn=int(_WIDER * layer.ffn)), rms(Y)
    weights = _fresh(wide, target.random("start"))
    gain, shift = gain_and_shift(Y)
    weights[NORM2 + "weight"], weights[NORM2 + "bias"] = gain / size, shift / size
    # Otherwise neurons would be spent on the offset.
    weights[DOWN + "bias"] = (Y.mean(axis=0) - shift) / gain / rms(Y.std(axis=0) / gain)
    return LayerStudent(wide, weights, Sizes(np.ones(layer.dim), size))


def _fresh(layer: Architecture, rng: np.random.Generator) -> Named:
    weights = drawn(layer.shapes(), rng)
    weights[OUT + "weight"] *= 0
    weights[DOWN + "weight"] *= 0.04  # small neurons turn towards the true ones before they grow
    weights[UP + "weight"] *= 1.4
    weights[UP + "bias"] -= 1  # trained neurons are mostly off, so fewer get the wrong sign
    return weights


def _with_more(student: LayerStudent, directions: Floats, rng: np.random.Generator) -> LayerStudent:
    wide = replace(student.layer, ffn=int(_WIDER_AGAIN * student.layer.ffn))
    weights, gain = _fresh(wide, rng), student.named(student.theta)[NORM1 + "weight"]
    weights[UP + "weight"] = rng.choice(directions, wide.ffn) / gain
    weights[UP + "bias"] -= 1  # the lacking ones fire more rarely still
    for name, old in student.named(student.theta).items():
        weights[name][tuple(map(slice, old.shape))] = old
    return student.changed(wide, weights)


def _directions(student: LayerStudent) -> Floats:
    """The directions in which each neuron's input grows."""
    weights = student.named(student.theta)
    rows = weights[UP + "weight"] * weights[NORM1 + "weight"]
    return unit_rows(rows)


def _of_worst_misses(student: LayerStudent, lessons: Vectors) -> Floats:
    """Inputs that are missed alike fire the same lacking neuron. Their mean points at it."""
    theta, worst = torch.tensor(student.theta), []
    for X, Y in lessons.chunks(torch.float32):
        misses = (student.outputs(theta, X) - Y)[:, 0]
        chosen = misses.norm(dim=1).topk(math.ceil(_WORST * len(X))).indices
        worst.append((X[chosen, 0], misses[chosen]))
    inputs, ways = (unit_rows(torch.cat(x).double().numpy()) for x in zip(*worst, strict=True))
    return unit_rows((ways @ ways.T).clip(0) ** _ALIKE @ inputs)


def _descended(
    student: LayerStudent,
    lessons: Vectors,
    schedule: Rates,
    target: Target,
    stage: str,
    *,
    tamed: bool = False,
) -> LayerStudent:
    rates = student.by_stem(_RATES)

    def move(theta: Array, step: Array) -> None:
        theta -= rates * step
        if tamed:
            _tame(student.named(theta))

    return student.at(
        descend(student, lessons, schedule, target, stage, move=move, frozen=(QKV, OUT, NORM2))
    )


def _tame(weights: dict[str, Array]) -> None:
    """Noisy steps inflate the neurons, until a smooth activation is too sharp to fit with."""
    gain = np.sqrt(
        np.mean(weights[NORM1 + "weight"] ** 2)
    )  # the second norm hides this common factor
    for name in (NORM1 + "weight", NORM1 + "bias", DOWN + "weight", DOWN + "bias"):
        weights[name] /= gain
    weights[UP + "weight"] *= gain
    sizes = np.linalg.norm(weights[UP + "weight"] * weights[NORM1 + "weight"], axis=1)
    shrink = np.minimum(1, 1 / sizes)
    weights[UP + "weight"] *= shrink[:, None]
    weights[UP + "bias"] *= shrink
