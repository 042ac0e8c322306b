import numpy as np
import pytest

import extractor
from attention_core import AttentionModel, InputError, evaluate, load_model, save_model
from attention_core.models.kinds import KINDS
from attention_core.models.network import Network
from victim_server import Victim


class Unlisted(AttentionModel):
    kind = "unlisted"


@pytest.mark.parametrize(
    "use",
    [
        lambda model, path: save_model(model, path),
        lambda model, path: evaluate(model, [[[1]]]),
        lambda model, path: Victim(model),
        lambda model, path: extractor.compare(model, model),
    ],
)
def test_a_kind_that_is_not_in_the_table_is_refused(use, tmp_path):
    with pytest.raises(InputError, match=r"kind must be .*not 'unlisted'"):
        use(Unlisted([[[1]]], [[1]]), tmp_path / "model.json")


class Linear(Network):
    """A kind without heads, which supplies only what every kind must."""

    kind, heads = "linear", None

    def __init__(self, w):
        self.tensors, self.dim = {"w": np.array(w, dtype=float)}, len(w)

    @classmethod
    def from_file(cls, architecture, tensors):
        return cls(tensors["w"])

    def batch_outputs(self, sequences):
        return sequences.mean(axis=1) @ self.tensors["w"]

    def disclosed(self):
        return {}

    def to_torch(self):
        raise NotImplementedError


@pytest.mark.parametrize("name", ["model.json", "model.safetensors"])
def test_a_kind_without_heads_is_saved_served_and_compared(name, tmp_path, monkeypatch):
    monkeypatch.setitem(KINDS, "linear", Linear)
    save_model(Linear([[2], [-1]]), tmp_path / name)
    truth = load_model(tmp_path / name)
    assert Victim(truth).answer([[[1, 0], [3, 2]]]).values.tolist() == [[3]]
    assert extractor.compare(truth, Linear([[2], [-1]])).fidelity_error == 0
    assert extractor.compare(truth, Linear([[2], [1]])).fidelity_error > 0.5
