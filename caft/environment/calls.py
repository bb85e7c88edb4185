"""Running the calls that episodes make of their tools, each within a time limit, and wording what they give.

The limit interrupts a call into C code only once that returns.
"""

import asyncio
import inspect
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from types import coroutine
from typing import Any

from caft.environment.user_file import REPEAT_SECONDS, run_together
from caft.errors import CaftError, RunError


class _OutOfTime(BaseException):
    """A tool's `except Exception` does not catch this."""


_FAILURES = (Exception, SystemExit, asyncio.CancelledError, _OutOfTime)


def run_calls(calls: Sequence[Callable[[], Any]], seconds: float) -> list[str | None]:
    """Give the text of each call's result or exception, or None if it took too long. Async calls run together."""
    results = [_started(call, seconds) for call in calls]
    waiting = {index: result for index, result in enumerate(results) if inspect.isawaitable(result)}
    clock = _Clock(seconds)
    finished = run_together([clock.within_limit(index, result) for index, result in waiting.items()])
    texts = dict(zip(waiting, finished, strict=True))
    return [texts.get(index, result) for index, result in enumerate(results)]


def _started(call: Callable[[], Any], seconds: float) -> Any:
    try:
        with _time_limit(seconds):
            result = call()
            return result if inspect.isawaitable(result) else str(result)
    except _FAILURES as error:
        return _text_of_failure(error)


def _text_of_failure(error: BaseException) -> str | None:
    """A tool's exception is worded as TRL words it. caft's own, as from a sandbox that is broken, ends the run."""
    if isinstance(error, CaftError | RunError):
        raise error
    try:
        return None if isinstance(error, _OutOfTime) else str({"error": str(error)})
    except ValueError:  # Python refuses to write an integer of over 4,300 digits.
        return str({"error": type(error).__name__})


class _Clock:
    """Times async calls that share one loop. A call is not charged for the time in which another held that loop."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._began = seconds, time.monotonic()
        self._held: dict[int, float] = {}
        """How long each call has held the loop."""

    async def within_limit(self, call: int, result: Awaitable[Any]) -> str | None:
        async def text() -> str | None:
            try:
                return str(await self._step_by_step(call, result))
            except _FAILURES as error:
                return _text_of_failure(error)

        task = asyncio.ensure_future(text())
        try:
            while not task.done() and (left := self._left(call)) > 0:
                await asyncio.wait([task], timeout=left)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            await asyncio.sleep(0)  # The tool's own `finally` gets its turn.

    def _left(self, call: int) -> float:
        held_by_others = sum(self._held.values()) - self._held.get(call, 0.0)
        return self._seconds - (time.monotonic() - self._began - held_by_others)

    @coroutine
    def _step_by_step(self, call: int, result: Awaitable[Any]) -> Generator[Any, Any, Any]:
        """Await `result`, with an alarm on each stretch between its own awaits, since no loop can interrupt those."""
        steps = result.__await__()
        thrown: BaseException | None = None
        while True:
            left, began = max(self._left(call), REPEAT_SECONDS), time.monotonic()
            try:
                with _time_limit(left):
                    try:
                        awaited = steps.throw(thrown) if thrown else next(steps)
                    except StopIteration as end:
                        return end.value
            finally:
                self._held[call] = self._held.get(call, 0.0) + time.monotonic() - began
            try:
                thrown = yield awaited
            except (Exception, asyncio.CancelledError) as error:  # The loop throws in what a future has raised.
                thrown = error


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Only the main thread can be interrupted. In another, a call that took too long is found out as it ends."""
    began = time.monotonic()

    def interrupt(_number: int, _frame: object) -> None:
        raise _OutOfTime

    if threading.current_thread() is not threading.main_thread():
        yield
    else:
        handler = signal.signal(signal.SIGALRM, interrupt)
        try:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds, REPEAT_SECONDS)  # It rings again if it is caught.
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, handler)
    if time.monotonic() - began > seconds:
        raise _OutOfTime
