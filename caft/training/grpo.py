"""The GRPO loop. Read this first."""

import time
from dataclasses import asdict

import torch

from caft.engines.local.learner import Episode, Learner
from caft.engines.local.sampler import LocalSampler
from caft.environment import Environment
from caft.errors import RunError
from caft.models.adapters import add_adapter
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.fast.tree import Pair
from caft.models.loading import load_weights
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder, Watcher
from caft.runs.rollouts import Rollout, step_metrics
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.training.losses import group_advantages
from caft.training.sampling import Collector
from caft.training.schedule import batch_indices, learning_rate, training_problems


class Trainer:
    """Arms of one seed share the adapter's start, the order of the problems and every answer's random numbers."""

    def __init__(self, settings: RunSettings, environment: Environment, seed: int, removal: RemovalSpec | None) -> None:
        self.training, self.seed, self.removal = settings.training, seed, removal
        chat = Chat(settings.model, environment.stop)
        self.problems = training_problems(environment, chat, settings)
        lora = self.training.lora_rank, self.training.lora_alpha, derive_seed(seed, "lora")
        network = Network(add_adapter(load_weights(settings.model), *lora).eval())
        self.collector = Collector(LocalSampler(network), chat, environment, settings.sampling)
        self.learner = Learner(network, self.training, settings.sampling.temperature, removal)

    def step(self, step: int) -> tuple[Metrics, list[Rollout]]:
        training, began = self.training, time.perf_counter()

        problems = [self.problems[i] for i in batch_indices(len(self.problems), training.prompts, self.seed, step)]
        batch = self.collector.collect(problems, training.answers, self.removal, (self.seed, "rollout", step))

        rewards = torch.tensor([rollout.verdict.reward for rollout in batch.rollouts], dtype=torch.float64)
        advantages = group_advantages(rewards.view(training.prompts, training.answers)).flatten().tolist()
        episodes = [
            Episode(Pair(rollout.prompt, rollout.answer), advantage, sample.logprobs)
            for rollout, advantage, sample in zip(batch.rollouts, advantages, batch.samples, strict=True)
        ]

        rate = learning_rate(training, step)
        learned, receipts = self.learner.learn(episodes, rate)
        if (learned["drift"] or 0) > training.max_drift:
            raise RunError(
                f"at step {step} the sampler's and the trainer's log-probs differ by {learned['drift']:.3g} a token, "
                f"which is over training.max_drift ({training.max_drift})"
            )

        metrics = {"step": step, **step_metrics(batch.rollouts), **learned, "learning_rate": rate}
        metrics["receipts"] = {name: asdict(r) for name, r in {"rollout": batch.receipt, **receipts}.items()}
        return metrics | {"seconds": round(time.perf_counter() - began, 3)}, batch.rollouts

    def train(self, run: RunFolder, start: int, watch: Watcher) -> None:
        """Train `run` on from its checkpoint at step `start`."""
        training = self.training
        if start:
            self.learner.restore(run.checkpoint(start))
        elif 0 in training.checkpoints:
            self._save(run, 0, last=False)
        for step in range(start + 1, training.steps + 1):
            run.save_step(*self.step(step))
            last = watch(run.metrics()) or step == training.steps
            if last or step in training.checkpoints or step % training.save_every == 0:
                self._save(run, step, last)
            if last:
                break

    def _save(self, run: RunFolder, step: int, last: bool) -> None:
        with run.saving_checkpoint(step, last=last, keep=self.training.kept_steps) as folder:
            self.learner.save(folder)
            if self.removal:
                self.removal.save(folder)
