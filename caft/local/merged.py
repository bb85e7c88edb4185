"""Sampling from a copy of the weights with the adapter merged in. The model's own weights are never written."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from peft.tuners.lora import Linear as LoraLinear
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from caft.patching import patched


class Product:
    """`x @ weight.T + bias`. On a CPU the weight is packed once, as the matmul would otherwise do at every call."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._packed = weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, 32) if self._packed else weight
        self._bias = bias

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed:
            return torch.ops.mkldnn._linear_pointwise(x, self._weight, self._bias, "none", [], "")
        return nn.functional.linear(x, self._weight, self._bias)


@contextmanager
def merged(blocks: nn.Module) -> Iterator[None]:
    """Run each linear layer as one product. Below float32 nothing is merged: it would round a small update away."""
    with ExitStack() as undo:
        for layer in _outermost_layers(blocks):
            if is_plain_lora(layer):
                base = layer.base_layer
                down, up, scale = lora_parts(layer)
                product = Product(torch.addmm(base.weight, up, down, alpha=scale), base.bias)
            elif type(layer) is nn.Linear:
                product = Product(layer.weight, layer.bias)
            else:
                continue
            undo.enter_context(patched(layer, forward=product))
        yield


def is_plain_lora(layer: nn.Module) -> bool:
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is nn.Linear
        and layer.base_layer.weight.dtype == torch.float32
        and list(layer.lora_A) == ["default"]
        and layer.lora_B["default"].bias is None
        and not (layer.lora_variant or layer.merged or layer.disable_adapters)
    )


def lora_parts(layer: LoraLinear) -> tuple[Tensor, Tensor, float]:
    return layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]


def _outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, BaseTunerLayer | nn.Linear):
            yield child
        else:
            yield from _outermost_layers(child)
