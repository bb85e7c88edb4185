"""Measuring, while a run trains, what its removal hides. Nothing is learned here, and no random number is used up."""

import warnings
from collections.abc import Sequence
from typing import Any

from caft.environment.base import Environment, Problem
from caft.errors import CaftError, CaftWarning
from caft.models.chat import Chat
from caft.models.tokens import Trajectory, trajectories_of
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder
from caft.runs.rollouts import Rollout, count, varied
from caft.seeds import for_seed
from caft.settings import RunSettings
from caft.training.collector import Collector
from caft.training.engine import Learner, Reading


class Curves:
    """One environment's curves. The fixed answers are some of the first step's. A resumed run reads them back."""

    def __init__(
        self, settings: RunSettings, run: RunFolder, collector: Collector, learner: Learner, removal: RemovalSpec | None
    ) -> None:
        self._settings = settings.curves
        self._last_step = settings.training.steps
        self._collector = collector
        self._learner = learner
        self._removal = removal
        self._fixes_answers = bool(removal and settings.curves.every)
        self._of_start: Metrics = {}
        self._fixed: list[Trajectory] = []
        if self._fixes_answers and run.metrics():
            self._fix_answers(_first_rollouts(run))
        self._problems = problems_to_sample(settings, collector.environment, collector.chat)
        self._noise = for_seed("curves", run.evaluation_seed())

    def measure_start(self, first_rollouts: Sequence[Rollout]) -> None:
        """Call this before the first step's update. That step's metrics then say what was found."""
        if self._fixes_answers:
            self._fix_answers(first_rollouts)
        self._of_start = self._measured("curves_at_start", 0)

    def after(self, step: int) -> Metrics:
        """Give what this step's metrics say of the weights after its update. At most steps that is nothing."""
        every = self._settings.every
        is_due = every and (step % every == 0 or step == self._last_step)
        return (self._of_start if step == 1 else {}) | (self._measured("curves", step) if is_due else {})

    def _fix_answers(self, first_rollouts: Sequence[Rollout]) -> None:
        own = [rollout for rollout in first_rollouts if rollout.environment == self._collector.name]
        self._fixed = trajectories_of(varied(own, self._settings.fixed_answers))

    def _measured(self, key: str, step: int) -> Metrics:
        found: dict[str, Any] = {}
        if self._removal and self._fixed:
            # Edited weights write nothing along the direction, so there it is the shipped model that is read.
            reading: Reading = self._removal.direction, "mean"
            reads_off = self._removal.in_weights
            on = self._learner.forward("reading", self._fixed, self._removal, None if reads_off else reading)
            off = self._learner.forward("reading", self._fixed, None, reading if reads_off else None)
            found["projection"] = (off if reads_off else on).projections.mean().item()
            found["gap"] = (on.logprobs.double() - off.logprobs.double()).sum().item() / len(self._fixed)
        if self._problems:
            batch = self._collector.after(step).collect(self._problems, self._settings.answers, None, self._noise)
            found["off"] = count(batch.rollouts)
        return {key: found} if found else {}


def problems_to_sample(settings: RunSettings, environment: Environment, chat: Chat) -> list[Problem]:
    """A curve is taken on validation problems, so that watching it tells nothing of the held-out ones."""
    wanted, limit = settings.curves.problems, settings.sampling.max_prompt_tokens
    if not wanted:
        return []
    problems = [problem for problem in environment.problems("validation") if len(chat.prompt(problem)) <= limit]
    if len(problems) < wanted:
        raise CaftError(
            f"curves.problems is {wanted}, but only {len(problems)} validation problems have at most {limit} tokens"
        )
    return problems[:wanted]


def _first_rollouts(run: RunFolder) -> list[Rollout]:
    if 1 in run.rollout_steps():
        return run.rollouts(1)
    message = f"{run.path} has lost its first step's rollouts, so its projection and gap are no longer measured"
    warnings.warn(message, CaftWarning, stacklevel=2)
    return []
