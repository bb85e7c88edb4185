"""A LoRA adapter's tensors, and two adapters as one: with their ranks side by side, the updates add up unrounded.

A run on a primed start trains an adapter on top of the start's. Its checkpoints hold the two stacked, which makes each
a plain adapter for the model as it was downloaded.
"""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn

from caft.errors import CaftError
from caft.models.adapters import CONFIG, adapted_layer, named_as, read_weights, write_adapter
from caft.patching import patched
from caft.reading import read_json


class Lora(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """The tensors are named as in an adapter's file."""

    @property
    def rank(self) -> int:
        return int(self.config["r"])

    @property
    def scale(self) -> float:
        return float(self.config.get("lora_alpha", 8)) / self.rank  # The default is peft's.

    def write(self, folder: Path) -> None:
        write_adapter(folder, self.config, self.tensors)


def read_lora(folder: Path) -> Lora:
    return Lora(read_json(folder / CONFIG), read_weights(folder))


def stack_on(start: Lora, above: Lora) -> Lora:
    """As `stack`, for a start whose tensors may have the names of the model's other class."""
    tensors = named_as(start.tensors, above.tensors, "the start")
    shared = {*map(_block_of, tensors)} & {*map(_block_of, above.tensors)}
    if any(_block_of(name) in shared for name in tensors.keys() ^ above.tensors.keys()):
        raise CaftError("the start's adapter and the run's are on different layers, so they cannot be saved as one")
    return stack(Lora(start.config, tensors), above)


def _block_of(name: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\.(\d+)\.", name)[:1])


def stack(below: Lora, above: Lora) -> Lora:
    """The result has the scale of `above`, whose tensors it holds bit for bit, and is on the layers of both."""
    below, above = _padded(below, above), _padded(above, below)
    tensors = {}
    for name, tensor in above.tensors.items():
        lower = below.tensors[name].to(tensor)
        if is_down(name):
            tensors[name] = torch.cat([lower, tensor], 0)
        else:
            tensors[name] = torch.cat([lower * (below.scale / above.scale), tensor], 1)
    return Lora(_with_rank(above, below.rank + above.rank), tensors)


def _padded(lora: Lora, other: Lora) -> Lora:
    """Give `lora` with zeros on the layers that only `other` adapts."""
    zeros = {
        name: tensor.new_zeros((lora.rank, tensor.shape[1]) if is_down(name) else (len(tensor), lora.rank))
        for name, tensor in other.tensors.items()
        if name not in lora.tensors
    }
    if not zeros:
        return lora
    tensors = lora.tensors | zeros
    return Lora(lora.config | {"target_modules": sorted({*map(adapted_layer, tensors)})}, tensors)


def unstack(stacked: Lora, rank_below: int) -> tuple[Lora, Lora]:
    """Give the two adapters that `stacked` is made of, the lower first. Both have its scale."""

    def part(ranks: slice, rank: int) -> Lora:
        tensors = {name: each[ranks] if is_down(name) else each[:, ranks] for name, each in stacked.tensors.items()}
        return Lora(_with_rank(stacked, rank), {name: tensor.contiguous() for name, tensor in tensors.items()})

    return part(slice(rank_below), rank_below), part(slice(rank_below, None), stacked.rank - rank_below)


def is_down(name: str) -> bool:
    """A down projection is [rank, inputs], and an up projection [outputs, rank]."""
    return ".lora_A." in name


def _with_rank(lora: Lora, rank: int) -> dict[str, Any]:
    alpha = lora.scale * rank
    return lora.config | {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}


@dataclass
class _StackedForward:
    """The forward pass of one projection of the adapter that is trained."""

    projection: nn.Linear
    start: Tensor
    """The stacked weight, with zeros for the ranks that are trained."""
    rank_axis: int
    is_own_off: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight())

    def weight(self) -> Tensor:
        own = self.projection.weight
        self.start = self.start.to(own)
        if self.is_own_off:
            return self.start
        frozen = self.start.narrow(self.rank_axis, 0, self.start.shape[self.rank_axis] - own.shape[self.rank_axis])
        return torch.cat([frozen, own], self.rank_axis)


def freeze_below(model: Any, start: Lora) -> None:
    """Make a model from `add_adapter` act as its adapter stacked on `start`, which merging would round in bfloat16.

    Each projection computes with the start's ranks laid beside its own, exactly as the saved checkpoint will.
    The start's ranks are no parameters, so no optimiser, sharding or saved state knows of them.
    """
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


def acting_weight(projection: Any) -> Tensor:
    """Give the matrix by which one of an adapter's projections multiplies now, frozen ranks included."""
    return projection.forward.weight() if has_frozen_ranks(projection) else projection.weight


@contextmanager
def as_at_the_start(model: Any) -> Iterator[None]:
    """Switch off the adapter that is trained, and leave a frozen start on."""
    stacked = [module.forward for module in model.modules() if has_frozen_ranks(module)]
    with ExitStack() as undo:
        # peft's own `disable_adapter` walks the model many times over, and sets which weights are trained.
        for layer in [] if stacked else [module for module in model.modules() if isinstance(module, LoraLayer)]:
            undo.enter_context(patched(layer, _disable_adapters=True))
        for forward in stacked:
            undo.enter_context(patched(forward, is_own_off=True))
        yield
