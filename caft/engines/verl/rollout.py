"""Sampling on verl's vLLM replicas, which share the GPUs with its workers: in caft's runs, and in others' jobs."""

import asyncio
import os
import secrets
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMHttpServer, vLLMReplica

from caft.engines.verl.cluster import deal
from caft.engines.verl.engine import JobEngine
from caft.engines.vllm.arguments import check_architecture, joined, worker_arguments
from caft.engines.vllm.messages import (
    REMOVAL_KEY,
    check_lengths,
    check_tallies,
    number_of,
    sampling_arguments,
    serialise_removals,
)
from caft.engines.vllm.middleware import require_key
from caft.errors import CaftError, RunError
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSettings, RemovalSpec
from caft.settings import SamplingSettings
from caft.training.engine import Receiver, Request, Round, Sample, Sampler

SETTING = "caft_removal"
"""The key stands among vLLM's arguments, so that a job which lacks our module stops at one that nobody knows."""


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


class ReplicaSampler(Sampler):
    """Each call of `sample` or `rounds` samples with the workers' weights as they then are."""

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
        with self._awake(settings, removal) as sample:
            return sample(requests, done)

    def rounds(
        self, settings: SamplingSettings, removal: RemovalSpec | None, longest: int, episodes: int
    ) -> AbstractContextManager[Round]:
        """The replicas stay awake between the rounds, so earlier turns come from their prefix caches."""
        return self._awake(settings, removal)

    @contextmanager
    def _awake(self, settings: SamplingSettings, removal: RemovalSpec | None) -> Iterator[Round]:
        self._workers.ask_engine("set_sending", removal is not None)
        ray.get(self._workers.update_weights(mode="naive"))  # This wakes the replicas, and empties their caches.
        self._ask("set_temperature", settings.temperature)
        yield partial(self._sample_round, settings, removal)
        self._on_replicas(Replica.sleep)

    def _sample_round(
        self, settings: SamplingSettings, removal: RemovalSpec | None, requests: Sequence[Request], done: Receiver
    ) -> Receipt:
        removal_number = number_of(removal, self._removals)
        shares = deal(requests, len(self._replicas))

        async def answer(replica: Replica, index: int) -> tuple[Request, list[Sample]]:
            request, outputs = requests[index], []
            for number, seed in enumerate(request.seeds):
                arguments = sampling_arguments(settings, request, removal_number, seed)
                name = f"{index}/{number}"
                outputs.append(
                    replica.server_handle.generate.remote(request.tokens, arguments | {"logprobs": True}, name)
                )
            group = [_sample_of(output, request, replica) for output in await asyncio.gather(*outputs)]
            done(index, group)
            return request, group

        async def answer_share(replica: Replica) -> Receipt:
            """A prompt's answers all go to one replica, whose prefix cache then runs the prompt once."""
            answered = await asyncio.gather(*(answer(replica, index) for index in shares[replica.replica_rank]))
            return check_tallies(removal, answered, await replica.server_handle.ask_workers.remote("take_tally"))

        return sum(self._on_replicas(answer_share), Receipt())

    def _ask(self, method: str, *args: Any) -> None:
        ray.get([replica.server_handle.ask_workers.remote(method, *args) for replica in self._replicas])

    def _on_replicas(self, action: Callable[[Replica], Any]) -> list[Any]:
        async def on_all() -> list[Any]:
            return await asyncio.gather(*map(action, self._replicas))

        return asyncio.run(on_all())


def _sample_of(output: Any, request: Request, replica: Replica) -> Sample:
    if output.stop_reason != "completed":
        raise RunError(f"vLLM left an answer unfinished: {output.stop_reason}")
    truncated = output.token_ids[-1] not in request.stop_ids
    return Sample(tuple(output.token_ids), tuple(output.log_probs), truncated, cache=replica.replica_rank)


class JobServer(KeyedServer):
    def open_routes(self) -> tuple[str, ...]:
        """A job switches vLLM's statistics on for Prometheus, which verl sets up without a key."""
        return () if self.config.disable_log_stats else ("/metrics",)

    async def take_removal(self, removal: RemovalSpec) -> None:
        self._removal = removal
        self._broken_off = False
        self._lengths: list[tuple[int, int]] = []
        await self.engine.collective_rpc("fill_removals", args=(serialise_removals([removal]),))

    async def generate(self, prompt_ids: list[int], sampling_params: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        extra = (sampling_params.get("extra_args") or {}) | {REMOVAL_KEY: 1}
        output = await super().generate(prompt_ids, sampling_params | {"extra_args": extra}, *args, **kwargs)
        self._broken_off |= output.stop_reason != "completed"  # verl would only log an error that was raised here.
        self._lengths.append((len(prompt_ids), len(output.token_ids)))
        return output

    async def take_receipt(self) -> Receipt:
        """Check all that was sampled since this was last asked."""
        if self._broken_off:
            raise RunError("the removal does not support rollouts that are broken off, as the async trainers' are")
        lengths, self._lengths = self._lengths, []
        return check_lengths(self._removal, lengths, len(lengths), await self.engine.collective_rpc("take_tally"))


class JobReplica(vLLMReplica):
    """A replica in someone else's job, which hands the removal to its workers and its vLLM.

    One that serves a reward model or a teacher stays as verl has it.
    """

    removal: RemovalSpec | None = None

    async def init_hybrid(self, worker_group: Any) -> None:
        self.removal = removal = self._read_settings()
        self.server_class = ray.remote(JobServer)
        first = self.replica_rank * self.world_size
        for worker in worker_group.workers[first : first + self.world_size]:
            roles = await worker.__ray_call__.remote(partial(_install, removal=removal))
        await super().init_hybrid(worker_group)
        await self.server_handle.take_removal.remote(removal)
        print(f"caft: replica {self.replica_rank} has the removal in its rollouts, and in the {' and '.join(roles)}")

    async def sleep(self) -> None:
        """The trainer asks for this between sampling and learning, so a wrong receipt stops it before the update."""
        if self.removal:
            receipt = await self.server_handle.take_receipt.remote()
            if receipt.expected:
                print(f"caft: replica {self.replica_rank} edited {receipt.edited} of {receipt.expected} tokens")
        await super().sleep()

    def _read_settings(self) -> RemovalSpec:
        """Load the removal, and put the arguments that make room for it in the place of our setting."""
        kwargs: dict[str, Any] = dict(self.config.engine_kwargs)
        given = dict(kwargs.get("vllm") or {})
        if SETTING not in given:
            raise CaftError(f"the job names no removal in rollout.engine_kwargs.vllm.{SETTING}: see `caft plugin verl`")
        removal = RemovalSettings.parse(dict(given.pop(SETTING)), SETTING).load()
        if self.config.multi_turn.enable and removal.scope == "response":
            raise CaftError('vLLM takes earlier turns for prompt, so rollout.multi_turn needs the scope "all"')
        check_architecture(omega_conf_to_dataclass(self.model_config).hf_config, [removal])
        kwargs["vllm"] = joined(given, worker_arguments([removal]))
        self.config: Any = replace(self.config, engine_kwargs=kwargs)
        return removal


def _install(colocated: Any, removal: RemovalSpec) -> list[str]:
    """Put the removal on each model of the policy that a worker's process holds, and name them."""
    roles = []
    for worker in colocated.worker_dict.values():
        for role in ("actor", "ref"):
            if not (held := getattr(worker, role, None)):
                continue
            if not isinstance(held.engine, JobEngine):
                raise RunError(
                    f"verl gave the {role} the engine {type(held.engine).__name__}, which removes nothing: "
                    f"set actor_rollout_ref.{role}.strategy=fsdp2, and leave VERL_ENGINE_VENDOR unset"
                )
            held.engine.install(removal)
            roles.append(role)
    return roles
