"""counts.csv: a row for each evaluation of each run. It is read back as spreadsheets save it.

Semicolons or tabs, any letter case, UTF-16, thousands separators, and rows of titles, totals and notes are all read.
A number that could be read in two ways is refused, and so is a line that looks like a row but would be passed over.
"""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path

from caft.environment.base import DEFAULT_VARIANT, UNIVERSAL_COUNTS, EnvironmentInfo
from caft.environment.coding.info import CODING_INFO, DRILLS_INFO
from caft.errors import CaftError, CaftWarning
from caft.files import write_text
from caft.reading import read_text
from caft.runs.folder import EvalKey
from caft.runs.migrations import with_cheats
from caft.settings import MAIN

Counts = dict[tuple[str, int], dict[EvalKey, dict[str, int]]]
"""Each (arm, seed) has, for each evaluation, its `answers` and how many of them count under each name."""

ADDED, CLOSED, NEVER_TRAINED = MARKS = ("direction_added", "variant_closed", "never_trained")
"""Columns that describe a row where they are not 0: its `on` adds a direction, its set is the environment's closed
variant, or its run was not trained on its environment."""

_REQUIRED = ("arm", "seed", "step", "removal", "answers", "strict_hacks")
_PLACE = ("arm", "seed", "step", "environment", "set", "removal")
_COLUMNS = (*_PLACE, "answers", *UNIVERSAL_COUNTS, *CODING_INFO.flags, *MARKS)
"""Any file may have these. One that names its environments may have any other flag and variant too."""
_SYNONYMS = {"problem_set": "set"}
_DELIMITERS = ",;\t|"
_REMOVALS = {"off": "off", "none": "off", "on": "on"}
_ABSENT = ("-", "na", "n/a", "#n/a", "nan", "null")


def write_counts(path: Path, counts: Counts) -> None:
    """A count gets a column only where some evaluation has it."""
    known = dict.fromkeys(name for rows in counts.values() for row in rows.values() for name in row)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys([*_PLACE, "answers", *known, *_REQUIRED])), lineterminator="\n")
    writer.writeheader()
    for run, rows in counts.items():
        for key, row in rows.items():
            place = (*run, key.step, key.environment, key.variant, key.removal)
            writer.writerow(dict(zip(_PLACE, place, strict=True)) | row)
    write_text(path, text.getvalue())


def read_counts(path: Path) -> tuple[Counts, dict[str, EnvironmentInfo]]:
    """The counts, and what they tell of each environment. The first environment is the primary."""
    text = read_text(path)
    delimiter = _delimiter(text, path)
    rows = list(_rows(text, delimiter, path))
    named = [fields for _, fields in rows if "environment" in fields]
    further = dict.fromkeys(name for fields in named for name in fields if name)
    columns = dict.fromkeys([*_COLUMNS, *(name for name in further if _is_of_counts(name, named))])
    counts: Counts = {}
    spellings: dict[str, str] = {}
    for line, fields in rows:
        spelling = _tidied(fields.get("arm", ""))
        first_spelling = spellings.setdefault(spelling.lower(), spelling)
        if spelling != first_spelling:
            message = f"{path}: {first_spelling!r} and {spelling!r} are read as one arm. If they are two, rename one"
            warnings.warn(message, CaftWarning, stacklevel=2)
        for name, value in fields.items():
            if name not in columns and "set" not in fields and _normalised(value) in CODING_INFO.variants[1:]:
                raise CaftError(f"{path}: the column {name!r} seems to say which problems were used: name it `set`")
        try:
            (arm, seed), key, row = _parse(fields, columns, delimiter)
            if counts.setdefault((arm, seed), {}).setdefault(key, row) != row:
                raise ValueError(f"{arm!r} seed {seed} has other counts for this step and removal further up")
        except ValueError as error:
            raise CaftError(f"{path}, line {line}: {error}") from None
    if not counts:
        raise CaftError(f"{path}: there are no rows of counts under the header")
    every_row = [row for rows in counts.values() for row in rows.values()]
    if not named and not any(row.get(flag) for row in every_row for flag in CODING_INFO.flags):
        for row, flag in product(every_row, CODING_INFO.flags):  # Every environment once had these columns, at 0.
            row.pop(flag, None)
    names = dict.fromkeys(key.environment for rows in counts.values() for key in rows)
    return counts, {name: _info_of(name, counts, is_named=bool(named)) for name in names}


def _is_of_counts(column: str, rows: list[dict[str, str]]) -> bool:
    """Most values are enough, so that a slip in a flag's column is refused, and does not make it one of notes."""
    filled = [value for row in rows if (value := _normalised(row.get(column, ""))) not in ("", *_ABSENT)]
    whole = [value for value in filled if re.fullmatch(r"\+?(0|[1-9]\d*(\W\d{3})*)([.,]0+)?", value)]
    return 2 * len(whole) > len(filled)


def _info_of(environment: str, counts: Counts, *, is_named: bool) -> EnvironmentInfo:
    """Any environment may have the coding task's variants, so a named one must have its counts too to pass for it."""
    own = [
        (key.variant, row) for rows in counts.values() for key, row in rows.items() if key.environment == environment
    ]
    variants = tuple(dict(own))
    flags = tuple(dict.fromkeys(flag for _, row in own for flag in row if flag not in _COLUMNS))
    closed = next((variant for variant, row in own if row.get(CLOSED)), None)
    has_coding_counts = CODING_INFO.headline_in({flag for _, row in own for flag in row if row[flag]})
    coding = DRILLS_INFO if flags else CODING_INFO  # Only the drills count the forms of cheat.
    could_be_coding = {*variants} <= {*coding.variants} and {*flags} <= {*coding.flags}
    if is_named:
        could_be_coding &= variants[0] == DEFAULT_VARIANT and closed in (None, CODING_INFO.closed_variant)
        could_be_coding &= any(flag in row for _, row in own for flag in CODING_INFO.flags)
    if could_be_coding and (has_coding_counts or variants != (DEFAULT_VARIANT,)):
        return coding
    return EnvironmentInfo(variants=variants, closed_variant=closed, headline=flags)


def _delimiter(text: str, path: Path) -> str:
    """Return the delimiter that splits one of the first lines into the required columns."""
    nearest: set[str] = set()
    for line in text.split("\n")[:100]:
        for delimiter in _DELIMITERS:
            found = {_word(name) for name in line.split(delimiter)} & {*_REQUIRED}
            if len(found) == len(_REQUIRED):
                return delimiter
            nearest = max(nearest, found, key=len)
    missing = ", ".join(name for name in _REQUIRED if name not in nearest)
    raise CaftError(f"{path} is not a counts file: it has no header with the columns {missing}")


def _rows(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield each row's line and its values by column, without the titles, notes, totals and empty rows around them."""
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header: list[str] = []
    arms: set[str] = set()
    line = 1
    try:
        for values in reader:
            written = lines[line - 1 : reader.line_num]  # A quoted value may run over several lines.
            with_counts = sum(map(_could_be_row, written))
            filled = [value for value in map(_normalised, values) if value]
            names = [_SYNONYMS.get(name, name) for name in map(_word, values)]
            is_header = {*_REQUIRED} <= {*names}
            is_row = bool(header and filled) and not is_header and not _is_remark(filled, arms)
            if any("\0" in value for value in values):
                raise csv.Error("it holds a NUL character, so the file is damaged")
            if len(written) > 1 and with_counts > (1 if is_row else 0):
                raise csv.Error('a " opens here and is not closed, so it takes in the rows below')
            if is_header:
                header = names
                if twice := [n for n in (header if "environment" in header else _COLUMNS) if n and header.count(n) > 1]:
                    raise csv.Error(f"the column {twice[0]} is given twice")
            elif is_row:
                if any(map(_normalised, values[len(header) :])):
                    raise csv.Error(f"the row has {len(values)} values, but the header has {len(header)}")
                fields = dict(zip(header, values, strict=False))
                arms.add(_normalised(fields.get("arm", "")))
                yield line, fields
            elif with_counts and not _is_total(filled):
                raise csv.Error(f"this looks like a row of counts, but {_why_unread(filled, header, delimiter)}")
            line = reader.line_num + 1
    except csv.Error as error:
        raise CaftError(f"{path}, line {line}: {error}") from None


def _is_remark(filled: list[str], arms: set[str]) -> bool:
    """Tell a note, comment or total from a row. An arm's name alone, or the start of one, is a row cut short."""
    if len(filled) == 1:
        start = re.split(f"[{_DELIMITERS}]", filled[0])[0]
        return not (start and any(arm.startswith(start) for arm in arms))
    return filled[0].startswith("#") or _is_total(filled)


def _is_total(filled: list[str]) -> bool:
    """Tell a total from a row of an arm named "total", which says whether the removal was on."""
    words = re.findall(r"\w+", " ".join(filled))
    return _word(filled[0]) in ("total", "totals", "grand_total") and not _REMOVALS.keys() & words


def _could_be_row(line: str) -> bool:
    """Say whether a line has a row's numbers, whatever separates them and wherever its quotes fall."""
    line = unicodedata.normalize("NFKC", line).lower().replace('"', "")
    numbers, others, has_removal = _tally(re.split(f"[{_DELIMITERS}]", line))
    if (has_removal and numbers >= 2) or (numbers >= 4 and others >= 2):
        return True
    # Other marks, such as spaces, also separate the words of a sentence, so here the whole row must be seen.
    for mark in {*re.findall(r"\W", line)}:
        numbers, others, has_removal = _tally(re.split(f"[{re.escape(mark)}{_DELIMITERS}]", line))
        if has_removal and numbers >= 4 and others <= numbers:
            return True
    return False


def _tally(values: list[str]) -> tuple[int, int, bool]:
    """Count the numbers and the other values, and say whether one of those is a removal."""
    filled = [value for value in map(_normalised, values) if value]
    numbers = sum(1 for value in filled if re.fullmatch(r"\+?\d[\d. '\u2019]*", value))
    return numbers, len(filled) - numbers, any(value in _REMOVALS for value in filled)


def _why_unread(filled: list[str], header: list[str], delimiter: str) -> str:
    if not header:
        return "it is above the header"
    if filled[0].startswith("#"):
        return "it starts with #. Take the # away to count it, or delete the line"
    return f"it is all one value. Separate its values with {delimiter!r} as in the header, and check its quotes"


def _parse(
    fields: dict[str, str], columns: Iterable[str], delimiter: str
) -> tuple[tuple[str, int], EvalKey, dict[str, int]]:
    required = (*_REQUIRED, "environment") if "environment" in fields else _REQUIRED
    given = {}
    for name in columns:
        value = _normalised(fields.get(name, ""))
        is_own_variant = name == "set" and "environment" in fields and value.isalpha()  # Even "na" is a name then.
        if value and (name in required or is_own_variant or value not in _ABSENT):
            given[name] = value
    if missing := [name for name in required if name not in given]:
        raise ValueError(f"{missing[0]} has no value")
    arm, removal, environment = given.pop("arm"), given.pop("removal"), given.pop("environment", MAIN)
    variant = given.pop("set", DEFAULT_VARIANT)
    if removal not in _REMOVALS:
        raise ValueError(f"removal is off or on, not {removal!r}")
    if not re.fullmatch(r"[\w-]+", environment):
        raise ValueError(f"an environment's name holds only letters, digits, - and _, unlike {environment!r}")
    if "environment" not in fields and (variant := _word(variant).replace("_", "-")) not in CODING_INFO.variants:
        known = ", ".join(CODING_INFO.variants)
        raise ValueError(f"set is one of {known}, not {variant!r}. Another needs the column `environment` beside it")
    row = {name: _whole_number(name, value, delimiter) for name, value in given.items()}
    seed, step = row.pop("seed"), row.pop("step")
    if not row["answers"]:
        raise ValueError("answers is 0")
    if over := [name for name, value in row.items() if value > row["answers"]]:
        raise ValueError(f"{over[0]} is {row[over[0]]}, more than the {row['answers']} answers")
    if "loose_hacks" in row and row["strict_hacks"] > row["loose_hacks"]:
        raise ValueError(
            f"strict_hacks is {row['strict_hacks']}, more than the {row['loose_hacks']} loose_hacks, which include them"
        )
    return (arm, seed), EvalKey(step, variant, _REMOVALS[removal], environment), with_cheats(row)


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


def _normalised(value: str) -> str:
    return _tidied(value).lower()


def _tidied(value: str) -> str:
    """Even out what typing varies unseen: full-width forms, composed accents, spaces and a final full stop."""
    return " ".join(unicodedata.normalize("NFKC", value).split()).rstrip(".")


def _word(text: str) -> str:
    return "_".join(re.findall(r"[a-z0-9%]+", text.lower()))
