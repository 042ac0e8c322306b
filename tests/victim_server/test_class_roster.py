"""Rosters as people save them, and the CSV files that we write."""

import csv

import pytest

from attention_core import InputError
from attention_core.io.tables import write_csv
from victim_server.classroom.roster import Enrolment, read_roster, student_id

PLAIN = 'id,name,quota\n007,"One, Étudiant",5000\ns-02,Student Two,\n'
EXPECTED = [Enrolment("007", "One, Étudiant", 5000), Enrolment("s-02", "Student Two", None)]


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "roster.csv").write_bytes(text.encode(encoding))
        return read_roster(tmp_path / "roster.csv")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, encoding, line_end):
    assert read(PLAIN.replace("\n", line_end), encoding) == EXPECTED


@pytest.mark.parametrize(
    "text",
    [
        "ID;Name;Quota\n007;One, Étudiant;5000,0\nS 02;Student Two;",
        "sep=;\nStudent ID;Full Name;QUOTA\n007;One, Étudiant;5 000\ns_02;Student Two",
        "id\tname\tquota\t\n007\tOne, Étudiant\t5,000\t\ns-02\tStudent Two\t\t\n",
        ' id , name , quota \n 007 , "One, Étudiant" , 5E+03 \n\n,,\n s-02 , Student  Two ,\n\n',
        "Attention lab, spring term\n\n" + PLAIN + "Total,,5000\n",
        "# exported list\n" + PLAIN + "id,name,quota\n",
        'quota,group,name,username\n5000,A,"One, Étudiant",="007"\n,B,Student Two,s-02\n',
        'First name,Surname,ID number,Login,Quota\n"One,",Étudiant,,007,5000\nStudent,Two,,s-02,\n',
    ],
)
def test_other_forms_of_the_same_roster(read, text):
    assert read(text) == EXPECTED


def test_names_or_addresses_alone_will_do(read):
    assert read("Name\nStudent One\n") == [Enrolment("student-one", "Student One", None)]
    assert read("E-mail\ns1@example.org\n") == [Enrolment("s1-example-org", "s1@example.org", None)]


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("", "no row has a heading"),
        ("student-01\nstudent-02\n", "no row has a heading"),
        ("id,name\n", "no students"),
        ("id,name,id\na,b,c\n", "two columns"),
        ("id\ns1\n\nS1\n", "lines 2 and 4"),
        ("id,name\ns1,A\n,B\n", "line 3: the cell under 'id' is empty"),
        ("id,name\ns1,One, Student\n", "line 2 has more cells"),
        ('id,name\ns1,"A\ns2,B\n', "line 2: not valid CSV"),
        ("id,quota\ns1,5.000\n", "line 2: write the quota '5.000'"),
        ("id,quota\ns1,-5\n", "line 2: write the quota"),
        ("id\n1.23457E+11\n", "line 2: the id 1.23457E.11 was rounded"),
    ],
)
def test_an_unclear_roster_names_the_file_place_and_cause(read, text, named):
    with pytest.raises(InputError, match=f"roster.csv: .*{named}"):
        read(text)


@pytest.mark.parametrize("text", ["../../x", "a/b\\c", "..", "\x1b[2J", "=1+1", "я" * 500])
def test_an_id_is_safe_as_a_file_name_and_stable(text):
    made = student_id(text)
    assert made.replace("-", "").isalnum()
    assert len(made) <= 60
    assert student_id(made) == made


def test_written_cells_stay_text(tmp_path):
    cells = ["=1+1", " @SUM(A1)", "-2+3", "+x", "a;=1", "\t=1", "a\x1b[0m\nb", -1.5e-9, None, 'é,"']
    write_csv(tmp_path / "out.csv", ["=x"], [[cell, 1] for cell in cells])
    with (tmp_path / "out.csv").open(encoding="utf-8", newline="") as file:
        assert [row[0] for row in csv.reader(file)] == [
            *("'=x", "'=1+1", "' @SUM(A1)", "'-2+3", "'+x", "a;'=1", "\\t=1", "a\\x1b[0m b"),
            *("-1.5e-09", "", 'é,"'),
        ]
