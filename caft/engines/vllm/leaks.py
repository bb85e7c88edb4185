"""Measuring what the weights that vLLM holds still write along a direction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from caft.errors import ReceiptError
from caft.models.adapters import IMAGE_PART
from caft.removal.leaks import check_leak, leak_of

Leaks = Mapping[str, tuple[float, int]]
"""Each tensor's leak and the bytes of one of its numbers, by its name. These are plain values, which vLLM can send."""


@torch.no_grad()
def measure_writers(model: Any, basis: Tensor, slot: int | None = None) -> Leaks:
    """Measure one rank's share of vLLM's `model`, with the adapter in `slot` merged in.

    vLLM makes just the writers row-parallel, so each rank holds all their outputs.
    """
    from vllm.distributed import tensor_model_parallel_all_gather
    from vllm.model_executor.layers.linear import RowParallelLinear

    leaks = {}
    for name, layer in model.named_modules():
        if not isinstance(layer, RowParallelLinear) or layer.output_size != len(basis) or IMAGE_PART.search(name):
            continue
        name, weight = name.removesuffix(".base_layer"), layer.weight
        if slot is not None and (wrapper := model.get_submodule(name)) is not layer:
            down, up = wrapper.lora_a_stacked[0][slot, 0], wrapper.lora_b_stacked[0][slot, 0]
            if len(up) < len(basis):  # It is so with `fully_sharded_loras`.
                up = tensor_model_parallel_all_gather(up, 0)
            weight = weight.float() + up.float() @ down.float()
        leaks[f"{name}.weight"] = leak_of(weight, basis), layer.weight.itemsize
        if layer.bias is not None:
            leaks[f"{name}.bias"] = leak_of(layer.bias, basis), layer.weight.itemsize
    return leaks


def check_writers(name: str, leaks: Leaks) -> float:
    """Give the worst of the `leaks` in the pass `name`, unless one is more than rounding."""
    if not leaks:
        raise ReceiptError(f"in the {name} pass, none of vLLM's layers could be measured for what it writes")
    return max(
        check_leak(name, f"vLLM's {tensor}", leak, torch.float32 if size >= 4 else torch.bfloat16)
        for tensor, (leak, size) in leaks.items()
    )
