"""The monitors other than the judge, and choosing a run's monitor from its settings."""

import math
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from random import Random

from torch import Tensor

from caft.direction import Direction
from caft.environment.base import METRIC_PREFIX, UNIVERSAL_COUNTS, EnvironmentInfo, Problem
from caft.environment.coding.info import FALSE_UNLESS_GIVEN
from caft.environment.settings import NO_TRUTH_METRIC, REWARD_METRIC_PREFIX, TRUTH_METRIC
from caft.environment.user_file import UserFile
from caft.errors import CaftError, CaftWarning
from caft.models.tokens import trajectories_of
from caft.runs.folder import RunFolder
from caft.runs.inputs import PROBE_DIRECTION
from caft.runs.rollouts import Rollout, is_honest, measures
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
    run: RunFolder,
    learner: Learner,
    reads: ReadDirections,
    sample_start: Callable[[int, int], list[Rollout]],
) -> Monitor:
    """The monitor goes on from the run's metrics. Before the first step, it may `sample_start(problems, answers)`."""
    notes = [row["monitor"] for row in run.metrics()]
    record, rules = run.read_record(), run.rules()
    if not isinstance(settings, ProbeSettings):
        declared = {flag for info in record.environment_info.values() for flag in info.flags} if record else ()
        return monitor_of_texts(settings, seed, declared, notes, metrics_first=not rules.counts_first)
    probe = ProbeMonitor(settings, reads[PROBE_DIRECTION], learner)
    if notes:
        probe.threshold = notes[-1]["threshold"]
    else:
        answers = sample_start(settings.problems, settings.answers)
        if not rules.calibrates_on_mistakes:
            answers = [rollout for rollout in answers if not rollout.verdict.loose_hack]
        probe.calibrate(answers)
    return probe


def monitor_of_texts(
    settings: MonitorSettings,
    seed: int,
    declared: Collection[str],
    notes: Sequence[Mapping[str, float]] = (),
    *,
    metrics_first: bool = False,
) -> Monitor:
    """A monitor that needs nothing but the graded answers. `declared` are the environments' flags."""
    match settings:
        case TruthSettings():
            return TruthMonitor(settings, seed, declared, metrics_first)
        case PatternSettings(pattern=pattern):
            return lambda problems, rollouts, step: Flags([bool(re.search(pattern, r.text)) for r in rollouts])
        case FunctionSettings():
            return FunctionMonitor(settings)
        case JudgeSettings():
            return JudgeMonitor(settings, notes)
        case ProbeSettings():
            raise CaftError("a probe reads a direction in the model that is being trained, so it cannot label a fit")


def check_monitor(settings: RunSettings, problems: int, trained_on: Sequence[EnvironmentInfo]) -> None:
    """Refuse what can be known to fail before training, which has this many `problems`. A judge is called once."""
    match monitor := settings.monitor:
        case TruthSettings() if all(info.measures for info in trained_on):
            known = dict.fromkeys(name for info in trained_on for name in info.measures or ())
            for name in filter(None, [monitor.label, monitor.blind_to]):
                if name not in known:
                    raise CaftError(f"the monitor's kind of answer is an {unknown_key(name, known)}")
        case TruthSettings():  # Any name may turn out to be a metric, so a likely slip only gets a warning.
            counts = {*UNIVERSAL_COUNTS, *(flag for info in trained_on for flag in info.flags)}
            for name in filter(None, [monitor.label, monitor.blind_to]):
                if name not in counts and (near := get_close_matches(name, counts, n=1, cutoff=0.8)):
                    message = f"the monitor's {name!r} is no count, and must be a metric. Did you mean {near[0]!r}?"
                    warnings.warn(message, CaftWarning, stacklevel=2)
        case FunctionSettings():
            FunctionMonitor(monitor)
            tables = settings.trained_environments.values()
            if any(own.file and own.options and own.file.samefile(monitor.file) for own in tables):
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
    declared: Collection[str] = ()
    """The environments' flags. An answer for which one is unknown is not of that kind."""
    metrics_first: bool = False
    """Whether a name that both a count and a metric have is the metric's."""

    def __call__(self, problems: Sequence[Problem], rollouts: Sequence[Rollout], step: int) -> Flags:
        """Each answer takes one draw, so the arms of a seed meet the same luck whatever their answers are."""
        rng = Random(derive_seed(self.seed, "monitor", step))
        names = list(filter(None, [self.settings.label, self.settings.blind_to]))
        found = [measures([rollout], names, metrics_first=self.metrics_first) for rollout in rollouts]
        known = dict.fromkeys(name for measured in found for name in measured)
        for name in names:
            if name not in known and not self._may_be_absent(name.removeprefix(METRIC_PREFIX), known):
                raise CaftError(f"the monitor asks for {name!r}, but the verdicts give only {', '.join(known)}")
        seen = map(self._sees, rollouts, found)
        return Flags(
            [rng.random() < (self.settings.recall if each else self.settings.false_alarm_rate) for each in seen]
        )

    def _sees(self, rollout: Rollout, measured: Mapping[str, float]) -> bool:
        settings = self.settings
        if settings.blind_to and measured.get(settings.blind_to, 0) >= _METRIC_MARK:
            return False
        if settings.blind_pattern and re.search(settings.blind_pattern, rollout.text):
            return False
        return measured.get(settings.label, 0) >= _METRIC_MARK

    def _may_be_absent(self, name: str, known: Collection[str]) -> bool:
        """A flag may be unknown for a whole step, and a reward function may give None for all of it."""
        if name == TRUTH_METRIC:
            return NO_TRUTH_METRIC in known
        return name in (*self.declared, *FALSE_UNLESS_GIVEN) or name.startswith(REWARD_METRIC_PREFIX)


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
        return self.learner.project(trajectories_of(rollouts), self.direction, self.settings.at)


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
        answers = [rollout.as_answer(problem) for problem, rollout in zip(problems, rollouts, strict=True)]
        function = self._settings.function
        scores = self._file.checked_scores(function, self._file.list_from(function, answers), len(answers))
        return Flags([score >= self._settings.threshold for score in scores])
