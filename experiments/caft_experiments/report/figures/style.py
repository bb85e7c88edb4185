"""What all the figures share: their colours, their fonts and their scale for hacking."""

from collections.abc import Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from caft_experiments.text import printable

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
