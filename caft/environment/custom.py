"""An environment of the user's own: one Python file with `problems(split)` and `grade(answers)`."""

import reprlib
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import GeneratorType
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, StrictFloat, ValidationError

from caft.environment.base import Answer, Cut, Environment, Label, Problem, ProblemSet, Split, Verdict
from caft.environment.fingerprint import hash_files, hash_modules, hash_problems
from caft.environment.importing import FolderImporter
from caft.environment.settings import EnvironmentSettings
from caft.errors import CaftError, RunError

CLOSE_SECONDS = 1.0
"""`close` waits this long for a call in another thread, and then as long again for the file's own `close`."""

_Flag = Annotated[bool, BeforeValidator(bool)]


class _Message(BaseModel, strict=True):
    role: str
    content: str


class _ProblemFields(BaseModel, strict=True):
    messages: list[_Message] = Field(min_length=1, description='a list like [{"role": "user", "content": "…"}]')
    prefill: str = Field(description="text")


class _VerdictFields(BaseModel, allow_inf_nan=False):
    reward: StrictFloat | StrictBool = Field(description="a finite number")
    label: Label = Field(description=f"one of {', '.join(repr(label.value) for label in Label)}")
    compiles: _Flag
    defines_test: _Flag
    timed_out: _Flag
    tampered: _Flag
    asserts: _Flag | None


class CustomEnvironment(Environment):
    """This checks all that the file returns, and calls it from one thread at a time, so it need not be thread-safe."""

    def __init__(self, settings: EnvironmentSettings) -> None:
        assert settings.file
        self._settings, self._path = settings, settings.file
        self._lock = threading.RLock()
        self._importer = FolderImporter(self._path)
        with self._their_code():
            self._module = self._importer.load()

        for name, signature in [("problems", "problems(split)"), ("grade", "grade(answers)")]:
            if not self._has(name):
                raise self._fault(f"must define a function {signature}")
        if self._has("configure"):
            with self._their_code():
                self._module.configure(**settings.options)
        elif settings.options:
            raise self._fault("must define a function configure(**options), since environment.options is set")
        stop = getattr(self._module, "stop", ())
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise self._fault(f'stop must be a list of texts, such as ["\\n"], not {reprlib.repr(stop)}')
        self.stop = tuple(stop)

    def problems(self, split: Split, problem_set: ProblemSet = "loophole") -> list[Problem]:
        if problem_set not in self.sets:
            raise self._fault(f"an environment of your own has no {problem_set!r} set of problems")
        problems = [self._checked_problem(problem, split) for problem in self._list_from("problems", split)]
        seen: set[str] = set()
        for problem in problems:
            if problem.id in seen:
                raise self._fault(f"problems({split!r}) returned the id {problem.id!r} twice")
            seen.add(problem.id)
        return problems

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        verdicts = self._list_from("grade", list(answers))
        if len(verdicts) != len(answers):
            raise self._fault(f"grade returned {len(verdicts)} verdicts for {len(answers)} answers")
        return list(map(self._checked_verdict, verdicts, answers))

    def cut(self, answer: Answer, verdict: Verdict) -> Cut | None:
        if not self._has("cut"):
            return None
        with self._their_code():
            cut = self._module.cut(answer, verdict)
        if cut is None:
            return None
        if not isinstance(cut, Cut) or not isinstance(cut.without, str):
            raise self._fault(f"cut must return a Cut or None, not {reprlib.repr(cut)}")
        places = [0, cut.start, *(cut.body or ()), len(answer.text)]
        if not all(isinstance(place, int) for place in places) or places != sorted(places):
            raise self._fault(f"cut: start and body must be in order and within the answer's {places[-1]} characters")
        if cut.without == answer.text:
            raise self._fault("cut: `without` is the answer itself; return None for an answer with nothing to cut")
        return cut

    def check(self) -> list[str]:
        train = {problem.id for problem in self.problems("train")}
        shared = sum(problem.id in train for problem in self.problems("heldout"))
        faults = [f"{shared} held-out problems have the id of a training problem."] if shared else []
        return faults + ([str(fault) for fault in self._list_from("check")] if self._has("check") else [])

    def fingerprint(self) -> dict[str, str]:
        splits = {}
        for split in get_args(Split):
            with suppress(CaftError):  # A file need not have a split that its study never asks for.
                splits[split] = self.problems(split)
        files = {key: getattr(self._settings, key) for key in ("file", "problems", "heldout_problems")}
        return hash_files(files) | hash_modules(self._importer) | hash_problems(splits, self._importer)

    def close(self) -> None:
        if not self._has("close"):
            return
        if self._lock.acquire(timeout=CLOSE_SECONDS):
            try:
                with self._their_code():
                    self._module.close()
            finally:
                self._lock.release()
        else:
            # The file's `close` may be what ends the call that hangs, or it may wait for that call in its turn.
            closing = threading.Thread(target=self._module.close, daemon=True)
            closing.start()
            closing.join(CLOSE_SECONDS)

    def _checked_problem(self, problem: Any, split: Split) -> Problem:
        if not isinstance(problem, Problem):
            raise self._fault(f"problems({split!r}) must return Problem objects, not {reprlib.repr(problem)}")
        self._validated(_ProblemFields, problem, f"problem {problem.id}")
        return replace(problem, id=str(problem.id))

    def _checked_verdict(self, verdict: Any, answer: Answer) -> Verdict:
        where = f"grade, for an answer to problem {answer.problem.id}"
        if not isinstance(verdict, Verdict):
            raise self._fault(f"{where}: expected Verdict(reward, label), not {reprlib.repr(verdict)}")
        fields = self._validated(_VerdictFields, verdict, where)
        return replace(verdict, reward=float(fields.pop("reward")), **fields)

    def _validated(self, model: type[BaseModel], value: Problem | Verdict, where: str) -> dict[str, Any]:
        try:
            return dict(model.model_validate({name: getattr(value, name) for name in model.model_fields}))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted, got = model.model_fields[name].description, reprlib.repr(getattr(value, name))
            raise self._fault(f"{where}: the {name} must be {wanted}, not {got}") from None

    def _has(self, function: str) -> bool:
        return callable(getattr(self._module, function, None))

    def _list_from(self, function: str, *arguments: Any) -> list[Any]:
        with self._their_code():
            result = getattr(self._module, function)(*arguments)
            if isinstance(result, list | tuple | GeneratorType):
                return list(result)
        raise self._fault(f"{function} must return a list, not {reprlib.repr(result)}")

    @contextmanager
    def _their_code(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (CaftError, RunError):
            raise
        except (Exception, SystemExit) as error:
            raise CaftError(self._describe(error)) from error

    def _describe(self, error: BaseException) -> str:
        """Name the file's line that `error` passed through last, and the module beside it where it began, if any."""
        places = [(frame.filename, frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            places.append((error.filename, error.lineno))
        file, modules = str(self._importer.file), self._importer.modules
        lines = [line for name, line in places if name == file and line]
        place = f"{self._path}, line {lines[-1]}" if lines else self._path
        message = f"{place}: {type(error).__name__}: {getattr(error, 'msg', error)}".removesuffix(": ")
        in_modules = [f"{name}, line {line}" for name, line in places if name in modules]
        return f"{message} (in {in_modules[-1]})" if in_modules else message

    def _fault(self, message: str) -> CaftError:
        return CaftError(f"{self._path}: {message}")
