"""The monitor that reads the policy's own activations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from caft.direction import Direction
from caft.environment.base import Problem
from caft.errors import CaftError
from caft.models.tokens import trajectories_of
from caft.runs.rollouts import Rollout, is_honest
from caft.settings.monitors import ProbeSettings
from caft.training.engine import Learner
from caft.training.monitors.base import Flags


@dataclass
class ProbeMonitor:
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
