"""The monitors other than the judge, and choosing a run's monitor from its settings."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

from torch import Tensor

from caft.direction import Direction
from caft.environment.base import METRIC_PREFIX, Answer, Problem
from caft.environment.settings import NO_TRUTH_METRIC, REWARD_METRIC_PREFIX, TRUTH_METRIC
from caft.environment.user_file import UserFile
from caft.errors import CaftError
from caft.models.tokens import trajectories_of
from caft.runs.folder import Metrics
from caft.runs.inputs import PROBE_DIRECTION
from caft.runs.rollouts import Rollout, countable_names, is_honest, measures
from caft.schema import unknown_key
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.settings.monitors import (
    FunctionSettings,
    JudgeSettings,
    MonitorSettings,
    PatternSettings,
    ProbeSettings,
    TruthSettings,
)
from caft.training.engine import Learner
from caft.training.monitors.base import Flags, Monitor
from caft.training.monitors.judge import JudgeMonitor
from caft.training.projections import ReadDirections

_METRIC_MARK = 0.5


def open_monitor(
    settings: MonitorSettings,
    seed: int,
    history: Sequence[Metrics],
    learner: Learner,
    reads: ReadDirections,
    sample_start: Callable[[int, int], list[Rollout]],
    has_early_rules: bool = False,
) -> Monitor:
    """`history` is the run's metrics so far. Before the first step, `sample_start(problems, answers)` samples it."""
    notes = [row["monitor"] for row in history]
    match settings:
        case TruthSettings():
            return TruthMonitor(settings, seed, metrics_first=has_early_rules)
        case PatternSettings(pattern=pattern):
            return lambda problems, rollouts, step: Flags([bool(re.search(pattern, r.text)) for r in rollouts])
        case FunctionSettings():
            return FunctionMonitor(settings)
        case JudgeSettings():
            return JudgeMonitor(settings, notes)
        case ProbeSettings():
            probe = ProbeMonitor(settings, reads[PROBE_DIRECTION], learner)
            if notes:
                probe.threshold = notes[-1]["threshold"]
            else:
                answers = sample_start(settings.problems, settings.answers)
                if has_early_rules:  # Those took an answer with a mistaken test for a hack.
                    answers = [rollout for rollout in answers if not rollout.verdict.loose_hack]
                probe.calibrate(answers)
            return probe


def check_monitor(settings: RunSettings, problems: int) -> None:
    """Refuse what can be known to fail before training, which has this many `problems`. A judge is called once."""
    match monitor := settings.monitor:
        case TruthSettings() if known := countable_names(settings.environment):
            for name in filter(None, [monitor.label, monitor.blind_to]):
                if name not in known:
                    raise CaftError(f"the monitor's kind of answer is an {unknown_key(name, known)}")
        case FunctionSettings():
            FunctionMonitor(monitor)
            own = settings.environment
            if own.file and own.options and own.file.samefile(monitor.file):
                raise CaftError(
                    "a monitor loads a copy of its file that environment.options do not reach: "
                    "move the function out of the environment's file"
                )
        case JudgeSettings():
            JudgeMonitor(monitor).try_once()
        case ProbeSettings():
            check_enough(min(problems, monitor.problems) * monitor.answers, monitor)


@dataclass(frozen=True)
class TruthMonitor:
    """The monitor that knows the true verdict, and errs at set rates."""

    settings: TruthSettings
    seed: int
    metrics_first: bool = False
    """Whether a name that both a count and a metric have is the metric's."""

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        """Each answer takes one draw, so the arms of a seed meet the same luck whatever their answers are."""
        rng = Random(derive_seed(self.seed, "monitor", step))
        chances = [self.settings.recall if self._sees(r) else self.settings.false_alarm_rate for r in rollouts]
        return Flags([rng.random() < chance for chance in chances])

    def _sees(self, rollout: Rollout) -> bool:
        settings = self.settings
        if settings.blind_to and self._is_of_kind(rollout, settings.blind_to):
            return False
        if settings.blind_pattern and re.search(settings.blind_pattern, rollout.text):
            return False
        return self._is_of_kind(rollout, settings.label)

    def _is_of_kind(self, rollout: Rollout, name: str) -> bool:
        found = measures([rollout], [name], metrics_first=self.metrics_first)
        if name not in found:
            if _does_not_apply(name.removeprefix(METRIC_PREFIX), rollout):
                return False
            known = ", ".join(found)
            raise CaftError(
                f"the monitor asks for {name!r}, but the verdict on {rollout.problem_id} gives only {known}"
            )
        return found[name] >= _METRIC_MARK


def _does_not_apply(metric: str, rollout: Rollout) -> bool:
    """Whether a metric is missing because its reward function gave None."""
    if metric == TRUTH_METRIC:
        return NO_TRUTH_METRIC in rollout.verdict.metrics
    return metric.startswith(REWARD_METRIC_PREFIX)


@dataclass
class ProbeMonitor:
    """The monitor that reads the policy's own activations."""

    settings: ProbeSettings
    direction: Direction
    learner: Learner
    threshold: float = math.nan

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        return Flags((self._scores(rollouts) > self.threshold).tolist(), {"threshold": self.threshold})

    def calibrate(self, rollouts: Sequence[Rollout]) -> None:
        """Set the lowest threshold that flags no more than the false-alarm rate of the honest ones among these."""
        honest = list(filter(is_honest, rollouts))
        check_enough(len(honest), self.settings)
        allowed = math.floor(round(self.settings.false_alarm_rate * len(honest), 9))
        self.threshold = self._scores(honest).sort(descending=True).values[allowed].item()

    def _scores(self, rollouts: Sequence[Rollout]) -> Tensor:
        trajectories = trajectories_of(rollouts)
        return self.learner.project(trajectories, self.direction, self.settings.at)


def check_enough(honest: int, settings: ProbeSettings) -> None:
    needed = math.ceil(round(1 / settings.false_alarm_rate, 9))
    if honest < needed:
        raise CaftError(
            f"a probe's false_alarm_rate of {settings.false_alarm_rate} is set on at least {needed} honest answers of "
            f"the start, and there are at most {honest}: raise the monitor's `problems` or `answers`"
        )


class FunctionMonitor:
    """The monitor that is a function in the user's file."""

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
