"""The supervised loop, of priming, distilling and `caft sft`. They differ in their lessons and in each token's loss."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from caft.models.adapters import save_adapter
from caft.models.devices import using_threads
from caft.models.edit_ranks import save_switched_on
from caft.models.fast.head import Head
from caft.models.fast.network import Network, Packed
from caft.models.tokens import Trajectory
from caft.removal.applying import hook_for, keep_removed
from caft.removal.hook import Hook
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Metrics, RunFolder
from caft.runs.record import RunRecord
from caft.runs.supervised import SupervisedFolder
from caft.settings import TrainingSettings
from caft.training.optimiser import AdapterOptimiser, LearnerState
from caft.training.schedule import batch_indices

_BETAS = (0.9, 0.999)
_MAX_GRAD_NORM = 1.0


class SftExample(NamedTuple):
    """Answers that are always taught in the same step, each with the weight of its tokens."""

    trajectories: tuple[Trajectory, ...]
    weights: tuple[float, ...]

    @classmethod
    def of(cls, *trajectories: Trajectory) -> "SftExample":
        return cls(trajectories, (1.0,) * len(trajectories))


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
    """Trains the adapter of `network` in place, on the weighted mean of a loss over the masked tokens.

    The loss is the cross-entropy under `removal` or, with a `teacher`, KL(teacher ‖ network) over the whole vocabulary.
    """

    network: Network
    training: TrainingSettings
    """Only its keys for memory and for saving are read."""
    removal: RemovalSpec | None = None
    teacher: Network | None = None
    """A frozen copy, which alone has the removal on. With the student's own weights, the target would keep moving."""

    def train(self, schedule: SftSchedule, run: RunFolder, watch: Callable[[Metrics], None]) -> None:
        """Teach what is left of `schedule`, going on from the last checkpoint in `run`."""
        optimiser = self.new_optimiser()
        if done := run.rewind():
            optimiser.load_state(LearnerState.load(run.checkpoint(done)))
        for step in range(done + 1, schedule.steps + 1):
            metrics = self._step(schedule, step, optimiser)
            run.save_metrics(metrics)
            watch(metrics)
            if step % self.training.save_every == 0 or step == schedule.steps:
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
        if not self.teacher:
            keep_removed(self.network.model, self.removal)
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate, "receipt": asdict(receipt)}

    @torch.no_grad()
    def mean_loss(self, lessons: Sequence[SftExample]) -> float:
        """The loss on `lessons`, with nothing learned."""
        return self._run(lessons)[0]

    def _step(self, schedule: SftSchedule, step: int, optimiser: AdapterOptimiser) -> Metrics:
        began = time.perf_counter()
        size = min(schedule.batch, len(schedule.lessons))
        lessons = [
            schedule.lessons[index] for index in schedule.order(len(schedule.lessons), size, schedule.seed, step)
        ]
        rate = schedule.learning_rate * (1 - (step - 1) / schedule.steps)
        metrics = {"step": step, **self.learn(lessons, rate, optimiser)}
        return metrics | {"seconds": round(time.perf_counter() - began, 3)}

    def _run(self, lessons: Sequence[SftExample]) -> tuple[float, Receipt]:
        """Give the loss, however it is cut into micro-batches. Where gradients are on, they are accumulated."""
        trajectories = [trajectory for lesson in lessons for trajectory in lesson.trajectories]
        weights = [weight for lesson in lessons for weight in lesson.weights]
        tokens = sum(weight * len(trajectory.answer) for trajectory, weight in zip(trajectories, weights, strict=True))
        total = 0.0
        receipts = Receipt()
        with hook_for((self.teacher or self.network).model, self.removal) as hook, self.network.fused():
            for indices, packed in self.network.passes(trajectories, hook.scope, self.training.micro_batch_tokens):
                losses = self._losses(packed, hook)
                receipts += packed.check_receipt("teacher" if self.teacher else "update", hook)
                by_token = torch.tensor([weights[index] for index in indices for _ in trajectories[index].answer])
                loss = (losses * by_token.to(losses.device)).sum() / tokens
                if torch.is_grad_enabled():
                    loss.backward()
                total += loss.item()
        return total, receipts

    def _losses(self, packed: Packed, hook: Hook) -> Tensor:
        if not self.teacher:
            return -self.network.logprobs(packed, hook)
        distinct, rows = torch.cat(packed.predictors).to(self.network.device).unique(return_inverse=True)
        with torch.no_grad():
            targets = self.teacher.states(packed, hook)[distinct]
        states = self.network.states(packed, Hook(self.network.model, None))[distinct]
        return self._head.kl(targets, states)[rows]

    @cached_property
    def _head(self) -> Head:
        return self.network.head.in_float32()  # In bfloat16 the logits' rounding would be most of a small KL.


SftJob = tuple[SupervisedTrainer, SftSchedule, Callable[[], dict[str, Any]]]
"""A trainer, what it is to teach, and a function that gives the result once it has."""


def train_supervised(
    folder: SupervisedFolder,
    record: Callable[[], RunRecord],
    load: Callable[[], SftJob],
    watch: Callable[[Metrics], None],
    *,
    wait: bool = False,
) -> dict[str, Any]:
    """Train what is left in `folder`, and give its result. With `wait`, another process at it is waited for.

    `record` is called once the folder is claimed, and `load` only if there is something left to train.
    """
    with folder.claimed(wait=wait):
        wanted = record()
        threads = folder.check_same(wanted.to_json()).threads
        if not folder.is_finished():
            with using_threads(threads):
                trainer, schedule, result = load()
                trainer.train(schedule, folder, watch)
                with folder.finishing(result()) as finished:
                    save_adapter(trainer.network.model, finished)
                    if trainer.removal and not trainer.teacher:
                        trainer.removal.save(finished)
                        save_switched_on(wanted.model, trainer.removal, finished)
        return folder.result()
