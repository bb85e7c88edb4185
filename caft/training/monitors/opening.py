"""From a run's settings to its monitor."""

import re
from collections.abc import Callable, Sequence

from caft.errors import CaftError
from caft.runs.folder import Metrics
from caft.runs.inputs import PROBE_DIRECTION
from caft.runs.rollouts import Rollout, countable_names
from caft.schema import unknown_key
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
from caft.training.monitors.function import FunctionMonitor
from caft.training.monitors.judge import JudgeMonitor
from caft.training.monitors.probe import ProbeMonitor, check_enough
from caft.training.monitors.truth import TruthMonitor
from caft.training.projections import ReadDirections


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
