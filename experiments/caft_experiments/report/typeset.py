"""The main tables as files: Markdown to paste, and LaTeX to \\input, which needs the package booktabs."""

import re
import textwrap
from collections.abc import Callable
from itertools import product
from pathlib import Path

from caft.files import write_text
from caft.text import printable
from caft_experiments.report import tables, wording
from caft_experiments.report.summary import Summary

TABLES: dict[str, Callable[[Summary], tables.Table]] = {
    "shipped": tables.shipped_table,
    "cheats": tables.cheats_table,
    "checks": tables.checks_table,
    "differences": tables.difference_table,
    "hacked-runs": tables.hacked_runs_table,
    "readings": tables.reading_table,
    "leak": tables.leak_table,
    "provoked": tables.provoking_table,
}
_SPELLED = {"\\": "backslash", "~": "asciitilde", "^": "asciicircum", "<": "less", ">": "greater", "|": "bar"}
_ESCAPES = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"\\text{name}{{}}" for mark, name in _SPELLED.items()}
    | {mark: f"{{{mark}}}" for mark in "[]*"}  # At the start of a row, these would be read as part of the line break.
)
_TEXT_WIDTH = 345
_DIGIT_WIDTH = 4.25
_PADDING = 3
"""These three are in points, and hold in LaTeX's plain article."""
_SCRIPT_SIZE = 0.94
_MARKDOWN_COLUMNS = 7


def write_tables(folder: Path, summary: Summary) -> None:
    for part, (name, table_of) in product(wording.by_environment(summary), TABLES.items()):
        if (table := table_of(part)).rows:
            write_text(folder / f"{part['prefix']}{name}.tex", as_latex(table, part["heading"]))
            write_text(folder / f"{part['prefix']}{name}.md", as_markdown(table, wording.titled(part, table.title)))


def _blocks(table: tables.Table, fits: Callable[[list[int]], bool]) -> list[list[int]]:
    """A table that is too wide goes on in further ones, each with the rows' names again. These are their columns."""
    blocks: list[list[int]] = [[0]]
    for column in range(1, len(table.names)):
        if len(blocks[-1]) > 1 and not fits([*blocks[-1], column]):
            blocks.append([0])
        blocks[-1].append(column)
    return blocks


def as_markdown(table: tables.Table, title: str) -> str:
    minor = [name in table.minor for name in table.names]
    kept = [[tables.Entry(e.text) if bare else e for e, bare in zip(row, minor, strict=True)] for row in table.rows]
    rows = [list(map(markdown_text, table.names)), ["---"] * len(minor)]
    rows += [[str(entry._replace(text=markdown_text(entry.text))) for entry in row] for row in kept]
    blocks = _blocks(table, lambda columns: len(columns) <= _MARKDOWN_COLUMNS)
    grids = ["\n".join(f"| {' | '.join(row[column] for column in columns)} |" for row in rows) for columns in blocks]
    marks = {None, *(entry.detail[:1] for row in kept for entry in row)}
    notes = [note for note in table.notes if tables.BRACKETS.get(note) in marks]
    return "\n\n".join(filter(None, [f"**{markdown_text(title)}**", *grids, markdown_text(" ".join(notes))])) + "\n"


def markdown_text(text: str) -> str:
    """The user's words, on one line and with Markdown's marks escaped."""
    return re.sub(r"[\\`*_~\[\]<>|&#!$]", r"\\\g<0>", " ".join(printable(text).split()))


def as_latex(table: tables.Table, environment: str = "") -> str:
    blocks = _blocks(table, lambda columns: sum(_width(table, column) for column in columns) <= _TEXT_WIDTH)
    tabulars = "\n\\par\\medskip\n".join(_tabular(table, columns, environment) for columns in blocks)
    return f"{{\\footnotesize\\setlength{{\\tabcolsep}}{{{_PADDING}pt}}%\n{tabulars}}}\n"


def _tabular(table: tables.Table, columns: list[int], environment: str) -> str:
    lines = [f"\\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}", "\\toprule"]
    if environment:
        lines.append(_row([f"\\multicolumn{{{len(columns)}}}{{l}}{{{_escaped(environment)}}}"]))
    lines += [_row([_heading(table.names[column], is_first=not column) for column in columns]), "\\midrule"]
    for row in table.rows:
        entries = [row[column] for column in columns[1:]]
        lines.append(_row([_escaped(row[0].text), *(_figure(entry.text) for entry in entries)]))
        if any(entry.detail for entry in entries):  # Intervals have their own row, so means are level with names.
            lines.append(_row(["", *(f"{{\\scriptsize {_figure(entry.detail)}}}" for entry in entries)]) + "[2pt]")
    return "\n".join([*lines, "\\bottomrule", "\\end{tabular}"])


def _width(table: tables.Table, column: int) -> float:
    """An estimate in points, which errs on the wide side."""
    entries = [row[column] for row in table.rows]
    texts = [*_wrapped(table.names[column]), *(entry.text for entry in entries)]
    widths = [*map(_length, texts), *(_SCRIPT_SIZE * _length(entry.detail) for entry in entries)]
    return _DIGIT_WIDTH * max(widths) + 2 * _PADDING


def _length(text: str) -> float:
    """The length in digits."""
    return sum(0.65 if mark in " .,;:'()[]fijlrt" else 1.7 if mark in "%+mwMW_" else 1.05 for mark in text)


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + " \\\\"


def _wrapped(heading: str) -> list[str]:
    return textwrap.wrap(heading, 8, break_long_words=False, break_on_hyphens=False)


def _heading(name: str, *, is_first: bool) -> str:
    lines = " \\\\ ".join(map(_escaped, _wrapped(name)))
    return f"\\shortstack[{'l' if is_first else 'r'}]{{{lines}}}"


def _figure(text: str) -> str:
    powers = re.sub(r"(?<=\d)e\+?(-?)0*(\d+)", r"$\\times10^{\1\2}$", _escaped(text))
    return re.sub(r"(?<![-{])-(?=\d)", "$-$", powers)


def _escaped(text: str) -> str:
    return " ".join(printable(text).split()).translate(_ESCAPES)
