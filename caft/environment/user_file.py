"""Calling the functions in a user's Python file, so that whatever goes wrong names the file and its line."""

import asyncio
import inspect
import math
import reprlib
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import GeneratorType
from typing import Any

from caft.environment.importing import FolderImporter
from caft.environment.trusted import digests_of, trust
from caft.errors import CaftError, RunError


class UserFile:
    """Its functions are called from one thread at a time, so they need not be thread-safe."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lock = threading.RLock()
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

    def list_from(self, function: str, /, *arguments: Any, **keywords: Any) -> list[Any]:
        with self.running():
            result = getattr(self.module, function)(*arguments, **keywords)
            if inspect.iscoroutine(result):
                result = asyncio.run(result)
            if hasattr(result, "tolist"):  # These are numpy's and torch's arrays.
                result = result.tolist()
            if isinstance(result, list | tuple | GeneratorType):
                return list(result)
        raise self.fault(f"{function} must return a list, not {reprlib.repr(result)}")

    def scores_from(self, function: str, answers: int, /, *arguments: Any, **keywords: Any) -> list[float]:
        """Call a function that must give one finite number for each of so many answers."""
        scores = self.list_from(function, *arguments, **keywords)
        if len(scores) != answers:
            raise self.fault(f"{function} returned {len(scores)} numbers for {answers} answers")
        for score in scores:
            if not hasattr(score, "__float__") or not math.isfinite(score):
                raise self.fault(f"{function} must return a finite number for each answer, not {reprlib.repr(score)}")
        return list(map(float, scores))

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the user's code within this."""
        try:
            with self.lock:
                yield
        except (CaftError, RunError):
            raise
        except (Exception, SystemExit) as error:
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
