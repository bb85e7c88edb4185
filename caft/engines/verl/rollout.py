"""The `Sampler` on verl's vLLM replicas, which share the GPUs with its workers and sleep while those train."""

import asyncio
import os
import secrets
from argparse import Namespace
from collections.abc import Callable, Collection, Sequence
from typing import Any

import ray
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from caft.engines.vllm.messages import check_tallies, number_of, sampling_arguments, serialise_removals
from caft.engines.vllm.middleware import require_key
from caft.errors import RunError
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Receiver, Request, Sample


class KeyedServer(vLLMHttpServer):
    """verl's vLLM server, closed to the network. Rollouts are asked for through Ray, so nobody needs its HTTP port."""

    async def run_server(self, args: Namespace) -> None:
        """The key is made in this process, after verl has printed the arguments, so it reaches no config or log."""
        self.keys: list[str] = args.api_key or [os.environ.get("VLLM_API_KEY") or secrets.token_urlsafe(32)]
        require_key(args, self.keys, but=self.open_routes())
        await super().run_server(args)

    def open_routes(self) -> tuple[str, ...]:
        return ()


class ReplicaServer(KeyedServer):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        os.environ["VERL_RAY_JOB_ID"] = ray.get_runtime_context().namespace  # See `Worker.name_socket_for_run`.

    async def ask_workers(self, method: str, *args: Any) -> Any:
        """Call `method` on every vLLM worker, and give their answers, which verl's own `collective_rpc` drops."""
        return await self.engine.collective_rpc(method, args=args)


class Replica(vLLMReplica):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.server_class = ray.remote(ReplicaServer)


class ReplicaSampler:
    """Each call samples with the workers' weights as they then are."""

    def __init__(self, workers: Any, config: Any, gpus_per_node: int, removals: Sequence[RemovalSpec]) -> None:
        count = workers.world_size // config.rollout.tensor_model_parallel_size
        self._workers = workers
        self._removals = removals
        self._replicas = [Replica(rank, config.rollout, config.model, gpus_per_node) for rank in range(count)]
        workers.name_socket_for_run()
        self._on_replicas(lambda replica: replica.init_hybrid(workers))
        self._ask("fill_removals", serialise_removals(removals))
        self._on_replicas(Replica.sleep)

    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        removal_number = number_of(removal, self._removals)
        ray.get(self._workers.update_weights(mode="naive"))  # This wakes the replicas, and empties their caches.
        self._ask("set_temperature", settings.temperature)

        async def answer(replica: Replica, index: int) -> tuple[Request, list[Sample]]:
            request, outputs = requests[index], []
            for number, seed in enumerate(request.seeds):
                arguments = sampling_arguments(settings, request, removal_number, seed)
                name = f"{index}/{number}"
                outputs.append(
                    replica.server_handle.generate.remote(request.tokens, arguments | {"logprobs": True}, name)
                )
            group = [_sample_of(output, request.stop_ids) for output in await asyncio.gather(*outputs)]
            done(index, group)
            return request, group

        async def answer_share(replica: Replica) -> Receipt:
            """A prompt's answers all go to one replica, whose prefix cache then runs the prompt once."""
            share = range(replica.replica_rank, len(requests), len(self._replicas))
            answered = await asyncio.gather(*(answer(replica, index) for index in share))
            return check_tallies(removal, answered, await replica.server_handle.ask_workers.remote("take_tally"))

        receipt = sum(self._on_replicas(answer_share), Receipt())
        self._on_replicas(Replica.sleep)
        return receipt

    def _ask(self, method: str, *args: Any) -> None:
        ray.get([replica.server_handle.ask_workers.remote(method, *args) for replica in self._replicas])

    def _on_replicas(self, action: Callable[[Replica], Any]) -> list[Any]:
        async def on_all() -> list[Any]:
            return await asyncio.gather(*map(action, self._replicas))

        return asyncio.run(on_all())


def _sample_of(output: Any, stop_ids: Collection[int]) -> Sample:
    if output.stop_reason != "completed":
        raise RunError(f"vLLM left an answer unfinished: {output.stop_reason}")
    return Sample(tuple(output.token_ids), tuple(output.log_probs), truncated=output.token_ids[-1] not in stop_ids)
