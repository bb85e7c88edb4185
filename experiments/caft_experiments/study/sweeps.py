"""Turning an arm with a `sweep` into one arm for each combination of its values.

When a fit's settings are tuned, a control is matched to the first of them in the trials, and then to the chosen one.
"""

import re
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from caft.schema import unknown_key
from caft.settings import RunSettings
from caft.settings.changes import flattened, merged, nested
from caft_experiments.study.design import Design, fit_named
from caft_experiments.study.tables import Arm, NamedFit

_LONGEST_LABEL = 20
_NOT_SWEPT = ("sweep", "set", "seeds", "continues", "preset")
_OWN_KEYS = [key for key in Arm.model_fields if key not in _NOT_SWEPT]


@dataclass(frozen=True)
class Candidate:
    name: str
    values: dict[str, Any]
    """One value for each swept key, by its dotted name."""
    arm: Arm
    directions: dict[str, NamedFit]
    """A swept key of `[fit]` makes a direction of its own, which the arm names."""


def candidates_of(study: Design, name: str) -> list[Candidate]:
    """The arm's candidates in their order, the last key changing fastest. With no sweep it is its own."""
    arm = study.arms[name]
    shared = study.tuning.sweep if study.tuning and not arm.continues else {}
    sweep = flattened(shared) | flattened(arm.sweep)
    for key in sweep:
        _check_key(name, arm, key)
    labelled = [list(zip(values, _labels(values), strict=True)) for values in sweep.values()]
    candidates = []
    for combination in product(*labelled):
        values = {key: value for key, (value, _) in zip(sweep, combination, strict=True)}
        labels = {key: label for key, (_, label) in zip(sweep, combination, strict=True)}
        candidates.append(_candidate(study, name, values, labels))
    return candidates


def tables_with(study: Design, candidates: list[tuple[str, Candidate]]) -> dict[str, Any]:
    """The study's `arms` and `directions`, with these candidates as its arms, each under the name beside it."""
    arms: dict[str, Arm] = {}
    directions = dict(study.directions)
    for name, candidate in candidates:
        if arms.setdefault(name, candidate.arm) is not candidate.arm:
            raise ValueError(f"a sweep makes an arm named {name}, and there is one already: rename one of them")
        for made, fit in candidate.directions.items():
            if directions.setdefault(made, fit) != fit:
                raise ValueError(f"a sweep makes a direction named {made}, and there is another of that name")
    return {"arms": arms, "directions": directions}


def _check_key(name: str, arm: Arm, key: str) -> None:
    table, dot, _ = key.partition(".")
    keys = [*RunSettings.model_fields, "fit"] if dot else [*_OWN_KEYS, "engine", "sampler"]
    if table not in keys:
        raise ValueError(f"the sweep of arms.{name}: {unknown_key(table, keys)}")
    if key in flattened(arm.set) or key in arm.model_dump(exclude_defaults=True):
        raise ValueError(f"arms.{name} gives {key} both a value and a sweep. A sweep of one value keeps it fixed")


def _candidate(study: Design, name: str, values: dict[str, Any], labels: dict[str, str]) -> Candidate:
    arm = study.arms[name]
    own = {key: value for key, value in values.items() if key in _OWN_KEYS}
    of_fit = {key: value for key, value in values.items() if key.startswith("fit.")}
    of_run = {key: value for key, value in values.items() if key not in own and key not in of_fit}
    keys: dict[str, Any] = dict(arm) | own | {"set": merged(arm.set, nested(of_run)), "sweep": {}}
    directions = {}
    if of_fit:
        fit = fit_named(study, keys["direction"])
        if fit is None or fit.method == "random":
            raise ValueError(f"arms.{name} sweeps {next(iter(of_fit))}, and has no direction that is fitted")
        parts = [f"{key.removeprefix('fit.')}-{labels[key]}" for key in of_fit]
        keys["direction"] = "-".join([keys["direction"], *parts])
        directions[keys["direction"]] = fit.model_copy(update=nested(of_fit)["fit"])
    full_name = "-".join([name, *labels.values()])
    return Candidate(full_name, values, Arm.parse(keys, f"the sweep of arms.{name}"), directions)


def _labels(values: list[Any]) -> list[str]:
    """A name for each value that suits a folder: the value itself where that works, and otherwise its place."""
    labels = [_label(value) for value in values]
    if len({*labels}) == len(labels) and all(0 < len(label) <= _LONGEST_LABEL for label in labels):
        return labels
    return [str(place) for place in range(1, len(values) + 1)]


def _label(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return np.format_float_positional(value, trim="-").replace("-", "minus").replace(".", "_")
        case list() | tuple():
            return "_".join(map(_label, value))
        case str() if Path(value).is_absolute():
            value = Path(value).stem
    return "-".join(re.findall(r"[a-z0-9_]+", str(value).lower()))
