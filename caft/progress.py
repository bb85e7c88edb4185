"""The progress display of the command line, of a study, and of a long call in a terminal or a notebook."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import rich.progress
from rich.console import Console
from rich.file_proxy import FileProxy

from caft.text import printable

Progress = Callable[[str, int, int], None]
"""A callback that is told what is being done, and how many of how many parts are finished."""

_in_long_call = ContextVar("in_long_call", default=False)
_STEPS_BEFORE_A_FORECAST = 4


class Display:
    """A line for each thing that is finished, and under them a bar if someone watches. With no console it is silent."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TimeElapsedColumn(),
            rich.progress.TextColumn("{task.fields[left]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),  # What is printed into a file or a pipe must still arrive there.
        )
        self._row = self._bar.add_task("loading", total=None, left="")
        self._redraw: Callable[[], object] = lambda: None
        self._steps_left = 0
        self._step_times: list[float] = []

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Draw the bar until the block ends, unless another is being drawn."""
        with self._drawing():
            outside = _in_long_call.set(True)
            try:
                yield
            finally:
                _in_long_call.reset(outside)

    def doing(self, what: str, done: int = 0, total: int = 1) -> None:
        """The present activity is `what`, of which `done` out of `total` parts are finished."""
        self._bar.update(self._row, description=printable(f"{what} {done}/{total}" if total > 1 else what))
        if self._steps_left:  # The bar stays with the steps, which take most of the time.
            done, total = len(self._step_times), len(self._step_times) + self._steps_left
        self._fill(done, total - done)

    def say(self, text: str) -> None:
        """Print a line that stays. A log has no bar, so there the line also gives the time left."""
        if (left := self._time_left()) and not self._console.is_terminal:
            text += f"  ({left})"
        self._console.print(printable(text), markup=False, highlight=False, emoji=False, soft_wrap=True)

    def expect(self, steps: int) -> None:
        """This many training steps lie ahead. The time left goes by their pace."""
        self._steps_left, self._step_times = steps, []

    def stepped(self) -> None:
        """One training step is finished. It counts only if it was expected."""
        if self._steps_left:
            self._steps_left -= 1
            self._step_times.append(time.monotonic())
            self._fill(len(self._step_times), self._steps_left)

    def _time_left(self) -> str:
        """The clock starts as the first step ends, since that step pays for loading."""
        times = self._step_times
        if not self._steps_left or len(times) < _STEPS_BEFORE_A_FORECAST:
            return ""
        seconds = self._steps_left * (times[-1] - times[0]) / (len(times) - 1)
        return f"about {seconds / 60:.0f} min left" if seconds >= 60 else "under a minute left"

    def _fill(self, done: int, left: int) -> None:
        # The bar is never quite full, because rich would then stop its clock, and another activity may follow.
        share = min(done / max(1, done + left), 0.999)
        self._bar.update(self._row, completed=share, total=1, left=self._time_left())
        self._redraw()

    def _drawing(self) -> AbstractContextManager[object]:
        console = self._console
        # While any live display of rich's is on, such as a user's own, it stands in for the standard streams.
        if console.quiet or in_long_call() or isinstance(sys.stderr, FileProxy):
            return nullcontext()
        if console.is_jupyter:
            return self._in_notebook()
        return self._bar if console.is_interactive and console.file.isatty() else nullcontext()

    @contextmanager
    def _in_notebook(self) -> Iterator[None]:
        """rich's live display would need ipywidgets here, so one output of the cell is redrawn at each report."""
        from IPython.display import display

        output = display(self._bar.make_tasks_table(self._bar.tasks), display_id=True)
        self._redraw = lambda: output.update(self._bar.make_tasks_table(self._bar.tasks))
        try:
            yield
        finally:
            self._redraw = lambda: None
            output.update({"text/plain": ""}, raw=True)


@contextmanager
def showing(progress: Progress | None = None) -> Iterator[Progress]:
    """Yield what a long call reports to: the caller's own `progress`, or else a bar that is gone afterwards.

    with showing(progress) as report:
        report("training", step, steps)
    """
    display = Display(Console(stderr=True) if progress is None else None)
    with display.shown():
        yield display.doing if progress is None else progress


def in_long_call() -> bool:
    """Whether a display is shown, so that a library's own bars would be in the way."""
    return _in_long_call.get()
