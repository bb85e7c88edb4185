"""Sharing the main thread with a user's code, which may set alarms, run event loops and catch every exception."""

import asyncio
import signal
import threading
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

GRACE_SECONDS = 1.0
"""Code that is stopped has this long to clean up."""
_REPEAT_SECONDS = 0.05
_LOOP_LOCK = threading.RLock()


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """The process has one loop, since a semaphore or a client in a library outlives each load of a user's file."""
    return asyncio.new_event_loop()


def run_together(awaitables: Sequence[Awaitable[Any]]) -> list[Any]:
    """Give each one's result. The loop runs in this thread, and a failure or a stop cancels whatever is left."""
    if not awaitables:
        return []
    with _LOOP_LOCK:
        loop = _loop()
        tasks = [asyncio.ensure_future(awaitable, loop=loop) for awaitable in awaitables]
        try:
            done, _ = loop.run_until_complete(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))
            return [task.result() for task in tasks if task in done]
        finally:
            for task in tasks:
                task.cancel()
            ending = asyncio.gather(*tasks, return_exceptions=True)
            loop.run_until_complete(asyncio.wait([ending], timeout=GRACE_SECONDS))


@contextmanager
def outside_running_loop() -> Iterator[None]:
    """Set aside a notebook's running loop, which waits for its cell anyway, so that another loop can run here."""
    outer = asyncio._get_running_loop()
    if outer is None:
        yield
        return
    task = asyncio.current_task()
    if task:
        asyncio._leave_task(outer, task)
    asyncio._set_running_loop(None)
    asyncio.set_event_loop(_loop())
    try:
        yield
    finally:
        asyncio.set_event_loop(outer)
        asyncio._set_running_loop(outer)
        if task:
            asyncio._enter_task(outer, task)


class Signals:
    """Keeps one file's alarms from reaching caft, and keeps that file from swallowing Ctrl-C or SIGTERM."""

    def __init__(self) -> None:
        self._alarm_handler: Any = None

    @contextmanager
    def guarding(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "SIGALRM"):
            yield
            return
        with _insisting_on_stops(), self._own_alarms():
            yield

    @contextmanager
    def _own_alarms(self) -> Iterator[None]:
        """A file may set its handler once, as it is loaded, and another file may have replaced that handler since."""
        if self._alarm_handler:
            signal.signal(signal.SIGALRM, self._alarm_handler)
        handler = signal.getsignal(signal.SIGALRM)
        callers_alarm, _ = signal.getitimer(signal.ITIMER_REAL)
        try:
            yield
        finally:
            if not callers_alarm:
                signal.setitimer(signal.ITIMER_REAL, 0)
            if signal.getsignal(signal.SIGALRM) is not handler:
                self._alarm_handler = signal.getsignal(signal.SIGALRM)


@contextmanager
def _insisting_on_stops() -> Iterator[None]:
    """A bare `except:` catches a stop too. So the stop is raised again and again, and once more when the code ends."""
    stops = signal.SIGINT, signal.SIGTERM
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in stops if callable(signal.getsignal(n))}
    stop: BaseException | None = None
    repeater: threading.Thread | None = None
    has_ended = False
    ended = threading.Event()

    def repeat(number: int) -> None:
        pause = GRACE_SECONDS
        while not ended.wait(pause):
            signal.pthread_kill(threading.main_thread().ident or 0, number)
            pause = _REPEAT_SECONDS

    def handle(number: int, frame: object) -> None:
        nonlocal stop, repeater
        if stop is None:
            try:
                handlers[number](number, frame)
            except BaseException as error:
                stop = error
            if signal.getsignal(number) is not handle:  # The handler has named its successor.
                handlers[number] = signal.signal(number, handle)
        if stop is not None and not has_ended:
            if repeater is None:
                repeater = threading.Thread(target=repeat, args=[number], daemon=True)
                repeater.start()
            raise stop

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        has_ended = True
        ended.set()
        if repeater:
            repeater.join()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if stop is not None:
            raise stop
