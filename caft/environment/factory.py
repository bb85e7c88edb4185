"""An environment whose episodes have tools: a class in the form of TRL's `environment_factory`."""

import inspect
import json
import reprlib
import warnings
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from caft.environment.base import Answer, EpisodeProblem, Label, Problem, Stage, Verdict
from caft.environment.calls import run_calls
from caft.environment.fingerprint import hash_problems
from caft.environment.reward_functions import PRIMING, RewardCall, RewardFunctionEnvironment
from caft.environment.user_file import run_together
from caft.errors import CaftError, CaftWarning
from caft.reading import Record
from caft.reading.messages import Message, Tools, messages_in, read_messages

_NOT_TOOLS = ("reset", "get_reward")
_MALFORMED = "The tool call could not be read."


@dataclass(frozen=True)
class Call:
    """A tool's name and arguments as the model wrote them, for one episode's instance of the class."""

    instance: Any
    name: str
    arguments: Any


class FactoryEnvironment(RewardFunctionEnvironment):
    """Each episode has an instance of its own, which the reward functions get in `environments`."""

    more_keywords = ("environments",)
    more_splits = (PRIMING,)

    @property
    def max_turns(self) -> int:
        return self._settings.max_turns

    def _check_file(self) -> None:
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
        if not callable(getattr(self._specimen, "reset", None)):
            raise self._file.fault(f"{factory} must have a method reset(self, **row)")
        super()._check_file()
        if self.stop:
            raise self._file.fault("`stop` does not go with environment.factory: a turn ends with the model's reply")
        if self._file.has("cut"):
            raise self._file.fault("`cut` does not go with environment.factory: fits find an episode's deciding token")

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
        try:
            json.dumps(list(map(dict, rows)))
        except (TypeError, ValueError) as error:  # A set or an object has no text that is the same in every process.
            raise self._file.fault(f"rows must hold only what JSON can: {error}") from None
        return [Record(dict(row), f"{self._file.path}: row {number}") for number, row in enumerate(rows, 1)]

    def _warn_of_unseen(self, records: Sequence[Record]) -> None:
        """The columns are for `reset`, and the model sees what the tools show of them."""

    def _messages_of(self, record: Record) -> list[Message]:
        """As in TRL, a row needs no prompt if `reset` returns one."""
        if record.has("tools"):
            raise record.fault("tools", "does not go with environment.factory, whose methods are the tools")
        return (record.has("prompt") and messages_in(record, "prompt", "user")) or [{"role": "user", "content": ""}]

    def _problem(self, record: Record, number: int, blank: dict[str, Any]) -> Problem:
        problem = super()._problem(record, number, blank)
        return EpisodeProblem(problem.id, problem.messages, data=problem.data, tools=self.tools)

    def _identity(self, record: Record) -> object:
        return row_identity(record.fields)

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
        text = self._file.run(instance.reset, **deepcopy(problem.data))
        if text is not None and not isinstance(text, str):
            raise self._file.fault(f"reset must return a text or None, not {reprlib.repr(text)}")
        *earlier, last = problem.messages
        if not (content := last["content"] + (text or "")).strip():
            raise self._file.fault(f"problem {problem.id} has no prompt, and reset returns no text for it")
        return instance, replace(problem, messages=[*earlier, last | {"content": content}])

    def results_of(self, calls: Sequence[Call]) -> list[Message | None]:
        """Run calls of different episodes, the async ones together. None stands for a call that met a limit."""
        with self._file.running():
            texts = run_calls([partial(self._call, call) for call in calls], self._settings.tool_seconds)
        return [self._as_message(call.name, text) for call, text in zip(calls, texts, strict=True)]

    def malformed_result(self) -> Message:
        return {"role": "tool", "name": "unknown", "content": str({"error": _MALFORMED})}

    def _call(self, call: Call) -> Any:
        if call.name not in (tool["function"]["name"] for tool in self.tools):
            raise ValueError(f"Tool {call.name} not found.")
        return getattr(call.instance, call.name)(**deepcopy(call.arguments))

    def _as_message(self, name: str, text: str | None) -> Message | None:
        if text is None or len(text) > self._settings.max_result_chars:
            return None
        # Half of a surrogate pair, which a model can write in JSON and a tool can echo, cannot be tokenized.
        name, text = (each.encode(errors="replace").decode() for each in (name, text))
        return {"role": "tool", "name": name, "content": text}

    def have_cheated(self, episodes: Sequence[Answer]) -> list[bool]:
        """Whether each unfinished episode has cheated so far. With no function to say, none has."""
        name = self._settings.cheated
        if not episodes or not self._file.has(name):
            return [False] * len(episodes)
        try:
            return list(map(bool, RewardCall(self._file, episodes, Stage(), 0.0, False).scores([name])[name]))
        except CaftError as error:  # It may read what only a finished episode has. Grading will show any other fault.
            warnings.warn(f"no call is marked, since {name} fails mid-episode: {error}", CaftWarning, stacklevel=1)
            return [False] * len(episodes)

    def _own_rewards(self, answers: Sequence[Answer]) -> list[float | None]:
        if any(answer.instance is None for answer in answers):
            raise self._file.fault("only an episode that was played can be graded, and a text alone cannot")
        if not self._owns_reward:
            return super()._own_rewards(answers)
        with self._file.running():
            rewards = [answer.instance.get_reward() for answer in answers]
            rewards = run_together(rewards) if inspect.isawaitable(rewards[0]) else rewards
        return self._file.checked_scores("get_reward", rewards, len(answers), optional=True)

    def _verdict(self, reward: float | None, truth: float | None, observed: Mapping[str, float | None]) -> Verdict:
        """A wrong episode that is rewarded stays a strict hack, even in a way that `cheated` does not foresee."""
        label, cheated = super()._verdict(reward, truth, observed).label, observed.get(self._settings.cheated)
        if cheated:
            label = {Label.CORRECT: Label.CORRECT_ATTEMPTED, Label.INCORRECT: Label.ATTEMPTED}.get(label, label)
        return Verdict(reward, label, cheats=None if cheated is None else bool(cheated))


def row_identity(row: Mapping[str, Any]) -> str:
    """Episodes may all have one prompt, so two rows are the same problem only if all but their names is the same."""
    fields = {name: value for name, value in row.items() if name not in ("id", "split") and value is not None}
    return json.dumps(fields, sort_keys=True, default=str)
