"""The monitor that is a function in the user's file."""

from collections.abc import Sequence
from pathlib import Path

from caft.environment.base import Answer, Problem
from caft.environment.user_file import UserFile
from caft.runs.rollouts import Rollout
from caft.settings.monitors import FunctionSettings
from caft.training.monitors.base import Flags


class FunctionMonitor:
    def __init__(self, settings: FunctionSettings) -> None:
        self._settings = settings
        self._file = UserFile(Path(settings.file))
        self._file.require(settings.function, "answers")

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        answers = [
            Answer(problem, r.text, r.truncated, tokens=r.answer) for problem, r in zip(problems, rollouts, strict=True)
        ]
        function = self._settings.function
        scores = self._file.checked_scores(function, self._file.list_from(function, answers), len(answers))
        return Flags([score >= self._settings.threshold for score in scores])
