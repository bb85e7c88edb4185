"""The rollouts in someone else's verl job. Each replica hands the removal to its own workers and to its vLLM."""

from dataclasses import replace
from functools import partial
from typing import Any

import ray
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.rollout.vllm_rollout.vllm_async_server import vLLMReplica

from caft.engines.verl.engine import JobEngine
from caft.engines.verl.rollout import KeyedServer
from caft.engines.vllm.arguments import check_architecture, joined, worker_arguments
from caft.engines.vllm.messages import REMOVAL_KEY, check_lengths, serialise_removals
from caft.errors import CaftError, RunError
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSettings, RemovalSpec

SETTING = "caft_removal"
"""It stands among vLLM's own arguments, so that a job which lacks our module stops at an argument nobody knows."""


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
    """It is verl's own replica where it serves a reward model or a teacher."""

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
