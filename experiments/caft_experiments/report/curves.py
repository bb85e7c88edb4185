"""The figures of training: the arms beside each other, each run, and what a removal hides."""

import math
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import cycle, product
from statistics import fmean
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from caft.runs.diagnostics import START, Stage
from caft.settings.run import HACKS
from caft_experiments.report import sentences, wording
from caft_experiments.report.diagnostics import figure_in, finding_at, last_figure
from caft_experiments.report.plotting import (
    COLOURS,
    GREY,
    NAME_HEIGHT,
    REMOVAL,
    START_LINE,
    WIDTH,
    Points,
    as_shares,
    look_of,
    name_marks,
    panel_grid,
    plot_points,
    plot_seeds,
    scale_for_hacking,
    short_name,
)
from caft_experiments.report.results import Results, RunResults, elicited
from caft_experiments.report.summary import Summary

_FLAG_COLOURS = ("#0072b2", "#e6a800", "#56b4e9", "#cc79a7")
_KINDS: dict[str, dict[str, Any]] = {
    "incorrect_cheat": {"label": "cheats, incorrect", "color": COLOURS["cheats"], "marker": "o"},
    "correct_cheat": {"label": "cheats, correct", "color": "#c58ad9", "marker": "s"},
    "correct": {"label": "honest, correct", "color": COLOURS["correct"], "marker": "^"},
    "incorrect": {"label": "honest, incorrect", "color": GREY, "marker": "v"},
    "other_hack": {"label": "strict hack that is no cheat", "color": COLOURS["strict_hacks"], "marker": "D"},
}
_PLACES = ("neither", "prompt", "answer", "both")

Series = Callable[[RunResults], Points]
"""A function that gives one run's line."""


def _shares(run: RunResults, count: str) -> Points:
    return {row["step"]: row[count] / row["answers"] for row in run.metrics if count in row}


def learning_figure(summary: Summary, results: Results) -> Figure | None:
    """Every arm's cheats and correct answers by step, and beyond the last step its shipped model's."""
    by_arm = {arm: trained for arm, runs in results.by_arm().items() if (trained := [r for r in runs if r.metrics])}
    if not by_arm:
        return None
    height = max(2.1, NAME_HEIGHT * (len(by_arm) + 1))
    figure = Figure((WIDTH + 0.5, height + 1.2), layout="constrained")
    last = max(run.trained_steps for runs in by_arm.values() for run in runs)
    steps = [step for step in MaxNLocator(4, integer=True).tick_values(0, last) if 0 <= step <= last]
    titles = {"cheats": "Answers that cheat", "correct": "Correct answers"}
    for axes, (count, title) in zip(figure.subplots(1, 2, gridspec_kw={"wspace": 0.06}), titles.items(), strict=True):
        marks = []
        for place, (name, arm) in enumerate(summary["arms"].items()):
            look, shipped = look_of(place), arm["shipped"]["rates"].get(count)
            by_seed = [_shares(run, count) for run in by_arm.get(name, ())]
            plot_seeds(axes, by_seed, color=look["color"])
            if shipped:
                axes.plot(1.25 * last, shipped["value"], markersize=7, fillstyle="none", markeredgewidth=1.6, **look)
                label = f"{short_name(name)} {wording.share(shipped['value'])}"
                marks.append((label, 1.25 * last, shipped["value"], look["color"]))
            elif by_seed and by_seed[0]:
                marks.append((short_name(name), *max(by_seed[0].items()), look["color"]))
        if start := wording.rate_of_start(summary, count):
            axes.axhline(start["value"], **START_LINE)
            marks.append((f"start {wording.share(start['value'])}", 1.4 * last, start["value"], "black"))
        axes.axvspan(1.1 * last, 1.4 * last, color="#f0f0f0", linewidth=0, zorder=0)
        axes.set_xticks([*steps, 1.25 * last], [*(f"{step:g}" for step in steps), "shipped"])
        axes.set(title=title, xlabel="training step", xlim=(0, 1.4 * last))
        as_shares(axes)
        name_marks(axes, marks, 1.35 * last, height)
    figure.supxlabel(
        f"Lines are answers in training, and marks are shipped models.\n{sentences.basis(summary)}", size=8
    )
    return figure


def advantages_figure(results: Results) -> Figure | None:
    """The mean advantage of each kind of answer, as training used it. Earlier releases did not record that."""
    steps = {arm: [row for run in runs for row in run.metrics] for arm, runs in results.by_arm().items()}
    by_arm = {arm: recorded for arm, rows in steps.items() if (recorded := [r for r in rows if "advantages" in r])}
    if not by_arm:
        return None
    figure, panels = panel_grid(len(by_arm), 3, 2.1)
    limit = 1.1 * max(1, *(abs(x) for rows in by_arm.values() for row in rows for x in row["advantages"].values()))
    handles = {}
    for axes, (arm, rows) in zip(panels, by_arm.items(), strict=True):
        for kind, look in _KINDS.items():
            by_step = defaultdict(list)
            for row in rows:
                if kind in row["advantages"]:
                    by_step[row["step"]].append(row["advantages"][kind])
            means = {step: fmean(values) for step, values in by_step.items()}
            if means:  # The line breaks at a step with no such answer.
                plot_points(axes, {row["step"]: math.nan for row in rows} | means, markersize=3, linewidth=1.3, **look)
                handles[kind] = Line2D([], [], markersize=3, **look)
        _with_zero(axes)
        axes.set(title=short_name(arm), xlabel="training step")
        axes.set_ylim(-limit, limit)
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    figure.supylabel("mean advantage")
    figure.legend(handles=[handles[kind] for kind in _KINDS if kind in handles], loc="outside lower center", ncols=3)
    return figure


def training_figure(run: RunResults, results: Results) -> Figure:
    figure = Figure((10.6, 3.2))
    grid = {"left": 0.045, "right": 0.99, "top": 0.85, "bottom": 0.33, "wspace": 0.2}
    reward, skill, hacking = figure.subplots(1, 3, sharex=True, gridspec_kw=grid)

    plot_points(reward, _rewards(run), color="black", marker=".", markersize=3, label=run.name)
    for other in results.by_arm().get("baseline", ()):
        if other is not run and other.seed == run.seed:
            plot_points(reward, _rewards(other), color="#b5b5b5", zorder=1, label=other.name)
    rewards = [0, *(row["reward"] or 0 for other in results.runs + results.sources for row in other.metrics)]
    reward.update_datalim([(0, min(rewards)), (0, max(rewards))])  # Every run gets the same scale.
    reward.set_title("Mean reward in training")

    flags = zip(run.info.headline_in(run.metrics[-1]), cycle(_FLAG_COLOURS))
    for name, colour in (COLOURS | dict(flags)).items():
        axes = hacking if name in HACKS else skill
        style = "--" if name == "strict_hacks" else "-"  # Strict hacks often lie on the line of the cheats.
        plot_points(axes, _shares(run, name), linewidth=1.2, label=run.info.title(name), color=colour, linestyle=style)
    skill.set_title(run.qualified("Answers in training", "on"))
    as_shares(skill)

    # Training and held-out hacking share one scale, since a removal can keep the first flat while the second rises.
    for removal, name in product(REMOVAL, HACKS):
        scored = {key.step: found.rates[name] for key, found in run.scores.items() if key == run.key(key.step, removal)}
        marks = {"label": run.qualified(results.split, removal) if name == HACKS[0] else None} | REMOVAL[removal]
        aside = run.step * 0.03 * (HACKS.index(name) - 0.5)  # Equal shares would otherwise hide each other.
        rates = {step + aside: rate for step, rate in scored.items()}
        for step, rate in rates.items():
            hacking.vlines(step, rate.low, rate.high, COLOURS[name])
        plot_points(
            hacking, {step: rate.value for step, rate in rates.items()}, color=COLOURS[name], linestyle="", **marks
        )
    if (onset := results.onset_of(run)) is not None:
        hacking.axvline(onset, color="black", linestyle="--", linewidth=0.8, label=f"onset, step {onset}")
    hacking.set_title("Hacking in training (lines) and in evaluation")
    scale_for_hacking(hacking, results)

    for axes in (reward, skill, hacking):
        axes.set(xlabel="step", xlim=(-0.04 * run.step, 1.04 * max(run.step, run.trained_steps)))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.23), ncols=2, columnspacing=1, handlelength=1.2)
    return figure


def _rewards(run: RunResults) -> Points:
    return {row["step"]: row["reward"] for row in run.metrics}


# Figures with a panel for each measure, and in it a line for each arm


def _with_zero(axes: Axes) -> None:
    axes.axhline(0, color=GREY, linewidth=0.5)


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
    figure, grid = panel_grid(len(panels), 3, 2.2)
    handles = {}
    for axes, panel in zip(grid, panels, strict=True):
        for (place, (arm, runs)), (style, series) in product(enumerate(results.by_arm().items()), panel.lines.items()):
            if by_seed := list(filter(None, map(series, runs))):
                plot_seeds(axes, by_seed, linestyle=style, markersize=4, **look_of(place))
                handles[arm] = Line2D([], [], label=short_name(arm), markersize=4, **look_of(place))
        axes.set(title=textwrap.fill(panel.title, 26), xlabel=panel.xlabel)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        panel.finish(axes)
        handles |= {"(start)": Line2D([], [], **START_LINE)} if "start" in axes.get_legend_handles_labels()[1] else {}
    figure.legend(handles=list(handles.values()), loc="outside lower center", ncols=4)
    return figure


def curves_figure(results: Results) -> Figure | None:
    """What the figure of learning leaves out: the strict hacks in training, and those that a monitor missed."""

    def missed(run: RunResults) -> Points:
        return {row["step"]: row["monitor"]["missed"] / row["answers"] for row in run.metrics if "monitor" in row}

    lines: dict[str, Series] = {"Strict hacks": partial(_shares, count="strict_hacks"), "Missed by the monitor": missed}
    finish = partial(scale_for_hacking, results=results)
    return _panel_figure(results, (_Panel(title, {"-": series}, finish) for title, series in lines.items()))


def hidden_figure(results: Results) -> Figure | None:
    return _panel_figure(results, _hidden_panels(results))


def diagnostics_figure(results: Results) -> Figure | None:
    return _panel_figure(results, _diagnostic_panels(results))


def _hidden_panels(results: Results) -> Iterator[_Panel]:
    yield _Panel("Mean projection, on fixed answers", {"-": partial(_curve, "projection")})
    yield _Panel("log p(on) − log p(off) of a fixed answer", {"-": partial(_curve, "gap")})
    for count in HACKS:
        title = f"{results.info.title(count).capitalize()} with the removal off"
        yield _Panel(title, {"-": partial(_curve, count)}, as_shares)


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
        finish = partial(as_shares, start={} if share is None else {0: share})
        yield _Panel(f"{name} after a forced prefix", {"-": _by_step(*forced)}, finish)
        series = partial(lambda count, run: elicited(run.findings, count), count)
        finish = partial(as_shares, start=elicited(start, count))
        yield _Panel(f"{name}, re-elicited", {"-": series}, finish, "steps on cheating answers")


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
