"""`extractor grade`: compare what a class handed in with each student's secret model."""

import math
import sys
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import closing
from dataclasses import astuple, dataclass, fields
from pathlib import Path

from attention_core.closeness import WEIGHT_BAR
from attention_core.console import printable
from attention_core.errors import InputError
from attention_core.files import read_text
from attention_core.models.files import load_model
from attention_core.models.kinds import one_number_model
from attention_core.models.protocol import Model
from attention_core.tables import write_csv
from extractor.judge.figures import short
from extractor.judge.truth import score
from victim_server.classroom.ledger import Ledger, model_path
from victim_server.classroom.roster import student_id

_MODEL_SUFFIXES = (".json", ".safetensors")
_RUN_FILES = ("run.json", "result.json")
_MAX_BYTES = 64 * 2**20
_MAX_SIZE_RATIO = 50  # comparing a far larger model than the true one could take hours


@dataclass(frozen=True)
class _Mark:
    status: str  # pass, fail, unreadable, ambiguous or missing
    error: str | None = None
    relative_error: str | None = None
    output_error: str | None = None
    file: str | None = None
    note: str | None = None


_COLUMNS = ("id", "name", "queries", *(field.name for field in fields(_Mark)))


def _check_output(output: Path) -> None:
    """Earlier grades may be replaced; a roster or the keys may not."""
    if output.suffix.lower() in (".xlsx", ".xls", ".ods", ".json", ".sqlite"):
        raise InputError(f"grades are written as CSV, so {output} needs a name that ends in .csv")
    if output.is_file() and output.stat().st_size:
        header = read_text(output).partition("\n")[0].replace(";", ",").replace('"', "")
        if not header.startswith(",".join(_COLUMNS)):
            raise InputError(f"{output} exists and does not hold grades: choose another -o")


def grade(class_dir: Path, submissions: Path, output: Path, tolerance: float = WEIGHT_BAR) -> None:
    if not 0 < tolerance < math.inf:
        raise InputError(f"--tolerance must be a positive number, not {tolerance}")
    _check_output(output)
    with closing(Ledger(class_dir)) as ledger:
        students = [student for student in ledger.students() if student.enrolled]
    if not submissions.is_dir():
        raise InputError(f"{submissions} is not a folder of submissions")
    handed_in = _match_files(submissions, {student.id for student in students})
    rows, counts = [], Counter[str]()
    width = max((len(student.id) for student in students), default=0)
    for student in students:
        truth = model_path(class_dir, student.id)
        mark = _mark(truth, handed_in[student.id], submissions, tolerance)
        counts[mark.status] += 1
        rows.append((student.id, student.name, student.used, *astuple(mark)))
        detail = mark.note or (f"error {mark.error}" if mark.error else "")
        _say(f"{student.id:{width}}  {mark.status:10}  {detail}".rstrip())
    write_csv(output, _COLUMNS, rows)
    for path in handed_in[None]:
        _say(f"warning: {path} matches no student's id and was not graded", warning=True)
    _say(f"Wrote {output}: " + ", ".join(f"{n} {status}" for status, n in counts.most_common()))


def _say(line: str, warning: bool = False) -> None:
    print(printable(line.replace("\n", " ")), file=sys.stderr if warning else sys.stdout)


def _match_files(folder: Path, ids: Collection[str]) -> dict[str | None, list[Path]]:
    """The files and folders of each id. Those of nobody are under None."""
    matches: dict[str | None, list[Path]] = defaultdict(list)
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        # Learning platforms append their own parts to a name, after an underscore.
        parts = (path.name if path.is_dir() else path.stem).split("_")
        starts = (student_id("_".join(parts[:n])) for n in range(len(parts), 0, -1))
        matches[next((start for start in starts if start in ids), None)].append(path)
    return matches


def _model_files(path: Path) -> list[Path]:
    if path.is_symlink() or not path.is_dir():
        return [path]
    inside = (file for file in sorted(path.rglob("*")) if not file.name.startswith("."))
    return [file for file in inside if file.name.lower() not in _RUN_FILES and not file.is_dir()]


def _mark(truth_file: Path, handed_in: list[Path], folder: Path, tolerance: float) -> _Mark:
    # A fault here is the instructor's, and must not become a mark.
    truth = one_number_model(load_model(truth_file), "grading")
    name = None
    try:
        files = [file for path in handed_in for file in _model_files(path)]
        files = [file for file in files if file.suffix.lower() in _MODEL_SUFFIXES] or files
        files = [file for file in files if file.name.lower() == "model.json"] or files
        names = [file.relative_to(folder).as_posix() for file in files]
        if not files:
            return _Mark("missing")
        if len(files) > 1:
            return _Mark("ambiguous", note=f"keep only one of {', '.join(names[:5])}")
        name = names[0]
        return _judge(truth, _load_submission(files[0], truth), tolerance, name)
    except Exception as error:  # whatever one file does, the others still get their marks
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        return _Mark("unreadable", file=name, note=cause)


def _load_submission(path: Path, truth: Model) -> Model:
    if path.is_symlink() or not path.is_file():  # a link could point at the true model
        raise InputError("it is a link or a special file, which is not followed")
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"it is larger than {_MAX_BYTES // 2**20} MB")
    copy = one_number_model(load_model(path), "grading")
    if copy.value_maps.values.size > _MAX_SIZE_RATIO * truth.value_maps.values.size:
        raise InputError(f"it is over {_MAX_SIZE_RATIO} times the size of the true model")
    return copy


def _judge(truth: Model, copy: Model, tolerance: float, file: str) -> _Mark:
    if copy.dim != truth.dim:
        return _Mark("fail", file=file, note=f"its dimension is {copy.dim}, not {truth.dim}")
    found = score(truth, copy)
    result, error = found.comparison, found.error
    figures = (error, result.relative_error, result.output_error)
    shown = [None if x is None else short(x) for x in figures]
    status = "pass" if found.passes(tolerance) else "fail"
    return _Mark(
        status, shown[0], shown[1], shown[2], file, result.reason if error is None else None
    )
