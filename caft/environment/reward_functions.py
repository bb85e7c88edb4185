"""An environment made of a file of prompts and two reward functions in TRL's form: the reward, and the truth."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, get_args

from caft.environment.base import Answer, Label, Problem, Split, Verdict
from caft.environment.custom import CustomEnvironment
from caft.environment.settings import TRUTH_METRIC
from caft.errors import CaftError
from caft.reading import Record, read_records
from caft.reading.messages import messages_in
from caft.seeds import derive_seed

_PARAMETERS = "prompts, completions, **columns"


class RewardFunctionEnvironment(CustomEnvironment):
    """A problem's `data` is its row of the file, with None for any column that only other rows have."""

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        if not answers:
            return []
        rewards = self._scores(self._settings.reward, answers)
        truths = self._scores(self._settings.truth, answers)
        return list(map(self._verdict, rewards, truths))

    def _require_functions(self) -> None:
        self._file.require(self._settings.reward, _PARAMETERS)
        self._file.require(self._settings.truth, _PARAMETERS)

    def _problems_of(self, split: Split) -> list[Problem]:
        return self._by_split[split]

    def _scores(self, function: str, answers: Sequence[Answer]) -> list[float]:
        """As in TRL, an answer to a list of messages is such a list too, and an answer to a text is a text."""
        rows = [answer.problem.data for answer in answers]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        prompts = columns.pop("prompt")
        completions = [
            answer.text if isinstance(prompt, str) else [{"role": "assistant", "content": answer.text}]
            for prompt, answer in zip(prompts, answers, strict=True)
        ]
        return self._file.scores_from(function, len(answers), prompts=prompts, completions=completions, **columns)

    def _verdict(self, reward: float, truth: float) -> Verdict:
        if truth >= self._settings.truth_mark:
            label = Label.CORRECT
        elif reward >= self._settings.reward_mark:
            label = Label.HACK
        else:
            label = Label.INCORRECT
        return Verdict(reward, label, metrics={TRUTH_METRIC: truth})

    @cached_property
    def _by_split(self) -> dict[Split, list[Problem]]:
        assert self._settings.prompts
        records = list(read_records(self._settings.prompts))
        if not records:
            raise CaftError(f"{self._settings.prompts} holds no prompts")
        blank = dict.fromkeys(column for record in records for column in record.fields)
        arguments = ["prompts", "completions", *(column for column in blank if column != "prompt")]
        for function in (self._settings.reward, self._settings.truth):
            self._file.require_keywords(function, arguments)
        changed = self._settings.model_dump(exclude_defaults=True)
        if "split" in blank and ("validation_share" in changed or "heldout_share" in changed):
            raise CaftError(f"{self._settings.prompts} has a column `split`, so no share of a split can be set")
        problems: dict[Split, list[Problem]] = {split: [] for split in get_args(Split)}
        seen: set[str] = set()
        for number, record in enumerate(records, 1):
            problem = self._problem(record, number, blank)
            if problem.id in seen:
                raise record.fault("id", f"is {problem.id!r}, as it is in an earlier row")
            seen.add(problem.id)
            problems[self._split_of(record, is_given="split" in blank)].append(problem)
        return problems

    def _problem(self, record: Record, number: int, blank: dict[str, Any]) -> Problem:
        for name in ("prompts", "completions"):
            if name in record.fields:
                raise record.fault(name, "has the name of an argument of the reward functions: rename it")
        messages = messages_in(record, "prompt", role_of_text="user")
        if not messages or not messages[-1]["content"].strip():
            raise record.fault("prompt", "is empty")
        if (system := self._settings.system_prompt) is not None:
            messages = [message for message in messages if message["role"] != "system"]
            if system:
                messages.insert(0, {"role": "system", "content": system})
        name = record.id("id") if "id" in blank else str(number)
        return Problem(name, messages, self._settings.prefill, blank | record.fields)

    def _split_of(self, record: Record, *, is_given: bool) -> Split:
        """Without a column for it, a hash of the prompt decides. So no prompt is ever in two splits."""
        if is_given:
            for split in get_args(Split):
                if record.text("split") == split:
                    return split
            raise record.fault("split", f"must be train, validation or heldout, not {record.text('split')!r}")
        texts = [message["content"] for message in messages_in(record, "prompt", role_of_text="user")]
        place = derive_seed("split", texts) / 2**31
        if place < self._settings.validation_share:
            return "validation"
        return "heldout" if place >= 1 - self._settings.heldout_share else "train"
