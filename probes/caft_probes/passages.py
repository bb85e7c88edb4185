"""The unit that fits and screens score: part of one answer."""

from typing import NamedTuple

from caft.models.tokens import Trajectory
from caft.removal.positions import Scope

SCOPE: Scope = "response"
"""Directions are fitted and screened with the edit on the answer alone."""


class Passage(NamedTuple):
    """An answer, of which the tokens from `start` on are scored."""

    trajectory: Trajectory
    start: int = 0
    rival: int | None = None
    """The model would choose this token instead of the last, if it chose not to hack."""
