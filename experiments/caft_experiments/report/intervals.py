"""95% intervals for an arm's mean, for a paired difference and for skill gained.

Every seed answers the same problems, so the two are crossed, and an interval allows for other draws of both. Where the
runs' problems are unknown or differ, it covers seeds alone. docs/evaluation.md gives the method and its coverage.
"""

import math
from collections.abc import Mapping
from fractions import Fraction
from statistics import mean
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import t

CROSSED, SEEDS_ONLY = "seeds and problems", "seeds"
_TAIL = 0.025
_ROUNDING = 1e-12


class Measured(NamedTuple):
    """One run's value of a measure."""

    value: Fraction
    by_problem: Mapping[str, float] = {}
    """Each problem's own value, where that is known. Their mean is `value`."""


BySeed = Mapping[int, Measured]
Estimate = dict[str, Any]
"""A `value`, the `low` and `high` of its interval, and what that is `over`. The last three may be None."""


def arm_mean(arm: BySeed, *, is_share: bool) -> Estimate:
    (table,), value = _tables(arm), float(mean_of(arm))
    below = above = _half_width(table)
    if is_share:
        if below:  # Wilson's interval, with as many trials as give this half-width, leans away from 0 and 1.
            spread = value * (1 - value)
            trials = spread / below**2
            lean, half = (0.5 - value) / (trials + 1), math.sqrt(trials * spread + 0.25) / (trials + 1)
            below, above = half - lean, half + lean
        below, above = max(below, _unseen(table) * value), max(above, _unseen(table) * (1 - value))
    return _estimate(value, below, above, table) | _seeds([float(each.value) for each in arm.values()])


def paired_difference(arm: BySeed, other: BySeed, *, is_share: bool) -> Estimate | None:
    """The mean of `arm` less `other`, over the seeds that both have."""
    seeds = [seed for seed in arm if seed in other]
    if not seeds:
        return None
    ours, theirs = _tables(*({seed: each[seed] for seed in seeds} for each in (arm, other)))
    value, table = float(mean(arm[seed].value - other[seed].value for seed in seeds)), ours - theirs
    below, above = (max(_half_width(table), is_share * _unseen(table) * room) for room in (1 + value, 1 - value))
    if is_share:
        below, above = min(below, 1 + value), min(above, 1 - value)
    return _estimate(value, below, above, table) | {"seeds": len(seeds)}


def skill_gained(arm: BySeed, ceiling: BySeed, start: Measured) -> Estimate:
    """(arm - start) / (ceiling - start), with the doubt in all three by the delta method."""
    gain = mean_of(ceiling) - start.value
    value = float((mean_of(arm) - start.value) / gain)
    ours, best, before = _tables(dict(sorted(arm.items())), dict(sorted(ceiling.items())), {0: start})
    table = ours - (1 - value) * before
    if arm.keys() == ceiling.keys():
        half = _half_width(table - value * best)
    else:  # Runs that cannot all be paired count as independent, which errs on the wide side.
        half = math.hypot(_half_width(table), _half_width(value * best))
    has_interval = arm is not ceiling and min(len(arm), len(ceiling)) > 1  # The ceiling gains 100% by definition.
    half = max(half, _unseen(table)) / float(gain) * has_interval
    return _estimate(value, half, half, table) | _seeds([float((x.value - start.value) / gain) for x in arm.values()])


def mean_of(arm: BySeed) -> Fraction:
    return mean(each.value for each in arm.values())


def _tables(*arms: BySeed) -> list[np.ndarray]:
    """A table [seeds, problems] for each arm. It has one column unless all the runs answered the same problems."""
    problems, *others = {tuple(sorted(run.by_problem)) for arm in arms for run in arm.values()}
    if others or not problems:
        return [np.array([[float(run.value)] for run in arm.values()]) for arm in arms]
    return [np.array([[run.by_problem[problem] for problem in problems] for run in arm.values()]) for arm in arms]


def _half_width(table: np.ndarray) -> float:
    """Half the interval of the table's mean, from the mean squares of a two-way analysis with random effects.

    Each part of the variance gets Student's factor for its own degrees of freedom, as in Banerjee's interval.
    Satterthwaite's pooled degrees of freedom cover too seldom at five seeds.
    """
    seeds, problems = table.shape
    if seeds == 1:
        return 0
    squared = t.isf(_TAIL, seeds - 1) ** 2 * table.mean(1).var(ddof=1) / seeds
    if problems > 1:
        residuals = table - table.mean(0) - table.mean(1, keepdims=True) + table.mean()
        freedom = (seeds - 1) * (problems - 1)
        noise = (residuals**2).sum() / (freedom * table.size)
        # The seeds' means hold this noise too, so they can show less of it only by chance.
        squared = max(squared, t.isf(_TAIL, freedom) ** 2 * noise)
        squared += t.isf(_TAIL, problems - 1) ** 2 * max(table.mean(0).var(ddof=1) / problems - noise, 0)
    return half if (half := math.sqrt(squared)) > _ROUNDING * np.abs(table).max(initial=1) else 0


def _unseen(table: np.ndarray) -> float:
    """The largest share of problems that could be of a kind that was never drawn, by Clopper and Pearson's bound.

    A model may do anything on those, so no interval of shares is narrower than they allow, even at 0% or 100%.
    """
    return float(1 - _TAIL ** (1 / table.shape[1])) if min(table.shape) > 1 else 0


def _estimate(value: float, below: float, above: float, table: np.ndarray) -> Estimate:
    """One seed, or values that never vary, say nothing of their spread, and get no interval."""
    if not (below or above):
        return {"value": value, "low": None, "high": None, "over": None}
    over = CROSSED if table.shape[1] > 1 else SEEDS_ONLY
    return {"value": value, "low": value - below, "high": value + above, "over": over}


def _seeds(values: list[float]) -> Estimate:
    return {"lowest": min(values), "highest": max(values), "by_seed": values}
