import pytest

import extractor
from attention_core import AttentionModel, InputError, evaluate, save_model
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
