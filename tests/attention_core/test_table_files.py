"""Tables as spreadsheets save them, and what becomes of each column."""

import numpy as np
import pytest

from attention_core import InputError
from attention_core.data.input_files import Hints, read_inputs
from tests.support.people import people, saved

CLEAN = "size,count,kind\n1234.5,1,a b\n-0.25,20,O'Brien\n3,3000,a b\n"
RECORDS = [
    {"size": 1234.5, "count": 1, "kind": "a b"},
    {"size": -0.25, "count": 20, "kind": "O'Brien"},
    {"size": 3.0, "count": 3000, "kind": "a b"},
]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": GERMAN,
    "tabs": GERMAN.replace(";", "\t"),
    "thousands": GERMAN.replace("1234,5", "1.234,5").replace("3000", "3.000"),
    "quoted thousands": CLEAN.replace("1234.5", '"1,234.5"').replace("3000", '"3,000"'),
    "a title": "Sales, by region\n\n" + GERMAN,
    "a padded title": "Sales;;\nExported;today;\n;;\n" + GERMAN,
    "Excel's hint": "sep=;\n" + GERMAN,
    "empty rows": CLEAN.replace("\n", "\n,,\n\n"),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "a footer": CLEAN + "Source: the ledger,,\n",
    "two files joined": CLEAN.replace("\n3,", "\nsize,count,kind\n3,"),
    "hard spaces": CLEAN.replace("a b", "a\xa0b", 1),
    "a true minus": CLEAN.replace("-", "−"),
}


def records(read):
    return read.space.records(np.stack(read.queries.arrays()))


def table(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "rows.csv").write_bytes(text.encode(encoding))
    return read_inputs(tmp_path / "rows.csv", **options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_rows(form, encoding, tmp_path):
    read = table(tmp_path, FORMS[form].replace("\n", "\r\n"), encoding)
    assert repr(records(read)) == repr(RECORDS) and bool(read.notes) == (form == "spaces")


def test_a_number_that_can_be_read_in_two_ways_gets_a_note(tmp_path):
    read = table(tmp_path, "a;b\n1,234;5\n2,500;6\n")
    assert records(read)[0] == {"a": 1.234, "b": 5} and read.notes == ("1,234 was read as 1.234.",)


@pytest.mark.parametrize(("first", "count"), [("0,1,2", 2), ("0.5,1,2", 3), ("7,1,2", 3)])
def test_a_first_row_of_numbers_is_an_input_unless_pandas_wrote_it(first, count, tmp_path):
    read = table(tmp_path, f"{first}\n1.5,2,3\n4.5,5,6\n")
    assert len(read.queries) == count and bool(read.notes) == (count == 3)


def test_ids_and_dates_are_named_and_left_out_and_targets_are_a_column(tmp_path):
    read = read_inputs(saved(tmp_path / "p.csv", people()), targets="outcome")
    assert records(read) == people()
    assert read.notes == ("Left out of the table: 'customer_id' (an id), 'joined' (dates).",)
    kinds = [column.kind for column in read.space.columns]
    assert kinds == ["whole", "real", "whole", "categorical", "categorical"]
    outcomes = [line.endswith("stays") for line in (tmp_path / "p.csv").read_text().splitlines()]
    assert read.targets.ravel().tolist() == outcomes[1:]  # "leaves" sorts first


def test_csv_parquet_and_a_frame_agree(tmp_path):
    pd = pytest.importorskip("pandas")
    frame = pd.read_csv(saved(tmp_path / "p.csv", people()), parse_dates=["joined"])
    frame.astype({"city": "category"})[::-1][::-1].to_parquet(tmp_path / "p.parquet", index=True)
    first, *others = (
        read_inputs(source, targets="outcome")
        for source in (tmp_path / "p.csv", tmp_path / "p.parquet", frame)
    )
    for read in others:
        assert (read.space, read.notes, records(read)) == (first.space, first.notes, people())
        assert (read.targets == first.targets).all()


def test_any_tokens_become_valid_rows(tmp_path):
    space = read_inputs(saved(tmp_path / "p.csv", people()), targets="outcome").space
    wild = np.random.default_rng(0).normal(0, 1, (500, 1, space.dim)) * [99, 9e3, 5, 1, 1, 1, 1, 1]
    rows = space.records(space.valid(wild))
    assert {row["rooms"] for row in rows} == {1, 2, 4, 8}
    assert all(type(r["age"]) is int and 18 <= r["age"] <= 80 and r["income"] > 0 for r in rows)
    assert (space.valid(wild)[:, 0, 3:6].sum(axis=1) == 1).all()


def test_missing_values_are_filled_and_counted(tmp_path):
    read = table(
        tmp_path, "a,b,c,y\n1,x,0,1\nNA,x,0,0\n5,,0,1\n?,z,0,0\n9,z,0,\n2,x,0,1", targets="y"
    )
    assert [(row["a"], row["b"]) for row in records(read)][1:4] == [(2, "x"), (5, "x"), (2, "z")]
    assert "2 in 'a', 1 in 'b'" in read.notes[0] and "without a target" in read.notes[1]
    assert read.targets.ravel().tolist() == [1, 0, 1, 0, 1]


def test_another_file_is_read_by_its_columns_names(tmp_path):
    space = table(tmp_path, CLEAN).space
    read = table(tmp_path, "kind,extra,count,size\nnew,?,5,0.5\n", hints=Hints(space=space))
    assert records(read) == [{"size": 0.5, "count": 5, "kind": "a b"}]
    assert "1 in 'kind'" in read.notes[0]


def test_a_sample_keeps_the_codes_of_the_whole_file(tmp_path):
    text = "x,y,kind\n0,0,a\n" + "".join(f"{n},{n % 7},{'bc'[n % 2]}\n" for n in range(1, 99))
    read = table(tmp_path, text, targets="y", sample=lambda count, size: np.arange(90, 40, -1))
    assert read.space.columns[1].categories == ("a", "b", "c")
    assert [row["x"] % 7 for row in records(read)] == read.targets.ravel().tolist()


MANY = "".join(f"{n}.5,{n}\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("", {}, "no rows"),
        ("a,b\n", {}, "a header, but no rows"),
        ("a,a\n1,2\n", {}, "two columns are named 'a'"),
        (f"a,b\n{MANY}12 kg,3\n", {}, "'a' has numbers, but '12 kg' on line 42.*--ignore-columns"),
        (f"a,b\n{MANY}1,5,3\n", {}, "line 42 has more than the 2 cells"),
        (CLEAN, {"targets": "price"}, "no column 'price'; its columns are .*'kind'"),
        (CLEAN, {"hints": Hints(ignored=["size,day"])}, "no column 'day'"),
        (CLEAN, {"hints": Hints(shape=(3, 1))}, "rows with text"),
        ("a,b\n1,2\n3,1e200\n", {}, "too large"),
        ("id,day\n1,2024-01-01\n2,2024-01-02\n", {}, "none of its columns.*an id"),
    ],
)
def test_an_error_names_the_file_and_the_cause(text, options, said, tmp_path):
    with pytest.raises(InputError, match=f"rows.csv: .*{said}"):
        table(tmp_path, text, **options)


def test_an_ignored_column_cannot_be_at_fault(tmp_path):
    read = table(tmp_path, f"a,b\n{MANY}12 kg,3\n", hints=Hints(ignored=["a"]))
    assert read.space.names == ["b"]


def test_names_match_in_any_case_and_near_twins_get_a_note(tmp_path):
    read = table(tmp_path, "City,Y\nBern,yes\nbern,Yes\n", targets="y")
    assert "'Bern' and 'bern'" in read.notes[0] and "'Yes' and 'yes'" in read.notes[1]


def test_a_row_with_only_its_first_cell_stays_a_row(tmp_path):
    assert len(table(tmp_path, "k,a,b\nx,1,2\nx,,\ny,3,4\n").queries) == 3
    assert len(table(tmp_path, "k,a,b\n1,1,2\n2,3,4\n5,,\n").queries) == 3


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("39,clerk,1\n50,cook,0\n38,clerk,0\n", {"0": 39, "1": "clerk", "2": 1}),
        ("400.5,401.5,y\n0.5,0.25,1\n0.1,0.2,0\n", {"400.5": 0.5, "401.5": 0.25, "y": 1}),
        ("zip,n\n01234,1\n98765,2\n", {"zip": "01234", "n": 1}),
    ],
)
def test_headers_and_codes_that_look_like_numbers(text, first, tmp_path):
    assert records(table(tmp_path, text))[0] == first


def test_a_frame_keeps_its_order_of_categories_and_loses_its_index(tmp_path):
    pd = pytest.importorskip("pandas")
    sizes = pd.Categorical(["small", "large", "small"], ["small", "medium", "large"])
    frame = pd.DataFrame({"size": sizes, "x": [1.5, 2, 3]}, pd.Index([7, 5, 9], name="key"))
    frame.to_parquet(tmp_path / "p.parquet")
    for read in map(read_inputs, (frame, tmp_path / "p.parquet")):
        assert read.space.arrays(np.stack(read.queries.arrays())).tolist()[1] == [2, 2]
