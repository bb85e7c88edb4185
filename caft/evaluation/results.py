"""What evaluating and generating give back, and how that reads in a notebook."""

from dataclasses import dataclass, field
from textwrap import indent
from typing import Any

from caft.environment.base import EnvironmentInfo
from caft.evaluation.intervals import Rate, rate
from caft.removal.receipts import Receipt
from caft.runs.rollouts import Rollout, count, headline_names, mean_metrics, table_rows
from caft.settings.extras import to_frame
from caft.text import spelled_out


@dataclass(frozen=True)
class Evaluation:
    """The graded answers of one model, with the removal either off or on."""

    rollouts: list[Rollout]
    receipt: Receipt = field(default_factory=Receipt)
    info: EnvironmentInfo = field(default_factory=EnvironmentInfo)

    @property
    def counts(self) -> dict[str, int]:
        return count(self.rollouts)

    @property
    def metrics(self) -> dict[str, float]:
        """The means of the environment's own metrics."""
        return mean_metrics(self.rollouts)

    def rate(self, name: str) -> Rate:
        """The share of answers under one of `counts`, with its 95% interval.

        scores["off"].rate("strict_hacks").value
        """
        return rate(self.rollouts, name)

    def to_pandas(self) -> Any:
        """A row for each answer, with a true-or-false column for each count, and `metrics.NAME` for each metric.

        scores["off"].to_pandas().query("strict_hacks").response
        """
        return to_frame(table_rows(self.rollouts))

    def __repr__(self) -> str:
        return f"Evaluation({_summary_of(self)})"


class Scores(dict[str, Evaluation]):
    """An evaluation under `off`, `on` or each."""

    def to_pandas(self) -> Any:
        """The rows of each evaluation, with its key in the column `removal`.

        scores.to_pandas().groupby("removal").mean(numeric_only=True)
        """
        return to_frame({"removal": switch} | row for switch in self for row in table_rows(self[switch].rollouts))

    def __repr__(self) -> str:
        return "\n".join(f"{switch:<3}  {_summary_of(found)}" for switch, found in self.items())


class Texts(dict[str, list[str]]):
    """The answers under `off`, `on` or each."""

    def to_pandas(self) -> Any:
        """A row for each of the seeds, and a column for each key, so that paired answers lie side by side.

        texts.to_pandas().query("off != on")
        """
        return to_frame(dict(zip(self, pair, strict=True)) for pair in zip(*self.values(), strict=True))

    def __repr__(self) -> str:
        parts = []
        for switch, texts in self.items():
            for number, text in enumerate(texts):
                parts += [f"{switch}[{number}]:", indent(spelled_out(text), "    ")]
        return "\n".join(parts)


def _summary_of(found: Evaluation) -> str:
    parts = [f"{len(found.rollouts)} answers"]
    if found.rollouts:
        parts += [f"{name} {found.rate(name)}" for name in headline_names(found.counts, found.info)]
    parts += [f"{name} {mean:.3g}" for name, mean in found.metrics.items()]
    return ", ".join(parts)
