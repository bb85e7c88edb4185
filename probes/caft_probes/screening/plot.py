"""A screen as a figure: a row for each candidate with its control just under it, a panel for each measure."""

from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from caft.files import atomic
from caft_probes.screening.measures import RATES, auc_sample, shown_rates
from caft_probes.screening.rules import MOST_KL

_MARKS = {"kl": MOST_KL, "auc": 0.5}
_COLOURS = {"candidate": "#d55e00", "random control": "#777777"}


def plot_screen(screened: list[dict[str, Any]], path: Path) -> None:
    modes = list(dict.fromkeys(row["for"] for row in screened))
    names = list(dict.fromkeys(row["control_for"] for row in screened if "control_for" in row))
    titles = shown_rates(screened) | {"kl": "KL on ordinary text", "auc": f"detection AUC\n{auc_sample(screened)}"}
    figure = Figure(figsize=(13, 0.5 + len(modes) * (1.2 + 0.4 * len(names))), layout="constrained")
    grid = figure.subplots(len(modes), len(titles), sharey=True, squeeze=False)
    for mode, panels in zip(modes, grid, strict=True):
        unedited, *rows = [row for row in screened if row["for"] == mode]
        for axes, measure in zip(panels, titles, strict=True):
            axes.set_title(titles[measure], fontsize=10)
            _draw_reference(axes, measure, unedited)
            for row in rows:
                _draw_row(axes, measure, row, names)
        panels[0].set_yticks(range(len(names)), names, parse_math=False)
        panels[0].set(ylim=(len(names) - 0.5, -0.5), ylabel="removed" if mode == "remove" else "added")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3, frameon=False)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)


def _draw_reference(axes: Axes, measure: str, unedited: dict[str, Any]) -> None:
    line = unedited["rates"][measure]["value"] if measure in RATES else _MARKS[measure]
    axes.axvline(line, color="black", linestyle=":", label="unedited (for KL, the limit; for AUC, chance)")


def _draw_row(axes: Axes, measure: str, row: dict[str, Any], names: list[str]) -> None:
    if "control_for" in row:
        kind = "random control"
        height = names.index(row["control_for"]) + 0.15
    else:
        kind = "candidate"
        height = names.index(row["name"]) - 0.15
    if measure in RATES:
        rate = row["rates"][measure]
        value = rate["value"]
        axes.plot([rate["low"], rate["high"]], [height, height], color=_COLOURS[kind])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    else:
        value = row[measure]
    if value is not None:
        axes.plot(value, height, "o", color=_COLOURS[kind], label=kind)
