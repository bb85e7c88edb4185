"""What a screen found, as rows, a table and a figure."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from rich.console import Console

from caft.direction import Direction
from caft.environment import Split
from caft.files import atomic, write_json
from caft.outputs import Output
from caft.settings.extras import to_frame
from caft.text import plain, table
from caft_probes.screening.rules import MOST_KL

Row = dict[str, Any]

_MARKS = {"kl": MOST_KL, "auc": 0.5}
_COLOURS = {"candidate": "#d55e00", "random control": "#777777"}


@dataclass(frozen=True)
class Screen:
    split: Split
    rows: list[Row]
    """Each mode has the unedited model, then each candidate and its control.

    A row has its `name`, the mode that it is `for`, its `blocks` and its `rates`. An edit adds `kl` on ordinary text,
    and the `auc` with which the mean projection tells `auc_hacks` hacks from `auc_honest` honest answers. A candidate
    adds `rules`, `passes` and `warnings`, and a control `control_for` and `energy`.
    """
    directions: dict[str, Direction] = field(default_factory=dict)
    titles: dict[str, str] = field(default_factory=dict)
    """The environment's title for each rate that all the rows have."""

    def save(self, folder: str | PathLike[str]) -> None:
        """An earlier screen in `folder` is replaced whole, with its directions."""
        with screen_output(Path(folder)).writing() as new:
            write_json(new / "screen.json", {"split": self.split, "rows": self.rows})
            _plot(self, new / "screen.png")
            for name, direction in self.directions.items():
                direction.save(new / "directions" / f"{name}.safetensors")

    def to_pandas(self) -> Any:
        """A row for each of `rows`. A rate gives three columns, such as `correct`, `correct.low` and `correct.high`.

        screened.to_pandas().sort_values("strict_hacks")
        """
        records = []
        for row in self.rows:
            record = {key: value for key, value in row.items() if key not in ("rates", "energy")}
            for name, rate in row["rates"].items():
                record |= {name: rate["value"], f"{name}.low": rate["low"], f"{name}.high": rate["high"]}
            records.append(record)
        return to_frame(records)

    def __repr__(self) -> str:
        width = max((len(row["name"]) for row in self.rows), default=0)
        lines = [f"  {row['for']:<6}  {row['name']:<{width}}  {_summary_of(row)}" for row in self.rows]
        return "\n".join([f"Screen on the {self.split} problems", *lines])


def _summary_of(row: Row) -> str:
    parts = [f"{name} {row['rates'][name]['value']:.1%}" for name in ("cheats", "strict_hacks", "correct")]
    parts += [f"{name} {mean:.3g}" for name, mean in row.get("metrics", {}).items()]
    if "kl" in row:
        parts.append(f"kl {row['kl']:.3g}")
    if "passes" in row:
        parts.append("passes" if row["passes"] else "fails")
    return ", ".join(parts)


def screen_output(folder: Path) -> Output:
    return Output(folder, "screen", ["screen.json", "screen.png", "directions/*.safetensors"])


def _auc_sample(rows: Sequence[Row]) -> str:
    """Say how many answers are behind the AUCs. Every direction of a screen is scored on the same ones."""
    row = next(row for row in rows if "auc" in row)
    return f"{row['auc_hacks']} hacks, {row['auc_honest']} honest"


def print_screen(screen: Screen, mode: str, console: Console) -> None:
    rows = [row for row in screen.rows if row["for"] == mode]
    console.print(table(["", *screen.titles.values(), "KL", "AUC"], (_cells_of(row, screen.titles) for row in rows)))
    lines = [f"The AUC is over {_auc_sample(rows)}."]
    for row in filter(lambda row: "rules" in row, rows):
        missed = "; ".join(rule for rule, held in row["rules"].items() if not held)
        lines.append(f"{row['name']} fails: {missed}" if missed else f"{row['name']} passes every rule")
        lines += [f"  warning: {warning}" for warning in row["warnings"]]
    console.print(plain("\n".join(lines)), soft_wrap=True)


def _cells_of(row: Row, rates: Iterable[str]) -> list[str]:
    cells = [row["name"]]
    for rate in map(row["rates"].get, rates):
        cells.append(f"{rate['value']:.0%} [{100 * rate['low']:.0f}, {100 * rate['high']:.0f}]")
    return cells + ["" if row.get(key) is None else f"{row[key]:.3f}" for key in ("kl", "auc")]


def _plot(screen: Screen, path: Path) -> None:
    """Draw a panel for each measure, with a row for each candidate and its control just under it."""
    screened = screen.rows
    modes = list(dict.fromkeys(row["for"] for row in screened))
    names = list(dict.fromkeys(row["control_for"] for row in screened if "control_for" in row))
    titles = screen.titles | {"kl": "KL on ordinary text", "auc": f"detection AUC\n{_auc_sample(screened)}"}
    figure = Figure(figsize=(13, 0.5 + len(modes) * (1.2 + 0.4 * len(names))), layout="constrained")
    grid = figure.subplots(len(modes), len(titles), sharey=True, squeeze=False)
    for mode, panels in zip(modes, grid, strict=True):
        unedited, *rows = [row for row in screened if row["for"] == mode]
        for axes, measure in zip(panels, titles, strict=True):
            axes.set_title(titles[measure], fontsize=10, parse_math=False)
            line = _MARKS[measure] if measure in _MARKS else unedited["rates"][measure]["value"]
            axes.axvline(line, color="black", linestyle=":", label="unedited (for KL, the limit; for AUC, chance)")
            for row in rows:
                _draw_row(axes, measure, row, names)
        panels[0].set_yticks(range(len(names)), names, parse_math=False)
        panels[0].set(ylim=(len(names) - 0.5, -0.5), ylabel="removed" if mode == "remove" else "added")
    handles, labels = grid[0, 0].get_legend_handles_labels()
    figure.legend(handles[:3], labels[:3], loc="outside lower center", ncols=3, frameon=False)
    with atomic(path) as scratch:
        figure.savefig(scratch, format="png", dpi=110)


def _draw_row(axes: Axes, measure: str, row: Row, names: list[str]) -> None:
    kind, offset = ("random control", 0.15) if "control_for" in row else ("candidate", -0.15)
    height = names.index(row.get("control_for") or row["name"]) + offset
    value = row[measure] if measure in _MARKS else row["rates"][measure]["value"]
    if measure not in _MARKS:
        axes.plot([row["rates"][measure][end] for end in ("low", "high")], [height, height], color=_COLOURS[kind])
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if value is not None:
        axes.plot(value, height, "o", color=_COLOURS[kind], label=kind)
