"""Moving the neurons of a pre-norm stack that were found in the wrong layer.

The stream changes little from layer to layer, so such a neuron does nearly all of its work where it
is, and descent leaves it there. But the loss has a slope in the share of that work which another
layer takes over. A t-test of this slope, over the tokens, names the neuron and its layer.

The test needs a student that second-order steps have taken to a minimum. Elsewhere, the loss has
slopes in all directions, and most of the moves are wrong. A steep stack may stall short of a
minimum, so each move is also tried alone: a right one hardly changes the residual.
"""

from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from attacks.gradient.layer.growing import signals
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.students.layer import LayerStudent
from attention_core.models.parts import Parts
from attention_core.models.torch_layer import activated
from attention_core.numbers.decimals import Floats

_TOKENS = 30_000  # for the test
_NUMBERS = 10_000  # of the answers, on which a move is tried
_HARMLESS = 2.0  # times the RMS residual


class Move(NamedTuple):
    source: int  # a layer
    neuron: int
    destination: int


def misplaced(student: LayerStudent, dataset: Dataset, least: float) -> list[Move]:
    """List the moves that the misses favour by at `least` so many standard errors, best first."""
    layer, layers = student.layer, _layers(student)
    if not layer.ffn:  # a search for the architecture may find none
        return []
    features, _, slopes = signals(student, dataset, _TOKENS)

    def pulls(source: int, at: int) -> Tensor:
        """Return the loss's slope in each neuron's share, for each token, were it in layer `at`."""
        weight, bias = map(features.new_tensor, _inputs_in(layers[source], layers[at]))
        outputs = activated(layer, {}, torch.addmm(bias[:, None], weight, features[at]), {})
        return outputs * (features.new_tensor(layers[source].down.weight.T) @ slopes[at])

    own = [pulls(number, number) for number in range(layer.layers)]
    favour = np.zeros((layer.layers, layer.ffn, layer.layers))
    for source, destination in permutations(range(layer.layers), 2):
        gains = own[source] - pulls(source, destination)
        favour[source, :, destination] = (gains.sum(1) / (gains.norm(dim=1) + 1e-30)).numpy()
    found = np.argwhere(favour.max(axis=2) > least).tolist()
    moves = [Move(source, neuron, int(favour[source, neuron].argmax())) for source, neuron in found]
    return sorted(moves, key=lambda move: -favour[move])


def relocated(wide: LayerStudent, moves: list[Move], own: int, dataset: Dataset) -> LayerStudent:
    """Put each neuron in the place of a spare one, as long as its new layer has any left."""
    if not moves:
        return wide
    # The first spares are the most promising, and the last may be a SwiGLU neuron's twin.
    places = [list(range(own, wide.layer.ffn - 1)) for _ in range(wide.layer.layers)]
    sample, moved = dataset.thinned(_NUMBERS), wide
    most = _HARMLESS * wide.rms_residual(sample)
    for move in moves:
        free = places[move.destination]
        if free and _moved(wide, move, free[-1]).rms_residual(sample) < most:
            moved = _moved(moved, move, free.pop())
    return moved


def _moved(wide: LayerStudent, move: Move, place: int) -> LayerStudent:
    layers, ffn = _layers(wide), wide.layer.ffn
    old, new = layers[move.source], layers[move.destination]
    for array, found in zip(new.up.arrays.values(), _inputs_in(old, new), strict=False):
        array[place::ffn] = found[move.neuron :: ffn]
    new.down.weight[:, place] = old.down.weight[:, move.neuron]
    old.down.weight[:, move.neuron] = 0
    return wide.changed(Parts(new.arrays))


def _layers(student: LayerStudent) -> list[Parts[Floats]]:
    arrays = student.parts().arrays
    return [Parts(arrays, at) for at in student.layer.prefixes]


def _inputs_in(old: Parts[Floats], new: Parts[Floats]) -> tuple[Floats, Floats]:
    """Return the weight and the bias that do behind the norm of `new` what those of `old` do."""
    weight = old.up.weight * old.norm2.weight / new.norm2.weight
    bias = old.arrays.get(old.up.stem + "bias", np.zeros(len(weight)))
    if len(old.norm2.arrays) > 1:
        bias = bias + old.up.weight @ old.norm2.bias - weight @ new.norm2.bias
    return weight, bias
