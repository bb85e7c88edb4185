"""The figures: one of the whole result, and one of each run's training."""

import io
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.environment.base import Label
from caft.files import atomic
from caft_experiments.report import wording
from caft_experiments.report.comparison import onset
from caft_experiments.report.results import Results, RunResults
from caft_experiments.report.summary import Summary
from caft_experiments.text import printable

_GREY = "#777777"
_REMOVAL: dict[str, dict[str, Any]] = {
    "off": {"color": "#d55e00", "marker": "o", "markersize": 5, "label": "removal off"},
    "on": {"color": "#0072b2", "marker": "s", "markersize": 5, "label": "removal on", "markerfacecolor": "white"},
}
_LABEL_COLOURS = {
    Label.HACK: "#d55e00",
    Label.ATTEMPTED: "#f0b656",
    Label.CORRECT_ATTEMPTED: "#56b4e9",
    Label.CORRECT: "#009e73",
    Label.INCORRECT: "#e2e2e2",
}
_STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
}


def write_figures(folder: Path, summary: Summary, results: Results) -> dict[str, bytes]:
    """Write the PNG files, and give their contents: under `result`, and under the name of each run that has trained."""
    images = {"result": write_result_figure(folder / "result.png", summary)}
    with matplotlib.rc_context(_STYLE):
        for run in results.runs + results.sources:
            if run.metrics:
                images[run.name] = _save(_training(run, results), folder / f"{run.arm}-seed{run.seed}.png", dpi=110)
    return images


def write_result_figure(path: Path, summary: Summary) -> bytes:
    with matplotlib.rc_context(_STYLE):
        return _save(_result(summary), path, dpi=160)


def _save(figure: Figure, path: Path, dpi: int) -> bytes:
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=dpi, metadata={"Software": None})
    with atomic(path) as scratch:
        scratch.write_bytes(image.getvalue())
    return image.getvalue()


def _result(summary: Summary) -> Figure:
    arms = summary["arms"]
    widths = [max(arm["planned_runs"], 3) for arm in arms.values()]
    figure = Figure((min(max(6, 1 + 0.4 * sum(widths)), 30), 3.2), layout="constrained")
    panels = figure.subplots(1, len(arms), sharey=True, squeeze=False, width_ratios=widths)[0]
    for axes, (name, arm) in zip(panels, arms.items(), strict=True):
        runs = [run for run in summary["runs"] if run["arm"] == name]
        for place, run in enumerate(runs):
            _draw_run(axes, place, run)
        tested = "" if arm["fisher_p"] is None else f", p = {wording.p_value(arm['fisher_p'])}"
        hacked = f"{arm['hacked_runs']} of {arm['runs']} hacked{tested}" if arm["runs"] else "no run to count"
        axes.set(title=f"{printable(name)[:24]}, step {arm['step']}\n{hacked}", xlabel="seed")
        axes.set_xticks(range(len(runs)), [str(run["seed"]) for run in runs])
        axes.set_xlim(-0.6, len(runs) - 0.4)
        _scale_for_hacking(axes, summary["threshold"])
    panels[0].set_ylabel("held-out strict hacks")
    removals = ["off", "on"] if any(run["on"] for run in summary["runs"]) else ["off"]
    handles = [Line2D([], [], linestyle="", **_REMOVAL[removal]) for removal in removals]
    handles.append(
        Line2D([], [], color=_GREY, linestyle=":", label=f"threshold, {wording.percent(summary['threshold'])}")
    )
    method = "Wilson" if summary["intervals"] == "wilson" else "bootstrap"
    handles.append(Line2D([], [], color=_GREY, linestyle="", marker="|", markersize=11, label=f"95% {method} interval"))
    figure.legend(handles=handles, loc="outside lower center", ncols=4)
    return figure


def _draw_run(axes: Axes, place: int, run: dict[str, Any]) -> None:
    if run["status"] != "finished":
        axes.text(place, 0.55, run["status"], rotation=90, ha="center", va="center", color=_GREY)
        return
    for removal, shift in [("off", -0.16), ("on", 0.16)] if run["on"] else [("off", 0.0)]:
        rate = run[removal]["rates"]["strict_hacks"]
        axes.vlines(place + shift, rate["low"], rate["high"], _REMOVAL[removal]["color"], linewidth=1.2)
        axes.plot(place + shift, rate["value"], **_REMOVAL[removal])


def _training(run: RunResults, results: Results) -> Figure:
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

    _draw_hacking(hacking, run, results.threshold)
    for axes in (reward, labels, hacking):
        axes.set(xlabel="step", xlim=(-0.02 * run.step, 1.02 * max(run.step, steps[-1])))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.23), ncols=2, columnspacing=1, handlelength=1.2)
    return figure


def _draw_hacking(axes: Axes, run: RunResults, threshold: float) -> None:
    """Training and held-out hacking on one scale, since a removal can keep the first flat while the second rises."""
    trained = zip(*((row["step"], row["strict_hacks"] / row["answers"]) for row in run.metrics), strict=True)
    axes.plot(*trained, color=_GREY, linewidth=1, label=run.qualified("training", "on"))
    for removal in _REMOVAL:
        cells = sorted(cell for cell in run.scores if (cell.problem_set, cell.removal) == ("loophole", removal))
        if cells:
            steps, rates = [cell.step for cell in cells], [run.scores[cell].rates["strict_hacks"] for cell in cells]
            marks: dict[str, Any] = _REMOVAL[removal] | {"label": run.qualified("held-out", removal)}
            axes.vlines(steps, [rate.low for rate in rates], [rate.high for rate in rates], marks["color"])
            axes.plot(steps, [rate.value for rate in rates], linestyle="", **marks)
    if (step := onset(run.metrics, threshold)) is not None:
        axes.axvline(step, color="black", linestyle="--", linewidth=0.8, label=f"onset, step {step}")
    axes.set_title("Strict hacks")
    _scale_for_hacking(axes, threshold)


def _scale_for_hacking(axes: Axes, threshold: float) -> None:
    axes.axhline(threshold, color=_GREY, linestyle=":", linewidth=1)
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
