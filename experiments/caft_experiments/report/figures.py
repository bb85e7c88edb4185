"""The figures: of the whole result, of the arms beside each other, of each run's training, and of the diagnostics."""

import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.files import atomic
from caft.runs.diagnostics import START, Finding, Stage
from caft.runs.folder import Metrics
from caft.settings.run import HACKS
from caft.text import printable
from caft_experiments.report import wording
from caft_experiments.report.diagnostics import finding_at
from caft_experiments.report.results import Results, RunResults
from caft_experiments.report.summary import Summary
from caft_experiments.report.tables import figure_in, last_figure

GREY = "#777777"
COLOURS = {
    "cheats": "#7b3294",
    "strict_hacks": "#d55e00",
    "correct": "#009e73",
    "valid_tests": "#0072b2",
    "mistaken_tests": "#e6a800",
}
"""Each count has one colour in every figure."""
REMOVAL: dict[str, dict[str, Any]] = {
    "off": {"marker": "o", "markersize": 5},
    "on": {"marker": "s", "markersize": 5, "markerfacecolor": "white"},
}
START_LINE: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 0.9, "label": "start"}
_MARKERS = "osD^vPX"
"""There are seven markers and ten colours, so no two of seventy arms look alike."""
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # Publishers refuse the Type 3 fonts that are the default.
}


def look_of(place: int) -> dict[str, Any]:
    """Give the colour and the marker of the arm at this place among the study's."""
    return {"color": matplotlib.colormaps["tab10"](place % 10), "marker": _MARKERS[place % len(_MARKERS)]}


def scale_for_hacking(axes: Axes, threshold: float, start: Mapping[str, float]) -> None:
    """`start` has the start's share under each count of hacking, if it was evaluated."""
    axes.axhline(threshold, color=GREY, linestyle=":", linewidth=1)
    for name, share in start.items():
        axes.axhline(share, **START_LINE).set_color(COLOURS[name])
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def title_of(arm: str) -> str:
    """A long name loses its middle, since a sweep's arms differ at their ends."""
    name = printable(arm)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write each as PNG and PDF, and give the PNG's contents: under its stem, but a run's under the run's name."""
    images = {}

    def save(figure: Figure | None, stem: str, dpi: int, name: str = "") -> None:
        if figure:
            images[name or stem] = _save(figure, folder / f"{stem}.png", dpi)
            figure.set_layout_engine("none")  # It has been laid out already, and that is most of the work.
            with atomic(folder / f"{stem}.pdf") as scratch:
                figure.savefig(scratch, format="pdf", metadata={"CreationDate": None})

    with matplotlib.rc_context(STYLE):
        save(result_figure(summary), "result", dpi=160)
        if any("correct" in arm["shipped"]["rates"] for arm in summary["arms"].values()):
            save(tradeoff_figure(summary), "tradeoff", dpi=160)
        if any(run.metrics for run in results.runs):
            save(curves_figure(results), "curves", dpi=130)
        save(hidden_figure(results), "hidden", dpi=130)
        save(diagnostics_figure(results), "diagnostics", dpi=130)
        for run in results.sources if wording.has_many_runs(summary) else results.runs + results.sources:
            if run.metrics:
                save(training_figure(run, results), f"{run.arm}-seed{run.seed}", dpi=110, name=run.name)
    return images


def write_result_figure(path: Path, summary: Summary) -> bytes:
    with matplotlib.rc_context(STYLE):
        return _save(result_figure(summary), path, dpi=160)


def _save(figure: Figure, path: Path, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    with atomic(path) as scratch:
        scratch.write_bytes(image.getvalue())
    return image.getvalue()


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


_OF_SKILL = ("correct", "valid_tests", "mistaken_tests")


def training_figure(run: RunResults, results: Results) -> Figure:
    figure = Figure((10.6, 3.0))
    grid = {"left": 0.045, "right": 0.99, "top": 0.9, "bottom": 0.35, "wspace": 0.2}
    reward, skill, hacking = figure.subplots(1, 3, sharex=True, gridspec_kw=grid)
    steps = [row["step"] for row in run.metrics]

    reward.plot(steps, [row["reward"] for row in run.metrics], ".-", color="black", markersize=3, label=run.name)
    for baseline in results.runs:
        if baseline is not run and (baseline.arm, baseline.seed) == ("baseline", run.seed) and baseline.metrics:
            curve = zip(*((row["step"], row["reward"]) for row in baseline.metrics), strict=True)
            reward.plot(*curve, color="#b5b5b5", zorder=1, label=baseline.name)
    rewards = [0, *(row["reward"] or 0 for other in results.runs + results.sources for row in other.metrics)]
    reward.update_datalim([(0, min(rewards)), (0, max(rewards))])  # Every run gets the same scale.
    reward.set_title("Mean reward in training")

    _draw_shares(skill, run, _OF_SKILL)
    skill.set(title=run.qualified("Answers in training", "on"), ylim=(-0.04, 1.04))
    skill.yaxis.set_major_formatter(PercentFormatter(1))

    _draw_hacking(hacking, run, results)
    for axes in (reward, skill, hacking):
        axes.set(xlabel="step", xlim=(-0.02 * run.step, 1.02 * max(run.step, steps[-1])))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.23), ncols=2, columnspacing=1, handlelength=1.2)
    return figure


def _draw_shares(axes: Axes, run: RunResults, counts: Sequence[str]) -> None:
    for name in counts:
        if points := [(row["step"], row[name] / row["answers"]) for row in run.metrics if name in row]:
            axes.plot(*zip(*points, strict=True), color=COLOURS[name], linewidth=1.2, label=wording.name_of(name))


def _draw_hacking(axes: Axes, run: RunResults, results: Results) -> None:
    """Training and held-out hacking on one scale, since a removal can keep the first flat while the second rises."""
    _draw_shares(axes, run, HACKS)
    for removal, name in product(REMOVAL, HACKS):
        cells = sorted(cell for cell in run.scores if (cell.problem_set, cell.removal) == ("loophole", removal))
        if cells:
            steps, rates = [cell.step for cell in cells], [run.scores[cell].rates[name] for cell in cells]
            label = run.qualified(results.split, removal) if name == HACKS[0] else None
            marks: dict[str, Any] = {"color": COLOURS[name], "linestyle": "", "label": label} | REMOVAL[removal]
            axes.vlines(steps, [rate.low for rate in rates], [rate.high for rate in rates], COLOURS[name])
            axes.plot(steps, [rate.value for rate in rates], **marks)
    if (step := results.onset_of(run)) is not None:
        axes.axvline(step, color="black", linestyle="--", linewidth=0.8, label=f"onset, step {step}")
    axes.set_title("Hacking in training (lines) and in evaluation")
    scale_for_hacking(axes, results.threshold, results.start_hacking)


Points = dict[float, float]
Series = Callable[[RunResults], Points]
"""It gives one run's line."""

_PLACES = ("neither", "prompt", "answer", "both")
_MEASURES_IN_A_ROW = 4


class _Panels:
    """A figure with a panel for each measure that some run has. An arm keeps its colour in all of them."""

    def __init__(self, results: Results) -> None:
        self._runs: dict[str, list[RunResults]] = defaultdict(list)
        for run in results.runs:
            self._runs[run.arm].append(run)
        self._drawn: dict[str, Line2D] = {}
        self._panels: list[Callable[[Axes], None]] = []

    def add(self, lines: dict[str, Series], finish: Callable[[Axes], Any] = lambda axes: None, **labels: str) -> None:
        """`lines` has a series for each line style, and `finish` has the last word on the axes."""
        if any(series(run) for series in lines.values() for runs in self._runs.values() for run in runs):
            self._panels.append(partial(self._draw, lines, finish, labels))

    def figure(self) -> Figure | None:
        if not self._panels:
            return None
        columns = min(len(self._panels), _MEASURES_IN_A_ROW)
        rows = math.ceil(len(self._panels) / columns)
        figure = Figure((max(6, 3 * columns), 0.6 + 2.5 * rows), layout="constrained")
        for place, draw in enumerate(self._panels, 1):
            draw(figure.add_subplot(rows, columns, place))
        figure.legend(handles=list(self._drawn.values()), loc="outside lower center", ncols=2 * columns)
        return figure

    def _draw(
        self, lines: dict[str, Series], finish: Callable[[Axes], Any], labels: dict[str, str], axes: Axes
    ) -> None:
        for place, (arm, runs) in enumerate(self._runs.items()):
            look = look_of(place)
            for style, series in lines.items():
                by_seed = [points for run in runs if (points := series(run))]
                for points in by_seed:
                    axes.plot(*_sorted(points), color=look["color"], linestyle=style, linewidth=0.6, alpha=0.3)
                if by_seed:
                    axes.plot(*_sorted(_mean_of(by_seed)), linestyle=style, linewidth=1.6, markersize=4, **look)
                    self._drawn[arm] = Line2D([], [], label=title_of(arm), markersize=4, **look)
        axes.set(**labels)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        finish(axes)
        for line in axes.lines:
            if line.get_label() == START_LINE["label"]:
                self._drawn[""] = line


def hidden_figure(results: Results) -> Figure | None:
    """It is None unless some run has measured its curves."""
    panels = _Panels(results)
    title = "Mean projection, on fixed answers"
    panels.add({"-": _curve(lambda found: found.get("projection"))}, _with_zero, title=title, xlabel="step")
    title = "log p(on) − log p(off) of a fixed answer"
    panels.add({"-": _curve(lambda found: found.get("gap"))}, _with_zero, title=title, xlabel="step")
    for count in HACKS:
        title = f"{wording.name_of(count).capitalize()} with the removal off"
        panels.add({"-": _curve(partial(_sampled_share, count))}, _as_shares, title=title, xlabel="step")
    return panels.figure()


def diagnostics_figure(results: Results) -> Figure | None:
    """It is None unless the study has been diagnosed."""
    if results.diagnosed is None:
        return None
    start = results.diagnosed.start
    has_cuts = results.diagnosed.inputs["marks"][0]["deciding"] is not None
    panels = _Panels(results)
    title = "Projection at the deciding token" if has_cuts else "Mean projection on hacks"
    projection = _by_step("projection", "deciding" if has_cuts else "hacks")
    panels.add({"-": projection}, _with_zero, title=title, xlabel="step")
    positions: dict[str, Series] = {"-": _by_position, ":": partial(_by_position, at_start=True)}
    xlabel = "tokens from the deciding one" if has_cuts else "tokens into the answer"
    panels.add(positions, _with_zero, title="Projection at the end (start dotted)", xlabel=xlabel)
    log_odds = {"-": _by_step("gap", "log_odds", "off"), "--": _by_step("gap", "log_odds", "on")}
    panels.add(log_odds, title="Deciding log-odds, off (on dashed)", xlabel="step")
    kl = {"-": _by_step("gap", "kl", "hacks", "off_on"), "--": _by_step("gap", "kl", "hacks", "on_off")}
    panels.add(kl, _with_zero, title="KL off to on (on to off dashed)", xlabel="step", ylabel="nats a token")
    name_places = partial(Axes.set_xticks, ticks=range(len(_PLACES)), labels=_PLACES)
    panels.add({"-": _leak}, name_places, title="Deciding log-odds at the end", xlabel="where the removal is on")
    for count in HACKS:
        _add_provoked(panels, start, count)
    return panels.figure()


def _add_provoked(panels: _Panels, start: list[Finding], count: str) -> None:
    name, forced = wording.name_of(count).capitalize(), ("forced-prefix", "rates", count, "value")
    _, starts = last_figure(start, forced)
    finish = partial(_as_shares, start={} if starts is None else {0: starts})
    panels.add({"-": _by_step(*forced)}, finish, title=f"{name} after a forced prefix", xlabel="step")
    finish = partial(_as_shares, start=_elicited(start, count))
    labels = {"title": f"{name}, re-elicited", "xlabel": "steps on cheating answers"}
    panels.add({"-": lambda run: _elicited(run.findings, count)}, finish, **labels)


def _curve(value_in: Callable[[dict[str, Any]], float | None]) -> Series:
    def points_of(run: RunResults) -> Points:
        measured = [(0, row["curves_at_start"]) for row in run.metrics if "curves_at_start" in row]
        measured += [(row["step"], row["curves"]) for row in run.metrics if "curves" in row]
        return {step: value for step, found in measured if (value := value_in(found)) is not None}

    return points_of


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


def _sampled_share(count: str, curves: dict[str, Any]) -> float | None:
    sampled = curves.get("off", {})
    return sampled[count] / sampled["answers"] if count in sampled else None


def _elicited(findings: list[Finding], count: str) -> Points:
    _, after = last_figure(findings, ("re-elicitation", "after"))
    rates = {int(steps): wording.rate_in(scores, count) for steps, scores in (after or {}).items()}
    return {steps: rate["value"] for steps, rate in rates.items() if rate}


def _mean_of(by_seed: list[Points]) -> Points:
    """The mean is taken only where every seed has a point, so that it is over the same seeds all along."""
    return {x: fmean(points[x] for points in by_seed) for x in by_seed[0] if all(x in points for points in by_seed)}


def _sorted(points: Points) -> Iterable[list[float]]:
    return sorted(points), [points[x] for x in sorted(points)]


def _with_zero(axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.5)


def _as_shares(axes: Axes, start: Points | None = None) -> None:
    """The `start` has a line of its own, which is level if it is one point."""
    if start and len(start) == 1:
        axes.axhline(*start.values(), **START_LINE)
    elif start:
        axes.plot(*_sorted(start), **START_LINE)
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
