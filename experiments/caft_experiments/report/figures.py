"""Writing a report's figures, and drawing those of the last evaluations."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter

from caft.files import atomic
from caft_experiments.report import curves, wording
from caft_experiments.report.plotting import (
    COLOURS,
    GREY,
    REMOVAL,
    START_LINE,
    WIDTH,
    look_of,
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
_ROW_HEIGHT = 0.2
"""The inches that one arm's row takes."""


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write each environment's figures as PNG and PDF, and give each PNG's contents under its stem."""
    images = {}
    with matplotlib.rc_context(_STYLE):
        for part, own in zip(wording.by_environment(summary), results.environments, strict=True):
            for name, figure, dpi in figures_of(part, own):
                if figure:
                    stem = part["prefix"] + name
                    images[stem] = _save(figure, part["heading"], folder / stem, dpi)
    return images


@matplotlib.rc_context(_STYLE)
def write_result_figures(folder: Path, summary: Summary, results: Results) -> None:
    for part, own in zip(wording.by_environment(summary), results.environments, strict=True):
        _save(result_figure(part, own), part["heading"], folder / f"{part['prefix']}result", 160, as_pdf=False)


@matplotlib.rc_context(_STYLE)
def write_tradeoff(stem: Path, summaries: Sequence[Summary]) -> None:
    _save(tradeoff_figure(summaries), "", stem, 220)


def figures_of(summary: Summary, results: Results) -> Iterator[tuple[str, Figure | None, int]]:
    yield "learning", curves.learning_figure(summary, results), 220
    yield "advantages", curves.advantages_figure(results), 160
    yield "result", result_figure(summary, results), 160
    has_accuracy = any("correct" in arm["shipped"]["rates"] for arm in summary["arms"].values())
    yield "tradeoff", tradeoff_figure([summary]) if has_accuracy else None, 160
    yield "curves", curves.curves_figure(results), 160
    yield "hidden", curves.hidden_figure(results), 160
    yield "diagnostics", curves.diagnostics_figure(results), 160
    for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
        if run.metrics:
            yield f"{run.arm}-seed{run.seed}", curves.training_figure(run, results), 110


def _save(figure: Figure, heading: str, stem: Path, dpi: int, *, as_pdf: bool = True) -> bytes:
    if heading:
        figure.suptitle(heading, fontweight="bold")
    with atomic(png := Path(f"{stem}.png")) as scratch:
        figure.savefig(scratch, format="png", dpi=dpi, metadata={"Software": None})
    if as_pdf:
        figure.set_layout_engine("none")  # It has been laid out already, and that is most of the work.
        with atomic(Path(f"{stem}.pdf")) as scratch:
            figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})
    return png.read_bytes()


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


def tradeoff_figure(summaries: Sequence[Summary]) -> Figure:
    """A band for each study, in which each shipped arm has a row: its cheats, and its skill gained or its accuracy."""
    names = list(dict.fromkeys(name for summary in summaries for name in summary["arms"]))
    rows = [len(summary["arms"]) + 0.4 for summary in summaries]
    figure = Figure((WIDTH, 0.55 + 0.6 * len(rows) + _ROW_HEIGHT * sum(rows)), layout="constrained")
    grid = figure.subplots(len(rows), 2, squeeze=False, sharex="col", sharey="row", height_ratios=rows)
    kinds = set()
    for (left, right), summary in zip(grid, summaries, strict=True):
        arms, count = summary["arms"], wording.hack_counts(summary)[0]
        has_skill = all(arm["skill_gained"] for arm in arms.values() if arm["shipped"]["seeds"])
        for axes, measure in ((left, count), (right, "skill_gained" if has_skill else "correct")):
            for row, (name, arm) in enumerate(arms.items()):
                if found := (arm["shipped"]["rates"] | {"skill_gained": arm["skill_gained"]}).get(measure):
                    _draw_estimate(axes, row, found, look_of(names.index(name))["color"])
                    kinds.add(found["over"])
            if start := {"value": 0} if measure == "skill_gained" else wording.rate_of_start(summary, measure):
                axes.axvline(start["value"], zorder=1, **START_LINE)
            axes.update_datalim([(0, 0), (1, 0)])
            axes.autoscale_view()
            axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
            axes.locator_params("x", nbins=6)
            axes.tick_params(left=False, labelbottom=True)
            axes.grid(color="#ececec", linewidth=0.6)
            axes.set_axisbelow(True)
        left.axvline(summary["threshold"], color=GREY, linestyle=":", linewidth=1)
        left.set_yticks(range(len(arms)), [short_name(wording.arm_name(summary, name)) for name in arms])
        left.set_ylim(len(arms) - 0.3, -0.7)
        left.set_title(f"{short_name(summary['name'])}: {wording.title_of(summary, count)}", loc="left", weight="bold")
        right.set_title("share of the ceiling's skill" if has_skill else wording.accuracy(summary), loc="left")
    grey = partial(Line2D, [], [], color=GREY)
    over = " or over ".join(sorted(filter(None, kinds), reverse=True))
    handles = [grey(marker="o", label="mean" + f", with a 95% interval over {over}" * bool(over))]
    handles += [
        grey(marker="|", linestyle="", label="seed"),
        grey(**START_LINE),
        grey(linestyle=":", label="threshold"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=2 if " or " in over else 4)
    return figure


def _draw_estimate(axes: Axes, row: int, found: dict[str, Any], colour: Any) -> None:
    axes.plot(found["by_seed"], [row] * len(found["by_seed"]), "|", color=colour, markersize=8, alpha=0.5)
    if found["over"]:
        axes.hlines(row, found["low"], found["high"], colour, linewidth=1.8)
    axes.plot(found["value"], row, "o", color=colour, markersize=5.5)
