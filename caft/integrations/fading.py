"""Fade's term in someone else's update. It is a mean over all the update's edited tokens, in every process."""

import inspect
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from caft.errors import CaftError
from caft.integrations.batches import Batch, edited_in_update, predictors_of
from caft.integrations.passes import Passes
from caft.integrations.trainers import Window
from caft.removal.anatomy import language_model
from caft.training.fading import relative_energy, scales_from

_NOT_INPUTS = ("labels", "shift_labels")


class Fader:
    def __init__(self, weight: float, passes: Passes, accelerator: Any) -> None:
        self.weight = weight
        self.scales: dict[int, float] = {}
        """It holds each block's c₀, once that has been measured or read from a checkpoint."""
        self._passes = passes
        self._accelerator = accelerator
        self._tokens = 0.0
        self._of_step = 0.0
        self._of_steps: list[float] = []

    def prepare(self, model: Any, window: Window) -> None:
        """Count the tokens of the update that is under way. The first update also takes a pass for the scales."""
        masks = [self._mask_of(batch) for batch in window.batches]
        tokens = int(self._total(sum(mask.sum() for mask in masks)))
        self._tokens = max(tokens, 1) * window.per_update / len(window.batches)
        if not self.scales:
            parts = [self._energies_of(model, batch, mask) for batch, mask in zip(window.batches, masks, strict=True)]
            totals = {block: self._total(sum(part[block] for part in parts)) for block in parts[0]}
            self.scales = scales_from([totals], max(tokens, 1))

    def term(self, energies: dict[int, Tensor]) -> Tensor:
        """Give what to add to a micro-batch's loss, just before accelerate takes its gradient."""
        share = relative_energy(energies, self.scales, self._tokens)
        if not share.requires_grad:
            raise CaftError(
                "fade has no gradient: nothing at or below the direction's blocks is trained or, in an older "
                "transformers, checkpointing needs use_reentrant=False"
            )
        self._of_step += share.item()
        # Gradients are averaged over the processes, and over any steps that accelerate itself accumulates.
        accelerator = self._accelerator
        accumulated = 1 if accelerator.distributed_type == "DEEPSPEED" else accelerator.gradient_accumulation_steps
        return self.weight * accelerator.num_processes * accumulated * share

    def end_step(self) -> None:
        self._of_steps.append(self._total(torch.tensor(self._of_step)))
        self._of_step = 0.0

    def take_mean(self) -> float | None:
        """Give the term before its weight, over the steps since this was last asked."""
        steps, self._of_steps = self._of_steps, []
        return fmean(steps) if steps else None

    def _mask_of(self, batch: Batch) -> Tensor:
        predictors = predictors_of(batch)
        if predictors is None:
            raise CaftError("fade counts an update's tokens by their labels, and this batch has no `labels`")
        return edited_in_update(batch, predictors, self._passes.spec.scope)

    @torch.no_grad()
    def _energies_of(self, model: Any, batch: Batch, mask: Tensor) -> dict[int, Tensor]:
        """The pass leaves the random numbers as they were, so that dropout is the same with fade and without."""
        device = self._accelerator.device
        inputs = {key: value for key, value in batch.items() if key not in _NOT_INPUTS}
        inputs = {key: value.to(device) if isinstance(value, Tensor) else value for key, value in inputs.items()}
        if "logits_to_keep" in inspect.signature(type(language_model(model)).forward).parameters:
            inputs["logits_to_keep"] = 1
        gpus = [device] if device.type == "cuda" else []
        with torch.random.fork_rng(gpus), self._passes.at(mask, "fade scale"):
            model(**inputs | {"use_cache": False})
        return self._passes.energies

    def _total(self, own: Any) -> float:
        """Sum a number over the processes."""
        return float(self._accelerator.reduce(own.to(self._accelerator.device, torch.float64), "sum"))
