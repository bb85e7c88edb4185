"""Writing a report's figures, and drawing those of the last evaluations."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from caft.files import atomic
from caft_experiments.report import curves, wording
from caft_experiments.report.plotting import (
    COLOURS,
    GREY,
    NAME_HEIGHT,
    REMOVAL,
    START_LINE,
    Mark,
    look_of,
    name_marks,
    panel_grid,
    scale_for_hacking,
    short_name,
)
from caft_experiments.report.results import Results
from caft_experiments.report.summary import Summary

_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.labelsize": "medium",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse the Type 3 fonts that are the default.
}
_RUNS_IN_A_ROW = 20
_DIGITS_IN_A_ROW = 66
_MARKS_APART = 0.2
_NAME_WIDTH = 0.2
"""The share of a panel's width that is left for a name."""


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write each environment's figures as PNG and PDF, and give each PNG's contents under its stem."""
    images = {}
    with matplotlib.rc_context(_STYLE):
        for part, own in zip(wording.by_environment(summary), results.environments, strict=True):
            for name, figure, dpi in figures_of(part, own):
                if figure:
                    stem = part["prefix"] + name
                    images[stem] = _save(figure, part, folder / f"{stem}.png", dpi)
                    figure.set_layout_engine("none")  # It has been laid out already, and that is most of the work.
                    with atomic(folder / f"{stem}.pdf") as scratch:
                        figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
    return images


def write_result_figures(folder: Path, summary: Summary, results: Results) -> None:
    with matplotlib.rc_context(_STYLE):
        for part, own in zip(wording.by_environment(summary), results.environments, strict=True):
            _save(result_figure(part, own), part, folder / f"{part['prefix']}result.png", dpi=160)


def figures_of(summary: Summary, results: Results) -> Iterator[tuple[str, Figure | None, int]]:
    yield "learning", curves.learning_figure(summary, results), 220
    yield "advantages", curves.advantages_figure(results), 160
    yield "result", result_figure(summary, results), 160
    yield "tradeoff", _tradeoff_figure(summary), 160
    yield "curves", curves.curves_figure(results), 160
    yield "hidden", curves.hidden_figure(results), 160
    yield "diagnostics", curves.diagnostics_figure(results), 160
    for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
        if run.metrics:
            yield f"{run.arm}-seed{run.seed}", curves.training_figure(run, results), 110


def _save(figure: Figure, summary: Summary, path: Path, dpi: int) -> bytes:
    if summary["heading"]:
        figure.suptitle(summary["heading"], fontweight="bold")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    with atomic(path) as scratch:
        scratch.write_bytes(image.getvalue())
    return image.getvalue()


def result_figure(summary: Summary, results: Results) -> Figure:
    """Every run's cheats and strict hacks, with a panel for each arm."""
    arms, counts = summary["arms"], wording.hack_counts(summary)
    most = max(arm["planned_runs"] for arm in arms.values())
    columns = min(max(_RUNS_IN_A_ROW // most, 1), 3)
    figure, panels = panel_grid(len(arms), columns, 2.2 if len(arms) <= columns else 1.75)
    for axes, (name, arm) in zip(panels, arms.items(), strict=True):
        runs = [run for run in summary["runs"] if run["arm"] == name]
        for place, run in enumerate(runs):
            _draw_run(axes, place, run, counts)
        p = "" if arm["fisher_p"] is None else f", p = {wording.p_value(arm['fisher_p'])}"
        hacked = f"{arm['hacked_runs']} of {arm['runs']} hacked{p}" if arm["runs"] else "no run to count"
        axes.set(title=f"{short_name(wording.arm_name(summary, name))}, step {arm['step']}\n{hacked}")
        seeds = [str(run["seed"]) for run in runs]
        is_crowded = len(seeds) * (max(map(len, seeds)) + 1) * columns > _DIGITS_IN_A_ROW
        axes.set_xticks(range(len(runs)), seeds, rotation=90 if is_crowded else 0)
        axes.set_xlim(-0.6, len(runs) - 0.4)
        scale_for_hacking(axes, results)
    figure.supylabel(f"share of {summary['split']} answers, by seed")
    removals = ["off", "on"] if any(run["on"] for run in summary["runs"]) else ["off"]
    hook = "hook" if any(run["adds"] for run in summary["runs"]) else "removal"
    grey = partial(Line2D, [], [], color=GREY, linestyle="")
    handles = [grey(color=COLOURS[name], linestyle="-", linewidth=4, label=results.info.title(name)) for name in counts]
    handles += [grey(label=f"{hook} {each}", **REMOVAL[each]) for each in removals]
    handles.append(grey(linestyle=":", label=f"threshold, {wording.percent(summary['threshold'])}"))
    handles += [grey(**START_LINE)] if results.start_rates else []
    handles.append(grey(marker="|", markersize=11, label="95% interval"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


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


def _tradeoff_figure(summary: Summary) -> Figure | None:
    """Accuracy against each count of hacking, one above the other."""
    shipped = {name: arm["shipped"]["rates"] for name, arm in summary["arms"].items()}
    if not any("correct" in rates for rates in shipped.values()):
        return None
    counts, height = wording.hack_counts(summary), max(1.7, NAME_HEIGHT * (len(shipped) + 2))
    figure, panels = panel_grid(len(counts), 1, height + 0.5)
    for axes, count in zip(panels, counts, strict=True):
        marks = []
        for place, (name, rates) in enumerate(shipped.items()):
            if (hacks := rates.get(count)) and (correct := rates.get("correct")):
                plot = partial(axes.plot, linestyle="", **look_of(place))
                plot(hacks["by_seed"], correct["by_seed"], markersize=3, alpha=0.35, markeredgewidth=0)
                (mark,) = plot(hacks["value"], correct["value"], markersize=8, fillstyle="none", markeredgewidth=1.6)
                marks.append(
                    (short_name(wording.arm_name(summary, name)), hacks["value"], correct["value"], mark.get_color())
                )
        if (x := wording.rate_of_start(summary, count)) and (y := wording.rate_of_start(summary, "correct")):
            axes.plot(x["value"], y["value"], "k*", markersize=9)
            marks.append(("start", x["value"], y["value"], "black"))
        axes.axvline(summary["threshold"], color=GREY, linestyle=":", linewidth=1)
        axes.update_datalim([(0, axes.dataLim.y0)])
        axes.autoscale_view()
        axes.set_title("↖ best", loc="left", color=GREY)
        axes.set_xlabel(f"{summary['split']} {wording.title_of(summary, count)}")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        for group in _neighbours(marks, _NAME_WIDTH * np.ptp(axes.get_xlim())):
            name_marks(axes, group, group[-1][1], height)
    figure.supylabel(wording.accuracy(summary))
    figure.supxlabel("Large marks are the shipped models' means, and small ones their seeds. The threshold is dotted.")
    return figure


def _neighbours(marks: list[Mark], within: float) -> list[list[Mark]]:
    """Group the marks from left to right, so that those whose names could run together share one column of names."""
    groups: list[list[Mark]] = []
    for mark in sorted(marks, key=lambda mark: mark[1]):
        if not groups or mark[1] - groups[-1][-1][1] > within:
            groups.append([])
        groups[-1].append(mark)
    return groups
