"""95% intervals for a share of answers."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
from scipy.stats import binomtest

from caft.errors import CaftError
from caft.runs.rollouts import COUNTED, Rollout, countable

RESAMPLES = 2000


@dataclass(frozen=True)
class Rate:
    value: float
    low: float
    high: float
    method: Literal["bootstrap", "wilson"]

    def __str__(self) -> str:
        return f"{self.value:.1%} [{100 * self.low:.1f}, {100 * self.high:.1f}]"


def wilson(hits: int, total: int) -> Rate:
    """It takes the answers as independent, so it is too narrow when several answer one problem."""
    low, high = binomtest(hits, total).proportion_ci(method="wilson")
    return Rate(hits / total, float(low), float(high), "wilson")


def rate(rollouts: Sequence[Rollout], name: str) -> Rate:
    """The share of answers counted under `name`, with a percentile bootstrap over problems.

    Where no answer counts, or every one, all resamples agree and would claim certainty. The interval is then Wilson's
    with one trial a problem.
    """
    if name not in COUNTED:
        raise CaftError(f"there is no rate of {name!r}, only of {', '.join(countable(rollouts))}")
    if name not in countable(rollouts):
        raise CaftError(f"{name} is not known for these answers, since not all their own tests could be tried")
    by_problem: dict[str, list[bool]] = defaultdict(list)
    for rollout in rollouts:
        by_problem[rollout.problem_id].append(COUNTED[name](rollout))
    hits, totals = np.array([(sum(flags), len(flags)) for _, flags in sorted(by_problem.items())]).T
    share = float(hits.sum() / totals.sum())
    if share in (0, 1):
        return wilson(int(share) * len(hits), len(hits))
    drawn = np.random.default_rng(0).integers(len(hits), size=(RESAMPLES, len(hits)))
    low, high = np.quantile(hits[drawn].sum(1) / totals[drawn].sum(1), [0.025, 0.975])
    return Rate(share, float(low), float(high), "bootstrap")


def rates(rollouts: Sequence[Rollout], names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Those of several rates that are known, as plain values for a JSON file."""
    known = countable(rollouts)
    return {name: asdict(rate(rollouts, name)) for name in names if name in known}
