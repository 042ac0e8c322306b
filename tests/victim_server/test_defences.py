from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats

from attention_core import AttentionModel, InputError, Refusal, evaluate, random_model
from victim_server import Victim
from victim_server.defences.rules import RateLimit

MODEL = random_model(2, 2, seed=3)
FIRST_ENTRY = AttentionModel([[[0, 0], [0, 0]]], [[1, 0]])  # of a single token
SEQUENCES = np.random.default_rng(0).normal(size=(2000, 2, 2)).round(4)


def code(victim, sequences):
    with pytest.raises(Refusal) as refused:
        victim.answer(sequences)
    return refused.value.code


@pytest.mark.parametrize("mode", ["fresh", "fixed"])
def test_noise_is_gaussian_with_the_stated_deviation(mode):
    victim = Victim(MODEL, "digits:10", noise=0.05, noise_mode=mode, seed=1)
    noise = victim.answer(SEQUENCES).values - evaluate(MODEL, SEQUENCES).values
    assert stats.kstest(noise / 0.05, "norm").pvalue > 0.01


def test_noise_is_added_before_rounding():
    answers = Victim(MODEL, "decimals:1", noise=0.3, seed=1).answer(SEQUENCES).values
    assert np.array_equal(answers, answers.round(1))


def test_fresh_noise_differs_each_time_and_between_servers():
    first, second = (Victim(MODEL, noise=0.1).answer([SEQUENCES[0]] * 5) for _ in range(2))
    assert len({*first.decimals(), *second.decimals()}) == 10


def test_fixed_noise_ignores_spelling_batch_and_restart():
    spellings = [["0.5", "0"], [0.5, -0.0], ["5e-1", "-0.00"], ["0.5" + "0" * 40, 0]]
    answers = {
        Victim(MODEL, noise=0.1, noise_mode="fixed").answer([*others, [token]]).decimals()[-1]
        for token in spellings
        for others in ([], SEQUENCES[:3])
    }
    assert len(answers) == 1
    assert answers != set(evaluate(MODEL, [[[0.5, 0]]], "digits:180").decimals())


def test_fixed_noise_does_not_cancel_between_nearly_equal_queries():
    victim = Victim(FIRST_ENTRY, noise=0.1, noise_mode="fixed")
    near = "0.5" + "0" * 40 + "1"
    a, b, b_again = victim.answer([[["0.5", 0]], [[near, 0]], [[near + "00", 0]]]).decimals()
    assert abs(a - b) > 1e-6
    assert b == b_again


def test_the_norm_cap_is_exact_at_its_edge():
    victim = Victim(FIRST_ENTRY, max_norm=1)
    assert victim.answer([[["0.6", "0.8"]]]).decimals() == [Decimal("0.6")]
    assert code(victim, [[["0.6", "0.8" + "0" * 30 + "1"]]]) == "norm_too_large"
    assert code(victim, [[["1e299", "1e299"], [0, 0]]]) == "norm_too_large"


def test_the_length_cap():
    victim = Victim(MODEL, max_length=2)
    assert len(victim.answer(SEQUENCES[:1])) == 1
    assert code(victim, [[[1, 2]] * 3]) == "too_long"


@pytest.mark.parametrize(
    ("precision", "sent", "seen"),
    [
        ("decimals:1", "0.25", "0.2"),
        ("decimals:1", "0.25" + "0" * 30 + "1", "0.3"),
        ("digits:2", "-1350", "-1400"),
        ("float16", "0.1", "0.0999755859375"),
    ],
)
def test_the_model_sees_rounded_inputs(precision, sent, seen):
    victim = Victim(FIRST_ENTRY, input_precision=precision)
    assert victim.answer([[[sent, 0]]]).decimals() == [Decimal(seen)]


def test_a_refused_request_costs_nothing():
    victim = Victim(MODEL, quota=3, max_norm=10, max_length=2)
    assert code(victim, [[[99, 0]]]) == "norm_too_large"
    assert code(victim, [[[1, 0]] * 3]) == "too_long"
    assert code(victim, SEQUENCES[:4]) == "quota_exceeded"
    victim.answer(SEQUENCES[:3])
    assert victim.describe().quota_remaining == 0


def test_threads_cannot_overdraw_the_quota():
    victim = Victim(MODEL, "float32", quota=50)

    def answered(_):
        try:
            return len(victim.answer(SEQUENCES[:3]))
        except Refusal:
            return 0

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(answered, range(40))) == 48


def test_the_rate_limit_says_exactly_how_long_to_wait():
    now = [100.0]
    victim = Victim(MODEL, defences=[RateLimit(8, clock=lambda: now[0])])
    assert victim.describe().max_batch == 8
    assert code(victim, SEQUENCES[:9]) == "batch_too_large"
    victim.answer(SEQUENCES[:8])
    with pytest.raises(Refusal) as refused:
        victim.answer(SEQUENCES[:4])
    assert (refused.value.status, refused.value.retry_after) == (429, 0.5)
    now[0] += 0.5
    victim.answer(SEQUENCES[:4])
    now[0] += 1000  # waiting saves up one second's worth and no more
    victim.answer(SEQUENCES[:8])
    assert code(victim, SEQUENCES[:1]) == "rate_limited"


@pytest.mark.parametrize(
    "setting",
    [
        {"noise": -1},
        {"noise": float("nan")},
        {"noise_mode": "often"},
        {"max_norm": 0},
        {"max_length": 0},
        {"quota": -1},
        {"rate": 0},
        {"compute": "float16"},
    ],
)
def test_a_senseless_setting_is_named(setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        Victim(MODEL, **setting)
