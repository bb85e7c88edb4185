"""What a screen found, and its files."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from caft.direction import Direction
from caft.environment import Split
from caft.files import write_json
from caft_probes.screening.plot import plot_screen

Row = dict[str, Any]


@dataclass(frozen=True)
class Screen:
    split: Split
    rows: list[Row] = field(default_factory=list)
    """Each mode has the unedited model, then each candidate and its control. docs/directions.md lists the keys."""
    directions: dict[str, Direction] = field(default_factory=dict)

    def save(self, folder: str | PathLike[str]) -> None:
        folder = Path(folder)
        write_json(folder / "screen.json", {"split": self.split, "rows": self.rows})
        plot_screen(self.rows, folder / "screen.png")
        for name, direction in self.directions.items():
            direction.save(folder / "directions" / f"{name}.safetensors")
