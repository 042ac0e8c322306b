"""The start for deep pre-norm stacks. Real sizes are in `benchmarks/depth.py`."""

import re

import numpy as np
import pytest
import torch

import extractor
from attacks.conversation import Reply, Target
from attacks.gradient.layer import flattening, growing, overparameterisation, relocation
from attacks.gradient.layer.flattening import sorting
from attacks.gradient.layer.flattening.filtering import Blocks
from attacks.gradient.layer.flattening.wide import StreamLoss, on_sphere
from attacks.gradient.layer.search import Search
from attacks.gradient.learning.dataset import Dataset
from attacks.gradient.learning.oracle import Oracle
from attacks.gradient.learning.reading import Reading
from attacks.gradient.learning.students.layer import LayerStudent, Sizes
from attacks.recipe import Attempts, Descent, Flattening, Overparameterisation, Recipe
from attention_core.metrics.scoring import score
from attention_core.models.parts import Parts
from attention_core.numbers.decimals import unit_rows
from attention_core.numbers.precision import Precision
from tests.support.layers import ENCODER, dataset_of, layer
from victim_server import Victim

STACK = ENCODER | {"dim": 8, "heads": 2, "ffn": 4, "layers": 4}
LLAMA = {"norm": "rms", "bias": False, "causal": True, "rotary": 1e4, "activation": "swiglu"}
SOON = Recipe(
    attempts=Attempts(most=1),
    flattening=Flattening(
        spare=2,
        neurons=Descent(300, 3e-2, 30, 0.5, 500),
        heads=Descent(800, 3e-2, 30, 0.5, 300),
        order=Descent(200, 5e-2, 20, 0.5, 192),
        stack=Descent(250, 6e-3, fall=7, tokens=384),
        with_spares=Descent(250, 3e-3, fall=20, tokens=384),
        narrow=Descent(100, 1e-3, fall=30, tokens=384),
    ),
)


def asked(truth, precision="float32", **known):
    """Return the flat answers, the target, and the rounds by name."""
    known = {"version": 3, "recipe": SOON, "architecture": truth.architecture} | known
    target = flattening.with_usual_units(Target(8, 2, Precision.parse(precision), **known))
    victim, rounds = Victim(truth, precision, compute="float32"), {}
    rounds_of = flattening.ask(Oracle(target), Reading("none", "none", None, 0), truth.architecture)
    try:
        proposed = next(rounds_of)
        while True:
            rounds[proposed.name] = queries = proposed.queries
            answers = victim.answer(queries)
            proposed = rounds_of.send(Reply(queries, answers.numbers, {}, 0, answers.offsets))
    except StopIteration as finished:
        return finished.value, target, rounds


def size_of(answers):
    return answers.flat.groups[0][0].std()


def test_the_size_of_flat_tokens_follows_the_answers_error_and_the_range():
    truth = layer(STACK)
    precise, coarse = (size_of(asked(truth, x)[0]) for x in ("float32", "digits:5"))
    assert precise > 2000 > coarse > 100
    answers, _, rounds = asked(truth, input_range=(-2000, 2000))
    assert size_of(answers) > 100
    assert max(np.abs(x.tokens.values).max() for x in rounds.values()) <= 2000


@pytest.mark.parametrize(
    ("changes", "known", "most_queries"),
    [
        ({}, {"max_norm": 3 * 8**0.5}, 0),
        ({}, {"version": 2}, 0),
        ({}, {"budget": 1000}, 0),
        ({}, {"online": False}, 0),
        ({"norm_position": "post"}, {}, 0),
        ({"final_norm": True}, {"precision": "decimals:1"}, 112),
    ],
    ids=str,
)
def test_limits_rule_the_route_out_at_little_cost(changes, known, most_queries):
    answers, _, rounds = asked(layer(STACK | changes), **known)
    assert answers is None and sum(map(len, rounds.values())) <= most_queries


def test_the_owner_is_told_the_route_and_the_norm_of_its_tokens():
    answers, target, rounds = asked(layer(STACK))
    (flattened,), (not_flattened,) = (flattening.remarks(x, target) for x in (answers, None))
    norms = np.linalg.norm(rounds["flat/sequences"].tokens.values, axis=1)
    told = float(re.search(r"norm about ([\d,]+)", flattened)[1].replace(",", ""))
    assert told == pytest.approx(np.median(norms), rel=0.1)
    assert "could not be flattened" in not_flattened
    assert not flattening.remarks(None, asked(layer(STACK | {"layers": 2}))[1])


@pytest.mark.parametrize("changes", [{}, LLAMA], ids=["layer", "rms"])
def test_a_last_norm_is_read_off_the_answers(changes):
    truth = layer(STACK | changes | {"final_norm": True})
    truth.tensors["norm.weight"][2] *= -1
    answers, *_ = asked(truth)
    assert np.allclose(answers.gain, truth.tensors["norm.weight"], atol=1e-5)
    assert np.allclose(answers.shift, truth.tensors.get("norm.bias", 0), atol=1e-5)


@pytest.mark.parametrize("last_norm", ["none", "rms"])
def test_the_filter_hides_a_cubic_and_keeps_a_kink(last_norm):
    X = 1000 * torch.tensor(np.random.default_rng(0).normal(size=(400, 1, 5))).float()
    token = on_sphere(X, "rms", -1)[0]
    y = X if last_norm == "none" else token
    dataset = Dataset(StreamLoss(last_norm=last_norm), (X.numpy(), y.numpy()))
    blocks = Blocks(dataset, "rms", 400, 3, 1000)
    wanted = [torch.tensor(part) for part in blocks.groups[0][1:]]
    cubic, kink = (
        blocks.loss.residuals(X + added.roll(1, -1), *wanted).std() / added.std()
        for added in (token**3, token.abs())
    )
    assert cubic < 0.01 and kink > 0.1


def test_a_faint_stray_head_does_not_take_a_layer_of_its_own():
    depths, weights = np.array([-3.1, -2.9, 0, 0.2, 9, 3, 3.1]), np.array([1, 1, 1, 1, 1e-3, 1, 1])
    for most, apart in ((3, 0), (8, 1)):
        assert np.allclose(sorting.levels_of(depths, weights, most, apart), [-3, 0.1, 3], atol=0.1)


@pytest.mark.parametrize(("layers", "dim"), [(12, 16), (6, 64)])
def test_only_a_larger_stack_gets_more_steps_and_weaker_penalties(layers, dim):
    usual = Flattening()
    assert usual.for_stack(6, 16) == usual.for_stack(4, 8) == usual
    larger = usual.for_stack(layers, dim)
    assert larger.neurons.steps > usual.neurons.steps
    for name in ("neuron_penalty", "head_penalty", "penalty"):
        assert getattr(larger, name) < getattr(usual, name) / 2


def grown(truth, arrays):
    """Return a student with these weights, and the same with chosen spare neurons."""
    rng, shape = np.random.default_rng(0), truth.architecture
    student = LayerStudent(shape, arrays, Sizes(np.ones(shape.dim), 1.0))
    wide = overparameterisation.overparameterised(
        student, Flattening().regrowth, rng, fresh=False, small_heads=False
    )
    dataset = dataset_of(truth, rng.normal(size=(2000, 3, shape.dim)))
    return student, growing.with_chosen_spares(wide, shape.ffn, dataset, rng)


def test_a_spare_neuron_starts_near_the_one_that_a_layer_lacks():
    truth = layer(STACK | {"layers": 2})
    true = Parts(truth.tensors, truth.architecture.prefixes[1])
    lacking = Parts({name: x.copy() for name, x in truth.tensors.items()}, true.at)
    lacking.up.weight[0], lacking.down.weight[:, 0] = true.up.weight[1], 0
    student, wide = grown(truth, lacking.arrays)
    spare = Parts(wide.parts().arrays, true.at).up.weight[4]
    assert abs(np.corrcoef(spare, true.up.weight[0])[0, 1]) > 0.65  # descent settles its sign
    assert growing.has_new_neurons(wide, student) and not growing.has_new_neurons(student, wide)


def test_a_stack_without_neurons_grows_none():
    truth = layer(STACK | {"ffn": 0})
    student, wide = grown(truth, truth.tensors)
    assert wide.layer.ffn == 0 and not growing.has_new_neurons(wide, student)
    assert relocation.misplaced(student, dataset_of(truth, np.ones((5, 3, 8))), 0) == []


def test_a_neuron_with_gate_and_value_swapped_shares_its_work_with_a_twin():
    truth = layer(STACK | LLAMA | {"layers": 1})
    true = Parts(truth.tensors, truth.architecture.prefixes[0])
    true.down.weight[:, 2] *= 0.1
    arrays = {name: x.copy() for name, x in truth.tensors.items()}
    Parts(arrays, true.at).up.weight[[2, 6]] = true.up.weight[[6, 2]]
    new = Parts(grown(truth, arrays)[1].parts().arrays, true.at)
    assert np.allclose(
        unit_rows(new.up.weight[[5, 11]]), unit_rows(true.up.weight[[2, 6]]), atol=1e-4
    )
    assert np.allclose(new.down.weight[:, [2, 5]], true.down.weight[:, [2, 2]] / 2)


def test_a_stack_that_is_too_large_for_a_sketch_is_still_fitted_closely(monkeypatch):
    monkeypatch.setattr("attacks.gradient.learning.students.layer._MOST_IF_DEEP", 0)
    truth, rng = layer(STACK), np.random.default_rng(0)
    dataset = dataset_of(truth, rng.normal(size=(2000, 3, 8)))
    moved = {name: x + rng.normal(0, 1e-3, x.shape) for name, x in truth.tensors.items()}
    student = LayerStudent(truth.architecture, moved, Sizes(np.ones(8), 1.0))
    target = Target(8, 2, Precision.parse("float32"), recipe=SOON.for_flattened())
    assert student.block_width and student.rms_residual(dataset) > 3e-3
    fit = Search(dataset, target).refreshed(student, "")
    assert fit.rms_residual < 4e-5 and score(truth, fit.student.model()).error < 1e-3


def with_two_neurons_exchanged(truth):
    """Neuron 0 of layer 1 and neuron 3 of layer 2 change places, and read the same directions."""
    arrays = {name: x.copy() for name, x in truth.tensors.items()}
    for source, neuron, destination, place in ((1, 0, 2, 3), (2, 3, 1, 0)):
        old = Parts(truth.tensors, truth.architecture.prefixes[source])
        new = Parts(arrays, truth.architecture.prefixes[destination])
        rows = old.up.weight[neuron::4]
        new.up.weight[place::4] = moved = rows * old.norm2.weight / new.norm2.weight
        new.down.weight[:, place] = old.down.weight[:, neuron]
        if truth.architecture.bias:
            shift = rows @ old.norm2.bias - moved @ new.norm2.bias
            new.up.bias[place::4] = old.up.bias[neuron::4] + shift
    return LayerStudent(truth.architecture, arrays, Sizes(np.ones(8), 1.0))


@pytest.mark.parametrize("changes", [{}, LLAMA], ids=["encoder", "llama"])
def test_moving_misplaced_neurons_back_restores_the_function(changes):
    truth, rng = layer(STACK | changes), np.random.default_rng(0)
    student = with_two_neurons_exchanged(truth)
    dataset = dataset_of(truth, rng.normal(size=(50, 3, 8)))
    spares = Overparameterisation(1, 1.5, 1, new_outputs=0)
    wide = overparameterisation.overparameterised(
        student, spares, rng, fresh=False, small_heads=False
    )
    moves = [relocation.Move(2, 3, 1), relocation.Move(1, 0, 2)]
    moved = relocation.relocated(wide, moves, 4, dataset)
    assert wide.rms_residual(dataset) > 1e-2 and moved.rms_residual(dataset) < 1e-5


def test_a_move_that_spoils_the_fit_is_not_made():
    truth = layer(STACK)
    _, wide = grown(truth, truth.tensors)
    dataset = dataset_of(truth, np.random.default_rng(0).normal(size=(50, 3, 8)))
    assert relocation.relocated(wide, [relocation.Move(0, 0, 3)], 4, dataset) is wide


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, LLAMA], ids=["encoder", "llama"])
def test_a_refined_stack_names_its_misplaced_neurons(monkeypatch, changes):
    monkeypatch.setattr("attacks.gradient.learning.students.layer._MOST_IF_DEEP", 0)
    truth = layer(STACK | changes)
    for name, array in truth.tensors.items():
        array *= 0.15 if "out_proj" in name or "linear2" in name else 1
    dataset = dataset_of(truth, np.random.default_rng(0).normal(size=(3000, 3, 8)))
    target = Target(8, 2, Precision.parse("float32"), recipe=SOON.for_flattened())
    fit = Search(dataset, target).refreshed(with_two_neurons_exchanged(truth), "")
    moves = relocation.misplaced(fit.student, dataset, Flattening().misplaced)
    assert sorted(moves[:2]) == [(1, 0, 2), (2, 3, 1)] and len(moves) <= 3


@pytest.mark.slow
def test_one_short_attempt_copies_four_layers_and_the_stored_run_recovers(tmp_path):
    truth, run = layer(STACK | {"ffn": 8}), tmp_path / "run"
    for name, array in truth.tensors.items():
        array *= 0.4 if "out_proj" in name or "linear2" in name else 1
    victim = Victim(truth, "float32")
    result = extractor.attack(
        victim, run, architecture=truth.architecture, max_queries=5500, _recipe=SOON
    )
    assert "layer/flat/bent" in result.rounds
    assert any("flattened the stack" in remark for remark in result.remarks)
    assert result.conclusion in ("weights", "function"), result.reason
    if result.conclusion == "weights":
        assert extractor.compare(truth, result.model).error < 1e-2
    again = extractor.recover(run, _recipe=SOON)
    assert (again.conclusion, again.rounds) == (result.conclusion, result.rounds)
