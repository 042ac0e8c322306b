"""The user's inputs, as people save them."""

import json
import pickle

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from attention_core import InputError
from attention_core.data.input_files import Hints, read_inputs

X = np.arange(24.0).reshape(4, 3, 2) / 8
RAGGED = [X[0], X[1, :2], X[2, :1]]
AS_LISTS = [x.tolist() for x in RAGGED]
FORMS = {
    "a.npy": (lambda p: np.save(p, X), X),
    "float32.npy": (lambda p: np.save(p, np.asfortranarray(X, np.float32)), X),
    "one sequence.npy": (lambda p: np.save(p, X[0]), X[:1]),
    "with labels.npz": (lambda p: np.savez(p, tokens=X, y=np.ones(4), mask=np.ones((4, 3))), X),
    "named.npz": (lambda p: np.savez_compressed(p, targets=-X, inputs=X), X),
    "ragged.npz": (lambda p: np.savez(p, *RAGGED), RAGGED),
    "by length.npz": (lambda p: np.savez(p, long=X, short=X[:, :1]), [*X, *X[:, :1]]),
    "a.safetensors": (lambda p: save_file({"hidden": X.astype(np.float16)}, p), X),
    "ragged.json": (lambda p: p.write_text(json.dumps(AS_LISTS), "utf-16"), RAGGED),
    "request.json": (lambda p: p.write_text(json.dumps({"instances": AS_LISTS, "id": 1})), RAGGED),
    "lines.jsonl": (lambda p: p.write_text("\r\n".join(map(json.dumps, AS_LISTS))), RAGGED),
}
FAULTS = {
    "nan.npy": (
        lambda p: np.save(p, np.where(X == 1, np.nan, X)),
        "sequence 1, token 1, entry 0 is NaN",
    ),
    "flat.npy": (lambda p: np.save(p, X.ravel()), r"has shape \(24,\)"),
    "float8.npy": (lambda p: np.save(p, X.astype(ml_dtypes.float8_e4m3fn)), "float8"),
    "e5m2.npy": (lambda p: np.save(p, X.astype(ml_dtypes.float8_e5m2)), "float8"),
    "sheet.xlsx": (lambda p: p.write_bytes(b"PK"), "save its sheet as CSV"),
    "empty.npy": (lambda p: np.save(p, X[:0]), r"has shape \(0, 3, 2\)"),
    "objects.npy": (lambda p: np.save(p, np.array(RAGGED, dtype=object)), "pickle"),
    "pickled.npy": (lambda p: p.write_bytes(pickle.dumps(X)), "pickle"),
    "cut.npy": (lambda p: (np.save(p, X), p.write_bytes(p.read_bytes()[:-9])), "damaged"),
    "two.npz": (lambda p: np.savez(p, a=X, b=-X), "not clear which"),
    "dims.json": (lambda p: p.write_text("[[[1, 2]], [[1]]]"), r"input 1 has the shape \(1, 1\)"),
    "words.json": (lambda p: p.write_text('[[["one", 2]]]'), "not a table of numbers"),
    "table.txt": (lambda p: p.write_text("a,b\n1,2"), "line 1, column 1"),
    "absent.npy": (lambda p: None, "cannot read"),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_sequences(name, tmp_path):
    write, expected = FORMS[name]
    write(tmp_path / name)
    read = read_inputs(tmp_path / name, Hints(sequences=True)).queries.arrays()
    assert [x.tolist() for x in read] == [x.tolist() for x in expected]


@pytest.mark.parametrize("name", FAULTS)
def test_an_error_names_the_file_and_the_cause(name, tmp_path):
    write, words = FAULTS[name]
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{words}"):
        read_inputs(tmp_path / name)
