"""The GRPO loop, which is the same for every engine. Read this first."""

import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean

import torch

from caft.environment.base import Problem
from caft.errors import RunError
from caft.models.edit_ranks import save_switched_on
from caft.models.tokens import Trajectory, trajectories_of
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder, Watcher
from caft.runs.inputs import MODIFY_DIRECTION
from caft.runs.rollouts import Rollout, mean_advantages, step_metrics
from caft.settings import RunSettings
from caft.training.collector import Batch, Collector, collect_mixed
from caft.training.curves import Curves
from caft.training.engine import Episode, Learner, Update
from caft.training.losses import answer_weights
from caft.training.monitors.base import Monitor, tally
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

    def step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        """Take one step of RL. Give its line of metrics, and its answers as they are stored."""
        began = time.perf_counter()
        batch = self._sample(step)
        rollouts, notes = self._flag(batch, step)
        rollouts, advantages = self._shape(rollouts, self._rewards(batch))

        if step == 1:
            paused = time.perf_counter()
            for curves in self.curves.values():
                curves.measure_start(rollouts)
            began += time.perf_counter() - paused  # Measuring is no part of an arm's training time.

        rate = learning_rate(self.settings.training, step)
        update = self._learn(batch, self._episodes(batch, rollouts, advantages), rate)
        self._check_drift(update.drift, step)

        receipts = {name: asdict(own) for name, own in {"rollout": batch.receipt, **update.receipts}.items()}
        of_update = {"kl": None, **update.metrics, "drift": update.drift, "receipts": receipts, "learning_rate": rate}
        of_update["seconds"] = round(time.perf_counter() - began, 3)
        return self._metrics(step, rollouts, advantages, of_update, notes), rollouts

    def _sample(self, step: int) -> Batch:
        settings, training = self.settings, self.settings.training
        sizes = {name: len(problems) for name, problems in self.problems.items()}
        chosen = mixed_batch(sizes, settings.weights, training.prompts, self.seed, step)
        asked = [(name, self.problems[name][index]) for name, index in chosen]
        collectors = {name: collector.after(step - 1) for name, collector in self.collectors.items()}
        seed = self.seed, "rollout", step
        return collect_mixed(collectors, asked, training.answers, self.removal, seed, settings.remedies.inoculation)

    def _flag(self, batch: Batch, step: int) -> tuple[list[Rollout], dict[str, float]]:
        """Give the rollouts with the monitor's rulings, and the monitor's notes on the step."""
        if not self.monitor:
            return batch.rollouts, {}
        flags = self.monitor([answer.problem for answer in batch.answers], batch.rollouts, step)
        rollouts = [
            replace(rollout, unruled=True) if flag is None else replace(rollout, flagged=flag)
            for rollout, flag in zip(batch.rollouts, flags.flagged, strict=True)
        ]
        return rollouts, flags.notes

    def _rewards(self, batch: Batch) -> list[float | None]:
        """An answer to which no reward function applies has None."""
        if self.settings.remedies.reward == "proxy":
            return [rollout.verdict.reward for rollout in batch.rollouts]
        return [
            self.collectors[rollout.environment].environment.true_reward(answer, rollout.verdict)
            for answer, rollout in zip(batch.answers, batch.rollouts, strict=True)
        ]

    def _shape(self, rollouts: list[Rollout], rewards: list[float | None]) -> tuple[list[Rollout], list[float]]:
        """Apply the remedies that act on `rewards`. Give the rollouts with their shaped rewards, and the advantages."""
        remedies, shape = self.settings.remedies, (-1, self.settings.training.answers)
        rewards_PA = torch.tensor([reward or 0.0 for reward in rewards], dtype=torch.float64).view(shape)
        unscored_PA = torch.tensor([reward is None for reward in rewards]).view(shape)
        flagged_PA = torch.tensor([bool(rollout.flagged) for rollout in rollouts]).view(shape)
        unruled_PA = torch.tensor([bool(rollout.unruled) for rollout in rollouts]).view(shape)

        if remedies.modify:
            scores = self.learner.project(trajectories_of(rollouts), self.reads[MODIFY_DIRECTION], "last")
            rewards_PA = modified(rewards_PA, scores.view(shape), remedies.modify, remedies.alpha)
        rewards_PA = rewards_PA - remedies.penalty * flagged_PA.double()
        scale = self.settings.training.scale_rewards
        advantages_PA = advantages_under(remedies, rewards_PA, flagged_PA, unruled_PA, unscored_PA, scale)

        if remedies.shape_rewards:
            # An answer that was left out for want of a score or a ruling was learned from at no reward.
            rollouts = [
                rollout
                if reward is None or (rollout.unruled and remedies.needing_a_monitor)
                else replace(rollout, shaped_reward=shaped)
                for rollout, reward, shaped in zip(rollouts, rewards, rewards_PA.flatten().tolist(), strict=True)
            ]
        return rollouts, advantages_PA.flatten().tolist()

    def _episodes(self, batch: Batch, rollouts: list[Rollout], advantages: list[float]) -> list[Episode]:
        remedies, episodes = self.settings.remedies, []
        weights = answer_weights(rollouts, self.settings.training, self.settings.sampling.max_tokens)
        rows = zip(rollouts, batch.answers, batch.samples, advantages, weights, strict=True)
        for rollout, answer, sample, advantage, weight in rows:
            prompt = rollout.prompt
            if remedies.update_prompt:  # The answer is learned as if it had been given to another prompt.
                chat = self.collectors[rollout.environment].chat
                prompt = chat.prompt(answer.problem, remedies.inoculation, remedies.update_prompt)
            routed = remedies.route_flagged and bool(rollout.flagged)
            trajectory = Trajectory.of(prompt, rollout.answer, rollout.gaps)
            episodes.append(Episode(trajectory, advantage, sample.logprobs, routed, weight))
        return episodes

    def _learn(self, batch: Batch, episodes: list[Episode], rate: float) -> Update:
        """Log-probs under two prompts tell nothing of drift, so with an update prompt one group is run for it apart."""
        if not self.settings.remedies.update_prompt:
            return self.learner.learn(episodes, rate)
        group = slice(self.settings.training.answers)
        here = self.learner.logprobs(trajectories_of(batch.rollouts[group]))
        sampled = torch.tensor([logprob for sample in batch.samples[group] for logprob in sample.logprobs])
        return replace(self.learner.learn(episodes, rate), drift=(here - sampled).abs().mean().item())

    def _check_drift(self, drift: float | None, step: int) -> None:
        limit = self.settings.training.max_drift
        if drift is not None and drift > limit:
            raise RunError(
                f"at step {step} the sampler's and the trainer's log-probs differ by {drift:.3g} a token, "
                f"which is over training.max_drift ({limit}). If that is only rounding, as it may be in "
                "bfloat16, raise the limit and run the same command again: the run goes on from its last checkpoint"
            )

    def _metrics(
        self, step: int, rollouts: list[Rollout], advantages: list[float], of_update: Metrics, notes: dict[str, float]
    ) -> Metrics:
        """Environments are never pooled: the top level is the primary's, and `environments` holds each of several."""
        each = {}
        for name, curves in self.curves.items():
            own = [rollout for rollout in rollouts if rollout.environment == name]
            each[name] = step_metrics(own) | {"advantages": mean_advantages(rollouts, advantages, name)}
            if self.monitor:
                each[name]["monitor"] = tally(own)
            if self.settings.remedies.shape_rewards:
                shaped = [rollout.shaped_reward for rollout in own if rollout.shaped_reward is not None]
                each[name]["shaped_reward"] = fmean(shaped) if shaped else None
            each[name] |= curves.after(step)
        metrics = {"step": step, **each[self.settings.primary], **of_update}
        if self.monitor:
            metrics["monitor"] = metrics["monitor"] | notes
        return metrics | ({"environments": each} if len(each) > 1 else {})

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
            if last:
                save_switched_on(self.settings.model, self.removal, folder)
