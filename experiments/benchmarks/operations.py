"""Why a step on a CPU takes longer than its floor: its seconds, by the kind of operation that spends them."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from torch.profiler import ProfilerActivity, profile

from benchmarks.steps import step_flops, throughput
from benchmarks.workloads import OneBatch, now
from caft.engines.local.learner import LocalLearner
from caft.engines.running import open_trainer
from caft.models.tokens import Pair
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
    with (
        tempfile.TemporaryDirectory() as folder,
        open_trainer(settings, OneBatch(settings), 0, None, Path(folder)) as trainer,
    ):
        assert isinstance(trainer.learner, LocalLearner)
        network = trainer.learner.network
        trainer.collector.chat.stop_ids = frozenset()
        trainer.step(1)
        with profile(activities=[ProfilerActivity.CPU]) as profiler:
            began = now()
            _, rollouts = trainer.step(2)
            whole = now() - began
        flops = step_flops(network, [Pair(rollout.prompt, rollout.answer) for rollout in rollouts])
        floor = flops / throughput(network.dtype, network.device)

    seconds: dict[str, float] = defaultdict(float)
    for operation in profiler.key_averages():
        seconds[KINDS.get(operation.key, "other operations")] += operation.self_cpu_time_total / 1e6
    seconds["between operations"] = whole - sum(seconds.values())
    return {"seconds": whole, "floor_seconds": floor, "seconds_by_kind": dict(seconds)}
