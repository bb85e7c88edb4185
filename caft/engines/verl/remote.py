"""Sampling outside training on a Ray cluster's GPUs, so that it takes its turn with the runs there."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray

from caft.engines.verl.cluster import connected, require_gpus_for_a_run
from caft.engines.vllm.lora import Lora
from caft.engines.vllm.sampler import check_vllm, open_with_lora
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Request, Sample, Sampler


@contextmanager
def open_on_cluster(settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]) -> Iterator[Sampler]:
    """The adapter is read here and sent to the sampler's node, so no file system need be shared."""
    check_vllm(settings, removals)  # A warning that is raised on the other node would reach nobody.
    lora = Lora.read(adapter, settings.model) if adapter else None
    gpus = settings.vllm.get("tensor_parallel_size", 1)
    with connected(settings.verl):
        require_gpus_for_a_run(settings.verl.but(nodes=1, gpus=gpus))
        host = ray.remote(num_gpus=gpus)(_Host).remote()
        ray.get(host.open.remote(settings, lora, removals))
        yield _RemoteSampler(host)
        ray.get(host.close.remote())


class _Host:
    def open(self, settings: RunSettings, lora: Lora | None, removals: Sequence[RemovalSpec]) -> None:
        self._stack = ExitStack()
        self._sampler = self._stack.enter_context(open_with_lora(settings, lora, removals))

    def sample(self, *arguments: Any) -> tuple[dict[int, list[Sample]], Receipt]:
        groups: dict[int, list[Sample]] = {}
        return groups, self._sampler.sample(*arguments, done=groups.__setitem__)  # type: ignore[misc]

    def close(self) -> None:
        self._stack.close()


class _RemoteSampler:
    def __init__(self, host: Any) -> None:
        self._host = host

    def sample(
        self,
        requests: Sequence[Request],
        settings: SamplingSettings,
        stop_ids: Collection[int],
        removal: RemovalSpec | None,
        done: Callable[[int, list[Sample]], None],
    ) -> Receipt:
        groups, receipt = ray.get(self._host.sample.remote(requests, settings, stop_ids, removal))
        for index, group in groups.items():
            done(index, group)
        return receipt
