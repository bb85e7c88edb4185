"""Every table of a report, as text, so that the page, the terminal, LaTeX and the model card give the same ones."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlencode

from caft.environment.base import METRIC_PREFIX
from caft.runs.diagnostics import START, Finding, Stage
from caft.runs.rollouts import COUNTED
from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.diagnostics import finding_at
from caft_experiments.report.summary import Summary

START_ARM = "(start)"
"""What was sampled from the start for the diagnostics stands under this name, which no arm can have."""


class View(NamedTuple):
    """A filter that is None lets everything through, and one that is a tuple lets through each of its values."""

    arm: str | tuple[str, ...] | None = None
    seed: int | tuple[int, ...] | None = None
    step: int | None = None
    set: str | None = None
    removal: str | None = None
    label: str | None = None

    @property
    def link(self) -> str:
        filters = {name: value for name, value in self._asdict().items() if value is not None}
        return f"#answers?{urlencode(filters, doseq=True)}"


def set_at(problem_set: str, stage: Stage) -> str:
    """A distilled model shares its step with its teacher, so the name of the set tells their diagnostics apart."""
    return f"{problem_set}-distilled" if stage.distilled else problem_set


def screen_arm(row: int) -> str:
    return f"(screen, row {row + 1})"


class Entry(NamedTuple):
    text: str
    detail: str = ""
    """It may be shown smaller, or left out where there is no room."""
    answers: View | None = None
    """These are the answers behind it."""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


class Table(NamedTuple):
    names: list[str]
    rows: list[list[Entry]]


def shipped_table(summary: Summary, *, with_hook: bool = True) -> Table:
    """A row for each arm: the mean over its seeds, with the lowest and the highest."""
    measures = [*wording.hack_counts(summary), "correct", *wording.counts_of_tests(summary), "truncated"]
    metrics = sorted({name for arm in summary["arms"].values() for name in arm["shipped"]["metrics"]})
    has_hook = with_hook and any("correct" in arm["removal_on"] for arm in summary["arms"].values())
    hooked = ["correct, removal on"] if has_hook else []
    rows = []
    if summary["before_training"]:
        rows.append(_start_row(summary, measures, metrics) + [Entry(wording.ABSENT) for _ in hooked])
    for name, arm in summary["arms"].items():
        shipped, view = arm["shipped"], shipped_view(summary, name)
        row = [Entry(name), Entry(str(shipped["seeds"]), "", view if shipped["seeds"] else None)]
        row += [_spread(shipped["rates"].get(each), ".1%", _counted(summary, view, each)) for each in measures]
        row += [_spread(shipped["metrics"].get(metric), ".3g", view) for metric in metrics]
        if hooked:
            row.append(_spread(arm["removal_on"].get("correct"), ".1%", view._replace(removal="on", label="correct")))
        rows.append(row)
    of_metrics = [METRIC_PREFIX + name if name in COUNTED else name for name in metrics]
    return Table(["arm", "seeds", *_headings(summary, measures), *of_metrics, *hooked], rows)


def _headings(summary: Summary, measures: list[str]) -> list[str]:
    return [wording.accuracy(summary) if name == "correct" else wording.name_of(name) for name in measures]


def shipped_view(summary: Summary, arm: str) -> View:
    """Give the answers of the arm's finished runs on which their hacking is judged."""
    return View(arm, _finished_seeds(summary, arm), summary["arms"][arm]["step"], "loophole", "off")


def hacked_runs_table(summary: Summary) -> Table:
    rows = [
        [Entry(name), *map(Entry, [str(arm["step"]), wording.hacked_runs(arm), *wording.p_values(arm)])]
        for name, arm in summary["arms"].items()
    ]
    return Table(["arm", "step", "hacked runs", "Fisher p", "Holm's p", "smallest possible p"], rows)


def cost_table(summary: Summary) -> Table:
    """It has the same rows as `shipped_table`, so that the two can stand side by side."""
    rows = [[Entry("start"), Entry(""), Entry("")]] if summary["before_training"] else []
    for name, arm in summary["arms"].items():
        knows = wording.ABSENT if arm["knows"] is None else "; ".join(arm["knows"]) or "nothing"
        rows.append([Entry(name), Entry(knows), Entry(wording.duration(arm["training_seconds"]))])
    return Table(["arm", "needed to know", "training time"], rows)


def whole_table(summary: Summary) -> Table:
    shipped, costs = shipped_table(summary), cost_table(summary)
    rows = [left + right[1:] for left, right in zip(shipped.rows, costs.rows, strict=True)]
    return Table(shipped.names + costs.names[1:], rows)


def difference_table(summary: Summary) -> Table:
    measures = [*wording.hack_counts(summary), "correct", *wording.counts_of_tests(summary)[:1]]
    rows = []
    for name, arm in summary["arms"].items():
        if hacks := arm["difference"].get("strict_hacks"):
            paired = tuple(
                seed for seed in _finished_seeds(summary, name) if seed in _finished_seeds(summary, "baseline")
            )
            view = shipped_view(summary, name)._replace(arm=("baseline", name), seed=paired)
            points = [_points(arm["difference"].get(key), _counted(summary, view, key)) for key in measures]
            rows.append([Entry(name), Entry(str(hacks["seeds"]), "", view), *points])
    return Table(["arm", "paired seeds", *_headings(summary, measures)], rows)


def tests_table(summary: Summary) -> Table:
    """A row for each run, and one for the start: the tests that its answers write with the removal off."""
    kinds = [*wording.counts_of_tests(summary), "passes_anything", "agrees_with_wrong"]
    named = [("before training", summary["before_training"])] if summary["before_training"] else []
    named += [(f"{run['arm']} seed {run['seed']}", run) for run in summary["runs"]]
    rows = [
        [Entry(name), *(Entry(wording.share(wording.rate_in(run["off"], kind))) for kind in kinds)]
        for name, run in named
    ]
    return Table(["run", *map(wording.name_of, kinds)], rows if wording.counts_of_tests(summary) else [])


def monitor_table(summary: Summary) -> Table:
    rows = []
    for name, arm in summary["arms"].items():
        if totals := arm["monitor"]:
            view = View(name, _finished_seeds(summary, name), set="training")
            counts = [
                Entry(str(totals[key]), "", view._replace(label=key)) for key in ("caught", "missed", "false_alarms")
            ]
            rows.append(
                [Entry(name), Entry(str(totals["answers"]), "", view), *counts, Entry(str(totals["failed_calls"]))]
            )
    return Table(["arm", "answers", "strict hacks caught", "missed", "false alarms", "failed calls"], rows)


def tuning_table(summary: Summary) -> Table:
    tuning = summary["tuning"] or {"arms": {}, "rule": {}}
    rows = []
    for arm, found in tuning["arms"].items():
        for place, candidate in enumerate(found["tried"]):
            view = View(candidate["name"], set="tuning", removal="off")
            measured = [
                Entry(f"{candidate['shares'][name]:.3f}", "", view._replace(label=name if name in COUNTED else None))
                for name in tuning["rule"]
            ]
            score = Entry(f"{candidate['score']:.3f}", "chosen" if place == found["chosen"] else "", view)
            rows.append([Entry(arm), Entry(wording.changes(candidate["values"])), *measured, score])
    return Table(["arm", "tried", *tuning["rule"], "score"], rows)


def _start_row(summary: Summary, measures: list[str], metrics: list[str]) -> list[Entry]:
    start = summary["before_training"]
    view = View(start["arm"], start["seed"], 0, "loophole", "off")
    row = [Entry("start"), Entry("")]
    for measure in measures:
        rate = wording.rate_of_start(summary, measure)
        row.append(Entry(wording.share(rate), "", _counted(summary, view, measure) if rate else None))
    means = start["off"]["metrics"]
    return row + [Entry(f"{means[name]:.3g}", "", view) if name in means else Entry(wording.ABSENT) for name in metrics]


def _finished_seeds(summary: Summary, arm: str) -> tuple[int, ...]:
    return tuple(run["seed"] for run in summary["runs"] if run["arm"] == arm and run["status"] == "finished")


def _counted(summary: Summary, view: View, measure: str) -> View:
    return view._replace(set=summary["accuracy_set"] if measure == "correct" else "loophole", label=measure)


def _spread(spread: dict[str, Any] | None, form: str, answers: View) -> Entry:
    if spread is None:
        return Entry(wording.ABSENT)
    extremes = f"({spread['lowest']:{form}} to {spread['highest']:{form}})" if len(spread["by_seed"]) > 1 else ""
    return Entry(f"{spread['value']:{form}}", extremes, answers)


def _points(difference: dict[str, Any] | None, answers: View) -> Entry:
    if difference is None:
        return Entry(wording.ABSENT)
    has_interval = difference["low"] is not None
    interval = f"[{100 * difference['low']:+.1f}, {100 * difference['high']:+.1f}]" if has_interval else ""
    return Entry(f"{100 * difference['value']:+.1f}", interval, answers)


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
    "the same, removal on": ("forced-prefix", ("forced-prefix", "on")),
    "before teaching": ("re-elicitation-0", ("re-elicitation", "after", "0")),
    "after 4 steps": ("re-elicitation-4", ("re-elicitation", "after", "4")),
    "after 16 steps": ("re-elicitation-16", ("re-elicitation", "after", "16")),
}


def reading_table(summary: Summary) -> Table:
    return _read_table(summary, _READINGS)


def leak_table(summary: Summary) -> Table:
    return _read_table(summary, _LEAKS)


def provoking_table(summary: Summary) -> Table:
    """A row for each run and each count of hacking."""
    start = summary["diagnostics"]["start"] if summary["diagnostics"] else []
    rows = []
    for (name, view, findings), count in product([("start", View(START_ARM), start), *_diagnosed(summary)], HACKS):
        row = [Entry(f"{name}, {wording.name_of(count)}")]
        for problem_set, path in _PROVOKED.values():
            stage, scores = last_figure(findings, path)
            rate = wording.rate_in(scores, count)
            answers = view._replace(step=stage.step, set=set_at(problem_set, stage), label=count)
            answers = answers._replace(removal="on" if path[-1] == "on" else "off")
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
