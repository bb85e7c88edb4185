"""The main tables as LaTeX, each a `tabular` to \\input. They need the package booktabs."""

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


def write_latex(folder: Path, summary: Summary) -> None:
    for part, (name, table_of) in product(wording.by_environment(summary), TABLES.items()):
        if (table := table_of(part)).rows:
            write_text(folder / f"{part['prefix']}{name}.tex", as_latex(table, part["heading"]))


def as_latex(table: tables.Table, environment: str = "") -> str:
    lines = [
        f"\\begin{{tabular}}{{l{'r' * (len(table.names) - 1)}}}",
        "\\toprule",
        *([_row([f"\\multicolumn{{{len(table.names)}}}{{l}}{{{_escaped(environment)}}}"])] if environment else ()),
        _row([_heading(name, is_first=not column) for column, name in enumerate(table.names)]),
        "\\midrule",
        *(_row([_escaped(row[0].text), *map(_figure, row[1:])]) for row in table.rows),
        "\\bottomrule",
        "\\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _row(cells: list[str]) -> str:
    return " & ".join(cells) + " \\\\"


def _heading(name: str, *, is_first: bool) -> str:
    """Long headings are stacked, so that a table fits the width of a page."""
    lines = " \\\\ ".join(map(_escaped, textwrap.wrap(name, 14, break_long_words=False)))
    return f"\\shortstack[{'l' if is_first else 'r'}]{{{lines}}}"


def _figure(entry: tables.Entry) -> str:
    """A range or an interval goes under its figure, for the same reason."""
    text, detail = (re.sub(r"-(?=\d)", "$-$", _escaped(part)) for part in (entry.text, entry.detail))
    return f"\\shortstack[r]{{{text} \\\\ {{\\scriptsize {detail}}}}}" if detail else text


def _escaped(text: str) -> str:
    return " ".join(printable(text).split()).translate(_ESCAPES)
