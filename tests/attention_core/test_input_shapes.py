"""Rows, windows, images and ragged sequences, and files that are too large to read whole."""

import zipfile

import numpy as np
import pytest

from attention_core import InputError
from attention_core.data.input_files import Hints, read_inputs
from attention_core.data.sampling import sample_of
from attention_core.data.space import InputSpace, parse_shape
from attention_core.models.data_flags import DataFlags

X = np.random.default_rng(0).normal(size=(20, 3, 4))
FLAT, TRANSPOSED = X.reshape(20, 12), X.swapaxes(1, 2)


@pytest.mark.parametrize(
    ("given", "shape", "dim", "tokens", "sent"),
    [
        (X, None, None, X, X),
        (FLAT, None, None, FLAT[:, None], FLAT),
        (FLAT, None, 4, X, FLAT),
        (FLAT, "3,4", None, X, X),
        (FLAT, "-1,4", None, X, X),
        (FLAT, "12,1", None, FLAT[..., None], FLAT[..., None]),
        (X, "12", None, X, FLAT),
        (X, "-1", None, X, FLAT),
        (X, "4,-1", None, X, TRANSPOSED),
        (X, "4,3", 4, X, TRANSPOSED),
        (TRANSPOSED, None, 4, X, TRANSPOSED),
        (TRANSPOSED, "4,-1", None, X, TRANSPOSED),
        (X[..., :3].swapaxes(1, 2), "dim,3", None, X[..., :3], X[..., :3].swapaxes(1, 2)),
        (X[:, None], None, None, X, X[:, None]),
        (X.reshape(20, 3, 2, 2), None, None, X, X.reshape(20, 3, 2, 2)),
        (X[0], "-1,4", None, X[:1], X[:1]),
    ],
)
def test_an_array_becomes_tokens_and_is_sent_in_the_models_shape(given, shape, dim, tokens, sent):
    read = read_inputs(given, Hints(shape and parse_shape(shape), dim))
    found = np.stack(read.queries.arrays())
    assert np.array_equal(found, tokens) and np.array_equal(read.space.arrays(found), sent)
    assert np.array_equal(read.space.tokens(sent), tokens)
    assert InputSpace.from_json(read.space.to_json()) == read.space


@pytest.mark.parametrize(
    ("given", "shape", "lengths", "dim"),
    [([X[0].T, X[1, :2].T], (4, -1), [3, 2], 4), ([FLAT[0], FLAT[1, :5]], None, [12, 5], 1)],
)
def test_ragged_inputs(given, shape, lengths, dim):
    read = read_inputs(given, Hints(shape))
    assert (read.queries.lengths.tolist(), read.queries.dim) == (lengths, dim)
    assert np.array_equal(read.space.arrays(read.queries.arrays()[1][None])[0], given[1])


@pytest.mark.parametrize(
    ("sequences", "count", "said"),
    [(True, 1, "one sequence of 2,000 tokens"), (False, 2000, "2,000 inputs of shape 4")],
)
def test_two_axes_can_be_read_in_two_ways_and_the_note_says_which(sequences, count, said):
    read = read_inputs(np.resize(X, (2000, 4)), Hints(sequences=sequences))
    assert len(read.queries) == count and said in read.notes[0] and "--input-shape" in read.notes[0]


def test_whole_pixels_stay_whole():
    images = np.random.default_rng(0).integers(0, 256, (50, 4, 4, 3), dtype=np.uint8)
    space = read_inputs(images).space
    cells = space.cells(space.valid(np.random.default_rng(1).normal(100, 200, (5, 4, 12))))
    assert cells.shape == (5, 4, 4, 3) and all(type(x) is int and 0 <= x < 256 for x in cells.flat)


@pytest.mark.parametrize("text", ["3x24", "(3, 24)", "3 24", (3, 24), [3, "24"]])
def test_spellings_of_a_shape(text):
    assert parse_shape(text) == (3, 24)


@pytest.mark.parametrize("text", ["", "0,3", "-1,-1", "3.5", "3,dim,4", "9" * 20])
def test_what_is_no_shape(text):
    with pytest.raises(InputError, match="--input-shape is the shape of one input"):
        parse_shape(text)


def test_a_shape_that_the_file_cannot_have():
    with pytest.raises(InputError, match="shape 12, which cannot be made 5,2"):
        read_inputs(FLAT, Hints((5, 2)))


def test_float8_in_safetensors_is_named(tmp_path):
    header = b'{"x":{"dtype":"F8_E4M3","shape":[2,2,2],"data_offsets":[0,8]}}'
    (tmp_path / "x.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    with pytest.raises(InputError, match=r"(?i)f(loat)?8"):
        read_inputs(tmp_path / "x.safetensors")


def test_a_gigabyte_of_npy_is_sampled_with_its_targets(tmp_path):
    count, path = 2**18, tmp_path / "big.npy"
    sparse = np.lib.format.open_memmap(path, "w+", np.float32, (count, 32, 32))
    sparse[::4096, 0, 0] = np.arange(0, count, 4096)
    sparse.flush()
    data = DataFlags(path, targets=np.arange(count)).read()
    marks = np.stack(data.inputs.arrays())[:, 0, 0]
    assert 1000 < len(marks) < 10_000 and marks.any()
    assert (marks == np.where(data.targets[:, 0] % 4096, 0, data.targets[:, 0])).all()


def test_the_sample_that_judges_is_the_one_that_earlier_releases_took():
    many = np.random.default_rng(0).normal(size=(26_000, 1, 2))
    whole = read_inputs(many).queries
    judging = DataFlags(many).read().split(halve=False).inputs
    assert np.array_equal(judging.arrays(), whole.take(sample_of(whole)).arrays())


@pytest.mark.parametrize("suffix", [".csv", ".json", ".safetensors"])
def test_a_gigabyte_of_another_format_is_refused_unread(suffix, tmp_path):
    with (tmp_path / f"big{suffix}").open("wb") as file:
        file.truncate(2**30)
    with pytest.raises(InputError, match=r"1,024 MB, and the limit .* MB: give a random sample"):
        DataFlags(tmp_path / f"big{suffix}").read()


@pytest.mark.slow
def test_a_small_npz_that_unpacks_to_too_much_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as file:
        file.writestr("x.npy", bytes(300 * 2**20))
    with pytest.raises(InputError, match="300 MB, and the limit"):
        DataFlags(tmp_path / "big.npz").read()


def test_an_input_past_the_limit():
    with pytest.raises(InputError, match="1,000,000 numbers, and the limit is 400,000"):
        DataFlags(np.zeros((2, 1000, 1000), np.uint8)).read()
