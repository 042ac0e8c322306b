"""Reading a class roster as spreadsheets and learning platforms export it."""

import csv
import hashlib
import io
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from attention_core.errors import InputError, errors_in, excerpt
from attention_core.io.files import read_text

# Headings in lower case, without spaces or punctuation. The first of each kind that is found wins.
_ID_HEADINGS = (
    *("id", "studentid", "studentnumber", "studentno", "idnumber", "userid", "sisuserid"),
    *("username", "login", "loginid", "netid", "user", "email", "emailaddress"),
)
_NAME_HEADINGS = ("name", "fullname", "studentname", "student")
_GIVEN_HEADINGS = ("firstname", "givenname", "forename")
_FAMILY_HEADINGS = ("lastname", "surname", "familyname")
_ALIAS_HEADINGS = ("alias", "nickname", "displayname")
_HEADINGS = {*_ID_HEADINGS, *_NAME_HEADINGS, *_GIVEN_HEADINGS, *_FAMILY_HEADINGS, "quota"}
_DELIMITERS = ",;\t|"
_MAX_ID_CHARACTERS = 60
_NOT_STUDENTS = ("total", "sum", "pointspossible")
_QUOTA = re.compile(r"[0-9]{1,15}(?:[.,]0{1,2})?|[0-9](?:[.,][0-9]{1,9})?[eE]\+?0?[0-9]")
_GROUPED_QUOTA = re.compile(r"[0-9]{1,3}(?:[ ,'’_][0-9]{3}){1,4}|[0-9]{1,3}(?:\.[0-9]{3}){2,4}")
_ROUNDED_BY_A_SPREADSHEET = re.compile(r"[0-9](?:[.,][0-9]+)?E\+[0-9]{2}")
# Text that is copied from a page or an address book often brings these invisible marks.
_PASTED_ALONG = re.compile("[\u200b\u202a-\u202e\u2060\u2066-\u2069\ufeff]")

_Row = tuple[int, list[str]]  # the line number and the cells


@dataclass(frozen=True)
class Enrolment:
    id: str  # safe as a file name
    name: str  # any text
    quota: int | None
    alias: str = ""  # for the scoreboard


def student_id(text: str) -> str:
    """The form of an id in which letter case, spaces and punctuation do not matter."""
    plain = unicodedata.normalize("NFKC", text).casefold()
    kept = "-".join(re.findall(r"[^\W_]+", plain))[:_MAX_ID_CHARACTERS].strip("-")
    return kept or hashlib.sha256(plain.encode(errors="replace")).hexdigest()[:12]


def read_roster(path: Path) -> list[Enrolment]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise InputError(f"{path} is a workbook: save the roster as CSV")
    text = read_text(path)
    with errors_in(path):
        return _entries(*_table(text))


def _table(text: str) -> tuple[list[str], list[_Row]]:
    """The headings and the rows below them, by the delimiter that reveals most headings."""
    found, faults = [], []
    for delimiter in _DELIMITERS:
        rows, fault = _rows(text, delimiter)
        faults.append(fault)
        for position, (_, cells) in enumerate(rows):
            headings = list(map(_heading, cells))
            known = _HEADINGS.intersection(headings)
            if known - {"quota"}:
                found.append(((len(known), len(cells)), headings, rows, position, fault))
    if not found:
        raise InputError(faults[0] or "no row has a heading such as id, username, email or name")
    _, headings, rows, position, fault = max(found, key=lambda candidate: candidate[0])
    if fault:
        raise InputError(fault)
    return headings, [
        row for row in rows[position + 1 :] if list(map(_heading, row[1])) != headings
    ]


def _rows(text: str, delimiter: str) -> tuple[list[_Row], str | None]:
    """The rows that are not blank or remarks, and what stopped the reading, if anything did."""
    # Spaces after a closing quote are stray, but a strict reader would stop at them.
    text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text, flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows, line = [], 1
    try:
        for raw in reader:
            cells = [_clean(cell) for cell in raw]
            if any(cells) and not _is_remark(cells[0]):
                rows.append((line, cells))
            line = reader.line_num + 1
    except csv.Error as error:
        return rows, f"line {line}: not valid CSV ({error}); check the quotation marks"
    return rows, None


def _is_remark(first_cell: str) -> bool:
    return first_cell.startswith(("# ", "```")) or _heading(first_cell) in _NOT_STUDENTS


def _clean(cell: str) -> str:
    text = " ".join(cell.strip("\x1a\u200b\ufeff").split())
    kept_as_text = re.fullmatch(r'="([^"]*)"|\'([0-9]+)', text)  # Excel's guards of leading zeros
    return (kept_as_text[1] or kept_as_text[2] or "") if kept_as_text else text


def _heading(cell: str) -> str:
    return re.sub(r"[\W_]", "", cell.casefold())


def _entries(headings: list[str], rows: list[_Row]) -> list[Enrolment]:
    if not rows:
        raise InputError("there are no students below the headings")
    # Exports often have an id column that nobody filled in.
    filled = {h for _, cells in rows for h, cell in zip(headings, cells, strict=False) if cell}

    def column(names: tuple[str, ...]) -> list[int]:
        name = next((name for name in names if name in filled), None)
        if name and headings.count(name) > 1:
            raise InputError(f"two columns have the heading '{name}'")
        return [headings.index(name)] if name else []

    name_columns = column(_NAME_HEADINGS) or column(_GIVEN_HEADINGS) + column(_FAMILY_HEADINGS)
    id_columns, quota_columns = column(_ID_HEADINGS) or name_columns, column(("quota",))
    if not id_columns:
        raise InputError("the columns for ids and names are empty")
    entries = []
    lines: dict[str, int] = {}
    for line, cells in rows:
        if any(cells[len(headings) :]):
            raise InputError(
                f"line {line} has more cells than there are headings; "
                "put a name that holds a comma in quotation marks"
            )
        padded = cells + [""] * len(headings)
        label, name, quota, alias = (
            " ".join(padded[i] for i in columns).strip()
            for columns in (id_columns, name_columns, quota_columns, column(_ALIAS_HEADINGS))
        )
        if not label:
            raise InputError(f"line {line}: the cell under '{headings[id_columns[0]]}' is empty")
        if _ROUNDED_BY_A_SPREADSHEET.fullmatch(label):
            raise InputError(f"line {line}: the id {label} was rounded; save that column as text")
        name, alias = (_PASTED_ALONG.sub("", text).strip() for text in (name or label, alias))
        entry = Enrolment(student_id(label), name, _quota(quota, line), alias)
        if entry.id in lines:
            raise InputError(
                f"lines {lines[entry.id]} and {line} both give the id {excerpt(entry.id)}; "
                "each student needs an id of their own"
            )
        lines[entry.id] = line
        entries.append(entry)
    return entries


def _quota(text: str, line: int) -> int | None:
    if not text:
        return None
    if _QUOTA.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return int(number)
    if _GROUPED_QUOTA.fullmatch(text):
        return int(re.sub("[^0-9]", "", text))
    raise InputError(f"line {line}: write the quota {excerpt(text)} in digits alone, as in 5000")
