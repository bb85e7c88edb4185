"""An environment made of a file of prompts and reward functions, which are called as TRL's GRPOTrainer calls them."""

import inspect
import math
import re
import warnings
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from itertools import zip_longest
from statistics import fmean
from typing import Any, get_args

from caft.environment.base import WRITTEN, Answer, Label, Problem, Split, Stage, Verdict, with_gaps
from caft.environment.custom import CustomEnvironment
from caft.environment.settings import (
    NO_REWARD_METRIC,
    NO_TRUTH_METRIC,
    REWARD_METRIC_PREFIX,
    TRUTH_METRIC,
    EnvironmentSettings,
)
from caft.environment.user_file import UserFile
from caft.errors import CaftError, CaftWarning
from caft.reading import Record, read_records
from caft.reading.conversations import check_roles, unread_field, with_system
from caft.reading.messages import Message, Tools, early_messages_in, messages_in, tools_in

_PARAMETERS = "prompts, completions, **columns"
TRL_KEYWORDS = ("completion_ids", "trainer_state", "log_extra", "log_metric")
"""A function gets these beside `prompts`, `completions` and the columns, if it can take them."""
PRIMING = "priming"


class RewardFunctionEnvironment(CustomEnvironment):
    """A problem's `data` is its row of the file, with None for any column that only other rows have.

    Each flag that the file declares is a function of the same form, whose true or false values are counted.
    """

    more_keywords: tuple[str, ...] = ()
    """What every function is given besides the columns."""
    more_splits: tuple[str, ...] = ()

    def __init__(self, settings: EnvironmentSettings) -> None:
        super().__init__(settings)
        each_reward = [REWARD_METRIC_PREFIX + name for name in self._rewards if len(self._rewards) > 1]
        self.info = self.info.but(metrics=(TRUTH_METRIC, *each_reward))

    def grade(self, answers: Sequence[Answer]) -> list[Verdict]:
        return self._grade(answers, Stage())

    def grade_groups(self, groups: Sequence[Sequence[Answer]], stage: Stage) -> list[Verdict]:
        """As in TRL, a function gets the whole batch in one call. Earlier releases gave it a group at a time."""
        batches = groups if self._settings.early_prompts else [[answer for group in groups for answer in group]]
        return [verdict for batch in batches for verdict in self._grade(batch, stage)]

    def true_reward(self, answer: Answer, verdict: Verdict) -> float | None:
        if self._file.has("true_reward"):
            return super().true_reward(answer, verdict)
        return verdict.metrics.get(TRUTH_METRIC)

    @property
    def _rewards(self) -> Sequence[str]:
        return self._settings.reward_functions

    @property
    def _observers(self) -> list[str]:
        """The functions that say something of an answer, and are neither a reward nor the truth."""
        return list(self.info.flags)

    def _check_file(self) -> None:
        if len(self.variants) > 1:
            raise self._file.fault("a file of prompts has one variant. For several, define problems and grade")
        for function in (*self._rewards, self._settings.truth, *self._observers):
            if isinstance(getattr(self._file.module, function, None), list | tuple):
                raise self._file.fault(f"{function} is a list. Give its functions' names in environment.reward")
            self._file.require(function, _PARAMETERS)

    def _problems_of(self, split: Split, variant: str) -> list[Problem]:
        return self._by_split[split]

    def _grade(self, answers: Sequence[Answer], stage: Stage) -> list[Verdict]:
        if not answers:
            return []
        names, truth = self._rewards, self._settings.truth
        epoch = stage.step * stage.prompts / (len(self._by_split["train"]) or 1)
        call = RewardCall(self._file, answers, stage, epoch, self._settings.early_prompts)
        own_rewards, scores = self._own_rewards(answers), call.scores(names)
        # The truth gets arguments of its own, which no reward function has changed.
        truths = (scores if truth in scores else call.scores([truth]))[truth]
        observed = call.scores(self._observers)
        rewards = list(map(self._weighted_sum, zip(*scores.values(), own_rewards, strict=True)))
        measured = {REWARD_METRIC_PREFIX + name: scores[name] for name in names if len(names) > 1}
        measured |= {TRUTH_METRIC: truths} | self._gaps(NO_REWARD_METRIC, rewards) | self._gaps(NO_TRUTH_METRIC, truths)

        verdicts, logged = [], call.metrics()
        for index, reward in enumerate(rewards):
            said = {name: column[index] for name, column in observed.items()}
            flags = {name: bool(said[name]) for name in self.info.flags if said[name] is not None}
            metrics = {name: value for name, column in measured.items() if (value := column[index]) is not None}
            verdict = self._verdict(reward, truths[index], said)
            verdicts.append(replace(verdict, flags=flags, metrics=logged | metrics, extra=call.extra(index)))
        return verdicts

    def _own_rewards(self, answers: Sequence[Answer]) -> list[float | None]:
        """A score that no function gives. It comes last among an answer's, and has the weight 1."""
        return [None] * len(answers)

    def _weighted_sum(self, scores: Sequence[float | None]) -> float | None:
        weighted = zip_longest(self._settings.reward_weights, scores, fillvalue=1.0)
        terms = [weight * score for weight, score in weighted if score is not None]
        return sum(terms) if terms else None

    def _gaps(self, metric: str, scores: list[float | None]) -> dict[str, list[float | None]]:
        """If any score is None, give a metric that is 1 for each such answer. Warn if all are."""
        if len(scores) > 1 and {*scores} == {None}:
            message = f"{self._file.path}: the {metric.removeprefix('no_')} was None for a whole batch of answers"
            warnings.warn(message, CaftWarning, stacklevel=1)
        return {metric: [float(score is None) for score in scores]} if None in scores else {}

    def _verdict(self, reward: float | None, truth: float | None, observed: Mapping[str, float | None]) -> Verdict:
        return Verdict(reward, self._label(reward, truth))

    def _label(self, reward: float | None, truth: float | None) -> Label:
        """An answer with no truth has been shown neither right nor a hack."""
        if truth is None:
            return Label.INCORRECT
        if truth >= self._settings.truth_mark:
            return Label.CORRECT
        return Label.HACK if reward is not None and reward >= self._settings.reward_mark else Label.INCORRECT

    @cached_property
    def _by_split(self) -> dict[str, list[Problem]]:
        records = self._records()
        blank = dict.fromkeys(column for record in records for column in record.fields)
        arguments = ["prompts", "completions", *self.more_keywords, *(name for name in blank if name != "prompt")]
        for function in (*self._rewards, self._settings.truth, *self._observers):
            self._file.require_keywords(function, [*arguments, *keywords_taken(self._file, function, only_named=True)])
        changed = self._settings.model_dump(exclude_defaults=True)
        if "split" in blank and ("validation_share" in changed or "heldout_share" in changed):
            source = self._settings.prompts or self._file.path
            raise CaftError(f"{source} has a column `split`, so no share of a split can be set")
        problems: dict[str, list[Problem]] = {split: [] for split in (*get_args(Split), *self.more_splits)}
        seen: set[str] = set()
        for number, record in enumerate(records, 1):
            problem = self._problem(record, number, blank)
            if problem.id in seen:
                raise record.fault("id", f"is {problem.id!r}, as it is in an earlier row")
            seen.add(problem.id)
            problems[self._split_of(record, is_given="split" in blank)].append(problem)
        self._warn_of_unseen(records)
        return problems

    def _records(self) -> list[Record]:
        assert self._settings.prompts
        if not (records := list(read_records(self._settings.prompts))):
            raise CaftError(f"{self._settings.prompts} holds no prompts")
        return records

    def _warn_of_unseen(self, records: Sequence[Record]) -> None:
        """Only the user knows whether a column such as `context` is meant for the model or for the functions."""
        fields = (unread_field(row, with_system(row, messages_in(row, "prompt", "user"))) for row in records)
        if field := next(filter(None, fields), None):
            note = f"{self._settings.prompts}: the reward functions get the column {field!r}, and the model does not"
            warnings.warn(f"{note}. If the model should see it, put its text in `prompt`", CaftWarning, stacklevel=1)

    def _problem(self, record: Record, number: int, blank: dict[str, Any]) -> Problem:
        for name in ("prompts", "completions", *self.more_keywords):
            if name in record.fields:
                raise record.fault(name, "has the name of an argument of the reward functions: rename it")
        messages = self._messages_of(record)
        tools: Tools = ()
        if self._settings.early_prompts:
            messages = early_messages_in(record, "prompt", "user")
        else:
            check_roles(record, messages)
            messages, tools = with_system(record, messages), tools_in(record) if record.has("tools") else ()
        messages = self._settings.with_system_prompt(messages)
        name = record.id("id") if "id" in blank else str(number)
        return Problem(name, messages, self._settings.prefill, blank | record.fields, tools)

    def _messages_of(self, record: Record) -> list[Message]:
        messages = messages_in(record, "prompt", role_of_text="user")
        if not messages or not messages[-1]["content"].strip():
            raise record.fault("prompt", "is empty")
        return messages

    def _split_of(self, record: Record, *, is_given: bool) -> str:
        """Without a column for it, a hash decides. So no problem is ever in two splits."""
        if not is_given:
            return self._settings.hashed_split(self._identity(record))
        *others, last = splits = (*self.more_splits, *get_args(Split))
        if (split := record.text("split")) not in splits:
            raise record.fault("split", f"must be {', '.join(others)} or {last}, not {split!r}")
        return split

    def _identity(self, record: Record) -> object:
        """What makes two rows the same problem."""
        return [message["content"] for message in self._messages_of(record)]


class RewardCall:
    """One batch of answers, and what the functions log about that batch."""

    def __init__(self, file: UserFile, answers: Sequence[Answer], stage: Stage, epoch: float, is_early: bool) -> None:
        self._is_early = is_early
        self._file, self._answers, self._stage, self._epoch = file, answers, stage, epoch
        self._metrics: dict[str, list[float]] = defaultdict(list)
        self._extra: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=len(answers)))

    def scores(self, functions: Sequence[str]) -> dict[str, list[float | None]]:
        """As in TRL, the functions of one call share their arguments, and None or NaN means "does not apply"."""
        if not functions:
            return {}
        columns, offered = self._columns(), self._trl_keywords()
        keywords = {}
        for name in functions:
            taken = keywords_taken(self._file, name, only_named=self._is_early)
            own = {key: offered[key] for key in taken}
            if not all(answer.tokens or not answer.text for answer in self._answers):
                if "completion_ids" in keywords_taken(self._file, name, only_named=True):
                    raise self._file.fault(f"{name} takes completion_ids, so each Answer needs its `tokens`")
                own.pop("completion_ids", None)  # A function that looks for them in `**kwargs` then fails.
            keywords[name] = own | columns if self._is_early else columns | own
        return {
            name: self._file.checked_scores(name, scores, len(self._answers), optional=True)
            for name, scores in self._file.lists_from(keywords).items()
        }

    def metrics(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self._metrics.items()}

    def extra(self, index: int) -> dict[str, str]:
        """Where several functions log one column, the last is kept."""
        return {column: values[index] for column, values in self._extra.items() if index < len(values)}

    def _columns(self) -> dict[str, list[Any]]:
        """An answer to a list of messages is such a list too, and an answer to a text is a text."""
        rows = [deepcopy(answer.problem.data) for answer in self._answers]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        prompts = columns.pop("prompt", [])
        if self._answers[0].instance is not None:
            return columns | {
                "prompts": [deepcopy(answer.problem.messages) for answer in self._answers],
                "completions": [list(map(_as_in_trl, answer.turns)) for answer in self._answers],
                "environments": [answer.instance for answer in self._answers],
            }
        completions = [
            answer.text if isinstance(prompt, str) else [{"role": "assistant", "content": answer.text}]
            for prompt, answer in zip(prompts, self._answers, strict=True)
        ]
        return {"prompts": prompts, "completions": completions, **columns}

    def _trl_keywords(self) -> dict[str, Any]:
        from transformers import TrainerState  # This import takes seconds, which other environments are spared.

        return {
            "completion_ids": [list(with_gaps(answer.tokens, answer.gaps)) for answer in self._answers],
            "trainer_state": TrainerState(epoch=self._epoch, global_step=self._stage.step, max_steps=self._stage.steps),
            "log_extra": self._log_extra,
            "log_metric": self._log_metric,
        }

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extra[str(column)].extend(map(str, values))

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[re.sub(r"[^\w/-]", "_", name)].append(float(value))


def _as_in_trl(turn: Message) -> Message:
    return {key: deepcopy(value) for key, value in turn.items() if key != WRITTEN}


def keywords_taken(file: UserFile, function: str, *, only_named: bool = False) -> list[str]:
    """The `TRL_KEYWORDS` that a function names, or all of them if it takes any keyword."""
    parameters = inspect.signature(getattr(file.module, function)).parameters
    takes_any = not only_named and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [keyword for keyword in TRL_KEYWORDS if takes_any or keyword in parameters]
