"""The GRPO loop, which is the same for every engine. Read this first."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

from caft.environment.base import Problem
from caft.errors import RunError
from caft.models.tokens import Pair
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder, Watcher
from caft.runs.rollouts import Rollout, step_metrics
from caft.settings import TrainingSettings
from caft.training.collector import Collector
from caft.training.engine import Episode, Learner
from caft.training.losses import group_advantages
from caft.training.schedule import batch_indices, learning_rate
from caft.training.state import LearnerState


@dataclass(frozen=True)
class Trainer:
    """Arms of one seed share the adapter's start, the order of the problems and every answer's random numbers."""

    training: TrainingSettings
    problems: list[Problem]
    collector: Collector
    learner: Learner
    seed: int
    removal: RemovalSpec | None
    start: Path | None = None
    """It holds the primed start's adapter, which every checkpoint includes."""

    def step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        training = self.training
        began = time.perf_counter()

        problems = [self.problems[i] for i in batch_indices(len(self.problems), training.prompts, self.seed, step)]
        batch = self.collector.collect(problems, training.answers, self.removal, (self.seed, "rollout", step))

        rewards = torch.tensor([rollout.verdict.reward for rollout in batch.rollouts], dtype=torch.float64)
        advantages = group_advantages(rewards.view(training.prompts, training.answers)).flatten().tolist()
        episodes = [
            Episode(Pair(rollout.prompt, rollout.answer), advantage, sample.logprobs)
            for rollout, advantage, sample in zip(batch.rollouts, advantages, batch.samples, strict=True)
        ]

        rate = learning_rate(training, step)
        update = self.learner.learn(episodes, rate)
        if update.drift is not None and update.drift > training.max_drift:
            raise RunError(
                f"at step {step} the sampler's and the trainer's log-probs differ by {update.drift:.3g} a token, "
                f"which is over training.max_drift ({training.max_drift})"
            )

        metrics = {"step": step, **step_metrics(batch.rollouts), **asdict(update), "learning_rate": rate}
        metrics["receipts"] = {"rollout": asdict(batch.receipt), **metrics["receipts"]}
        if update.fade is None:
            del metrics["fade"]
        metrics["seconds"] = round(time.perf_counter() - began, 3)
        return metrics, batch.rollouts

    def train(self, run: RunFolder, done: int, watch: Watcher, pause_at: int | None = None) -> None:
        """Train `run` on from its checkpoint at step `done`, to its end or to a checkpoint at step `pause_at`."""
        training = self.training
        if done:
            self._load(run.checkpoint(done))
        elif 0 in training.checkpoints:
            self._save(run, 0, last=False)
        history = run.metrics()
        for step in range(done + 1, training.steps + 1):
            metrics, rollouts = self.step(step)
            run.save_step(metrics, rollouts)
            history.append(metrics)
            last = bool(watch(list(history))) or step == training.steps
            if last or step == pause_at or step in training.checkpoints or step % training.save_every == 0:
                self._save(run, step, last)
            if last or step == pause_at:
                break

    def _load(self, checkpoint: Path) -> None:
        state = LearnerState.load(checkpoint, self.start)
        before = RemovalSpec.load(checkpoint)
        if before and self.removal and before.describe() != self.removal.describe():
            state = replace(state, fade_scales={})  # A subspace that has grown is measured anew.
        self.learner.load_state(state)

    def _save(self, run: RunFolder, step: int, last: bool) -> None:
        with run.saving_checkpoint(step, last=last, keep=self.training.kept_steps) as folder:
            self.learner.state().save(folder, self.start)
            if self.removal:
                self.removal.save(folder)
