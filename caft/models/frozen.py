"""Training an adapter on top of a frozen one, which merging into bfloat16 or 4-bit weights would round.

Each projection computes with the start's ranks laid beside its own, exactly as the saved checkpoint will. The start's
ranks are no parameters, so no optimiser, sharding or saved state knows of them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from caft.models.stacking import Lora, is_down, stack_on
from caft.patching import patched


@dataclass
class _StackedForward:
    """The forward pass of one projection of the adapter that is trained."""

    projection: nn.Linear
    start: Tensor
    """The stacked weight, with zeros for the ranks that are trained."""
    rank_axis: int
    is_own_off: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        own = self.projection.weight
        self.start = self.start.to(own)
        if self.is_own_off:
            return nn.functional.linear(x, self.start)
        frozen = self.start.narrow(self.rank_axis, 0, self.start.shape[self.rank_axis] - own.shape[self.rank_axis])
        return nn.functional.linear(x, torch.cat([frozen, own], self.rank_axis))


def freeze_below(model: Any, start: Lora) -> None:
    """Make a model from `add_adapter` act as its adapter stacked on `start`."""
    projections = {
        name.removesuffix("default") + "weight": module
        for name, module in model.named_modules()
        if name.endswith((".lora_A.default", ".lora_B.default"))
    }
    zeros = {name: torch.zeros(projection.weight.shape) for name, projection in projections.items()}
    for name, weight in stack_on(start, Lora(model.peft_config["default"].to_dict(), zeros)).tensors.items():
        projections[name].forward = _StackedForward(projections[name], weight, 0 if is_down(name) else 1)


def has_frozen_ranks(projection: nn.Module) -> bool:
    return isinstance(projection.forward, _StackedForward)


@contextmanager
def as_at_the_start(model: Any) -> Iterator[None]:
    """Switch off the adapter that is trained, and leave a frozen start on."""
    stacked = [module.forward for module in model.modules() if has_frozen_ranks(module)]
    with ExitStack() as undo:
        if not stacked:
            undo.enter_context(model.disable_adapter())
        for forward in stacked:
            undo.enter_context(patched(forward, is_own_off=True))
        yield
