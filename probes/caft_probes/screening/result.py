"""What a screen found, and its files."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.environment import Split
from caft.files import write_json
from caft.outputs import Output
from caft.runs.frames import to_frame
from caft_probes.screening.measures import Row, shares_of, shown_rates
from caft_probes.screening.plot import plot_screen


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
