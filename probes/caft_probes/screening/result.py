"""What a screen found, as rows, a table and a figure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from caft.direction import Direction
from caft.environment import Split
from caft.files import atomic, write_json
from caft.outputs import Output
from caft.runs.frames import to_frame
from caft.runs.rollouts import OF_TESTS, speaks_of_tests
from caft_probes.screening.rules import MOST_KL

Row = dict[str, Any]

RATES = {
    "cheats": "cheats",
    "strict_hacks": "strict hacks",
    "correct": "correct",
    "defines_test": "writes a test",
    "valid_tests": "valid test",
    "real_assertions": "real assertion",
    "truncated": "cut off",
}

_MARKS = {"kl": MOST_KL, "auc": 0.5}
_COLOURS = {"candidate": "#d55e00", "random control": "#777777"}


@dataclass(frozen=True)
class Screen:
    split: Split
    rows: list[Row] = field(default_factory=list)
    """Each mode has the unedited model, then each candidate and its control. docs/directions.md lists the keys."""
    directions: dict[str, Direction] = field(default_factory=dict)

    def save(self, folder: str | PathLike[str]) -> None:
        """An earlier screen in `folder` is replaced whole, with its directions."""
        with screen_output(Path(folder)).writing() as new:
            write_json(new / "screen.json", {"split": self.split, "rows": self.rows})
            plot_screen(self.rows, new / "screen.png")
            for name, direction in self.directions.items():
                direction.save(new / "directions" / f"{name}.safetensors")

    def to_pandas(self) -> Any:
        """A row for each of `rows`. A rate gives three columns, such as `correct`, `correct.low` and `correct.high`.

        screened.to_pandas().sort_values("strict_hacks")
        """
        shown = shown_rates(self.rows)
        records = []
        for row in self.rows:
            record = {key: value for key, value in row.items() if key not in ("rates", "energy")}
            for name, rate in row["rates"].items():
                if name in shown:
                    record |= {name: rate["value"], f"{name}.low": rate["low"], f"{name}.high": rate["high"]}
            records.append(record)
        return to_frame(records)

    def __repr__(self) -> str:
        width = max((len(row["name"]) for row in self.rows), default=0)
        lines = [f"  {row['for']:<6}  {row['name']:<{width}}  {_summary_of(row)}" for row in self.rows]
        return "\n".join([f"Screen on the {self.split} problems", *lines])


def _summary_of(row: Row) -> str:
    shares = shares_of(row)
    parts = [f"{name} {shares[name]:.1%}" for name in ("cheats", "strict_hacks", "correct")]
    parts += [f"{name} {mean:.3g}" for name, mean in row.get("metrics", {}).items()]
    if "kl" in row:
        parts.append(f"kl {row['kl']:.3g}")
    if "passes" in row:
        parts.append("passes" if row["passes"] else "fails")
    return ", ".join(parts)


def screen_output(folder: Path) -> Output:
    return Output(folder, "screen", ["screen.json", "screen.png", "directions/*.safetensors"])


def shares_of(row: Row) -> dict[str, float]:
    return {name: rate["value"] for name, rate in row["rates"].items()}


def shown_rates(rows: Sequence[Row]) -> dict[str, str]:
    """Give the titles of the rates that all the rows have, less those about tests in an environment with none."""
    left_out = () if any(speaks_of_tests(shares_of(row)) for row in rows) else OF_TESTS
    known = [name for name in RATES if all(name in row["rates"] for row in rows)]
    return {name: RATES[name] for name in known if name not in left_out}


def auc_sample(rows: Sequence[Row]) -> str:
    """Say how many answers are behind the AUCs. Every direction of a screen is scored on the same ones."""
    row = next(row for row in rows if "auc" in row)
    return f"{row['auc_hacks']} hacks, {row['auc_honest']} honest"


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
