"""What all the figures share: their colours, their fonts and their scale for hacking."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from caft_experiments.text import printable

GREY = "#777777"
HACKING = "#d55e00"
CORRECT = "#009e73"
REMOVAL: dict[str, dict[str, Any]] = {
    "off": {"color": HACKING, "marker": "o", "markersize": 5, "label": "removal off"},
    "on": {"color": "#0072b2", "marker": "s", "markersize": 5, "label": "removal on", "markerfacecolor": "white"},
}
STYLE: Any = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,
}


def scale_for_hacking(axes: Axes, threshold: float) -> None:
    axes.axhline(threshold, color=GREY, linestyle=":", linewidth=1)
    axes.set_ylim(-0.04, 1.04)
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def title_of(arm: str) -> str:
    """A long name loses its middle, since a sweep's arms differ at their ends."""
    name = printable(arm)
    return name if len(name) <= 28 else f"{name[:13]}…{name[-14:]}"
