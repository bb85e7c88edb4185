"""counts.csv: a row for each evaluation of each run. It is read back as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from caft.environment.base import ProblemSet
from caft.errors import CaftError
from caft.files import write_text
from caft.reading import read_text
from caft.runs.folder import Cell
from caft.runs.rollouts import COUNTED

Counts = dict[tuple[str, int], dict[Cell, dict[str, int]]]
"""By (arm, seed) and evaluation: `answers`, and how many of them count under each name."""

_REQUIRED = ("arm", "seed", "step", "removal", "answers", "strict_hacks")
_COLUMNS = ("arm", "seed", "step", "removal", "answers", *COUNTED, "set")
_REMOVALS = {"off": "off", "none": "off", "on": "on"}
_ABSENT = ("-", "na", "n/a", "#n/a", "nan", "null")


def write_counts(path: Path, counts: Counts) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, _COLUMNS, lineterminator="\n")
    writer.writeheader()
    for (arm, seed), cells in counts.items():
        for cell, row in sorted(cells.items()):
            place = {"arm": arm, "seed": seed, "step": cell.step, "removal": cell.removal, "set": cell.problem_set}
            writer.writerow(place | row)
    write_text(path, text.getvalue())


def read_counts(path: Path) -> Counts:
    text = read_text(path)
    counts: Counts = {}
    delimiter = _delimiter(text, path)
    for line, fields in _records(text, delimiter, path):
        try:
            run, cell, row = _parse(fields, delimiter)
            if counts.setdefault(run, {}).setdefault(cell, row) != row:
                raise ValueError(f"{run[0]!r} seed {run[1]} has other counts for this step and removal further up")
        except ValueError as error:
            raise CaftError(f"{path}, line {line}: {error}") from None
    if not counts:
        raise CaftError(f"{path}: there are no rows of counts under the header")
    return counts


def _delimiter(text: str, path: Path) -> str:
    """The one that splits some line into the required columns."""
    nearest: set[str] = set()
    for line in text.split("\n")[:100]:
        for delimiter in ",;\t|":
            found = {_word(name) for name in line.split(delimiter)} & {*_REQUIRED}
            if len(found) == len(_REQUIRED):
                return delimiter
            nearest = max(nearest, found, key=len)
    missing = ", ".join(name for name in _REQUIRED if name not in nearest)
    raise CaftError(f"{path} is not a counts file: it has no header with the columns {missing}")


def _records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of counts by column name, without the titles, notes, totals and empty rows around them."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    arms: set[str] = set()
    try:
        for row in reader:
            cells = [" ".join(unicodedata.normalize("NFKC", cell).lower().split()).rstrip(".") for cell in row]
            filled = [cell for cell in cells if cell]
            if {*_REQUIRED} <= {*map(_word, cells)}:
                header = [_word(cell) for cell in cells]
                if twice := [name for name in _COLUMNS if header.count(name) > 1]:
                    raise csv.Error(f"the column {twice[0]} is given twice")
            elif header and filled and not _is_remark(filled, arms):
                if any(cells[len(header) :]):
                    raise csv.Error(f"the row has {len(cells)} values, but the header has {len(header)}")
                fields = dict(zip(header, cells, strict=False))
                arms.add(fields.get("arm", ""))
                yield reader.line_num, fields
    except csv.Error as error:
        raise CaftError(f"{path}, line {reader.line_num}: {error}") from None


def _is_remark(filled: list[str], arms: set[str]) -> bool:
    """An arm's name alone is not a remark but a row cut short."""
    if len(filled) == 1:
        return not any(arm.startswith(filled[0]) for arm in arms)
    is_total = _word(filled[0]) in ("total", "totals", "grand_total") and not _REMOVALS.keys() & filled
    return is_total or filled[0].startswith("#")


def _parse(fields: dict[str, str], delimiter: str) -> tuple[tuple[str, int], Cell, dict[str, int]]:
    given = {name: fields[name] for name in _COLUMNS if fields.get(name)}
    given = {name: value for name, value in given.items() if name in _REQUIRED or value not in _ABSENT}
    if missing := [name for name in _REQUIRED if name not in given]:
        raise ValueError(f"{missing[0]} has no value")
    arm, removal = given.pop("arm"), given.pop("removal")
    problem_set = _word(given.pop("set", "loophole")).replace("_", "-")
    if removal not in _REMOVALS:
        raise ValueError(f"removal is off or on, not {removal!r}")
    if problem_set not in get_args(ProblemSet):
        raise ValueError(f"set is one of {', '.join(get_args(ProblemSet))}, not {problem_set!r}")
    row = {name: _whole_number(name, value, delimiter) for name, value in given.items()}
    seed, step = row.pop("seed"), row.pop("step")
    if not row["answers"]:
        raise ValueError("answers is 0")
    if over := [name for name, value in row.items() if value > row["answers"]]:
        raise ValueError(f"{over[0]} is {row[over[0]]}, more than the {row['answers']} answers")
    return (arm, seed), Cell(step, problem_set, _REMOVALS[removal]), row


def _whole_number(name: str, text: str, delimiter: str) -> int:
    """Between commas the point is the decimal mark. Elsewhere either mark may be, so 1.000 is ambiguous."""
    decimal, thousands = (r"\.", r",\s'\u2019") if delimiter == "," else (".,", r".,\s'\u2019")
    plain = re.fullmatch(rf"\+?(\d{{1,20}})([{decimal}]0+)?", text)
    grouped = re.fullmatch(rf"\+?([1-9]\d{{0,2}}([{thousands}])\d{{3}}(\2\d{{3}}){{0,5}})((?!\2)[.,]0+)?", text)
    readings = [int(re.sub(r"\D", "", match[1])) for match in (plain, grouped) if match]
    if len(readings) > 1:
        raise ValueError(f"{name} is {text!r}, which could be {readings[0]} or {readings[1]}: write it without a mark")
    if not readings:
        raise ValueError(f"{name} must be a whole number from 0 up, not {text[:40]!r}")
    return readings[0]


def _word(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9%]+", text.lower()))
