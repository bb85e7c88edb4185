"""The stream terms, such as fade, in someone else's update. Each is a mean over its tokens in every process."""

import inspect
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from caft.errors import CaftError, ReceiptError
from caft.integrations.batches import LABELS, Batch, faded_in
from caft.integrations.passes import Passes
from caft.integrations.trainers import Window
from caft.patching import patched
from caft.removal.anatomy import language_model
from caft.training.losses import ByBlock


class UpdateTerms:
    def __init__(self, passes: Passes, accelerator: Any) -> None:
        self._terms = passes.terms
        self._passes = passes
        self._accelerator = accelerator
        self._tokens: float | None = None
        self._were_added = False
        self._of_steps: list[dict[str, float]] = []

    def prepare(self, model: Any, window: Window) -> None:
        """Count the tokens of the update that is under way. The first that has any also takes a pass for the scales."""
        tokens = int(self._total(sum(self._counted_in(batch) for batch in window.batches)))
        self._tokens = tokens * window.per_update / len(window.batches)
        if tokens and self._terms.lacks_scales:
            parts = [self._sums_of(model, batch) for batch in window.batches]
            totals = {
                name: {block: self._total(sum(float(part[name][block]) for part in parts)) for block in blocks}
                for name, blocks in parts[0].items()
            }
            self._terms.measure_scales([totals], tokens)

    def add_to(self, loss: Tensor, sums: ByBlock) -> Tensor:
        """Give a micro-batch's loss with the terms, just before accelerate takes its gradient."""
        if self._tokens is None or not sums:
            raise CaftError("fade needs the update's first pass to be made in `compute_loss`, on the trainer's batch")
        self._were_added = True
        if not self._tokens:  # GRPO may have masked every answer.
            return loss
        # Gradients are averaged over the processes, and over any steps that accelerate itself accumulates.
        accelerator = self._accelerator
        accumulated = 1 if accelerator.distributed_type == "DEEPSPEED" else accelerator.gradient_accumulation_steps
        shares = self._terms.stream_shares(sums, self._tokens)
        return self._terms.add(loss, shares, accelerator.num_processes * accumulated)

    def end_step(self) -> None:
        if not self._were_added:
            raise ReceiptError("this step lacks fade's term, which is added in `accelerator.backward`: call that")
        self._were_added = False
        self._of_steps.append({name: self._total(own) for name, own in self._terms.take_totals().items()})

    def take_means(self) -> dict[str, float]:
        """Give each term before its weight, over the steps since this was last asked."""
        steps, self._of_steps = self._of_steps, []
        return {name: fmean(step[name] for step in steps) for name in steps[0]} if steps else {}

    def _counted_in(self, batch: Batch) -> int:
        counted = faded_in(batch, self._passes.spec.scope)
        if counted is None:
            raise CaftError("fade counts an update's tokens by their labels, and this batch has no `labels`")
        return int(counted.sum())

    @torch.no_grad()
    def _sums_of(self, model: Any, batch: Batch) -> ByBlock:
        """The pass leaves the random numbers as they were, so that dropout is the same with fade and without."""
        device = self._accelerator.device
        batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
        inputs = {key: value for key, value in batch.items() if key not in LABELS} | {"use_cache": False}
        if "logits_to_keep" in inspect.signature(type(language_model(model)).forward).parameters:
            inputs["logits_to_keep"] = 1
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._passes.on(batch), patched(self._passes, no_gradient_name="fade scale"):
            model(**inputs)
        return self._passes.sums

    def _total(self, own: float) -> float:
        """Sum a number over the processes."""
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return own
        return float(accelerator.reduce(torch.tensor(own, dtype=torch.float64, device=accelerator.device), "sum"))
