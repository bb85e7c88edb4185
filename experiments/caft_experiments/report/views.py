"""A view of the answer browser: which answers it shows, and the link that opens it."""

from typing import NamedTuple
from urllib.parse import urlencode

from caft.runs.diagnostics import Stage

START_ARM = "(start)"
"""What was sampled from the start for the diagnostics stands under this name, which no arm can have."""


class View(NamedTuple):
    """A filter that is None lets everything through, and one that is a tuple lets through each of its values."""

    arm: str | tuple[str, ...] | None = None
    seed: int | tuple[int, ...] | None = None
    step: int | None = None
    set: str | None = None
    removal: str | None = None
    label: str | None = None

    @property
    def link(self) -> str:
        filters = {name: value for name, value in self._asdict().items() if value is not None}
        return f"#answers?{urlencode(filters, doseq=True)}"


def set_at(problem_set: str, stage: Stage) -> str:
    """A distilled model shares its step with its teacher, so the name of the set tells their diagnostics apart."""
    return f"{problem_set}-distilled" if stage.distilled else problem_set


def screen_arm(row: int) -> str:
    return f"(screen, row {row + 1})"
