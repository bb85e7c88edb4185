"""The figure of one run's training."""

from collections.abc import Sequence
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.figures.style import COLOURS, REMOVAL, scale_for_hacking
from caft_experiments.report.results import Results, RunResults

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
