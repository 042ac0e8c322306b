"""The staged route for a whole post-norm layer, and its stages on the neurons."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import extractor
from attacks.conversation import AttackFailure
from attacks.layer.last_norm import gain_and_shift
from attacks.layer.staged.pruning import pruned
from attacks.layer.staged.refitting import suspects
from attacks.learning.students.layer import LayerStudent, Sizes
from attacks.recipe import Recipe, Whole
from attention_core import load_model
from attention_core.models.architecture import DOWN, OUT, UP
from attention_core.truth.scoring import true_fidelity
from tests.support.layers import Stopping, dataset_of, layer, sequences
from victim_server import Victim

KEYS = {"dim": 32, "heads": 2, "ffn": 16, "norm": "layer", "residual": True, "activation": "gelu"}


def normalised(gain, shift):
    x = np.random.default_rng(0).normal(size=(500, len(gain))) ** 3 + np.arange(len(gain))
    given = (torch.tensor(v, dtype=torch.float32) for v in (x, gain, shift))
    return torch.layer_norm(next(given), gain.shape, *given, 1e-12).double().numpy()


@pytest.mark.parametrize("size", [1e-4, 1.0, 1e5])
def test_the_last_norm_is_read_from_its_outputs(size):
    gain, shift = size * np.array([[2, 0.01, -0.5, 30, 1, 1], [0, 0.02, 3, -1, 0, 5]])
    found = np.array(gain_and_shift(normalised(gain, shift)))
    assert np.abs((found - [gain, shift]) / gain).max() < 1e-4


def test_an_output_that_never_changes_is_named():
    with pytest.raises(AttackFailure, match="output 2 never changes"):
        gain_and_shift(normalised(np.array([1.0, 2, 0, 1]), np.full(4, 0.3)))


@pytest.fixture
def teacher():
    """Its first neuron is very large, and seldom fires."""
    truth = layer(KEYS)
    weights = {name: np.array(w) for name, w in truth.tensors.items()}
    weights[OUT + "weight"] *= 0
    weights[UP + "weight"][0] *= 3
    weights[UP + "bias"][0] = -4
    weights[DOWN + "weight"][:, 0] *= 10
    return LayerStudent(truth.architecture, weights, Sizes(np.ones(32), 1.0))


def answers_of(teacher):
    return dataset_of(teacher.model(), np.random.default_rng(0).normal(size=(3000, 1, 32)))


def test_twins_become_one_neuron_and_a_wrong_sign_is_righted(teacher):
    weights, rows = teacher.named(teacher.theta.copy()), [*range(16), 0, 5, 5]
    up, bias = weights[UP + "weight"][rows], weights[UP + "bias"][rows]
    down = weights[DOWN + "weight"][:, rows]
    down[:, [0, 16]] *= [3, -2]
    # With the wrong sign, neuron 5 needs a linear map: act(x) = act(-x) + (act(x + 20) - 20).
    up[5], bias[5], bias[17], down[:, 18] = -up[5], -bias[5], bias[17] + 20, 0
    weights[DOWN + "bias"] -= 20 * down[:, 17]
    weights |= {UP + "weight": up, UP + "bias": bias, DOWN + "weight": down}
    wide = LayerStudent(replace(teacher.layer, ffn=19), weights, teacher.sizes)
    assert wide.misfit(dataset := answers_of(teacher)) < 1e-4
    assert pruned(wide, 16, dataset, Whole()).misfit(dataset) < 1e-3


def test_a_wrong_neuron_is_the_first_suspect(teacher):
    student = teacher.at(teacher.theta)
    student.named(student.theta)[UP + "weight"][7] *= 1.2
    assert suspects(student, answers_of(teacher), 1, Whole()).tolist() == [7]


@pytest.mark.slow
def test_a_whole_layer_is_copied_by_a_run_that_resumes(tmp_path):
    truth, recipe = layer(KEYS), Recipe(whole=Whole(least_dim=32))

    def attack(progress):
        victim, options = Victim(truth, "float32", compute="float32"), {"_recipe": recipe}
        return extractor.attack(
            victim, tmp_path, architecture=KEYS, max_queries=12_000, progress=progress, **options
        )

    with pytest.raises(KeyboardInterrupt):
        attack(Stopping("lacking neurons 2", 40))
    result = attack(resumed := Stopping())
    assert resumed.fits[0] == ("lacking neurons 2", 30)
    assert (result.diagnostics["route"], result.conclusion) == ("staged", "function"), result.reason
    assert true_fidelity(truth, result.model, sequences(32), "float32") < 1e-2
    assert "--max-queries" not in result.reason  # the route would not use more

    extractor.recover(tmp_path, progress=(offline := Stopping()), _recipe=recipe)
    assert not offline.fits
    assert load_model(tmp_path / "model.json").digest() == result.model.digest()

    other = Whole(least_dim=32, tokens_per_neuron=90, searches=2, sequences_per_dim=300)
    retuned = extractor.recover(tmp_path, _recipe=Recipe(whole=other))
    assert (retuned.conclusion, retuned.rounds) == ("function", result.rounds)
