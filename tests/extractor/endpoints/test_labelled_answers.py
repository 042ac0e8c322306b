"""Answers that are keyed by label, in the many forms that servers give them."""

import json
import shlex
from contextlib import closing

import pytest

from attention_core import InputError
from extractor import Stopped
from extractor.run.store import Store
from tests.extractor.endpoints.asking import ask, sequences
from tests.support.stand_ins import stand_in

ANSWERS = [{"cat": 0.7, "Dog": 0.2, "ant": 0.1}, {"ant": 0.5, "Dog": 0.3, "cat": 0.2}]
IN_ORDER = [[0.2, 0.1, 0.7], [0.3, 0.5, 0.2]]
FORMS = {
    "pairs": lambda a: [{"label": name, "score": p} for name, p in a.items()],
    "pairs of other names": lambda a: [{"p": p, "animal": name} for name, p in a.items()],
    "pairs as lists": lambda a: [list(pair) for pair in a.items()],
    "parallel lists": lambda a: {"text": "x", "labels": list(a), "scores": list(a.values())},
    "object": lambda a: a,
}
V1 = {"protocol": "kserve-v1"}


def replying(reply, **options):
    return stand_in(lambda e: e.reply(200, reply), **options)


def read(predictions, count=2, **options):
    with replying({"predictions": predictions}) as server:
        return ask(server.url, sequences(count), **V1 | options)[0]


def suggested(reply, count, template):
    options = {"protocol": "json", "request": template}
    with replying(reply) as server:
        with pytest.raises(InputError, match="try --response") as error:
            ask(server.url, sequences(count), response="nothing", **options)
        selector = shlex.split(str(error.value).split("try ")[1].split(";")[0])[1]
        return ask(server.url, sequences(count), response=selector, **options)[0]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_scores_are_read_by_label(form):
    assert read(list(map(form, ANSWERS))) == IN_ORDER
    assert read(form(ANSWERS[0]), 1) == read([form(ANSWERS[0])], 1) == IN_ORDER[:1]
    assert read(list(map(form, ANSWERS)), output_index=2) == [[0.7], [0.2]]


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_suggested_selector_keeps_the_labels(form):
    rows = [{"id": n, "all": form(answer)} for n, answer in enumerate(ANSWERS)]
    assert suggested({"took": 0.1, "rows": rows}, 2, "$batch") == IN_ORDER
    assert suggested(list(map(form, ANSWERS)), 2, "$batch") == IN_ORDER
    best = {"label": "cat", "score": 0.7, "all": form(ANSWERS[0])}
    assert suggested(best, 1, "$sequence") == IN_ORDER[:1]


@pytest.mark.parametrize(
    "outputs",
    [
        {"labels": [list(a) for a in ANSWERS], "scores": [list(a.values()) for a in ANSWERS]},
        {"classes": ["cat", "Dog", "ant"], "probabilities": [[0.7, 0.2, 0.1], [0.2, 0.3, 0.5]]},
        {"10": [0.7, 0.2], "2": [0.1, 0.5], "-1": [0.2, 0.3]},
    ],
)
def test_outputs_that_span_the_batch(outputs):
    assert read(outputs) == suggested({"result": outputs}, 2, "$batch") == IN_ORDER


@pytest.mark.parametrize("name", ["pairs", "pairs as lists", "parallel lists", "object"])
def test_whole_number_labels_are_sorted_by_value(name):
    row = FORMS[name]({"10": 7.5, "2": -1.5, "0": 0.25})
    assert read([row], 1, protocol="mlflow") == [[0.25, -1.5, 7.5]]


def test_output_name_still_picks_one_label():
    assert read(ANSWERS, output_name="cat") == [[0.7], [0.2]]


def test_a_matrix_is_not_taken_for_pairs():
    assert read([[[1, 0.5], [0, 0.25]]], 1) == [[1, 0.5, 0, 0.25]]
    assert read([[["1", "0.5"], ["0", "0.25"]]], 1) == [[1, 0.5, 0, 0.25]]


def test_v2_tensors_of_labels_and_scores():
    outputs = [
        {"name": "labels", "shape": [2, 3], "data": [name for a in ANSWERS for name in a]},
        {"name": "scores", "shape": [2, 3], "data": [list(a.values()) for a in ANSWERS]},
    ]
    with replying({"outputs": outputs}) as server:
        assert ask(server.url, sequences(2), protocol="kserve-v2")[0] == IN_ORDER
        outputs[0] = {"name": "label", "shape": [2], "data": [2, 1]}
        with pytest.raises(InputError, match=r"\['label', 'scores'\]; choose one with"):
            ask(server.url, sequences(2), protocol="kserve-v2")


@pytest.mark.parametrize(
    ("predictions", "said"),
    [
        ([{"logit": 0.5, "embedding": [0.1, 0.2]}] * 2, "choose one with --output-name"),
        ([{"logit": 0.5, "probability": 0.6}] * 2, "choose one with --output-name"),
        ([{"mean": 3.5, "spread": 0.5}] * 2, "choose one with --output-name"),
        ([{"label": "cat", "score": 0.7}] * 2, "only the best label"),
        ([[{"label": 1, "confidence": 0.7}]] * 2, "only the best label"),
        ({"labels": ["cat", "ant"], "scores": [0.7, 0.5]}, "only the best label"),
        ([{"cat": 0.7}, {"ant": 0.5}], "must score every label"),
        ([{"cat": 0.7, "Dog": 0.2}, {"ant": 0.5, "Dog": 0.3}], "must score every label"),
        (["cat", "ant"], "a class as text"),
    ],
)
def test_what_cannot_be_read_by_label_stops_the_run(predictions, said):
    with pytest.raises(InputError, match=said):
        read(predictions)


def test_no_selector_is_suggested_for_a_score_without_its_label():
    with replying([{"label": "cat", "score": 0.7}]) as server, pytest.raises(InputError) as error:
        ask(server.url, sequences(1), protocol="json", request="$batch")
    assert "only the best label" in str(error.value) and "try" not in str(error.value)


def test_a_method_that_reads_one_number_is_told_the_order():
    with pytest.raises(InputError, match=r"--link softmax.*in order, are \['Dog', 'ant', 'cat'\]"):
        read(ANSWERS, arrays=False)


def test_other_labels_are_noticed_later_and_after_resuming(tmp_path):
    def script(exchange):
        top = {"cat": 0.7, "Dog": 0.2} if exchange.number == 0 else {"ant": 0.5, "Dog": 0.3}
        exchange.reply(200, {"predictions": [top] * len(json.loads(exchange.body)["instances"])})

    with stand_in(script) as server:
        for error in Stopped, InputError:
            with (
                closing(Store(tmp_path / "answers.sqlite")) as store,
                pytest.raises(error, match=r"an earlier one had \['Dog', 'cat'\]"),
            ):
                ask(server.url, sequences(8), store=store, **V1)
    assert len(server.seen) == 3
