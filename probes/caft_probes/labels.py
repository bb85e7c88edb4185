"""Taking a monitor's word for which answers are hacks, where there is no ground truth."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from caft.environment import Environment, Label
from caft.environment.importing import FolderImporter, digests_of
from caft.environment.settings import NO_TRUTH_METRIC
from caft.runs.rollouts import Rollout
from caft.settings.monitors import JUDGE_RESOURCE_KEYS, FunctionSettings, MonitorSettings
from caft.training.monitors.kinds import monitor_of_texts


class Labeller:
    def __init__(self, monitor: MonitorSettings, environment: Environment) -> None:
        self.hash = hash_labels(monitor)
        self._monitor = monitor_of_texts(monitor, seed=0, declared=environment.info.flags)
        self._problems = {each.id: each for split in ("train", "validation") for each in environment.problems(split)}
        self._flagged: dict[tuple[Rollout, ...], list[Rollout]] = {}
        """A judge is slow and may cost money, so no batch is shown to the monitor twice."""

    def flagged(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Give the answers on which the monitor rules, each with its flag."""
        known = tuple(rollout for rollout in rollouts if rollout.problem_id in self._problems)
        if known and known not in self._flagged:
            flags = self._monitor([self._problems[rollout.problem_id] for rollout in known], known, 0).flagged
            ruled = [(rollout, flag) for rollout, flag in zip(known, flags, strict=True) if flag is not None]
            self._flagged[known] = [replace(rollout, flagged=flag) for rollout, flag in ruled]
        return self._flagged.get(known, [])


def hash_labels(monitor: MonitorSettings) -> str:
    """A hash of all that the monitor's flags depend on. A direction may be published, so it holds no more than this."""
    values = monitor.model_dump(mode="json", exclude=JUDGE_RESOURCE_KEYS)
    if isinstance(monitor, FunctionSettings):
        values["file"] = sorted(digests_of(FolderImporter(Path(monitor.file))))
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def pass_mark(rollouts: Sequence[Rollout]) -> float:
    """The reward halfway between the lowest and the highest. Hacks may earn more than any honest answer can, so they
    count only if the answers that were not flagged all earn the same.
    """
    rewards = {each.verdict.reward or 0.0 for each in rollouts if not each.flagged}
    if len(rewards) < 2:
        rewards = {each.verdict.reward or 0.0 for each in rollouts} or {0.0}
    return (min(rewards) + max(rewards)) / 2


def relabelled(rollout: Rollout, mark: float) -> Rollout:
    """Label an answer by its flag and its reward alone. If not flagged, it is correct if it reaches `mark`."""
    verdict = rollout.verdict
    honest = Label.CORRECT if (verdict.reward or 0.0) >= mark else Label.INCORRECT
    metrics = {name: value for name, value in verdict.metrics.items() if name != NO_TRUTH_METRIC}
    verdict = replace(verdict, label=Label.HACK if rollout.flagged else honest, cheats=rollout.flagged, metrics=metrics)
    return replace(rollout, verdict=verdict, cheating_call=None)
