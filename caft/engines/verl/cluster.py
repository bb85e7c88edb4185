"""Joining or starting a Ray cluster for the length of a `with` block, and sampling on its GPUs outside training."""

import os
import signal
import sys
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray

from caft.engines.vllm.adapters import read_for_vllm
from caft.engines.vllm.arguments import ENGINE_VARIABLES
from caft.engines.vllm.sampler import check_vllm, open_vllm
from caft.errors import CaftError, ReceiptError, RunError
from caft.models.devices import release_gpu_memory
from caft.models.lora import Lora
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings, SamplingSettings, VerlSettings
from caft.training.engine import Receiver, Request, Sample, Sampler

_SECONDS_TO_END = 30


@contextmanager
def connected(verl: VerlSettings, options: Mapping[str, Any] | None = None) -> Iterator[None]:
    """Whatever is started inside ends with the block, also on Ctrl-C and SIGTERM. `options` go to `ray.init`."""
    if ray.is_initialized():
        raise CaftError("this process is connected to Ray already: call ray.shutdown() first, and set verl.address")
    variables = {name: os.environ.setdefault(name, value) for name, value in ENGINE_VARIABLES.items()}
    options = {"log_to_driver": False, "logging_level": "warning", **(options or {})}
    environment = options.get("runtime_env", {})
    options["runtime_env"] = environment | {"env_vars": variables | environment.get("env_vars", {})}
    if verl.address == "local":
        options = _modest_cluster(verl) | {name: value for name, value in options.items() if value is not None}
    others = set(psutil.Process().children())
    handler = signal.getsignal(signal.SIGTERM)
    try:
        try:
            # Every run has a namespace of its own, since verl finds its actors by fixed names.
            context = ray.init(verl.address, namespace=uuid.uuid4().hex, **options)
        except (ConnectionError, ValueError, TypeError) as error:
            raise CaftError(f"cannot use Ray at {verl.address!r} (verl.address): {error}") from None
        _on_sigterm(handler if callable(handler) else lambda number, _: sys.exit(128 + number))
        yield
    except ray.exceptions.RayError as error:
        raise _as_caft_error(error, f"{context.address_info['session_dir']}/logs") from error
    finally:
        workers = _workers_started_since(others)
        ray.shutdown()
        _wait_for(workers)  # They hold their GPUs' memory until they have ended, and the next stage measures it.
        _on_sigterm(handler)


def _modest_cluster(verl: VerlSettings) -> dict[str, Any]:
    """Several runs may each have a cluster on one machine, and by default each would claim all of it."""
    store = min(4 * 2**30, psutil.virtual_memory().total // 10)
    return {"include_dashboard": False, "num_cpus": verl.gpus + 2, "object_store_memory": store}


def _workers_started_since(others: set[psutil.Process]) -> list[psutil.Process]:
    workers = []
    for child in set(psutil.Process().children()) - others:
        with suppress(psutil.NoSuchProcess):
            if child.name() == "raylet":
                workers += child.children(recursive=True)
    return workers


def _wait_for(processes: list[psutil.Process]) -> None:
    """A zombie has ended, and in some containers nothing ever reaps it."""
    deadline = time.monotonic() + _SECONDS_TO_END
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.05)


def runs_that_fit(verl: VerlSettings) -> int:
    """Count the runs that the cluster we are connected to can hold at once."""
    worker_groups = sum(gpus // verl.gpus for gpus in _gpus_by_node())
    return worker_groups // verl.nodes


def require_gpus_for_a_run(verl: VerlSettings) -> None:
    """Ray would wait for the missing GPUs for ever."""
    if not runs_that_fit(verl):
        raise CaftError(
            f"a run needs {verl.gpus} GPUs (verl.gpus) on each of {verl.nodes} nodes (verl.nodes), "
            f"but Ray's nodes have {_gpus_by_node()}"
        )


def _gpus_by_node() -> list[int]:
    return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]


def _as_caft_error(error: Exception, logs: str) -> Exception:
    cause = getattr(error, "cause", error)
    for kind in (ReceiptError, RunError, CaftError):
        if isinstance(cause, kind):
            return kind(str(cause))
    last_line = str(cause).strip().rpartition("\n")[2]
    return RunError(f"a Ray worker failed with {type(cause).__name__}: {last_line}\nIts node has the logs, in {logs}")


def _on_sigterm(handler: Any) -> None:
    if handler is not None and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def open_on_cluster(settings: RunSettings, adapter: Path | None, removals: Sequence[RemovalSpec]) -> Iterator[Sampler]:
    """Sample outside training: on all the GPUs that a run has, and on a cluster in turn with the runs there.

    The adapter is read here and sent to the samplers' nodes, so no file system need be shared.
    """
    check_vllm(settings, removals)  # A warning that is raised on another node would reach nobody.
    lora = read_for_vllm(adapter, settings.model) if adapter else None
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
        self._sampler = self._stack.enter_context(open_vllm(settings, lora, removals))

    def use(self, lora: Lora) -> None:
        self._sampler.use(lora)

    def sample(self, *arguments: Any) -> tuple[dict[int, list[Sample]], Receipt]:
        groups: dict[int, list[Sample]] = {}
        return groups, self._sampler.sample(*arguments, done=groups.__setitem__)  # type: ignore[misc]

    def close(self) -> None:
        self._stack.close()


class _RemoteSampler(Sampler):
    def __init__(self, hosts: list[Any]) -> None:
        self.hosts = hosts

    def use(self, lora: Lora) -> None:
        ray.get([host.use.remote(lora) for host in self.hosts])

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        shares = deal(requests, len(self.hosts))
        answering = [
            host.sample.remote([requests[index] for index in share], settings, removal)
            for host, share in zip(self.hosts, shares, strict=True)
        ]
        total = Receipt()
        for number, (groups, receipt) in enumerate(ray.get(answering)):
            total += receipt
            for place, group in groups.items():
                done(shares[number][place], [replace(sample, cache=number) for sample in group])
        return total


def deal(requests: Sequence[Request], engines: int) -> list[list[int]]:
    """Give the indices of the requests that each engine answers. New ones are dealt in turn.

    A sample's `cache` is its engine's number, so an episode's later turns go where the earlier ones are cached.
    """
    shares: list[list[int]] = [[] for _ in range(engines)]
    for index, request in enumerate(requests):
        shares[index % engines if request.cache is None else request.cache].append(index)
    return shares
