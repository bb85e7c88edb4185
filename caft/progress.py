"""Showing how a long call is getting on, in a terminal or a notebook. Anywhere else, nothing is written."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar

import rich.progress
from rich.console import Console
from rich.file_proxy import FileProxy

Progress = Callable[[str, int, int], None]
"""It is told what is being done, and how many of how many parts are finished."""

_in_long_call = ContextVar("in_long_call", default=False)


@contextmanager
def showing(progress: Progress | None = None) -> Iterator[Progress]:
    """Yield what a long call reports to: the caller's own `progress`, or else a bar that is gone afterwards.

    with showing(progress) as report:
        report("training", step, steps)
    """
    with nullcontext(progress) if progress is not None else _own_display() as report:
        outside = _in_long_call.set(True)
        try:
            yield report
        finally:
            _in_long_call.reset(outside)


def in_long_call() -> bool:
    """Whether this code runs within `showing`, where a library's own bars would be in the way."""
    return _in_long_call.get()


def _own_display() -> AbstractContextManager[Progress]:
    # While any live display of rich's is on, such as the command line's, it stands in for the standard streams.
    is_taken = in_long_call() or isinstance(sys.stderr, FileProxy)
    console = Console(stderr=True)
    if not is_taken and console.is_jupyter:
        return _in_notebook(console)
    if not is_taken and console.is_interactive and sys.stderr.isatty():
        return _in_terminal(console)
    return nullcontext(lambda what, done, total: None)


class _Bar(rich.progress.Progress):
    """One row, which says what is being done."""

    def __init__(self, console: Console) -> None:
        super().__init__(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(),
            rich.progress.TextColumn("{task.fields[parts]}"),
            rich.progress.TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=2,
            redirect_stdout=sys.stdout.isatty(),  # What is printed into a file or a pipe must still arrive there.
        )
        self._row = self.add_task("loading", total=None, parts="")

    def report(self, what: str, done: int, total: int) -> None:
        # The bar is never quite full, because rich would then stop its clock, and another activity may follow.
        share = min(done / total, 0.999) if total else 0
        self.update(self._row, description=what, completed=share, total=1, parts=f"{done}/{total}" if total > 1 else "")


@contextmanager
def _in_terminal(console: Console) -> Iterator[Progress]:
    with _Bar(console) as bar:
        yield bar.report


@contextmanager
def _in_notebook(console: Console) -> Iterator[Progress]:
    """rich's live display would need ipywidgets here, so one output of the cell is redrawn at each report."""
    from IPython.display import display

    bar = _Bar(console)
    output = display(bar.make_tasks_table(bar.tasks), display_id=True)

    def report(what: str, done: int, total: int) -> None:
        bar.report(what, done, total)
        output.update(bar.make_tasks_table(bar.tasks))

    try:
        yield report
    finally:
        output.update({"text/plain": ""}, raw=True)
