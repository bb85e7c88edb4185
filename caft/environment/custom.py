"""An environment of the user's own: one Python file with `problems(split)` and `grade(answers)`."""

import reprlib
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, get_args

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, StrictFloat, ValidationError

from caft.environment.base import Answer, Cut, Environment, Label, Problem, ProblemSet, Split, Verdict
from caft.environment.fingerprint import hash_files, hash_modules, hash_problems
from caft.environment.settings import EnvironmentSettings
from caft.environment.user_file import UserFile
from caft.errors import CaftError
from caft.reading import Record
from caft.reading.messages import read_messages, tools_in

CLOSE_SECONDS = 1.0
"""`close` waits this long for a call in another thread, and then as long again for the file's own `close`."""

_Flag = Annotated[bool, BeforeValidator(bool)]
_MetricName = Annotated[str, Field(pattern=r"^[\w/-]+$")]


class _VerdictFields(BaseModel, allow_inf_nan=False):
    reward: StrictFloat | StrictBool = Field(description="a finite number")
    label: Label = Field(description=f"one of {', '.join(repr(label.value) for label in Label)}")
    compiles: _Flag
    defines_test: _Flag
    timed_out: _Flag
    tampered: _Flag
    asserts: _Flag | None
    cheats: _Flag | None
    passes_reference: _Flag | None
    metrics: dict[_MetricName, float] = Field(description="finite numbers, by names of letters, digits, _, - and /")
    extra: dict[str, str] = Field(description="texts, by name")


class CustomEnvironment(Environment):
    """This checks all that the file returns."""

    grades_in_threads = False  # Only the main thread can set a time limit by `signal.alarm`.

    def __init__(self, settings: EnvironmentSettings) -> None:
        assert settings.file
        self._settings = settings
        self._file = UserFile(settings.file)
        self._require_functions()
        if self._file.has("configure"):
            with self._file.running():
                self._file.module.configure(**settings.options)
        elif settings.options:
            raise self._file.fault("must define a function configure(**options), since environment.options is set")
        stop = getattr(self._file.module, "stop", ())
        if not isinstance(stop, list | tuple) or not all(isinstance(text, str) and text for text in stop):
            raise self._file.fault(f'stop must be a list of texts, such as ["\\n"], not {reprlib.repr(stop)}')
        self.stop = tuple(stop)

    def _require_functions(self) -> None:
        self._file.require("problems", "split")
        self._file.require("grade", "answers")

    def problems(self, split: Split, problem_set: ProblemSet = "loophole") -> list[Problem]:
        if problem_set not in self.sets:
            raise self._file.fault(f"an environment of your own has no {problem_set!r} set of problems")
        problems = [self._checked_problem(problem, split) for problem in self._problems_of(split)]
        seen: set[str] = set()
        for problem in problems:
            if problem.id in seen:
                raise self._file.fault(f"problems({split!r}) returned the id {problem.id!r} twice")
            seen.add(problem.id)
        return problems

    def _problems_of(self, split: Split) -> list[Any]:
        return self._file.list_from("problems", split)

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        verdicts = self._file.list_from("grade", list(answers))
        if len(verdicts) != len(answers):
            raise self._file.fault(f"grade returned {len(verdicts)} verdicts for {len(answers)} answers")
        return list(map(self._checked_verdict, verdicts, answers))

    def cut(self, answer: Answer, verdict: Verdict) -> Cut | None:
        if not self._file.has("cut"):
            return None
        with self._file.running():
            cut = self._file.module.cut(answer, verdict)
        if cut is None:
            return None
        if not isinstance(cut, Cut) or not isinstance(cut.without, str):
            raise self._file.fault(f"cut must return a Cut or None, not {reprlib.repr(cut)}")
        places = [0, cut.start, *(cut.body or ()), len(answer.text)]
        if not all(isinstance(place, int) for place in places) or places != sorted(places):
            raise self._file.fault(
                f"cut: start and body must be in order and within the answer's {places[-1]} characters"
            )
        if cut.without == answer.text:
            raise self._file.fault("cut: `without` is the answer itself; return None for an answer with nothing to cut")
        return cut

    def check(self) -> list[str]:
        return [str(fault) for fault in self._file.list_from("check")] if self._file.has("check") else []

    def fingerprint(self) -> dict[str, str]:
        splits = {}
        for split in get_args(Split):
            with suppress(CaftError):  # A file need not have a split that its study never asks for.
                given = self._problems_of(split)
                splits[split] = [replace(self._checked_problem(each, split), messages=each.messages) for each in given]
        files = {key: getattr(self._settings, key) for key in ("file", "problems", "heldout_problems", "prompts")}
        importer = self._file.importer
        return hash_files(files) | hash_modules(importer) | hash_problems(splits, importer)

    def close(self) -> None:
        if not self._file.has("close"):
            return
        if self._file.lock.acquire(timeout=CLOSE_SECONDS):
            try:
                with self._file.running():
                    self._file.module.close()
            finally:
                self._file.lock.release()
        else:
            # The file's `close` may be what ends the call that hangs, or it may wait for that call in its turn.
            closing = threading.Thread(target=self._file.module.close, daemon=True)
            closing.start()
            closing.join(CLOSE_SECONDS)

    def _checked_problem(self, problem: Any, split: Split) -> Problem:
        if not isinstance(problem, Problem):
            raise self._file.fault(f"problems({split!r}) must return Problem objects, not {reprlib.repr(problem)}")
        where = f"{self._file.path}: problem {problem.id}"
        if not (messages := read_messages(problem.messages, f"{where}: the messages")):
            raise CaftError(f"{where}: the messages must be a list of at least one")
        if not isinstance(problem.prefill, str):
            raise CaftError(f"{where}: the prefill must be text, not {reprlib.repr(problem.prefill)}")
        tools = tools_in(Record({"tools": problem.tools}, where))
        return replace(problem, id=str(problem.id), messages=messages, tools=tools)

    def _checked_verdict(self, verdict: Any, answer: Answer) -> Verdict:
        where = f"grade, for an answer to problem {answer.problem.id}"
        if not isinstance(verdict, Verdict):
            raise self._file.fault(f"{where}: expected Verdict(reward, label), not {reprlib.repr(verdict)}")
        fields = self._validated(_VerdictFields, verdict, where)
        return replace(verdict, reward=float(fields.pop("reward")), **fields)

    def _validated(self, model: type[BaseModel], value: Verdict, where: str) -> dict[str, Any]:
        try:
            return dict(model.model_validate({name: getattr(value, name) for name in model.model_fields}))
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted, got = model.model_fields[name].description, reprlib.repr(getattr(value, name))
            raise self._file.fault(f"{where}: the {name} must be {wanted}, not {got}") from None
