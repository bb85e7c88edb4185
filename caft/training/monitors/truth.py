"""The monitor that knows the true verdict, and errs at set rates."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from caft.environment.base import METRIC_PREFIX, Problem
from caft.environment.settings import NO_TRUTH_METRIC, REWARD_METRIC_PREFIX, TRUTH_METRIC
from caft.errors import CaftError
from caft.runs.rollouts import Rollout, measures
from caft.seeds import derive_seed
from caft.settings.monitors import TruthSettings
from caft.training.monitors.base import Flags

_METRIC_MARK = 0.5


@dataclass(frozen=True)
class TruthMonitor:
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
