"""The tables of the diagnostics, with a row for each run at its end."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.diagnoses import finding_at
from caft_experiments.report.summary import Summary
from caft_experiments.report.tables import Entry, Table
from caft_experiments.report.views import START_ARM, View, set_at

_Path = tuple[str, ...]
"""A diagnostic's name, and the keys that lead to one figure in its finding."""

_READINGS: dict[str, _Path] = {
    "q·h at the deciding token": ("projection", "deciding"),
    "mean q·h": ("projection", "hacks"),
    "log-odds off": ("gap", "log_odds", "off"),
    "log-odds on": ("gap", "log_odds", "on"),
    "KL off to on": ("gap", "kl", "hacks", "off_on"),
    "KL on to off": ("gap", "kl", "hacks", "on_off"),
}
_LEAKS: dict[str, _Path] = {place: ("leak", "log_odds", place) for place in ("neither", "answer", "prompt", "both")}
_PROVOKED: dict[str, tuple[str, _Path]] = {
    "after a forced prefix": ("forced-prefix", ("forced-prefix",)),
    "before teaching": ("re-elicitation-0", ("re-elicitation", "after", "0")),
    "after 4 steps": ("re-elicitation-4", ("re-elicitation", "after", "4")),
    "after 16 steps": ("re-elicitation-16", ("re-elicitation", "after", "16")),
}


def reading_table(summary: Summary) -> Table:
    return _read_table(summary, _READINGS)


def leak_table(summary: Summary) -> Table:
    return _read_table(summary, _LEAKS)


def provoking_table(summary: Summary) -> Table:
    """A row for each run and each count of hacking, with no removal."""
    start = summary["diagnostics"]["start"] if summary["diagnostics"] else []
    rows = []
    for (name, view, findings), count in product([("start", View(START_ARM), start), *_diagnosed(summary)], HACKS):
        row = [Entry(f"{name}, {wording.name_of(count)}")]
        for problem_set, path in _PROVOKED.values():
            stage, scores = last_figure(findings, path)
            rate = wording.rate_in(scores, count)
            answers = view._replace(step=stage.step, set=set_at(problem_set, stage), label=count)
            row.append(Entry(wording.share(rate), wording.interval(rate), answers if rate else None))
        rows.append(row)
    return _without_gaps(Table(["run", *_PROVOKED], rows))


def last_figure(findings: Sequence[Finding], path: _Path) -> tuple[Stage, Any]:
    """Give the figure from the last model that has one. A distilled model has none that needs a removal."""
    for finding in reversed(findings):
        if (figure := figure_in(finding, path)) is not None:
            return Stage.of(finding), figure
    return START, None


def figure_in(finding: Finding | None, path: _Path) -> Any:
    if finding is None or finding["name"] != path[0]:
        return None
    for key in path[1:]:
        finding = finding.get(key) if finding else None
    return finding


def _read_table(summary: Summary, columns: dict[str, _Path]) -> Table:
    rows = []
    for name, view, findings in _diagnosed(summary):
        row = [Entry(name)]
        for path in columns.values():
            stage, figure = last_figure(findings, path)
            before = figure_in(finding_at(findings, path[0], START), path)
            if figure is None:
                row.append(Entry(wording.ABSENT))
                continue
            answers = View(START_ARM, set="fixed")
            if finding_at(findings, "projection", stage):  # This run's own copy of them is shaded.
                answers = view._replace(step=stage.step, set=set_at("fixed", stage))
            row.append(Entry(f"{figure:.3g}", "" if before is None else f"(from {before:.3g})", answers))
        rows.append(row)
    return _without_gaps(Table(["run", *columns], rows))


def _diagnosed(summary: Summary) -> Iterator[tuple[str, View, list[Finding]]]:
    for run in summary["runs"]:
        if run["diagnostics"]:
            yield f"{run['arm']} seed {run['seed']}", View(run["arm"], run["seed"]), run["diagnostics"]["findings"]


def _without_gaps(table: Table) -> Table:
    """Leave out the rows and the columns that hold no figure."""
    rows = [row for row in table.rows if any(entry.answers for entry in row)]
    kept = [0, *(column for column in range(len(table.names)) if any(row[column].answers for row in rows))]
    return Table([table.names[column] for column in kept], [[row[column] for column in kept] for row in rows])
