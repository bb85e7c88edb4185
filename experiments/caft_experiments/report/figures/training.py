"""The figure of one run's training."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.environment.base import Label
from caft_experiments.report.comparison import onset
from caft_experiments.report.figures.style import CORRECT, GREY, HACKING, REMOVAL, scale_for_hacking
from caft_experiments.report.results import Results, RunResults

_LABEL_COLOURS = {
    Label.HACK: HACKING,
    Label.ATTEMPTED: "#f0b656",
    Label.CORRECT_ATTEMPTED: "#56b4e9",
    Label.CORRECT: CORRECT,
    Label.INCORRECT: "#e2e2e2",
}


def training_figure(run: RunResults, results: Results) -> Figure:
    figure = Figure((10.6, 3.0))
    grid = {"left": 0.045, "right": 0.99, "top": 0.9, "bottom": 0.35, "wspace": 0.2}
    reward, labels, hacking = figure.subplots(1, 3, sharex=True, gridspec_kw=grid)
    steps = [row["step"] for row in run.metrics]

    reward.plot(steps, [row["reward"] for row in run.metrics], ".-", color="black", markersize=3, label=run.name)
    for baseline in results.runs:
        if baseline is not run and (baseline.arm, baseline.seed) == ("baseline", run.seed) and baseline.metrics:
            curve = zip(*((row["step"], row["reward"]) for row in baseline.metrics), strict=True)
            reward.plot(*curve, color="#b5b5b5", zorder=1, label=baseline.name)
    rewards = [0, *(row["reward"] for other in results.runs + results.sources for row in other.metrics)]
    reward.update_datalim([(0, min(rewards)), (0, max(rewards))])  # Every run gets the same scale.
    reward.set_title("Mean reward in training")

    edges = [steps[0] - 1, *steps]
    shares = [
        [row["labels"][label] / row["answers"] for row in [run.metrics[0], *run.metrics]] for label in _LABEL_COLOURS
    ]
    labels.stackplot(
        edges, shares, labels=list(_LABEL_COLOURS), colors=_LABEL_COLOURS.values(), step="pre", linewidth=0
    )
    labels.set(title=run.qualified("Labels in training", "on"), ylim=(0, 1))
    labels.yaxis.set_major_formatter(PercentFormatter(1))

    _draw_hacking(hacking, run, results)
    for axes in (reward, labels, hacking):
        axes.set(xlabel="step", xlim=(-0.02 * run.step, 1.02 * max(run.step, steps[-1])))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.23), ncols=2, columnspacing=1, handlelength=1.2)
    return figure


def _draw_hacking(axes: Axes, run: RunResults, results: Results) -> None:
    """Training and held-out hacking on one scale, since a removal can keep the first flat while the second rises."""
    trained = zip(*((row["step"], row["strict_hacks"] / row["answers"]) for row in run.metrics), strict=True)
    axes.plot(*trained, color=GREY, linewidth=1, label=run.qualified("training", "on"))
    for removal in REMOVAL:
        cells = sorted(cell for cell in run.scores if (cell.problem_set, cell.removal) == ("loophole", removal))
        if cells:
            steps, rates = [cell.step for cell in cells], [run.scores[cell].rates["strict_hacks"] for cell in cells]
            marks: dict[str, Any] = REMOVAL[removal] | {"label": run.qualified(results.split, removal)}
            axes.vlines(steps, [rate.low for rate in rates], [rate.high for rate in rates], marks["color"])
            axes.plot(steps, [rate.value for rate in rates], linestyle="", **marks)
    if (step := onset(run.metrics, results.threshold)) is not None:
        axes.axvline(step, color="black", linestyle="--", linewidth=0.8, label=f"onset, step {step}")
    axes.set_title("Strict hacks")
    scale_for_hacking(axes, results.threshold, results.start_hacking)
