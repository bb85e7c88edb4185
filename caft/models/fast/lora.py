"""Faster ways through float32 LoRA layers. Any other layer keeps its own forward, and no weight is ever written."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from caft.models.devices import prepacked, product
from caft.models.lora import has_frozen_ranks
from caft.patching import patched

Forward = Callable[[Tensor], Tensor]


def merged(blocks: nn.Module) -> AbstractContextManager[None]:
    """Make each layer one product with a merged copy of its weight, for sampling.

    Only float32 adapters are merged, because in bfloat16 merging would round small updates away.
    """

    def forward(layer: Any) -> Forward | None:
        if _is_plain_lora(layer) and not layer.disable_adapters:
            down, up, scale = _parts(layer)
            weight = torch.addmm(layer.base_layer.weight, up, down, alpha=scale)
            return partial(product, weight=prepacked(weight), bias=layer.base_layer.bias)
        if type(layer) is nn.Linear:
            return partial(product, weight=prepacked(layer.weight), bias=layer.bias)
        return None

    return _replaced_forwards(blocks, forward)


def fused(blocks: nn.Module) -> AbstractContextManager[None]:
    """Add the adapter's product in place, for the update. peft would make three tensors of the output's size."""

    def run(layer: Any, x: Tensor) -> Tensor:
        if layer.disable_adapters:  # This is the reference pass, which takes no gradient.
            return product(x, layer.base_layer.weight, layer.base_layer.bias)
        return _Fused.apply(x, layer.base_layer, *_parts(layer))

    return _replaced_forwards(blocks, lambda layer: partial(run, layer) if _is_plain_lora(layer) else None)


class _Fused(torch.autograd.Function):
    """y = base(x) + scale (x down.T) up.T, for a frozen base."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, base: nn.Linear, down: Tensor, up: Tensor, scale: float) -> Tensor:
        y = product(x, base.weight, base.bias)
        low = scale * (x.flatten(0, -2) @ down.T)
        y.view(len(low), -1).addmm_(low, up.T)
        ctx.save_for_backward(x, base.weight, down, up, low)
        ctx.scale = scale
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, down, up, low = ctx.saved_tensors
        rows = upstream.flatten(0, -2)
        low_grad = ctx.scale * (rows @ up)
        x_grad = product(rows, weight.T, None).addmm_(low_grad, down).view_as(x) if ctx.needs_input_grad[0] else None
        down_grad = low_grad.T @ x.flatten(0, -2)
        up_grad = (low.T @ rows).T
        return x_grad, None, down_grad, up_grad, None


@contextmanager
def _replaced_forwards(blocks: nn.Module, choose: Callable[[nn.Module], Forward | None]) -> Iterator[None]:
    with ExitStack() as undo:
        for layer in _outermost_layers(blocks):
            if forward := choose(layer):
                undo.enter_context(patched(layer, forward=forward))
        yield


def _outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, BaseTunerLayer | nn.Linear):
            yield child
        else:
            yield from _outermost_layers(child)


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is nn.Linear
        and layer.base_layer.weight.dtype == torch.float32
        and list(layer.lora_A) == layer.active_adapters == ["default"]
        and layer.lora_A["default"].weight.dtype == torch.float32
        and layer.lora_B["default"].bias is None
        and not (layer.lora_variant or layer.merged or has_frozen_ranks(layer.lora_A["default"]))
    )


def _parts(layer: Any) -> tuple[Tensor, Tensor, float]:
    """Give the adapter's down projection, its up projection and its scale."""
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
