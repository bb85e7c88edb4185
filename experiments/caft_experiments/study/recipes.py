"""The three ways in which a study comes by a direction. Each recipe's `name` is that of its file in directions/."""

from collections.abc import Iterable
from dataclasses import dataclass

from caft_probes.settings import FitSettings, Method


@dataclass(frozen=True)
class Fitted:
    """It is fitted on the source."""

    name: str
    method: Method
    settings: FitSettings


@dataclass(frozen=True)
class Given:
    """It is read from the file that an arm names, and a copy is kept."""

    name: str
    arm: str
    file: str


@dataclass(frozen=True)
class Control:
    """It is drawn at random for one seed, and matched to `target` on the source's answers."""

    name: str
    target: Fitted | Given
    seed: int
    settings: FitSettings


Recipe = Fitted | Given | Control


def with_targets(recipes: Iterable[Recipe | None]) -> list[Recipe]:
    """Each recipe once, and each control after the direction that it is matched to."""
    ordered: list[Recipe] = []
    for recipe in recipes:
        if isinstance(recipe, Control):
            ordered.append(recipe.target)
        if recipe:
            ordered.append(recipe)
    return list(dict.fromkeys(ordered))
