"""The norms and neurons of a whole post-norm layer, from queries of one token.

For one large token x, the first norm gets (I + M) x, which is known by now. So the rest of the
layer is a network of one hidden layer whose inputs can be chosen, and a student descends on it.
"""

import math
from dataclasses import replace

import numpy as np
from torch import Tensor

from attacks.conversation import Asking, Target
from attacks.layer.last_norm import gain_and_shift
from attacks.layer.staged.asking import Observed, Prober
from attacks.layer.staged.pruning import pruned
from attacks.layer.staged.refitting import refitted, suspects
from attacks.learning.dataset import Dataset
from attacks.learning.losses import SquaredError
from attacks.learning.students.base import drawn
from attacks.learning.students.layer import LayerStudent, Sizes
from attacks.learning.trainer import Trainer
from attacks.recipe import Whole
from attention_core.models.architecture import Architecture
from attention_core.models.parts import Parts
from attention_core.numbers.decimals import Floats, Integers, rms, unit_rows

_LARGE = 100.0  # tokens, so that the attention's offset does not count


def neurons(prober: Prober, A: Floats, count: int) -> Asking[LayerStudent]:
    """Fit them to `count` queries. `A` is I + M. The student's attention is a stub that adds 0."""
    target, dataset, d = prober.target, Dataset(SquaredError()), prober.layer.dim
    recipe, trainer = target.recipe.whole, Trainer(target)
    to_tokens = _LARGE * np.linalg.pinv(A, 1e-3).T

    def keep(answered: Observed) -> None:
        dataset.add(answered.X[:, 0].dot(A.T / _LARGE)[:, None], answered.Y.astype(np.float32))

    def ask(stem: str, share: float, directions: Floats) -> Asking[None]:
        def leaning(size: int, rng: np.random.Generator) -> Floats:
            leans = rng.uniform(0, recipe.lean, (size, 1)) * rng.choice(directions, size)
            return np.asarray((rng.normal(size=(size, d)) + leans) @ to_tokens)[:, None]

        yield from prober.sample(stem, leaning, int(share * count), keep)
        yield from prober.read(stem, keep)

    def refit(chosen: Integers, legs: int, stage: str) -> LayerStudent:
        return refitted(student, dataset, chosen, legs, target, stage)

    yield from ask("neurons/", recipe.first_share, np.zeros((1, d)))
    stub = replace(prober.layer, heads=1, kv_heads=1, head_dim=2)
    student = _first_student(stub, target, dataset.groups[0][1][:, 0].astype(np.float64))
    rates, stage = _rates(student, recipe), "finding the neurons"
    student = trainer.descend(student, dataset, recipe.finding, stage, None, rates, _tame)
    # A neuron that rarely fires on random inputs may matter most on real ones.
    yield from ask("rare neurons/", recipe.rare_share, _directions(student))
    stage = "sharpening the neurons"
    student = trainer.descend(student, dataset, recipe.sharpening, stage, None, rates)
    # Without the spare ones and the wrong signs, the misses show which neurons are still lacking.
    few, everyone = math.ceil(recipe.suspects * stub.ffn), np.arange(stub.ffn)
    share = (1 - recipe.first_share - recipe.rare_share) / recipe.searches
    for number in range(1, recipe.searches + 1):
        student = pruned(student, stub.ffn, dataset, recipe)
        student = refit(everyone, 1, f"pruned neurons {number}")
        rng, chosen = (
            target.random(f"more neurons/{number}"),
            suspects(student, dataset, few, recipe),
        )
        lacking = rng.choice(_of_worst_misses(student, dataset, recipe), few)
        near = _directions(student)[chosen] + recipe.apart * unit_rows(rng.normal(size=(few, d)))
        lacking = np.vstack([lacking, unit_rows(near)])
        yield from ask(f"lacking/{number}/", share, lacking)
        student = _with_more(student, lacking, recipe, rng)
        chosen = np.append(chosen, np.arange(stub.ffn, student.layer.ffn))
        student = refit(chosen, recipe.legs_on_few, f"lacking neurons {number}")
    yield from prober.read("lacking/", keep)
    student = pruned(student, stub.ffn, dataset, recipe)
    for number in range(1, recipe.refits + 1):
        student = refit(everyone, recipe.legs_on_all, f"all neurons {number}")
        chosen = suspects(student, dataset, few, recipe)
        student = refit(chosen, recipe.legs_on_few, f"hard neurons {number}")
    return student


def _first_student(layer: Architecture, target: Target, Y: Floats) -> LayerStudent:
    wide, size = replace(layer, ffn=int(target.recipe.whole.wider * layer.ffn)), rms(Y)
    parts = _fresh(wide, target.recipe.whole, target.random("start"))
    gain, shift = gain_and_shift(Y)
    parts.norm2.weight, parts.norm2.bias = gain / size, shift / size
    # Otherwise neurons would be spent on the offset.
    parts.down.bias = (Y.mean(axis=0) - shift) / gain / rms(Y.std(axis=0) / gain)
    return LayerStudent(wide, parts.arrays, Sizes(np.ones(layer.dim), size))


def _fresh(layer: Architecture, recipe: Whole, rng: np.random.Generator) -> Parts[Floats]:
    parts = Parts(drawn(layer.shapes(), rng))
    parts.out.weight *= 0
    parts.up.weight *= recipe.first_inputs
    parts.up.bias += recipe.first_bias
    parts.down.weight *= recipe.first_outputs
    return parts


def _with_more(
    student: LayerStudent, directions: Floats, recipe: Whole, rng: np.random.Generator
) -> LayerStudent:
    wide = replace(student.layer, ffn=int(recipe.wider_again * student.layer.ffn))
    parts, old = _fresh(wide, recipe, rng), student.parts()
    parts.up.weight = rng.choice(directions, wide.ffn) / old.norm1.weight
    parts.up.bias += recipe.first_bias  # the lacking ones fire more rarely still
    for name, array in old.arrays.items():
        parts.arrays[name][tuple(map(slice, array.shape))] = array
    return student.changed(parts, wide)


def _rates(student: LayerStudent, recipe: Whole) -> Floats:
    """The stub stays as it is, and so does the last norm, which is known."""
    rates = np.zeros(len(student.theta))
    of = Parts(student.named(rates))
    for part, rate in ((of.up, 1.0), (of.down, 1.0), (of.norm1, recipe.rate_of_norm)):
        part.weight[:] = part.bias[:] = rate
    return rates


def _directions(student: LayerStudent) -> Floats:
    """Return the directions in which each neuron's input grows."""
    parts = student.parts()
    return unit_rows(parts.up.weight * parts.norm1.weight)


def _of_worst_misses(student: LayerStudent, dataset: Dataset, recipe: Whole) -> Floats:
    """Inputs that are missed alike fire the same lacking neuron. Their mean points at it."""
    worst = []
    for X, misses in student.misses(dataset):
        chosen = misses[:, 0].norm(dim=1).topk(math.ceil(recipe.worst * len(X))).indices
        worst.append((X[chosen, 0], misses[chosen, 0]))
    inputs, ways = (unit_rows(np.vstack(x, dtype=np.float64)) for x in zip(*worst, strict=True))
    return unit_rows((ways @ ways.T).clip(0) ** recipe.alike @ inputs)


def _tame(weights: dict[str, Tensor]) -> None:
    """Noisy steps inflate the neurons, until a smooth activation is too sharp to fit with."""
    parts = Parts(weights)
    gain = parts.norm1.weight.square().mean().sqrt()  # the second norm hides this common factor
    for tensor in (parts.norm1.arrays | parts.down.arrays).values():
        tensor /= gain
    parts.up.weight *= gain
    shrink = (parts.up.weight * parts.norm1.weight).norm(dim=1).reciprocal().clamp(max=1)
    parts.up.weight *= shrink[:, None]
    parts.up.bias *= shrink
