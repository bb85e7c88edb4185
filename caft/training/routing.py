"""Gradient routing: two adapters that are trained together, of which only the one that never learns a hack is shipped.

They are held as one adapter of twice the rank, so any sampler runs both. Its first ranks are the *retain* half, and
the rest the *forget* half. A flagged answer's gradient counts 0 times for the first, and twice for the second.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from caft.errors import RunError
from caft.models.stacking import is_down
from caft.training.optimiser import AdapterOptimiser
from caft.training.state import LearnerState

LONGEST_STEP = 4
"""No weight moves by more than this many learning rates in a step."""


class RoutingOptimiser(AdapterOptimiser):
    """AdamW with its first moment from the routed gradient, and its second from the unrouted one.

    Were both from the routed gradient, Adam's scaling would undo the doubling.
    """

    def __init__(self, model: Any, betas: tuple[float, float], weight_decay: float, max_grad_norm: float) -> None:
        super().__init__(model, betas, weight_decay, max_grad_norm)
        self._flagged: dict[str, Tensor] = {}

    def set_aside_flagged(self) -> None:
        """What has been summed since `zero_grad` is the flagged answers' gradient. What follows is the others'."""
        self._flagged = {name: weight.grad for name, weight in self.weights.items()}
        self.zero_grad()

    @torch.no_grad()
    def step(self, loss: float, learning_rate: float) -> float:
        """Both gradients are clipped by the factor that the routed one needs. That one is left in `.grad`."""
        unrouted = {name: weight.grad + self._flagged[name] for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            _forget_half(name, weight.grad).add_(_forget_half(name, self._flagged[name]), alpha=2)
        self._flagged = {}
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._max_grad_norm)
        if not (norm + loss + torch.nn.utils.get_total_norm(unrouted.values())).isfinite():
            raise RunError(f"the loss ({loss}) or its gradient (norm {norm}) is not finite; no update was made")
        clipping = (self._max_grad_norm / (norm + 1e-6)).clamp(max=1)
        for name, weight in self.weights.items():
            self._adamw_step(weight, clipping * unrouted[name], learning_rate)
        return norm.item()

    def _adamw_step(self, weight: Tensor, unrouted: Tensor, learning_rate: float) -> None:
        options, kept = self._adamw.param_groups[0], self._adamw.state[weight]
        if not kept:
            kept.update(step=torch.zeros(()), exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight))
        first_decay, second_decay = options["betas"]
        steps = kept["step"].add_(1).item()
        first = kept["exp_avg"].lerp_(weight.grad, 1 - first_decay) / (1 - first_decay**steps)
        second = kept["exp_avg_sq"].lerp_(unrouted.square(), 1 - second_decay) / (1 - second_decay**steps)
        move = (first / (second.sqrt() + options["eps"])).clamp(-LONGEST_STEP, LONGEST_STEP)
        weight.mul_(1 - learning_rate * options["weight_decay"]).sub_(move, alpha=learning_rate)

    def state(self) -> LearnerState:
        return replace(super().state(), is_routed=True)


def _forget_half(name: str, tensor: Tensor) -> Tensor:
    return tensor.chunk(2, dim=0 if is_down(name) else 1)[1]
