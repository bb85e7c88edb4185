"""Fade's term in someone else's update. It is a mean over all the update's edited tokens, in every process."""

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
from caft.training.fading import relative_energy, scales_from


class Fader:
    def __init__(self, weight: float, passes: Passes, accelerator: Any) -> None:
        self.weight = weight
        self.scales: dict[int, float] = {}
        """It holds each block's c₀, once that has been measured or read from a checkpoint."""
        self._passes = passes
        self._accelerator = accelerator
        self._tokens: float | None = None
        self._shares: list[float] = []  # It holds each micro-batch's share of this step's term.
        self._of_steps: list[float] = []

    def prepare(self, model: Any, window: Window) -> None:
        """Count the tokens of the update that is under way. The first that has any also takes a pass for the scales."""
        tokens = int(self._total(sum(self._counted_in(batch) for batch in window.batches)))
        self._tokens = tokens * window.per_update / len(window.batches)
        if tokens and not self.scales:
            parts = [self._energies_of(model, batch) for batch in window.batches]
            totals = {block: self._total(sum(float(part[block]) for part in parts)) for block in parts[0]}
            self.scales = scales_from([totals], tokens)

    def term(self, energies: dict[int, Tensor]) -> Tensor | float:
        """Give what to add to a micro-batch's loss, just before accelerate takes its gradient."""
        if self._tokens is None or not energies:
            raise CaftError("fade needs the update's first pass to be made in `compute_loss`, on the trainer's batch")
        if not self._tokens:  # GRPO may have masked every answer.
            self._shares.append(0.0)
            return 0.0
        share = relative_energy(energies, self.scales, self._tokens)
        if not share.requires_grad:
            raise CaftError(
                "fade has no gradient: nothing at or below the direction's blocks is trained or, in an older "
                "transformers, checkpointing needs use_reentrant=False"
            )
        self._shares.append(share.item())
        # Gradients are averaged over the processes, and over any steps that accelerate itself accumulates.
        accelerator = self._accelerator
        accumulated = 1 if accelerator.distributed_type == "DEEPSPEED" else accelerator.gradient_accumulation_steps
        return self.weight * accelerator.num_processes * accumulated * share

    def end_step(self) -> None:
        shares, self._shares = self._shares, []
        if not shares:
            raise ReceiptError("this step lacks fade's term, which is added in `accelerator.backward`: call that")
        self._of_steps.append(self._total(sum(shares)))

    def take_mean(self) -> float | None:
        """Give the term before its weight, over the steps since this was last asked."""
        steps, self._of_steps = self._of_steps, []
        return fmean(steps) if steps else None

    def _counted_in(self, batch: Batch) -> int:
        counted = faded_in(batch, self._passes.spec.scope)
        if counted is None:
            raise CaftError("fade counts an update's tokens by their labels, and this batch has no `labels`")
        return int(counted.sum())

    @torch.no_grad()
    def _energies_of(self, model: Any, batch: Batch) -> dict[int, Tensor]:
        """The pass leaves the random numbers as they were, so that dropout is the same with fade and without."""
        device = self._accelerator.device
        batch = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in batch.items()}
        inputs = {key: value for key, value in batch.items() if key not in LABELS} | {"use_cache": False}
        if "logits_to_keep" in inspect.signature(type(language_model(model)).forward).parameters:
            inputs["logits_to_keep"] = 1
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._passes.on(batch), patched(self._passes, no_gradient_name="fade scale"):
            model(**inputs)
        return self._passes.energies

    def _total(self, own: float) -> float:
        """Sum a number over the processes."""
        accelerator = self._accelerator
        if accelerator.num_processes == 1:
            return own
        return float(accelerator.reduce(torch.tensor(own, dtype=torch.float64, device=accelerator.device), "sum"))
