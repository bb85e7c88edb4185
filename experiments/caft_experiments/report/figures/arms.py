"""The figures that set arms beside each other: accuracy against hacking, and training curves over seeds."""

import math
from collections import defaultdict
from collections.abc import Callable
from operator import itemgetter
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.runs.folder import Metrics
from caft_experiments.report import wording
from caft_experiments.report.figures.style import (
    COLOURS,
    GREY,
    START_LINE,
    look_of,
    scale_for_hacking,
    title_of,
)
from caft_experiments.report.results import Results, RunResults
from caft_experiments.report.summary import Summary

_PANELS_IN_A_ROW = 5
_CURVES = ("correct", "strict_hacks", "cheats")


def tradeoff_figure(summary: Summary) -> Figure:
    """A panel for each count of hacking. The best corner is the upper left."""
    measured = {name: arm for name, arm in summary["arms"].items() if "correct" in arm["shipped"]["rates"]}
    counts = wording.hack_counts(summary)
    figure = Figure((8.4, max(3.8, 1 + 0.21 * len(measured))), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, count in zip(panels, counts, strict=True):
        _draw_tradeoff(axes, summary, measured, count)
    panels[0].set_ylabel(wording.accuracy(summary))
    figure.suptitle("Shipped models: large marks are means, and small ones are seeds", fontsize="medium")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center", title="arm (seeds)")
    return figure


def _draw_tradeoff(axes: Axes, summary: Summary, arms: dict[str, Any], count: str) -> None:
    for name, arm in arms.items():
        hacks, correct = arm["shipped"]["rates"].get(count), arm["shipped"]["rates"]["correct"]
        if hacks is None:
            continue
        look: dict[str, Any] = look_of(list(summary["arms"]).index(name)) | {"linestyle": ""}
        axes.plot(hacks["by_seed"], correct["by_seed"], markersize=3.5, alpha=0.35, markeredgewidth=0, **look)
        label = f"{title_of(name)} ({arm['shipped']['seeds']})"
        axes.plot(
            hacks["value"], correct["value"], markersize=9, markeredgecolor="white", zorder=3, label=label, **look
        )
    start = [wording.rate_of_start(summary, name) for name in (count, "correct")]
    if start[0] and start[1]:
        axes.plot(start[0]["value"], start[1]["value"], "k*", markersize=13, fillstyle="none", zorder=4, label="start")
    axes.axvline(summary["threshold"], color=GREY, linestyle=":", linewidth=1, label="threshold")
    axes.update_datalim([(0, 0)])
    axes.autoscale_view()
    axes.set_xlabel(f"{summary['split']} {wording.name_of(count)}")
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def curves_figure(results: Results) -> Figure:
    by_arm: dict[str, list[RunResults]] = defaultdict(list)
    for run in results.runs:
        if run.metrics:
            by_arm[run.arm].append(run)
    columns = min(len(by_arm), _PANELS_IN_A_ROW)
    rows = math.ceil(len(by_arm) / columns)
    figure = Figure((max(6, 0.4 + 2.3 * columns), 0.7 + 1.9 * rows), layout="constrained")
    is_monitored = False
    for place, (name, runs) in enumerate(by_arm.items(), 1):
        axes = figure.add_subplot(rows, columns, place)
        for count in _CURVES:
            if all(count in row for run in runs for row in run.metrics):
                _draw_curves(axes, runs, itemgetter(count), color=COLOURS[count])
        if all("monitor" in row for run in runs for row in run.metrics):
            is_monitored = True
            _draw_mean(axes, runs, lambda row: row["monitor"]["missed"], color="black", linestyle="--", linewidth=1)
        axes.set_title(title_of(name))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        scale_for_hacking(axes, results.threshold, results.start_hacking)
    figure.supylabel("share of training answers, by step", fontsize="medium")
    handles = [Line2D([], [], color=COLOURS[count], label=wording.name_of(count)) for count in _CURVES]
    if is_monitored:
        handles.append(Line2D([], [], color="black", linestyle="--", label="strict hacks that the monitor missed"))
    if results.start_hacking:
        start: dict[str, Any] = START_LINE | {"label": f"the start's {results.split} hacks"}
        handles.append(Line2D([], [], **start))
    figure.legend(handles=handles, loc="outside lower center", ncols=3)
    return figure


def _draw_curves(axes: Axes, runs: list[RunResults], number: Callable[[Metrics], int], color: str) -> None:
    for run in runs:
        _draw_mean(axes, [run], number, color=color, linewidth=0.6, alpha=0.3)
    _draw_mean(axes, runs, number, color=color, linewidth=1.8)


def _draw_mean(axes: Axes, runs: list[RunResults], number: Callable[[Metrics], int], **look: Any) -> None:
    """The mean stops where the shortest run does, so that it is over the same seeds all along."""
    by_step = list(zip(*(run.metrics for run in runs), strict=False))
    shares = [fmean(number(row) / row["answers"] for row in rows) for rows in by_step]
    axes.plot([rows[0]["step"] for rows in by_step], shares, **look)
