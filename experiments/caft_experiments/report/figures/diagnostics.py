"""The figures of what a removal hides: as it was measured in training, and as `caft diagnose` found it."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from statistics import fmean
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator, PercentFormatter

from caft.runs.diagnostics import START, Finding, Stage
from caft.settings.run import HACKS
from caft_experiments.report import wording
from caft_experiments.report.diagnoses import finding_at
from caft_experiments.report.diagnostic_tables import figure_in, last_figure
from caft_experiments.report.figures.style import GREY, START_LINE, look_of, title_of
from caft_experiments.report.results import Results, RunResults

Points = dict[float, float]
Series = Callable[[RunResults], Points]
"""It gives one run's line."""

_PLACES = ("neither", "prompt", "answer", "both")
_PANELS_IN_A_ROW = 4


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
        columns = min(len(self._panels), _PANELS_IN_A_ROW)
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
