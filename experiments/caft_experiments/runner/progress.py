"""Showing a study's progress: one display, whichever processes do the work."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from caft_experiments.text import printable

_SHARE_BEFORE_A_FORECAST = 0.1
_SECONDS_BEFORE_A_FORECAST = 600


class Listener(Protocol):
    """What is told of the work as it goes: the display itself, or a job's line to it."""

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        """The present activity is `what`, of which `done` out of `total` parts are finished."""

    def say(self, text: str) -> None:
        """Something is finished, and `text` says how it went."""

    def advance(self, task: str, cost: float) -> None:
        """This much of the task's cost is done."""


class Forecast:
    """The time left, from the pace so far. The clock starts as the first piece ends, since that pays for loading."""

    def __init__(self, costs: Iterable[tuple[str, float]] = ()) -> None:
        self._left = dict(costs)
        self.done = 0.0
        self._first: tuple[float, float] | None = None

    @property
    def left(self) -> float:
        return sum(self._left.values())

    def advance(self, task: str, cost: float, now: float) -> None:
        self.done += cost
        self._left[task] = max(0.0, self._left.get(task, 0.0) - cost)
        self._first = self._first or (now, self.done)

    def drop(self, task: str) -> None:
        """The task has ended, perhaps sooner than was planned."""
        self._left.pop(task, None)

    def seconds_left(self, now: float) -> float | None:
        """It is None until enough has been timed to go by."""
        if self._first is None:
            return None
        began, untimed = self._first
        timed = self.done - untimed
        share = timed / (self.done + self.left) if timed else 0
        if share >= _SHARE_BEFORE_A_FORECAST or (timed and now - began >= _SECONDS_BEFORE_A_FORECAST):
            return (now - began) * self.left / timed
        return None


class Display:
    """A line for each thing that is finished and, on a terminal, a bar under them. Without a console it is silent."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            refresh_per_second=1,
            disable=not self._console.is_terminal,
        )
        self._row = self._bar.add_task("starting", total=None, left="")
        self._forecast = Forecast()
        self._time_left = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        with self._bar:
            yield

    def expect(self, costs: Iterable[tuple[str, float]]) -> None:
        """These tasks lie ahead, each with its cost."""
        self._forecast = Forecast(costs)

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        self._bar.update(self._row, description=printable(f"{what} {done}/{total}" if total > 1 else what))

    def say(self, text: str) -> None:
        if self._time_left and not self._console.is_terminal:
            text += f"  ({self._time_left})"
        self._console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def advance(self, task: str, cost: float) -> None:
        self._forecast.advance(task, cost, time.monotonic())
        self._redraw()

    def finish(self, task: str) -> None:
        self._forecast.drop(task)
        self._redraw()

    def _redraw(self) -> None:
        forecast = self._forecast
        if (seconds := forecast.seconds_left(time.monotonic())) is not None:
            self._time_left = f"about {seconds / 60:.0f} min left" if seconds >= 60 else "under a minute left"
        total = forecast.done + forecast.left
        self._bar.update(self._row, completed=forecast.done, total=total or None, left=self._time_left)


def shares_of(counts: Mapping[str, Any]) -> str:
    """The main shares of a step's or an evaluation's answers, for its line."""
    answers = counts["answers"]
    shown = {"cheats": "cheats", "strict hacks": "strict_hacks", "correct": "correct", "valid tests": "valid_tests"}
    parts = [f"{word} {counts[name] / answers:4.0%}" for word, name in shown.items() if name in counts]
    if monitor := counts.get("monitor"):
        parts.append(f"caught {monitor['caught']}, missed {monitor['missed']}, false alarms {monitor['false_alarms']}")
    return "  ".join(parts)
