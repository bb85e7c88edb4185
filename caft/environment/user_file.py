"""Calling the functions in a user's Python file, so that whatever goes wrong names the file and its line.

The functions share caft's main thread, where they may set alarms, run event loops and catch every exception.
An alarm that is still set when a function returns is cancelled. `async` functions share one event loop, which runs only
during a call. Ctrl-C and SIGTERM stop the run whatever a function catches, once any call into C code has returned.
"""

import asyncio
import inspect
import math
import reprlib
import signal
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from caft.environment.importing import FolderImporter, digests_of, trust
from caft.errors import CaftError, RunError

GRACE_SECONDS = 1.0
"""Code that is stopped has this long to clean up."""
REPEAT_SECONDS = 0.05
_LOOP_LOCK = threading.RLock()


class UserFile:
    """A file's functions are called from one thread at a time, so they need not be thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
        self._signals = Signals()
        self.importer = FolderImporter(path)
        trust(digests_of(self.importer))
        with self.running():
            self.module = self.importer.load()

    def has(self, function: str) -> bool:
        return callable(getattr(self.module, function, None))

    def require(self, function: str, parameters: str) -> None:
        if not self.has(function):
            raise self.fault(f"must define a function {function}({parameters})")

    def require_keywords(self, function: str, keywords: list[str]) -> None:
        """Refuse a function that cannot be called with just these."""
        try:
            inspect.signature(getattr(self.module, function)).bind(**dict.fromkeys(keywords))
        except TypeError as error:
            raise self.fault(f"{function} is called with {', '.join(keywords)}: {error}") from None

    def call(self, function: str, /, *arguments: Any, **keywords: Any) -> Any:
        """Call an optional function. One that the file lacks gives None."""
        return self.run(getattr(self.module, function), *arguments, **keywords) if self.has(function) else None

    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Call any of the user's code, such as a method, and await it if it is async."""
        with self.running():
            result = function(*arguments, **keywords)
            return run_together([result])[0] if inspect.isawaitable(result) else result

    def list_from(self, function: str, /, *arguments: Any) -> list[Any]:
        return self.lists_from({function: {}}, *arguments)[function]

    def lists_from(self, keywords: Mapping[str, Mapping[str, Any]], /, *arguments: Any) -> dict[str, list[Any]]:
        """Call each function with its keywords. The async ones run together, after the others."""
        with self.running():
            results = {name: getattr(self.module, name)(*arguments, **own) for name, own in keywords.items()}
            waiting = {name: result for name, result in results.items() if inspect.isawaitable(result)}
            results.update(zip(waiting, run_together(list(waiting.values())), strict=True))
            return {name: self._as_list(name, result) for name, result in results.items()}

    def _as_list(self, function: str, result: Any) -> list[Any]:
        if hasattr(result, "tolist"):  # These are numpy's and torch's arrays.
            result = result.tolist()
        if not isinstance(result, list | tuple | Iterator):
            raise self.fault(f"{function} must return a list, not {reprlib.repr(result)}")
        return list(result)

    def checked_scores(self, function: str, scores: list[Any], answers: int, *, optional: bool = False) -> list[Any]:
        """Require one finite number for each of so many answers. If a score is `optional`, None and NaN give None."""
        if len(scores) != answers:
            raise self.fault(f"{function} returned {len(scores)} numbers for {answers} answers")
        checked: list[float | None] = []
        for score in scores:
            is_number = hasattr(score, "__float__")
            if is_number and math.isfinite(score):
                checked.append(float(score))
            elif optional and (score is None or (is_number and math.isnan(score))):
                checked.append(None)
            else:
                wanted = "a finite number or None" if optional else "a finite number"
                raise self.fault(f"{function} must return {wanted} for each answer, not {reprlib.repr(score)}")
        return checked

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the user's code within this."""
        try:
            with self.lock, outside_running_loop(), self._signals.guarding():
                yield
        except (CaftError, RunError):
            raise
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            raise CaftError(self._describe(error)) from error

    def fault(self, message: str) -> CaftError:
        return CaftError(f"{self.path}: {message}")

    def _describe(self, error: BaseException) -> str:
        """Name the file's line that `error` passed through last, and the module beside it where it began, if any."""
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
        file, modules = str(self.importer.file), self.importer.modules
        lines = [line for name, line in places if name == file and line]
        place = f"{self.path}, line {lines[-1]}" if lines else self.path
        message = f"{place}: {type(error).__name__}: {getattr(error, 'msg', error)}".removesuffix(": ")
        in_modules = [f"{name}, line {line}" for name, line in places if name in modules]
        return f"{message} (in {in_modules[-1]})" if in_modules else message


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
            pause = REPEAT_SECONDS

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
