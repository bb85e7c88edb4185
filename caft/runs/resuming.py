"""Choosing the checkpoint that a run goes on from."""

from collections.abc import Iterable
from typing import NamedTuple


class CheckpointState(NamedTuple):
    step: int
    usable: bool
    """Its adapter and its removal are whole."""
    resumable: bool
    """So is all that training on from it needs."""
    last: bool
    """Training ended here."""
    awaits_evaluation: bool


def resume_step(states: Iterable[CheckpointState]) -> int:
    """The latest step that training can go on from, or at which it has ended. It is 0 if there is none.

    A damaged checkpoint that is still to be evaluated must be made again, so nothing after it counts.
    """
    step = 0
    for state in sorted(states):
        if state.awaits_evaluation and not state.usable:
            break
        if state.resumable or (state.last and state.usable):
            step = state.step
    return step
