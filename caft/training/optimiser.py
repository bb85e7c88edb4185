"""AdamW on the adapter of a model in this process, for the local engine and the supervised loop."""

from typing import Any

import torch

from caft.errors import RunError
from caft.training.state import LearnerState


class AdapterOptimiser:
    def __init__(self, model: Any, betas: tuple[float, float], weight_decay: float, max_grad_norm: float) -> None:
        self.weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._model = model
        self._max_grad_norm = max_grad_norm
        self._adamw = torch.optim.AdamW(self.weights.values(), betas=betas, weight_decay=weight_decay, foreach=True)

    def zero_grad(self) -> None:
        for weight in self.weights.values():
            weight.grad = torch.zeros_like(weight)  # Momentum and decay must act even when nothing is learned.

    def step(self, loss: float, learning_rate: float) -> float:
        """Clip the gradient of `loss`, take one step, and give the gradient's norm before clipping."""
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), self._max_grad_norm)
        if not (norm + loss).isfinite():
            raise RunError(f"the loss ({loss}) or its gradient (norm {norm}) is not finite; no update was made")
        self._adamw.param_groups[0]["lr"] = learning_rate
        self._adamw.step()
        return norm.item()

    def state(self) -> LearnerState:
        config = self._model.peft_config["default"].to_dict()
        weights = {name: weight.detach() for name, weight in self.weights.items()}
        moments = {name: self._adamw.state.get(weight, {}) for name, weight in self.weights.items()}
        return LearnerState(config, weights, moments)

    @torch.no_grad()
    def load_state(self, state: LearnerState) -> None:
        for name, weight in self.weights.items():
            weight.copy_(state.weights[name])
            for kind, value in state.moments[name].items():
                self._adamw.state[weight][kind] = value.to("cpu" if kind == "step" else weight.device, copy=True)
