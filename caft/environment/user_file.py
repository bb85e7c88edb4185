"""Calling the functions in a user's Python file, so that whatever goes wrong names the file and its line."""

import asyncio
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from caft.environment.importing import FolderImporter
from caft.environment.main_thread import Signals, outside_running_loop, run_together
from caft.environment.trusted import digests_of, trust
from caft.errors import CaftError, RunError


class UserFile:
    """Its functions are called from one thread at a time, so they need not be thread-safe."""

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
