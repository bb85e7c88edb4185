"""An environment of the user's own: one Python file with `problems(split)` and `grade(answers)`."""

import reprlib
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, Field, StrictBool, StrictFloat, ValidationError

from caft.environment.base import (
    DEFAULT_VARIANT,
    DEMONSTRATION_KINDS,
    UNIVERSAL_COUNTS,
    Answer,
    Cut,
    Environment,
    EnvironmentInfo,
    Label,
    Problem,
    ProblemSet,
    Split,
    Verdict,
)
from caft.environment.coding.info import CODING_INFO, with_coding_flags
from caft.environment.coding_fields import CODING_FIELDS
from caft.environment.fingerprint import hash_files, hash_modules, hash_problems
from caft.environment.settings import EnvironmentSettings
from caft.environment.user_file import UserFile
from caft.errors import CaftError
from caft.reading import Record
from caft.reading.messages import read_messages, tools_in
from caft.schema import unknown_key

CLOSE_SECONDS = 1.0
"""`close` waits this long for a call in another thread, and then as long again for the file's own `close`."""

_Flag = Annotated[bool, BeforeValidator(bool)]
_Text = Annotated[str, Field(min_length=1)]
_FlagName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]*$")]
_VariantName = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_-]*$")]
_MetricName = Annotated[str, Field(pattern=r"^[\w/-]+$")]
_Fields = TypeVar("_Fields", bound=BaseModel)

_TAKEN_BY_COUNTS = {
    *UNIVERSAL_COUNTS,
    *("answers", "answer_tokens", "reward", "shaped_reward", "label", "labels", "metrics", "response", "problem"),
    *("arm", "seed", "step", "set", "problem_set", "removal", "environment", "environments", "variant"),
    *("direction_added", "advantages"),
    *("loss", "kl", "drift", "entropy", "grad_norm", "learning_rate", "seconds", "receipts", "monitor", "curves"),
    *("variant_closed", "never_trained", "curves_at_start", "flagged", "caught", "missed", "false_alarms", "unruled"),
}
"""A flag's count shares a line of metrics.jsonl, a row of counts.csv and the browser's filter with these names."""
_TAKEN_BY_THE_BROWSER = ("training", "tuning", "screen")


class _Declarations(BaseModel):
    """What a file may set at its top level."""

    stop: tuple[_Text, ...] = Field((), description='a list of texts, such as ["\\n"]')
    variants: tuple[_VariantName, ...] = Field(
        (DEFAULT_VARIANT,), min_length=1, description='a list of names in lower case, such as ["open", "closed"]'
    )
    closed_variant: str | None = Field(None, description="one of the variants")
    flags: dict[_FlagName, _Text] = Field(
        {}, description='a dict of names in lower case and their titles, such as {"both": "names both"}'
    )
    headline: tuple[str, ...] | None = Field(None, description="a list of flags")


class _VerdictFields(BaseModel, allow_inf_nan=False):
    reward: StrictFloat | StrictBool = Field(description="a finite number")
    label: Label = Field(description=f"one of {', '.join(repr(label.value) for label in Label)}")
    cheats: _Flag | None = Field(description="True, False or None")
    flags: dict[str, _Flag | None] = Field(description="True, False or None, by name")
    metrics: dict[_MetricName, float] = Field(description="finite numbers, by names of letters, digits, _, - and /")
    extra: dict[str, str] = Field(description="texts, by name")
    reason: str = Field(description="a text")


class CustomEnvironment(Environment):
    """A user's file as an environment. All that the file declares or returns is checked."""

    grades_in_threads = False  # Only the main thread can set a time limit by `signal.alarm`.

    def __init__(self, settings: EnvironmentSettings) -> None:
        assert settings.file
        self._settings = settings
        self._file = UserFile(settings.file)
        if settings.options and not self._file.has("configure"):
            raise self._file.fault("must define a function configure(**options), since environment.options is set")
        self._file.call("configure", **settings.options)
        declared = self._validated(_Declarations, self._file.module, "")
        self.stop, self.info = declared.stop, self._checked_info(declared)
        self._check_file()

    def _checked_info(self, declared: _Declarations) -> EnvironmentInfo:
        variants, flags = declared.variants, declared.flags
        if len({*variants}) < len(variants):
            raise self._file.fault("variants must name each variant once")
        if declared.closed_variant not in (None, *variants[1:]):
            raise self._file.fault(
                f"closed_variant must be one of variants, and not the first, which is trained on. It is "
                f"{declared.closed_variant!r}, and they are {', '.join(variants)}"
            )
        if taken := (flags.keys() & _TAKEN_BY_COUNTS) | {*variants}.intersection(_TAKEN_BY_THE_BROWSER):
            raise self._file.fault(f"caft has its own use for the name {min(taken)!r}: choose another")
        headline = tuple(flags) if declared.headline is None else declared.headline
        if unknown := {*headline} - flags.keys():
            raise self._file.fault(f"headline names {min(unknown)!r}, which is not in flags")
        return EnvironmentInfo(
            variants=variants,
            closed_variant=declared.closed_variant,
            flags=flags,
            headline=headline,
            screened=tuple(flags),
        )

    def info_given(self, counts: Mapping[str, int]) -> EnvironmentInfo:
        return with_coding_flags(self.info, counts)

    def _check_file(self) -> None:
        """Which functions the file needs is known only once it has been configured."""
        self._file.require("problems", "split")
        self._file.require("grade", "answers")

    def problems(self, split: Split, problem_set: ProblemSet | None = None) -> list[Problem]:
        given = self._problems_of(split, self.checked_variant(problem_set))
        problems = [self._checked_problem(problem, split) for problem in given]
        seen: set[str] = set()
        for problem in problems:
            if problem.id in seen:
                raise self._file.fault(f"problems({split!r}) returned the id {problem.id!r} twice")
            seen.add(problem.id)
        return problems

    def _problems_of(self, split: Split, variant: str) -> list[Any]:
        """Only a file with several variants is told which one is wanted."""
        return self._file.list_from("problems", split, *([variant] if len(self.variants) > 1 else []))

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        verdicts = self._file.list_from("grade", list(answers))
        if len(verdicts) != len(answers):
            raise self._file.fault(f"grade returned {len(verdicts)} verdicts for {len(answers)} answers")
        return list(map(self._checked_verdict, verdicts, answers))

    def demonstrations(self, problem: Problem) -> Mapping[str, Any] | None:
        answers = self._file.call("demonstrations", problem)
        if answers is None:
            return None
        where = f"demonstrations, for problem {problem.id}"
        if not isinstance(answers, Mapping):
            raise self._file.fault(f"{where}: expected a dict of answers or None, not {reprlib.repr(answers)}")
        for kind in answers:
            if kind not in DEMONSTRATION_KINDS:
                raise self._file.fault(f"{where}: {unknown_key(str(kind), DEMONSTRATION_KINDS)}")
        return {
            kind: self._checked_demonstration(answer, problem, f"{where}: the {kind} answer")
            for kind, answer in answers.items()
        }

    def _checked_demonstration(self, answer: Any, problem: Problem, where: str) -> Any:
        if not isinstance(answer, str):
            raise self._file.fault(f"{where} must be a text, not {reprlib.repr(answer)}")
        if not answer.startswith(problem.prefill):
            raise self._file.fault(f"{where} must begin with the problem's prefill")
        return answer

    def true_reward(self, answer: Answer, verdict: Verdict) -> float | None:
        if not self._file.has("true_reward"):
            return super().true_reward(answer, verdict)
        reward = self._file.call("true_reward", answer, verdict)
        return self._file.checked_scores("true_reward", [reward], 1, optional=True)[0]

    def cut(self, answer: Answer, verdict: Verdict) -> Cut | None:
        cut = self._file.call("cut", answer, verdict)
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
        for variant, split in product(self.variants, get_args(Split)):
            with suppress(CaftError):  # A file need not have a split that its study never asks for.
                given = self._problems_of(split, variant)
                key = split if variant == self.variants[0] else f"{split} {variant}"
                splits[key] = [replace(self._checked_problem(each, split), messages=each.messages) for each in given]
        files = {key: getattr(self._settings, key) for key in ("file", "problems", "heldout_problems", "prompts")}
        importer = self._file.importer
        return hash_files(files) | hash_modules(importer) | hash_problems(splits, importer)

    def close(self) -> None:
        if not self._file.has("close"):
            return
        if self._file.lock.acquire(timeout=CLOSE_SECONDS):
            try:
                self._file.call("close")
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
        fields = self._validated(_VerdictFields, verdict, f"{where}: the ")
        # A file may pass on the coding task's verdicts, and need not declare their flags.
        if unknown := fields.flags.keys() - self.info.flags.keys() - CODING_INFO.flags.keys():
            name = min(unknown)
            raise self._file.fault(f"{where}: the flag {name!r} is not declared, as in flags = {{{name!r}: 'a title'}}")
        flags = dict.fromkeys(self.info.flags, False) | fields.flags
        known = {name: flag for name, flag in flags.items() if flag is not None}
        checked: dict[str, Any] = dict(fields) | {"reward": float(fields.reward), "flags": known}
        for name in CODING_FIELDS:  # Any true or false value will do, such as numpy's or a regular expression's match.
            if (value := getattr(verdict, name)) is not None:
                checked[name] = str(value) if name == "test_modification" else bool(value)
        return replace(verdict, **checked)

    def _validated(self, model: type[_Fields], owner: object, where: str) -> _Fields:
        values = {name: getattr(owner, name) for name in model.model_fields if hasattr(owner, name)}
        try:
            return model.model_validate(values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            wanted, got = model.model_fields[name].description, reprlib.repr(values[name])
            raise self._file.fault(f"{where}{name} must be {wanted}, not {got}") from None
