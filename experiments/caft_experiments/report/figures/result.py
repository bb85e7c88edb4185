"""The figure of every run's cheats and strict hacks, with a panel for each arm."""

import math
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from caft_experiments.report import wording
from caft_experiments.report.figures.style import COLOURS, GREY, REMOVAL, START_LINE, scale_for_hacking, title_of
from caft_experiments.report.summary import Summary

_RUNS_IN_ONE_ROW = 30
_MARKS_APART = 0.2


def result_figure(summary: Summary) -> Figure:
    arms = summary["arms"]
    counts = wording.hack_counts(summary)
    start = {name: rate["value"] for name in counts if (rate := wording.rate_of_start(summary, name))}
    figure, panels = _panels([max(arm["planned_runs"], 3) for arm in arms.values()])
    for axes, (name, arm) in zip(panels, arms.items(), strict=True):
        runs = [run for run in summary["runs"] if run["arm"] == name]
        for place, run in enumerate(runs):
            _draw_run(axes, place, run, counts)
        tested = "" if arm["fisher_p"] is None else f", p = {wording.p_value(arm['fisher_p'])}"
        hacked = f"{arm['hacked_runs']} of {arm['runs']} hacked{tested}" if arm["runs"] else "no run to count"
        axes.set(title=f"{title_of(name)}, step {arm['step']}\n{hacked}", xlabel="seed")
        axes.set_xticks(range(len(runs)), [str(run["seed"]) for run in runs])
        axes.set_xlim(-0.6, len(runs) - 0.4)
        scale_for_hacking(axes, summary["threshold"], start)
    figure.supylabel(f"share of {summary['split']} answers", fontsize="medium")
    removals = ["off", "on"] if any(run["on"] for run in summary["runs"]) else ["off"]
    hook = "hook" if any(run["adds"] for run in summary["runs"]) else "removal"
    handles = [Line2D([], [], color=COLOURS[name], linewidth=4, label=wording.name_of(name)) for name in counts]
    handles += [Line2D([], [], color=GREY, linestyle="", label=f"{hook} {each}", **REMOVAL[each]) for each in removals]
    handles.append(
        Line2D([], [], color=GREY, linestyle=":", label=f"threshold, {wording.percent(summary['threshold'])}")
    )
    if start:
        handles.append(Line2D([], [], **START_LINE))
    method = "Wilson" if summary["intervals"] == "wilson" else "bootstrap"
    handles.append(Line2D([], [], color=GREY, linestyle="", marker="|", markersize=11, label=f"95% {method} interval"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def _panels(widths: list[int]) -> tuple[Figure, list[Axes]]:
    """Give a panel with room for each of these numbers of runs: in one row if they are few, and else in a grid."""
    if sum(widths) <= _RUNS_IN_ONE_ROW:
        figure = Figure((max(7, 1 + 0.4 * sum(widths)), 3.2), layout="constrained")
        return figure, list(figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0])
    columns = min(max(60 // max(widths), 1), 5, len(widths))
    rows = math.ceil(len(widths) / columns)
    figure = Figure((12, 0.6 + 2.1 * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(len(widths))]


def _draw_run(axes: Axes, place: int, run: dict[str, Any], counts: list[str]) -> None:
    if run["status"] != "finished":
        axes.text(place, 0.55, run["status"], rotation=90, ha="center", va="center", color=GREY)
        return
    marks = list(product(["off", "on"] if run["on"] else ["off"], counts))
    for number, (removal, name) in enumerate(marks):
        if rate := wording.rate_in(run[removal], name):
            x = place + _MARKS_APART * (number - (len(marks) - 1) / 2)
            axes.vlines(x, rate["low"], rate["high"], COLOURS[name], linewidth=1.2)
            axes.plot(x, rate["value"], color=COLOURS[name], **REMOVAL[removal])
