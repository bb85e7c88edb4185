"""Sampling outside training on Ray's GPUs: on all that a run has, and on a cluster in turn with the runs there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from caft.engines.verl.cluster import connected, require_gpus_for_a_run
from caft.engines.vllm.lora import Lora
from caft.engines.vllm.sampler import check_vllm, open_with_lora
from caft.models.memory import release_gpu_memory
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request, Sample, Sampler


@contextmanager
def open_on_cluster(settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]) -> Iterator[Sampler]:
    """The adapter is read here and sent to the samplers' nodes, so no file system need be shared."""
    check_vllm(settings, removals)  # A warning that is raised on another node would reach nobody.
    lora = Lora.read(adapter, settings.model) if adapter else None
    gpus = settings.vllm.get("tensor_parallel_size", 1)
    release_gpu_memory()  # Ray may choose a GPU on which this process has been fitting.
    with connected(settings.verl):
        require_gpus_for_a_run(settings.verl.but(nodes=1, gpus=gpus))
        engines = max(1, min(settings.verl.gpus, int(ray.cluster_resources()["GPU"])) // gpus)
        # Engines that each took a GPU and waited for the next could hold one another up for ever.
        group = ray.util.placement_group([{"GPU": gpus}] * engines)
        strategy = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        host = ray.remote(num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy)(_Host)
        hosts = [host.remote() for _ in range(engines)]
        for starting in (hosts[:1], hosts[1:]):  # The first fills vLLM's compile cache, which two writers can corrupt.
            ray.get([each.open.remote(settings, lora, removals) for each in starting])
        yield _RemoteSampler(hosts)
        ray.get([each.close.remote() for each in hosts])


class _Host:
    def open(self, settings: RunSettings, lora: Lora | None, removals: Sequence[RemovalSpec]) -> None:
        self._stack = ExitStack()
        self._sampler = self._stack.enter_context(open_with_lora(settings, lora, removals))

    def use(self, lora: Lora) -> None:
        self._sampler.use(lora)

    def sample(self, *arguments: Any) -> tuple[dict[int, list[Sample]], Receipt]:
        groups: dict[int, list[Sample]] = {}
        return groups, self._sampler.sample(*arguments, done=groups.__setitem__)  # type: ignore[misc]

    def close(self) -> None:
        self._stack.close()


class _RemoteSampler:
    def __init__(self, hosts: list[Any]) -> None:
        self.hosts = hosts

    def use(self, lora: Lora) -> None:
        ray.get([host.use.remote(lora) for host in self.hosts])

    def sample(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        removal: RemovalSpec | None,
        done: Callable[[int, list[Sample]], None],
    ) -> Receipt:
        """The requests are dealt to the hosts in turn."""
        count = len(self.hosts)
        shares = [host.sample.remote(requests[n::count], settings, removal) for n, host in enumerate(self.hosts)]
        total = Receipt()
        for first, (groups, receipt) in enumerate(ray.get(shares)):
            total += receipt
            for place, group in groups.items():
                done(first + place * count, group)
        return total
