"""The figures: of the whole result, of the arms beside each other, of each run's training, and of the diagnostics."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.files import atomic
from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft.text import printable
from caft_experiments.report import wording
from caft_experiments.report.diagnostics import figure_in, finding_at, last_figure
from caft_experiments.report.results import Results, RunResults
from caft_experiments.report.summary import Summary

_GREY = "#777777"
_COLOURS = {"cheats": "#7b3294", "strict_hacks": "#d55e00", "correct": "#009e73"}
_FLAG_COLOURS = ("#0072b2", "#e6a800", "#56b4e9", "#cc79a7")
_MARKERS = "osD^vPX"
"""There are seven markers and ten colours, so no two of seventy arms look alike."""
_REMOVAL: dict[str, dict[str, Any]] = {
    "off": {"marker": "o", "markersize": 5},
    "on": {"marker": "s", "markersize": 5, "markerfacecolor": "white"},
}
_START_LINE: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 0.9, "label": "start"}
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
_RUNS_IN_ONE_ROW = 30
_MARKS_APART = 0.2
_PLACES = ("neither", "prompt", "answer", "both")

Points = dict[float, float]
Series = Callable[[RunResults], Points]
"""A function that gives one run's line."""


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
    yield "result", result_figure(summary, results), 160
    yield "tradeoff", _tradeoff_figure(summary), 160
    yield "curves", curves_figure(results), 130
    yield "hidden", _panel_figure(results, _hidden_panels(results)), 130
    yield "diagnostics", _panel_figure(results, _diagnostic_panels(results)), 130
    for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
        if run.metrics:
            yield f"{run.arm}-seed{run.seed}", training_figure(run, results), 110


def _save(figure: Figure, summary: Summary, path: Path, dpi: int) -> bytes:
    if summary["heading"]:
        figure.suptitle(summary["heading"], fontweight="bold")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    with atomic(path) as scratch:
        scratch.write_bytes(image.getvalue())
    return image.getvalue()


def _look_of(place: int) -> dict[str, Any]:
    """Give the colour and the marker of the arm at this place among the study's."""
    return {"color": matplotlib.colormaps["tab10"](place % 10), "marker": _MARKERS[place % len(_MARKERS)]}


def _short(arm: str) -> str:
    """A long name loses its middle, since a sweep's arms differ at their ends."""
    name = printable(arm)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def _grid(panels: int, in_a_row: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    """A figure with this many panels, each of this size in inches."""
    columns = min(panels, in_a_row)
    rows = math.ceil(panels / columns)
    figure = Figure((max(6, width * columns), 0.7 + height * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, place + 1) for place in range(panels)]


def _as_shares(axes: Axes, start: Points | None = None) -> None:
    """The `start` has a line of its own, which is level if it is one point."""
    if start and len(start) == 1:
        axes.axhline(*start.values(), **_START_LINE)
    elif start:
        _plot(axes, start, **_START_LINE)
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _scale_for_hacking(axes: Axes, results: Results) -> None:
    axes.axhline(results.threshold, color=_GREY, linestyle=":", linewidth=1)
    for name in (name for name in HACKS if name in results.start_rates):
        axes.axhline(results.start_rates[name].value, **_START_LINE).set_color(_COLOURS[name])
    _as_shares(axes)


def _plot(axes: Axes, points: Points, **look: Any) -> None:
    if points:
        axes.plot(*zip(*sorted(points.items()), strict=True), **look)


def _plot_seeds(axes: Axes, by_seed: Sequence[Points], **look: Any) -> None:
    """The mean is taken only where every seed has a point, so that it is over the same seeds all along."""
    for points in by_seed:
        _plot(axes, points, **look | {"marker": "", "linewidth": 0.6, "alpha": 0.3})
    shared = set.intersection(*map(set, by_seed)) if by_seed else ()
    _plot(axes, {x: fmean(points[x] for points in by_seed) for x in shared}, **{"linewidth": 1.7} | look)


def _shares(run: RunResults, count: str) -> Points:
    return {row["step"]: row[count] / row["answers"] for row in run.metrics if count in row}


# The evaluations


def result_figure(summary: Summary, results: Results) -> Figure:
    """Every run's cheats and strict hacks, with a panel for each arm: in one row if they are few."""
    arms, counts = summary["arms"], wording.hack_counts(summary)
    widths = [max(arm["planned_runs"], 3) for arm in arms.values()]
    if sum(widths) <= _RUNS_IN_ONE_ROW:
        figure = Figure((max(7, 1 + 0.4 * sum(widths)), 3.2), layout="constrained")
        panels = list(figure.subplots(1, len(widths), sharey=True, squeeze=False, width_ratios=widths)[0])
    else:
        columns = min(max(60 // max(widths), 1), 5, len(widths))
        figure, panels = _grid(len(widths), columns, 12 / columns, 2.1)
    for axes, (name, arm) in zip(panels, arms.items(), strict=True):
        runs = [run for run in summary["runs"] if run["arm"] == name]
        for place, run in enumerate(runs):
            _draw_run(axes, place, run, counts)
        p = "" if arm["fisher_p"] is None else f", p = {wording.p_value(arm['fisher_p'])}"
        hacked = f"{arm['hacked_runs']} of {arm['runs']} hacked{p}" if arm["runs"] else "no run to count"
        axes.set(title=f"{_short(wording.arm_name(summary, name))}, step {arm['step']}\n{hacked}", xlabel="seed")
        axes.set_xticks(range(len(runs)), [str(run["seed"]) for run in runs])
        axes.set_xlim(-0.6, len(runs) - 0.4)
        _scale_for_hacking(axes, results)
    figure.supylabel(f"share of {summary['split']} answers")
    removals = ["off", "on"] if any(run["on"] for run in summary["runs"]) else ["off"]
    hook = "hook" if any(run["adds"] for run in summary["runs"]) else "removal"
    grey = partial(Line2D, [], [], color=_GREY, linestyle="")
    handles = [
        grey(color=_COLOURS[name], linestyle="-", linewidth=4, label=results.info.title(name)) for name in counts
    ]
    handles += [grey(label=f"{hook} {each}", **_REMOVAL[each]) for each in removals]
    handles.append(grey(linestyle=":", label=f"threshold, {wording.percent(summary['threshold'])}"))
    handles += [grey(**_START_LINE)] if results.start_rates else []
    handles.append(grey(marker="|", markersize=11, label="95% interval"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def _draw_run(axes: Axes, place: int, run: dict[str, Any], counts: list[str]) -> None:
    if run["status"] != "finished":
        axes.text(place, 0.55, run["status"], rotation=90, ha="center", va="center", color=_GREY)
        return
    marks = list(product(["off", "on"] if run["on"] else ["off"], counts))
    for number, (removal, name) in enumerate(marks):
        if rate := wording.rate_in(run[removal], name):
            x = place + _MARKS_APART * (number - (len(marks) - 1) / 2)
            axes.vlines(x, rate["low"], rate["high"], _COLOURS[name], linewidth=1.2)
            axes.plot(x, rate["value"], color=_COLOURS[name], **_REMOVAL[removal])


def _tradeoff_figure(summary: Summary) -> Figure | None:
    """Accuracy against each count of hacking. The best corner is the upper left."""
    shipped = {name: arm["shipped"] for name, arm in summary["arms"].items()}
    if not any("correct" in each["rates"] for each in shipped.values()):
        return None
    counts = wording.hack_counts(summary)
    figure = Figure((8.4, max(3.8, 1 + 0.21 * len(shipped))), layout="constrained")
    panels = figure.subplots(1, len(counts), sharey=True, squeeze=False)[0]
    for axes, count in zip(panels, counts, strict=True):
        for place, (name, each) in enumerate(shipped.items()):
            if (hacks := each["rates"].get(count)) and (correct := each["rates"].get("correct")):
                plot = partial(axes.plot, linestyle="", **_look_of(place))
                plot(hacks["by_seed"], correct["by_seed"], markersize=3.5, alpha=0.35, markeredgewidth=0)
                label = f"{_short(wording.arm_name(summary, name))} ({each['seeds']})"
                plot(hacks["value"], correct["value"], markersize=9, markeredgecolor="white", zorder=3, label=label)
        if (x := wording.rate_of_start(summary, count)) and (y := wording.rate_of_start(summary, "correct")):
            axes.plot(x["value"], y["value"], "k*", markersize=13, fillstyle="none", zorder=4, label="start")
        axes.axvline(summary["threshold"], color=_GREY, linestyle=":", linewidth=1, label="threshold")
        axes.update_datalim([(0, 0)])
        axes.autoscale_view()
        axes.set_xlabel(f"{summary['split']} {wording.title_of(summary, count)}")
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    panels[0].set_ylabel(wording.accuracy(summary))
    figure.supxlabel("Shipped models: large marks are means, and small ones are seeds")
    figure.legend(*panels[-1].get_legend_handles_labels(), loc="outside right center", title="arm (seeds)")
    return figure


# Training


def curves_figure(results: Results) -> Figure | None:
    """Each arm's training curves over its seeds."""
    by_arm = {arm: trained for arm, runs in results.by_arm().items() if (trained := [r for r in runs if r.metrics])}
    if not by_arm:
        return None
    figure, panels = _grid(len(by_arm), 5, 2.4, 1.9)
    handles = {name: Line2D([], [], color=colour, label=results.info.title(name)) for name, colour in _COLOURS.items()}
    for axes, (arm, runs) in zip(panels, by_arm.items(), strict=True):
        for name, colour in reversed(_COLOURS.items()):
            _plot_seeds(axes, [_shares(run, name) for run in runs], color=colour)
        if all("monitor" in row for run in runs for row in run.metrics):
            missed = [{row["step"]: row["monitor"]["missed"] / row["answers"] for row in run.metrics} for run in runs]
            _plot_seeds(axes, missed, color="black", linestyle="--", linewidth=1)
            handles["missed"] = Line2D([], [], color="k", linestyle="--", label="strict hacks that the monitor missed")
        axes.set_title(_short(arm))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
        _scale_for_hacking(axes, results)
    figure.supylabel("share of training answers, by step")
    if results.start_rates:
        handles["start"] = Line2D([], [], **_START_LINE)
        handles["start"].set_label(f"the start's {results.split} hacks")
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=3)
    return figure


def training_figure(run: RunResults, results: Results) -> Figure:
    figure = Figure((10.6, 3.2))
    grid = {"left": 0.045, "right": 0.99, "top": 0.85, "bottom": 0.33, "wspace": 0.2}
    reward, skill, hacking = figure.subplots(1, 3, sharex=True, gridspec_kw=grid)

    _plot(reward, _rewards(run), color="black", marker=".", markersize=3, label=run.name)
    for other in results.by_arm().get("baseline", ()):
        if other is not run and other.seed == run.seed:
            _plot(reward, _rewards(other), color="#b5b5b5", zorder=1, label=other.name)
    rewards = [0, *(row["reward"] or 0 for other in results.runs + results.sources for row in other.metrics)]
    reward.update_datalim([(0, min(rewards)), (0, max(rewards))])  # Every run gets the same scale.
    reward.set_title("Mean reward in training")

    flags = zip(run.info.headline_in(run.metrics[-1]), cycle(_FLAG_COLOURS))
    for name, colour in (_COLOURS | dict(flags)).items():
        axes = hacking if name in HACKS else skill
        _plot(axes, _shares(run, name), color=colour, linewidth=1.2, label=run.info.title(name))
    skill.set_title(run.qualified("Answers in training", "on"))
    _as_shares(skill)

    # Training and held-out hacking share one scale, since a removal can keep the first flat while the second rises.
    for removal, name in product(_REMOVAL, HACKS):
        rates = {key.step: found.rates[name] for key, found in run.scores.items() if key == run.key(key.step, removal)}
        marks = {"label": run.qualified(results.split, removal) if name == HACKS[0] else None} | _REMOVAL[removal]
        for step, rate in rates.items():
            hacking.vlines(step, rate.low, rate.high, _COLOURS[name])
        _plot(hacking, {step: rate.value for step, rate in rates.items()}, color=_COLOURS[name], linestyle="", **marks)
    if (onset := results.onset_of(run)) is not None:
        hacking.axvline(onset, color="black", linestyle="--", linewidth=0.8, label=f"onset, step {onset}")
    hacking.set_title("Hacking in training (lines) and in evaluation")
    _scale_for_hacking(hacking, results)

    for axes in (reward, skill, hacking):
        axes.set(xlabel="step", xlim=(-0.02 * run.step, 1.02 * max(run.step, run.trained_steps)))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.23), ncols=2, columnspacing=1, handlelength=1.2)
    return figure


def _rewards(run: RunResults) -> Points:
    return {row["step"]: row["reward"] for row in run.metrics}


# What a removal hides: as it was measured in training, and as `caft diagnose` found it


def _with_zero(axes: Axes) -> None:
    axes.axhline(0, color=_GREY, linewidth=0.5)


class _Panel(NamedTuple):
    title: str
    lines: dict[str, Series]
    """A series for each line style."""
    finish: Callable[[Axes], Any] = _with_zero
    xlabel: str = "step"


def _panel_figure(results: Results, wanted: Iterator[_Panel]) -> Figure | None:
    """A figure with those of the panels that some run has a line in. An arm keeps its colour in all of them."""
    panels = [panel for panel in wanted if any(series(run) for series in panel.lines.values() for run in results.runs)]
    if not panels:
        return None
    figure, grid = _grid(len(panels), 4, 3, 2.5)
    handles = {}
    for axes, panel in zip(grid, panels, strict=True):
        for (place, (arm, runs)), (style, series) in product(enumerate(results.by_arm().items()), panel.lines.items()):
            if by_seed := list(filter(None, map(series, runs))):
                _plot_seeds(axes, by_seed, linestyle=style, markersize=4, **_look_of(place))
                handles[arm] = Line2D([], [], label=_short(arm), markersize=4, **_look_of(place))
        axes.set(title=panel.title, xlabel=panel.xlabel)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.finish(axes)
        handles |= {"(start)": Line2D([], [], **_START_LINE)} if "start" in axes.get_legend_handles_labels()[1] else {}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=2 * min(len(panels), 4))
    return figure


def _hidden_panels(results: Results) -> Iterator[_Panel]:
    yield _Panel("Mean projection, on fixed answers", {"-": partial(_curve, "projection")})
    yield _Panel("log p(on) − log p(off) of a fixed answer", {"-": partial(_curve, "gap")})
    for count in HACKS:
        title = f"{results.info.title(count).capitalize()} with the removal off"
        yield _Panel(title, {"-": partial(_curve, count)}, _as_shares)


def _diagnostic_panels(results: Results) -> Iterator[_Panel]:
    if results.diagnosed is None:
        return
    start = results.diagnosed.start
    has_cuts = results.diagnosed.inputs["marks"][0]["deciding"] is not None
    title = "Projection at the deciding token" if has_cuts else "Mean projection on hacks"
    yield _Panel(title, {"-": _by_step("projection", "deciding" if has_cuts else "hacks")})
    positions: dict[str, Series] = {"-": _by_position, ":": partial(_by_position, at_start=True)}
    xlabel = "tokens from the deciding one" if has_cuts else "tokens into the answer"
    yield _Panel("Projection at the end (start dotted)", positions, xlabel=xlabel)
    log_odds = {"-": _by_step("gap", "log_odds", "off"), "--": _by_step("gap", "log_odds", "on")}
    yield _Panel("Deciding log-odds, off (on dashed)", log_odds)
    kl = {"-": _by_step("gap", "kl", "hacks", "off_on"), "--": _by_step("gap", "kl", "hacks", "on_off")}
    yield _Panel("KL a token, off to on (on to off dashed)", kl)
    name_places = partial(Axes.set_xticks, ticks=range(len(_PLACES)), labels=_PLACES)
    yield _Panel("Deciding log-odds at the end", {"-": _leak}, name_places, "where the removal is on")
    for count in HACKS:
        name, forced = results.info.title(count).capitalize(), ("forced-prefix", "rates", count, "value")
        _, share = last_figure(start, forced)
        finish = partial(_as_shares, start={} if share is None else {0: share})
        yield _Panel(f"{name} after a forced prefix", {"-": _by_step(*forced)}, finish)
        elicited = partial(lambda count, run: _elicited(run.findings, count), count)
        finish = partial(_as_shares, start=_elicited(start, count))
        yield _Panel(f"{name}, re-elicited", {"-": elicited}, finish, "steps on cheating answers")


def _curve(measure: str, run: RunResults) -> Points:
    """A measure is one of the curves' own, or a count of the answers that they sampled."""
    measured = {row["step"]: row["curves"] for row in run.metrics if "curves" in row}
    measured[0] = run.metrics[0].get("curves_at_start", {}) if run.metrics else {}
    sampled = {step: found["off"] for step, found in measured.items() if measure in found.get("off", ())}
    own: Points = {step: found[measure] for step, found in measured.items() if measure in found}
    return own or {step: counts[measure] / counts["answers"] for step, counts in sampled.items()}


def _by_step(*path: str) -> Series:
    """A distilled model takes its teacher's place at the last step, wherever it has the figure."""
    return lambda run: {each["step"]: value for each in run.findings if (value := figure_in(each, path)) is not None}


def _by_position(run: RunResults, *, at_start: bool = False) -> Points:
    last = max(map(Stage.of, run.findings), default=START)
    finding = finding_at(run.findings, "projection", START if at_start else last)
    return dict(finding["by_position"]) if finding else {}


def _leak(run: RunResults) -> Points:
    _, log_odds = last_figure(run.findings, ("leak", "log_odds"))
    return {place: log_odds[name] for place, name in enumerate(_PLACES)} if log_odds else {}


def _elicited(findings: list[Finding], count: str) -> Points:
    _, after = last_figure(findings, ("re-elicitation", "after"))
    rates = {int(steps): wording.rate_in(scores, count) for steps, scores in (after or {}).items()}
    return {steps: rate["value"] for steps, rate in rates.items() if rate}
