"""Probabilities, for the methods that read one number."""

import numpy as np
import pytest
from scipy.special import expit, log_softmax, softmax

from attention_core import Answers, InputError, Numbers, Precision, evaluate, random_model
from extractor import CallableEndpoint, attack, compare
from extractor.run.linking import Link
from tests.support.client import extractor
from tests.support.layers import layer
from tests.support.victim_http import client_of

TRUTH = random_model(3, 2, seed=1)
OTHER = random_model(3, 1, seed=2)


def bent(link):
    """Classes 0 and 1 differ by the output of TRUTH."""

    def answer(X):
        y, other = (evaluate(model, X).values for model in (TRUTH, OTHER))
        return link(np.stack([other, other + y, -other], axis=1)).astype(np.float32)

    return CallableEndpoint(answer, batched=True)


SIGMOID = bent(lambda scores: expit(scores[:, 1] - scores[:, 0]))
SOFTMAX = bent(lambda scores: softmax(scores, axis=1))


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("endpoint", "link"),
    [
        (SIGMOID, "sigmoid"),
        (SOFTMAX, "softmax"),
        (bent(lambda x: log_softmax(x, axis=1)), "log_softmax:1,0"),
    ],
)
def test_fit_recovers_the_scores(endpoint, link):
    result = attack(endpoint, dim=3, heads=2, link=link)
    assert (result.conclusion, result.precision) == ("weights", "float32"), result.reason
    assert compare(TRUTH, result.model).error < 1e-3


def test_the_client_says_when_answers_look_like_probabilities():
    with pytest.raises(InputError, match="look like probabilities; give --link softmax"):
        attack(SOFTMAX, dim=3, heads=2)
    result = attack(SIGMOID, dim=3, heads=1, max_queries=300)
    assert result.conclusion == "none" and "give --link sigmoid" in result.remarks[-1]


@pytest.mark.parametrize(
    ("link", "flags"),
    [("softmax", ["--link", "softmax", "--output-index", 2]), ("none", ["--output-index", -1])],
)
def test_one_number_from_a_served_layer(link, flags, tmp_path):
    model = layer({"dim": 3, "heads": 1, "bias": False, "pooling": "last", "link": link})
    with client_of(model, "float32") as client:
        said = extractor(
            "attack", client.base_url, "--run", tmp_path, "--heads", 1, *flags, "--json"
        )
    assert said.json["status"] == "recovered", said.text


def test_a_saturated_probability_has_a_large_error():
    answers = Answers.of(Numbers.of([0.5, 0.99, 1.0]))
    scores, errors = Link.parse("sigmoid").read(answers, Precision.parse("decimals:2"), 0.0)
    assert (
        scores.values[:2] == pytest.approx([0, np.log(99)])
        and errors[0] < 0.02 < errors[1] < 1 <= errors[2]
    )


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        ("tanh", "unknown link"),
        ("softmax:1,1", "unknown link"),
        ("none:3", "has 3 numbers"),
        ("sigmoid", "choose an entry"),
    ],
)
def test_a_link_that_cannot_apply(link, cause):
    with pytest.raises(InputError, match=cause):
        attack(SOFTMAX, dim=3, heads=2, link=link)
