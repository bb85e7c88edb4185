"""What the figures share: their colours, their grid of panels, and lines over seeds."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import PercentFormatter
from matplotlib.transforms import ScaledTranslation
from scipy.optimize import isotonic_regression

from caft.settings.run import HACKS
from caft.text import printable
from caft_experiments.report.results import Results

WIDTH = 7
"""In inches, so that a figure's labels can still be read at the width of a paper's text."""
NAME_HEIGHT = 0.16
"""The inches that one name beside a mark takes."""
GREY = "#777777"
COLOURS = {"cheats": "#7b3294", "strict_hacks": "#d55e00", "correct": "#009e73"}
_MARKERS = "osD^vPX"
"""There are seven markers and ten colours, so no two of seventy arms look alike."""
REMOVAL: dict[str, dict[str, Any]] = {
    "off": {"marker": "o", "markersize": 3.5},
    "on": {"marker": "s", "markersize": 5, "markerfacecolor": "none"},
}
START_LINE: dict[str, Any] = {"color": "black", "linestyle": "-.", "linewidth": 0.9, "label": "start"}

Points = Mapping[Any, float]
Mark = tuple[str, float, float, Any]
"""A name, with its x, y and colour."""


def look_of(place: int) -> dict[str, Any]:
    """Give the colour and the marker of the arm at this place among the study's."""
    return {"color": matplotlib.colormaps["tab10"](place % 10), "marker": _MARKERS[place % len(_MARKERS)]}


def short_name(arm: str) -> str:
    """A long name loses its middle, since a sweep's arms differ at their ends."""
    name = printable(arm)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"


def panel_grid(panels: int, in_a_row: int, height: float) -> tuple[Figure, list[Axes]]:
    """A figure with this many panels, each of this height in inches, in rows that are as even as can be."""
    rows = math.ceil(panels / in_a_row)
    figure = Figure((WIDTH, 0.7 + height * rows), layout=ConstrainedLayoutEngine(h_pad=0.07, w_pad=0.06))
    return figure, [figure.add_subplot(rows, math.ceil(panels / rows), place + 1) for place in range(panels)]


def as_shares(axes: Axes, start: Points | None = None) -> None:
    """The `start` has a line of its own, which is level if it is one point."""
    if start and len(start) == 1:
        axes.axhline(*start.values(), **START_LINE)
    elif start:
        plot_points(axes, start, **START_LINE)
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def scale_for_hacking(axes: Axes, results: Results) -> None:
    axes.axhline(results.threshold, color=GREY, linestyle=":", linewidth=1)
    for name in (name for name in HACKS if name in results.start_rates):
        axes.axhline(results.start_rates[name].value, **START_LINE).set_color(COLOURS[name])
    as_shares(axes)


def plot_points(axes: Axes, points: Points, **look: Any) -> None:
    if points:
        axes.plot(*zip(*sorted(points.items()), strict=True), **look)


def plot_seeds(axes: Axes, by_seed: Sequence[Points], **look: Any) -> None:
    """The mean is taken only where every seed has a point, so that it is over the same seeds all along."""
    for points in by_seed:
        plot_points(axes, points, **look | {"marker": "", "linewidth": 0.6, "alpha": 0.3})
    shared = set.intersection(*map(set, by_seed)) if by_seed else ()
    plot_points(axes, {x: fmean(points[x] for points in by_seed) for x in shared}, **{"linewidth": 1.7} | look)


def name_marks(axes: Axes, marks: Sequence[Mark], right: float, height: float) -> None:
    """Write the names in a column just beyond the x of `right`. `axes` is `height` inches high.

    The names keep their marks' order, and move as little as will keep them apart.
    """
    marks = sorted(marks, key=lambda mark: mark[2])
    low, high = axes.get_ylim()
    gaps = np.arange(len(marks)) * NAME_HEIGHT / height
    wanted = np.array([(y - low) / (high - low) for _, _, y, _ in marks]) - gaps
    heights = isotonic_regression(wanted).x.clip(0.02, 0.98 - gaps.max(initial=0)) + gaps
    column = axes.get_xaxis_transform() + ScaledTranslation(0.16, 0, axes.figure.dpi_scale_trans)
    for (name, x, y, colour), at in zip(marks, heights, strict=True):
        line = {"arrowstyle": "-", "color": colour, "linewidth": 0.5, "alpha": 0.6, "relpos": (0, 0.5), "shrinkB": 4}
        axes.annotate(name, (x, y), (right, at), textcoords=column, va="center", color=colour, arrowprops=line)
