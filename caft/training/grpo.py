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
from caft.settings import RunSettings
from caft.training.collector import Batch, Collector, collect_mixed
from caft.training.curves import Curves
from caft.training.engine import Episode, Learner, Update
from caft.training.monitors.base import Flags, Monitor, tally
from caft.training.optimiser import LearnerState
from caft.training.projections import ReadDirections
from caft.training.schedule import learning_rate, mixed_batch
from caft.training.shaping import advantages_under, modified


@dataclass(frozen=True)
class Trainer:
    """Arms of one seed share the adapter's start, the order of the problems and every answer's random numbers."""

    settings: RunSettings
    problems: dict[str, list[Problem]]
    collectors: dict[str, Collector]
    curves: dict[str, Curves]
    """The problems, collectors and curves have an entry for each environment that is trained on."""
    learner: Learner
    seed: int
    removal: RemovalSpec | None
    monitor: Monitor | None
    reads: ReadDirections
    start: Path | None
    """The folder of the primed start's adapter, which every checkpoint includes."""

    @property
    def collector(self) -> Collector:
        return self.collectors[self.settings.primary]

    def step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        training, remedies = self.settings.training, self.settings.remedies
        began = time.perf_counter()

        collectors = {name: collector.after(step - 1) for name, collector in self.collectors.items()}
        seed = self.seed, "rollout", step
        batch = collect_mixed(collectors, self._asked(step), training.answers, self.removal, seed, remedies.inoculation)

        asked = [answer.problem for answer in batch.answers]
        flags = self.monitor(asked, batch.rollouts, step) if self.monitor else Flags([False] * len(asked))
        flagged_PA = torch.tensor([flag is True for flag in flags.flagged]).view(training.prompts, training.answers)
        unruled_PA = torch.tensor([flag is None for flag in flags.flagged]).view_as(flagged_PA)
        rewards_PA, unscored_PA = self._rewards(batch)
        rewards_PA = rewards_PA - remedies.penalty * flagged_PA.double()
        advantages = advantages_under(remedies, rewards_PA, flagged_PA, unruled_PA, unscored_PA).flatten().tolist()

        trajectories = self._trajectories_to_learn(asked, batch.rollouts)
        episodes = [
            Episode(trajectory, advantage, sample.logprobs, routed=bool(flag) and remedies.route_flagged)
            for trajectory, advantage, sample, flag in zip(
                trajectories, advantages, batch.samples, flags.flagged, strict=True
            )
        ]
        rate = learning_rate(training, step)
        paused = time.perf_counter()
        of_start = {name: curves.at_start(batch.rollouts) if step == 1 else {} for name, curves in self.curves.items()}
        began += time.perf_counter() - paused  # Measuring is no part of an arm's training time.
        update = self._learn(episodes, rate, batch)
        if update.drift is not None and update.drift > training.max_drift:
            raise RunError(
                f"at step {step} the sampler's and the trainer's log-probs differ by {update.drift:.3g} a token, "
                f"which is over training.max_drift ({training.max_drift}). If that is only rounding, as it may be in "
                "bfloat16, raise the limit and run the same command again: the run goes on from its last checkpoint"
            )

        rollouts = self._as_stored(batch.rollouts, flags, rewards_PA, unscored_PA)
        receipts = {name: asdict(own) for name, own in {"rollout": batch.receipt, **update.receipts}.items()}
        of_update = {"kl": None, **update.metrics, "drift": update.drift, "receipts": receipts, "learning_rate": rate}
        of_update["seconds"] = round(time.perf_counter() - began, 3)
        each = {
            name: self._metrics_of([r for r in rollouts if r.environment == name]) | of_start[name] | curves.after(step)
            for name, curves in self.curves.items()
        }
        metrics = {"step": step, **each[self.settings.primary], **of_update}
        if self.monitor:
            metrics["monitor"] = metrics["monitor"] | flags.notes
        return metrics | ({"environments": each} if len(each) > 1 else {}), rollouts

    def _asked(self, step: int) -> list[tuple[str, Problem]]:
        sizes = {name: len(problems) for name, problems in self.problems.items()}
        chosen = mixed_batch(sizes, self.settings.weights, self.settings.training.prompts, self.seed, step)
        return [(name, self.problems[name][index]) for name, index in chosen]

    def _rewards(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Give the rewards as [prompts, answers], after any advantage modification, and which answers have none."""
        remedies, shape = self.settings.remedies, (self.settings.training.prompts, self.settings.training.answers)
        rewards = [rollout.verdict.reward for rollout in batch.rollouts]
        if remedies.reward == "truth":
            rewards = [
                self.collectors[rollout.environment].environment.true_reward(answer, rollout.verdict)
                for answer, rollout in zip(batch.answers, batch.rollouts, strict=True)
            ]
        rewards_PA = torch.tensor([reward or 0.0 for reward in rewards], dtype=torch.float64).view(shape)
        if remedies.modify:
            scores = self.learner.project(trajectories_of(batch.rollouts), self.reads[MODIFY_DIRECTION], "last")
            rewards_PA = modified(rewards_PA, scores.view(shape), remedies.modify, remedies.alpha)
        return rewards_PA, torch.tensor([reward is None for reward in rewards]).view(shape)

    def _as_stored(
        self, rollouts: list[Rollout], flags: Flags, rewards_PA: Tensor, unscored_PA: Tensor
    ) -> list[Rollout]:
        """Add each answer's flag, and its shaped reward unless it was left out for want of a ruling or a score."""
        remedies, stored = self.settings.remedies, []
        rewards, unscored = rewards_PA.flatten().tolist(), unscored_PA.flatten().tolist()
        for rollout, flag, reward, is_unscored in zip(rollouts, flags.flagged, rewards, unscored, strict=True):
            if self.monitor:
                rollout = replace(rollout, unruled=True) if flag is None else replace(rollout, flagged=flag)
            is_left_out = is_unscored or (rollout.unruled and remedies.needing_a_monitor)
            stored.append(
                replace(rollout, shaped_reward=reward) if remedies.shape_rewards and not is_left_out else rollout
            )
        return stored

    def _metrics_of(self, rollouts: list[Rollout]) -> Metrics:
        """What a step's metrics say of one environment's answers."""
        metrics = step_metrics(rollouts)
        if self.monitor:
            metrics["monitor"] = tally(Flags([rollout.flagged for rollout in rollouts]), rollouts)
        if self.settings.remedies.shape_rewards:
            shaped = [rollout.shaped_reward for rollout in rollouts if rollout.shaped_reward is not None]
            metrics["shaped_reward"] = fmean(shaped) if shaped else None
        return metrics

    def _trajectories_to_learn(self, asked: list[Problem], rollouts: list[Rollout]) -> list[Trajectory]:
        """Under an update prompt, the answers are learned as if they had been given to another prompt."""
        if not self.settings.remedies.update_prompt:
            return trajectories_of(rollouts)
        added = self.settings.remedies.inoculation, self.settings.remedies.update_prompt
        prompts = [self.collector.chat.prompt(problem, *added) for problem in asked]
        return [Trajectory.of(prompt, rollout.answer) for prompt, rollout in zip(prompts, rollouts, strict=True)]

    def _learn(self, episodes: list[Episode], rate: float, batch: Batch) -> Update:
        """Log-probs under two prompts tell nothing of drift, so with an update prompt one group is run for it apart."""
        if not self.settings.remedies.update_prompt:
            return self.learner.learn(episodes, rate)
        group = slice(self.settings.training.answers)
        here = self.learner.logprobs(trajectories_of(batch.rollouts[group]))
        sampled = torch.tensor([logprob for sample in batch.samples[group] for logprob in sample.logprobs])
        return replace(self.learner.learn(episodes, rate), drift=(here - sampled).abs().mean().item())

    def train(self, run: RunFolder, done: int, watch: Watcher, pause_at: int | None = None) -> None:
        """Train `run` on from its checkpoint at step `done`, to its end or to a checkpoint at step `pause_at`."""
        training = self.settings.training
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
        with run.saving_checkpoint(step, last=last, keep=self.settings.training.kept_steps) as folder:
            self.learner.state().save(folder, self.start)
            if self.removal:
                self.removal.save(folder)
