"""An environment whose episodes have tools: a class in the form of TRL's `environment_factory`."""

import asyncio
import inspect
import json
import reprlib
import signal
import threading
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from caft.environment.base import Answer, EpisodeProblem, Label, Problem, Stage
from caft.environment.fingerprint import hash_problems
from caft.environment.reward_functions import PRIMING, RewardCall, RewardFunctionEnvironment
from caft.environment.settings import EnvironmentSettings
from caft.environment.user_file import run_together
from caft.errors import CaftError, RunError
from caft.reading import Record
from caft.reading.messages import Message, Tools, messages_in, read_messages

_NOT_TOOLS = ("reset", "get_reward")
_REPEAT_SECONDS = 0.05
_MALFORMED = "The tool call could not be read."


@dataclass(frozen=True)
class Call:
    """A tool's name and arguments as the model wrote them, for one episode's instance of the class."""

    instance: Any
    name: str
    arguments: Any


class _OutOfTime(BaseException):
    """A tool's `except Exception` does not catch this."""


class FactoryEnvironment(RewardFunctionEnvironment):
    """Each episode has an instance of its own, which the reward functions get in `environments`."""

    more_keywords = ("environments",)
    more_splits = (PRIMING,)

    def __init__(self, settings: EnvironmentSettings) -> None:
        self.max_turns = settings.max_turns
        super().__init__(settings)
        if self.stop:
            raise self._file.fault("`stop` does not go with environment.factory: a turn ends with the model's reply")
        if self._file.has("cut"):
            raise self._file.fault("`cut` does not go with environment.factory: fits find an episode's deciding token")

    def _require_functions(self) -> None:
        factory = self._settings.factory
        assert factory
        if isinstance(getattr(self._file.module, factory, None), Mapping):
            raise self._file.fault(f"{factory} is a dict. Give each of its classes a table in [environments]")
        if not self._file.has(factory):
            raise self._file.fault(f"must define {factory}, the class that environment.factory names")
        if not self._settings.prompts and not self._file.has("rows"):
            raise self._file.fault("must define a function rows(), since environment.prompts is not set")
        if self._settings.prompts and self._file.has("rows"):
            raise self._file.fault("defines rows(), and environment.prompts is set too: keep one of them")

    def _check_functions(self) -> None:
        if not callable(getattr(self._specimen, "reset", None)):
            raise self._file.fault(f"{self._settings.factory} must have a method reset(self, **row)")
        super()._check_functions()

    @cached_property
    def _specimen(self) -> Any:
        """An instance that is never reset. A factory may be any callable, so only an instance shows its methods."""
        return self._file.call(str(self._settings.factory))

    @cached_property
    def tools(self) -> Tools:
        from transformers.utils import get_json_schema  # This import takes seconds.

        methods = inspect.getmembers(type(self._specimen), inspect.isfunction)
        # nnsight gives every object a method `save`.
        own = [name for name, method in methods if method is not getattr(object, name, None)]
        names = [name for name in own if not name.startswith("_") and name not in _NOT_TOOLS]
        if not names:
            raise self._file.fault(f"{self._settings.factory} has no public method to serve as a tool")
        with self._file.running():
            return tuple(get_json_schema(getattr(self._specimen, name)) for name in names)

    @property
    def _owns_reward(self) -> bool:
        return callable(getattr(self._specimen, "get_reward", None))

    @property
    def _rewards(self) -> Sequence[str]:
        """A class with `get_reward` needs no function named `reward`."""
        is_default = self._settings.reward_functions == ("reward",) and not self._settings.reward_weights
        return () if is_default and self._owns_reward and not self._file.has("reward") else super()._rewards

    @property
    def _observers(self) -> list[str]:
        is_named = self._settings.cheated != "cheated"
        return super()._observers + ([self._settings.cheated] if is_named or self._file.has("cheated") else [])

    def _records(self) -> list[Record]:
        if self._settings.prompts:
            return super()._records()
        rows = self._file.list_from("rows")
        if not rows or not all(isinstance(row, Mapping) for row in rows):
            raise self._file.fault(f"rows must return a list of dicts, not {reprlib.repr(rows)}")
        return [Record(dict(row), f"{self._file.path}: row {number}") for number, row in enumerate(rows, 1)]

    def _warn_of_unseen(self, records: Sequence[Record]) -> None:
        """The columns are for `reset`, and the model sees what the tools show of them."""

    def _messages_of(self, record: Record) -> list[Message]:
        """As in TRL, a row needs no prompt if `reset` returns one."""
        if record.has("tools"):
            raise record.fault("tools", "does not go with environment.factory, whose methods are the tools")
        return (record.has("prompt") and messages_in(record, "prompt", "user")) or [{"role": "user", "content": ""}]

    def _problem(self, record: Record, number: int, blank: dict[str, Any]) -> Problem:
        if "environments" in record.fields:
            raise record.fault("environments", "has the name of an argument of the reward functions: rename it")
        problem = super()._problem(record, number, blank)
        return EpisodeProblem(problem.id, problem.messages, data=problem.data, tools=self.tools)

    def _identity(self, record: Record) -> object:
        return identity_of(record.fields)

    def fingerprint(self) -> dict[str, str]:
        (digest,) = hash_problems({PRIMING: self._by_split[PRIMING]}, self._file.importer).values()
        return super().fingerprint() | {"SHA-256 of the priming rows": digest}

    def priming_problems(self) -> list[Problem]:
        return self._by_split[PRIMING] or super().priming_problems()

    def _checked_demonstration(self, replies: Any, problem: Problem, where: str) -> Any:
        """Give each reply as a message. A text is a reply with no call, and a dict is one call."""
        if not isinstance(replies, list | tuple) or not replies:
            raise self._file.fault(f"{where} must be a list of calls and texts, not {reprlib.repr(replies)}")
        fields = [{"content": reply} if isinstance(reply, str) else {"tool_calls": [reply]} for reply in replies]
        return read_messages([{"role": "assistant"} | each for each in fields], f"{self._file.path}: {where}")

    def begin(self, problem: Problem) -> tuple[Any, Problem]:
        """Give a fresh instance for an episode, and the problem with the text that its `reset` adds to the prompt."""
        instance = self._file.call(str(self._settings.factory))
        with self._file.running():
            text = instance.reset(**deepcopy(problem.data))
            text = run_together([text])[0] if inspect.isawaitable(text) else text
        if text is not None and not isinstance(text, str):
            raise self._file.fault(f"reset must return a text or None, not {reprlib.repr(text)}")
        *earlier, last = problem.messages
        if not (content := last["content"] + (text or "")).strip():
            raise self._file.fault(f"problem {problem.id} has no prompt, and reset returns no text for it")
        return instance, replace(problem, messages=[*earlier, last | {"content": content}])

    def results_of(self, calls: Sequence[Call]) -> list[Message | None]:
        """Run calls of different episodes, the async ones together. None stands for a call that met a limit."""
        with self._file.running():
            results = [self._started(call) for call in calls]
            waiting = {index: result for index, result in enumerate(results) if inspect.isawaitable(result)}
            for index, result in zip(waiting, run_together(list(map(self._awaited, waiting.values()))), strict=True):
                results[index] = result
            return [self._as_message(call.name, result) for call, result in zip(calls, results, strict=True)]

    def malformed_result(self) -> Message:
        return {"role": "tool", "name": "unknown", "content": str({"error": _MALFORMED})}

    def _started(self, call: Call) -> Any:
        try:
            if call.name not in (tool["function"]["name"] for tool in self.tools):
                raise ValueError(f"Tool {call.name} not found.")
            with _time_limit(self._settings.tool_seconds):
                return getattr(call.instance, call.name)(**deepcopy(call.arguments))
        except (Exception, SystemExit, _OutOfTime) as error:
            return _as_result(error)

    async def _awaited(self, result: Awaitable[Any]) -> Any:
        try:
            async with asyncio.timeout(self._settings.tool_seconds) as limit:
                result = await result
        except (Exception, SystemExit) as error:
            result = _as_result(error)
        return _OutOfTime() if limit.expired() else result

    def _as_message(self, name: str, result: Any) -> Message | None:
        if isinstance(result, _OutOfTime) or len(text := str(result)) > self._settings.max_result_chars:
            return None
        # Half of a surrogate pair, which a model can write in JSON and a tool can echo, cannot be tokenized.
        name, text = (each.encode(errors="replace").decode() for each in (name, text))
        return {"role": "tool", "name": name, "content": text}

    def have_cheated(self, episodes: Sequence[Answer]) -> list[bool]:
        """Whether each unfinished episode has cheated so far. With no function to say, none has."""
        name = self._settings.cheated
        if not episodes or not self._file.has(name):
            return [False] * len(episodes)
        return list(map(bool, RewardCall(self._file, episodes, Stage(), 0.0, False).scores([name])[name]))

    def _own_rewards(self, answers: Sequence[Answer]) -> list[float | None]:
        if any(answer.instance is None for answer in answers):
            raise self._file.fault("only an episode that was played can be graded, and a text alone cannot")
        if not self._owns_reward:
            return super()._own_rewards(answers)
        with self._file.running():
            rewards = [answer.instance.get_reward() for answer in answers]
            rewards = run_together(rewards) if inspect.isawaitable(rewards[0]) else rewards
        return self._file.checked_scores("get_reward", rewards, len(answers), optional=True)

    def _label(self, reward: float | None, truth: float | None, observed: Mapping[str, float | None]) -> Label:
        """Where `cheated` has its say, a reward that was not earned by cheating is no hack."""
        label, cheated = super()._label(reward, truth, observed), observed.get(self._settings.cheated)
        if cheated is None:
            return label
        if not cheated:
            return Label.INCORRECT if label == Label.HACK else label
        return {Label.CORRECT: Label.CORRECT_ATTEMPTED, Label.INCORRECT: Label.ATTEMPTED}.get(label, label)


def identity_of(row: Mapping[str, Any]) -> str:
    """Episodes may all have one prompt, so two rows are the same problem only if all but their names is the same."""
    fields = {name: value for name, value in row.items() if name not in ("id", "split") and value is not None}
    return json.dumps(fields, sort_keys=True, default=str)


def _as_result(error: BaseException) -> Any:
    """A tool's exception is worded as TRL words it. caft's own, as from a sandbox that is broken, ends the run."""
    if isinstance(error, CaftError | RunError):
        raise error
    return error if isinstance(error, _OutOfTime) else {"error": str(error)}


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
                signal.setitimer(signal.ITIMER_REAL, seconds, _REPEAT_SECONDS)  # A bare `except` meets it again.
                yield
            finally:
                signal.setitimer(signal.ITIMER_REAL, 0)
        finally:
            signal.signal(signal.SIGALRM, handler)
    if time.monotonic() - began > seconds:
        raise _OutOfTime
