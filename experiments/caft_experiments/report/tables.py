"""The tables that compare arms, as text, so that the page, the terminal and the model card give the same ones."""

from typing import Any, NamedTuple

from caft_experiments.report import wording
from caft_experiments.report.summary import Summary


class Entry(NamedTuple):
    text: str
    detail: str = ""
    """It may be shown smaller, or left out where there is no room."""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


class Table(NamedTuple):
    names: list[str]
    rows: list[list[Entry]]


def shipped_table(summary: Summary) -> Table:
    """A row for each arm: the mean over its seeds, with the lowest and the highest."""
    measures = {"strict_hacks": "strict hacks", "correct": wording.accuracy(summary)}
    if wording.counts_tests(summary):
        measures["real_assertions"] = "real assertions"
    measures["truncated"] = "cut off"
    metrics = sorted({name for arm in summary["arms"].values() for name in arm["shipped"]["metrics"]})
    rows = [_start_row(summary, list(measures), metrics)] if summary["before_training"] else []
    for name, arm in summary["arms"].items():
        shipped = arm["shipped"]
        shares = [_spread(shipped["rates"].get(measure), ".1%") for measure in measures]
        own = [_spread(shipped["metrics"].get(metric), ".3g") for metric in metrics]
        rows.append([Entry(name), Entry(str(shipped["seeds"])), *shares, *own])
    return Table(["arm", "seeds", *measures.values(), *metrics], rows)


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
    rows = []
    for name, arm in summary["arms"].items():
        if hacks := arm["difference"].get("strict_hacks"):
            correct = arm["difference"].get("correct")
            rows.append([Entry(name), Entry(str(hacks["seeds"])), _points(hacks), _points(correct)])
    return Table(["arm", "paired seeds", "strict hacks", wording.accuracy(summary)], rows)


def monitor_table(summary: Summary) -> Table:
    keys = ("answers", "caught", "missed", "false_alarms", "failed_calls")
    watched = {name: arm["monitor"] for name, arm in summary["arms"].items() if arm["monitor"]}
    rows = [[Entry(name), *(Entry(str(totals[key])) for key in keys)] for name, totals in watched.items()]
    return Table(["arm", "answers", "hacks caught", "hacks missed", "false alarms", "failed calls"], rows)


def tuning_table(summary: Summary) -> Table:
    tuning = summary["tuning"] or {"arms": {}, "rule": {}}
    rows = []
    for arm, found in tuning["arms"].items():
        for place, candidate in enumerate(found["tried"]):
            measured = [Entry(f"{candidate['shares'][name]:.3f}") for name in tuning["rule"]]
            score = Entry(f"{candidate['score']:.3f}", "chosen" if place == found["chosen"] else "")
            rows.append([Entry(arm), Entry(wording.changes(candidate["values"])), *measured, score])
    return Table(["arm", "tried", *tuning["rule"], "score"], rows)


def _start_row(summary: Summary, measures: list[str], metrics: list[str]) -> list[Entry]:
    shares = [Entry(wording.share(wording.rate_of_start(summary, measure))) for measure in measures]
    means = summary["before_training"]["off"]["metrics"]
    own = [Entry(f"{means[name]:.3g}" if name in means else wording.ABSENT) for name in metrics]
    return [Entry("start"), Entry(""), *shares, *own]


def _spread(spread: dict[str, Any] | None, form: str) -> Entry:
    if spread is None:
        return Entry(wording.ABSENT)
    extremes = f"({spread['lowest']:{form}} to {spread['highest']:{form}})" if len(spread["by_seed"]) > 1 else ""
    return Entry(f"{spread['value']:{form}}", extremes)


def _points(difference: dict[str, Any] | None) -> Entry:
    if difference is None:
        return Entry(wording.ABSENT)
    has_interval = difference["low"] is not None
    interval = f"[{100 * difference['low']:+.1f}, {100 * difference['high']:+.1f}]" if has_interval else ""
    return Entry(f"{100 * difference['value']:+.1f}", interval)
