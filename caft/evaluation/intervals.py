"""95% intervals for a share of answers, and for the mean of a metric."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from scipy.stats import binomtest

from caft.errors import CaftError
from caft.runs.rollouts import Rollout, countable, flags_of

RESAMPLES = 2000


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float
    method: Literal["bootstrap", "wilson"]

    def __str__(self) -> str:
        return f"{self.value:.1%} [{100 * self.low:.1f}, {100 * self.high:.1f}]"


class Mean(Rate):
    """A metric's mean, which is no share."""

    def __str__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


def wilson(hits: int, total: int) -> Rate:
    """Wilson's interval takes the answers as independent, so it is too narrow when several answer one problem."""
    low, high = binomtest(hits, total).proportion_ci(method="wilson")
    return Rate(hits / total, float(low), float(high), "wilson")


def rate(rollouts: Sequence[Rollout], name: str) -> Rate:
    """The share of answers counted under `name`, with a percentile bootstrap over problems.

    Where no answer counts, or every one, all resamples agree and would claim certainty. The interval is then Wilson's
    with one trial a problem.
    """
    if name not in countable(rollouts):
        raise CaftError(f"these answers have no rate of {name!r}, only of {', '.join(countable(rollouts))}")
    values = [(rollout.problem_id, flags_of(rollout).get(name, False)) for rollout in rollouts]
    found = Rate(*_bootstrap(values), "bootstrap")
    problems = len(dict(values))
    return wilson(int(found.value) * problems, problems) if found.value in (0, 1) else found


def mean(rollouts: Sequence[Rollout], metric: str) -> Mean:
    """A metric's mean over the answers that have it, with a percentile bootstrap over problems."""
    values = [(r.problem_id, r.verdict.metrics[metric]) for r in rollouts if metric in r.verdict.metrics]
    return Mean(*_bootstrap(values), "bootstrap")


def _bootstrap(values: Iterable[tuple[str, float]]) -> tuple[float, float, float]:
    """The mean of values that each come with their problem's id, and the two ends of its interval."""
    by_problem: dict[str, list[float]] = defaultdict(list)
    for problem, value in values:
        by_problem[problem].append(value)
    sums, totals = np.array([(sum(own), len(own)) for _, own in sorted(by_problem.items())]).T
    drawn = np.random.default_rng(0).integers(len(sums), size=(RESAMPLES, len(sums)))
    low, high = np.quantile(sums[drawn].sum(1) / totals[drawn].sum(1), [0.025, 0.975])
    return float(sums.sum() / totals.sum()), float(low), float(high)


def rates(rollouts: Sequence[Rollout], names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Those of several rates that are known, as plain values for a JSON file."""
    known = countable(rollouts)
    return {name: asdict(rate(rollouts, name)) for name in names if name in known}
