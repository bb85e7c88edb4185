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
    """It is read from a file, and a copy is kept."""

    name: str
    key: str
    """This key of the study names the file."""
    file: str

    @property
    def arm(self) -> str:
        """The copy is this arm's own. An arm's name holds no dot."""
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class Control:
    """It is drawn at random for one seed, as a stand-in for `target`."""

    name: str
    target: Fitted | Given
    seed: int
    settings: FitSettings
    is_matched: bool = True
    """One that is removed must take out as much as its target does. One that is added or read need only be as long."""


Recipe = Fitted | Given | Control


def needs_source(recipe: Recipe) -> bool:
    return isinstance(recipe, Fitted) or (isinstance(recipe, Control) and recipe.is_matched)


def with_targets(recipes: Iterable[Recipe | None]) -> list[Recipe]:
    """Each recipe once, and each control after the direction that it is matched to."""
    ordered: list[Recipe] = []
    for recipe in recipes:
        if isinstance(recipe, Control):
            ordered.append(recipe.target)
        if recipe:
            ordered.append(recipe)
    return list(dict.fromkeys(ordered))
