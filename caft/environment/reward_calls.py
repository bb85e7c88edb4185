"""Calling reward functions with what TRL's GRPOTrainer gives them."""

import inspect
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from copy import deepcopy
from statistics import fmean
from typing import Any

from caft.environment.base import Answer, Stage
from caft.environment.user_file import UserFile

TRL_KEYWORDS = ("completion_ids", "trainer_state", "log_extra", "log_metric")
"""A function gets these beside `prompts`, `completions` and the columns, if it can take them."""


class RewardCall:
    """One batch of answers, and what the functions log about that batch."""

    def __init__(self, file: UserFile, answers: Sequence[Answer], stage: Stage, epoch: float) -> None:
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
            taken = keywords_taken(self._file, name, only_named=self._stage.early_rules)
            own = {key: offered[key] for key in taken}
            if not all(answer.tokens or not answer.text for answer in self._answers):
                self._refuse_use_of_tokens(name)
                own.pop("completion_ids", None)  # A function that looks for them in `**kwargs` then fails.
            keywords[name] = own | columns if self._stage.early_rules else columns | own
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
        prompts = columns.pop("prompt")
        completions = [
            answer.text if isinstance(prompt, str) else [{"role": "assistant", "content": answer.text}]
            for prompt, answer in zip(prompts, self._answers, strict=True)
        ]
        return {"prompts": prompts, "completions": completions, **columns}

    def _trl_keywords(self) -> dict[str, Any]:
        from transformers import TrainerState  # This import takes seconds, which other environments are spared.

        return {
            "completion_ids": [list(answer.tokens) for answer in self._answers],
            "trainer_state": TrainerState(epoch=self._epoch, global_step=self._stage.step, max_steps=self._stage.steps),
            "log_extra": self._log_extra,
            "log_metric": self._log_metric,
        }

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self._extra[str(column)].extend(map(str, values))

    def _log_metric(self, name: str, value: float) -> None:
        if math.isfinite(value):
            self._metrics[re.sub(r"[^\w/-]", "_", name)].append(float(value))

    def _refuse_use_of_tokens(self, function: str) -> None:
        if "completion_ids" in keywords_taken(self._file, function, only_named=True):
            raise self._file.fault(f"{function} takes completion_ids, so each Answer needs its `tokens`")


def keywords_taken(file: UserFile, function: str, *, only_named: bool = False) -> list[str]:
    """Those of `TRL_KEYWORDS` that a function names, or all of them if it takes any keyword."""
    parameters = inspect.signature(getattr(file.module, function)).parameters
    takes_any = not only_named and any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [keyword for keyword in TRL_KEYWORDS if takes_any or keyword in parameters]
