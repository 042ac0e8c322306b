import json

import numpy as np
import pytest

from attention_core import InputError
from extractor.run.settings import Settings


def test_values_are_stored_as_they_were_given():
    given = {"heads": np.int64(2), "max_norm": 1, "tolerance": 1.0, "noise": np.float32(0.5)}
    stored = Settings.checked(**given, bias=1).to_json()
    assert json.dumps([stored[name] for name in (*given, "bias")]) == "[2, 1, 1.0, 0.5, 1]"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"heads": 129}, "--heads must be a whole number from 1 to 128, not 129"),
        ({"max_length": True}, "--max-length must be a whole number from 1 up, not True"),
        ({"max_norm": "1"}, "--max-norm must be a positive number, not '1'"),
        ({"fidelity": 2}, "--fidelity must be between 0 and 1, as in 0.02 or 2%, not 2"),
        ({"input_range": "1"}, "--input-range takes LO,HI with LO below HI, as in 0,1: '1'"),
    ],
)
def test_an_error_names_the_flag_the_value_and_what_is_allowed(given, message):
    with pytest.raises(InputError) as caught:
        Settings.checked(**{"heads": 2} | given)
    assert str(caught.value) == message
