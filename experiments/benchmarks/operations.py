"""Why a step on a CPU takes longer than its floor: its seconds, by the kind of operation that spends them."""

from collections import defaultdict
from typing import Any

from torch.profiler import ProfilerActivity, profile

from benchmarks.steps import after_first_step, floor
from benchmarks.workloads import now
from caft.settings import RunSettings

KINDS = {
    "mkldnn::_linear_pointwise": "products with the weights",
    "mkldnn::_reorder_linear_weight": "products with the weights",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu_backward": "attention",
    "aten::bmm": "attention",
    "aten::_softmax": "attention",
    "aten::mm": "the adapter's products",
    "aten::addmm": "the adapter's products",
    "aten::addmm_": "the adapter's products",
}
"""These hold on x86, where products with the weights go through oneDNN."""


def by_kind(settings: RunSettings) -> dict[str, Any]:
    """Profile a run's second step. The profiler's own cost is among its seconds."""
    with after_first_step(settings) as trainer:
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            began = now()
            _, rollouts = trainer.step(2)
            whole = now() - began
        floor_seconds = floor(trainer, rollouts)["floor_seconds"]

    seconds: dict[str, float] = defaultdict(float)
    for operation in profiler.key_averages():
        seconds[KINDS.get(operation.key, "other operations")] += operation.self_cpu_time_total / 1e6
    seconds["between operations"] = whole - sum(seconds.values())
    return {"seconds": whole, "floor_seconds": floor_seconds, "seconds_by_kind": dict(seconds)}
