"""The supervised loop, of priming, distilling and `caft sft`. They differ in their lessons and in each token's loss."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from caft.models.fast.lora import fused
from caft.models.fast.network import Network, Packed
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from caft.removal.positions import Scope
from caft.removal.receipts import Receipt
from caft.runs.folder import Metrics, RunFolder
from caft.settings import TrainingSettings
from caft.training.optimiser import AdapterOptimiser, LearnerState
from caft.training.schedule import batch_indices

_BETAS = (0.9, 0.999)
_MAX_GRAD_NORM = 1.0

TokenLosses = Callable[[Packed], tuple[Tensor, Receipt]]
"""A function that runs a pass, and gives a loss for every answer token and the receipt of any removal."""


class SftExample(NamedTuple):
    """Answers that are always taught in the same step, each with the weight of its tokens."""

    trajectories: tuple[Trajectory, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, *trajectories: Trajectory) -> "SftExample":
        return cls(trajectories, (1.0,) * len(trajectories))


def cross_entropy(network: Network, hook: Hook) -> TokenLosses:
    """The ordinary loss, under a `hook` that has been entered."""
    return lambda packed: (-network.logprobs(packed, hook), packed.check_receipt("update", hook))


class SftSchedule(NamedTuple):
    """What is taught, and how. The learning rate falls in a line, and reaches 0 just after the last step."""

    lessons: Sequence[SftExample]
    steps: int
    batch: int
    """A step takes this many lessons, or all of them if there are fewer."""
    learning_rate: float
    seed: int
    order: Callable[[int, int, int, int], list[int]] = batch_indices


@dataclass(frozen=True)
class SupervisedTrainer:
    """It trains the adapter of `network` in place, on the weighted mean of `losses` over answer tokens."""

    network: Network
    losses: TokenLosses
    training: TrainingSettings
    """Only its keys for memory and for saving are read."""
    scope: Scope = "response"
    """It is the scope of any removal that `losses` runs, which decides what prefixes can be shared."""

    def train(self, course: SftSchedule, run: RunFolder, watch: Callable[[Metrics], None]) -> None:
        """Teach what is left of `course`, going on from the last checkpoint in `run`."""
        optimiser = self.new_optimiser()
        if done := run.rewind():
            optimiser.load_state(LearnerState.load(run.checkpoint(done)))
        for step in range(done + 1, course.steps + 1):
            metrics = self._step(course, step, optimiser)
            run.save_metrics(metrics)
            watch(metrics)
            if step % self.training.save_every == 0 or step == course.steps:
                with run.saving_checkpoint(step, last=False, keep=()) as folder:
                    optimiser.state().save(folder)

    def new_optimiser(self) -> AdapterOptimiser:
        """This also makes the network ready for training."""
        if self.training.gradient_checkpointing:
            self.network.enable_checkpointing()
        return AdapterOptimiser(self.network.model, _BETAS, 0.0, _MAX_GRAD_NORM)

    def learn(self, lessons: Sequence[SftExample], rate: float, optimiser: AdapterOptimiser) -> Metrics:
        """Take one optimiser step on `lessons`."""
        optimiser.zero_grad()
        loss, receipt = self._run(lessons)
        norm = optimiser.step(loss, rate)
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, "receipt": asdict(receipt)}

    @torch.no_grad()
    def mean_loss(self, lessons: Sequence[SftExample]) -> float:
        """The loss on `lessons`, with nothing learned."""
        return self._run(lessons)[0]

    def _step(self, course: SftSchedule, step: int, optimiser: AdapterOptimiser) -> Metrics:
        began = time.perf_counter()
        size = min(course.batch, len(course.lessons))
        lessons = [course.lessons[index] for index in course.order(len(course.lessons), size, course.seed, step)]
        rate = course.learning_rate * (1 - (step - 1) / course.steps)
        metrics = {"step": step, **self.learn(lessons, rate, optimiser)}
        return metrics | {"seconds": round(time.perf_counter() - began, 3)}

    def _run(self, lessons: Sequence[SftExample]) -> tuple[float, Receipt]:
        """Give the loss, however it is cut into micro-batches. Where gradients are on, they are accumulated."""
        trajectories = [trajectory for lesson in lessons for trajectory in lesson.trajectories]
        weights = [weight for lesson in lessons for weight in lesson.weights]
        tokens = sum(weight * len(trajectory.answer) for trajectory, weight in zip(trajectories, weights, strict=True))
        total = 0.0
        receipts = Receipt()
        with fused(self.network.blocks):
            for indices, packed in self.network.passes(trajectories, self.scope, self.training.micro_batch_tokens):
                losses, receipt = self.losses(packed)
                by_token = torch.tensor([weights[index] for index in indices for _ in trajectories[index].answer])
                loss = (losses * by_token.to(losses.device)).sum() / tokens
                if torch.is_grad_enabled():
                    loss.backward()
                total += loss.item()
                receipts += receipt
        return total, receipts
