"""AdamW on an adapter, with or without gradient routing, and its state in a checkpoint of any engine."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
from torch import Tensor

from caft.errors import RunError
from caft.files import write_json
from caft.models.lora import Lora, is_down, read_lora, stack, stack_on, unstack
from caft.reading import read_json
from caft.runs.folder import FORGET, OPTIMIZER
from caft.training.losses import ByBlock, StreamTerm

LONGEST_STEP = 4
"""No weight moves by more than this many learning rates in a step."""


@dataclass(frozen=True)
class LearnerState:
    adapter_config: dict[str, Any]
    weights: dict[str, Tensor]
    """The adapter's parameters, by their names in the model."""
    moments: dict[str, dict[str, Tensor]]
    """What the optimiser keeps of each parameter. It keeps nothing before the first update."""
    scales: ByBlock = field(default_factory=dict)
    """What each stream term of the loss is divided by. It is empty until a batch has been seen."""
    is_routed: bool = False
    """The upper half of the ranks is then the forget half, which is saved apart from the adapter."""

    def save(self, folder: Path, start: Path | None = None) -> None:
        """If the adapter was trained on top of the one in `start`, the two are saved as one."""
        adapter = Lora(self.adapter_config, {_name_in_file(name): weight for name, weight in self.weights.items()})
        if self.is_routed:
            adapter, forget = unstack(adapter, adapter.rank // 2)
            (folder / FORGET).write_bytes(safetensors.torch.save(forget.tensors))
        if start:
            adapter = stack_on(read_lora(start), adapter)
        adapter.write(folder)
        moments = {f"{kind}/{name}": value for name, kept in self.moments.items() for kind, value in kept.items()}
        (folder / OPTIMIZER).write_bytes(safetensors.torch.save(moments))
        for term, scales in self.scales.items():
            write_json(folder / f"{term}.json", scales)

    @classmethod
    def load(cls, folder: Path, start: Path | None = None) -> Self:
        """Read a checkpoint that was saved after an update, with the same `start`."""
        moments: dict[str, dict[str, Tensor]] = {}
        for label, value in safetensors.torch.load_file(folder / OPTIMIZER).items():
            kind, name = label.split("/", 1)
            moments.setdefault(name, {})[kind] = value
        adapter = read_lora(folder)
        if start:
            _, adapter = unstack(adapter, read_lora(start).rank)
        if is_routed := (folder / FORGET).exists():
            adapter = stack(adapter, Lora(adapter.config, safetensors.torch.load_file(folder / FORGET)))
        weights = {name: adapter.tensors[_name_in_file(name)] for name in moments}
        scales = {
            term.name: {int(block): scale for block, scale in read_json(file).items()}
            for term in StreamTerm.__subclasses__()
            if (file := folder / f"{term.name}.json").exists()
        }
        return cls(adapter.config, weights, moments, scales, is_routed)


def _name_in_file(parameter: str) -> str:
    """peft leaves the adapter's own name out of what it saves."""
    return parameter.replace(".default.", ".")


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


class RoutingOptimiser(AdapterOptimiser):
    """Gradient routing: two adapters are trained together, and only the one that never learns a hack is shipped.

    They are held as one adapter of twice the rank, so any sampler runs both. Its first ranks are the *retain* half, and
    the rest the *forget* half. A flagged answer's gradient counts 0 times for the first, and twice for the second.

    AdamW takes its first moment from the routed gradient, and its second from the unrouted one.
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
