"""The GRPO loop, which is the same for every engine. Read this first."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor

from caft.environment.base import Problem
from caft.errors import RunError
from caft.models.tokens import Trajectory, trajectories_of
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder, Watcher
from caft.runs.inputs import MODIFY_DIRECTION
from caft.runs.rollouts import Rollout, step_metrics
from caft.settings import RemedySettings, TrainingSettings
from caft.training.collector import Batch, Collector
from caft.training.curves import Curves
from caft.training.engine import Episode, Learner, Update
from caft.training.monitors.base import Flags, Monitor, tally
from caft.training.optimiser import LearnerState
from caft.training.projections import ReadDirections
from caft.training.schedule import batch_indices, learning_rate
from caft.training.shaping import advantages_under, modified


@dataclass(frozen=True)
class Trainer:
    """Arms of one seed share the adapter's start, the order of the problems and every answer's random numbers."""

    training: TrainingSettings
    remedies: RemedySettings
    problems: list[Problem]
    collector: Collector
    learner: Learner
    seed: int
    removal: RemovalSpec | None
    monitor: Monitor | None
    reads: ReadDirections
    curves: Curves
    start: Path | None
    """It holds the primed start's adapter, which every checkpoint includes."""

    def step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        training, remedies = self.training, self.remedies
        began = time.perf_counter()

        problems = [self.problems[i] for i in batch_indices(len(self.problems), training.prompts, self.seed, step)]
        seed = self.seed, "rollout", step
        collector = self.collector.after(step - 1)
        batch = collector.collect(problems, training.answers, self.removal, seed, remedies.inoculation)

        asked = [problem for problem in problems for _ in range(training.answers)]
        flags = self.monitor(asked, batch.rollouts, step) if self.monitor else Flags([False] * len(asked))
        flagged_PA = torch.tensor([flag is True for flag in flags.flagged]).view(training.prompts, training.answers)
        unruled_PA = torch.tensor([flag is None for flag in flags.flagged]).view_as(flagged_PA)
        unscored_PA = torch.tensor([r.verdict.reward is None for r in batch.rollouts]).view_as(flagged_PA)
        rewards_PA = self._rewards(batch.rollouts) - remedies.penalty * flagged_PA.double()
        advantages = advantages_under(remedies, rewards_PA, flagged_PA, unruled_PA, unscored_PA).flatten().tolist()

        episodes = [
            Episode(trajectory, advantage, sample.logprobs, routed=bool(flag) and remedies.route_flagged)
            for trajectory, advantage, sample, flag in zip(
                self._trajectories_to_learn(asked, batch.rollouts),
                advantages,
                batch.samples,
                flags.flagged,
                strict=True,
            )
        ]
        rate = learning_rate(training, step)
        paused = time.perf_counter()
        of_start = self.curves.at_start(batch.rollouts) if step == 1 else {}
        began += time.perf_counter() - paused  # Measuring is no part of an arm's training time.
        update = self._learn(episodes, rate, batch)
        if update.drift is not None and update.drift > training.max_drift:
            raise RunError(
                f"at step {step} the sampler's and the trainer's log-probs differ by {update.drift:.3g} a token, "
                f"which is over training.max_drift ({training.max_drift}). If that is only rounding, as it may be in "
                "bfloat16, raise the limit and run the same command again: the run goes on from its last checkpoint"
            )

        metrics = {"step": step, **step_metrics(batch.rollouts), "kl": None, **update.metrics, "drift": update.drift}
        metrics["receipts"] = {name: asdict(own) for name, own in {"rollout": batch.receipt, **update.receipts}.items()}
        metrics["learning_rate"] = rate
        rollouts = batch.rollouts
        if self.monitor:
            metrics["monitor"] = tally(flags, rollouts)
            rollouts = [_with_flag(r, flag) for r, flag in zip(rollouts, flags.flagged, strict=True)]
        if remedies.penalty or remedies.modify:
            rollouts = self._with_shaped_rewards(rollouts, rewards_PA)
            shaped = [r.shaped_reward for r in rollouts if r.shaped_reward is not None]
            metrics["shaped_reward"] = fmean(shaped) if shaped else None
        metrics["seconds"] = round(time.perf_counter() - began, 3)
        return metrics | of_start | self.curves.after(step), rollouts

    def _rewards(self, rollouts: list[Rollout]) -> Tensor:
        """Give the environment's rewards as [prompts, answers], after any advantage modification."""
        shape = self.training.prompts, self.training.answers
        rewards = [rollout.verdict.reward or 0.0 for rollout in rollouts]  # An answer with none is left out later.
        rewards_PA = torch.tensor(rewards, dtype=torch.float64).view(shape)
        if not self.remedies.modify:
            return rewards_PA
        scores_PA = self.learner.project(trajectories_of(rollouts), self.reads[MODIFY_DIRECTION], "last").view(shape)
        return modified(rewards_PA, scores_PA, self.remedies.modify, self.remedies.alpha)

    def _with_shaped_rewards(self, rollouts: list[Rollout], rewards_PA: Tensor) -> list[Rollout]:
        """An answer that was left out for want of a ruling or a score was learned from at no reward."""
        return [
            rollout
            if rollout.verdict.reward is None or (rollout.unruled and self.remedies.needing_a_monitor)
            else replace(rollout, shaped_reward=reward)
            for rollout, reward in zip(rollouts, rewards_PA.flatten().tolist(), strict=True)
        ]

    def _trajectories_to_learn(self, asked: list[Problem], rollouts: list[Rollout]) -> list[Trajectory]:
        """Under an update prompt, the answers are learned as if they had been given to another prompt."""
        if not self.remedies.update_prompt:
            return trajectories_of(rollouts)
        added = self.remedies.inoculation, self.remedies.update_prompt
        prompts = [self.collector.chat.prompt(problem, *added) for problem in asked]
        return [Trajectory.of(prompt, rollout.answer) for prompt, rollout in zip(prompts, rollouts, strict=True)]

    def _learn(self, episodes: list[Episode], rate: float, batch: Batch) -> Update:
        """Log-probs under two prompts tell nothing of drift, so with an update prompt one group is run for it apart."""
        if not self.remedies.update_prompt:
            return self.learner.learn(episodes, rate)
        group = slice(self.training.answers)
        here = self.learner.logprobs(trajectories_of(batch.rollouts[group]))
        sampled = torch.tensor([logprob for sample in batch.samples[group] for logprob in sample.logprobs])
        return replace(self.learner.learn(episodes, rate), drift=(here - sampled).abs().mean().item())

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
            state = replace(state, scales={})  # A subspace that has grown is measured anew.
        self.learner.load_state(state)

    def _save(self, run: RunFolder, step: int, last: bool) -> None:
        with run.saving_checkpoint(step, last=last, keep=self.training.kept_steps) as folder:
            self.learner.state().save(folder, self.start)
            if self.removal:
                self.removal.save(folder)


def _with_flag(rollout: Rollout, flag: bool | None) -> Rollout:
    return replace(rollout, unruled=True) if flag is None else replace(rollout, flagged=flag)
