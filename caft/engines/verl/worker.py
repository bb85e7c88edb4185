"""verl's worker on each GPU, with what caft needs to ask of it, and starting a run's workers on Ray."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.single_controller.base.decorator import Dispatch, register
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.utils.device import get_device_name
from verl.workers.engine_workers import ActorRolloutRefWorker

from caft.engines.verl.cluster import connected, require_gpus_for_a_run
from caft.engines.verl.engine import VENDOR, RemovalEngine
from caft.errors import RunError
from caft.settings import VerlSettings

on_every_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class Worker(ActorRolloutRefWorker):
    @on_every_rank
    def ask_engine(self, method: str, *args: Any) -> Any:
        """Call a method of `RemovalEngine` on every rank, and give the ranks' answers."""
        if not isinstance(engine := self.actor.engine, RemovalEngine):
            raise RunError(f"verl fell back to its stock engine, {type(engine).__name__}, which removes nothing")
        return getattr(engine, method)(*args)

    @on_every_rank
    def name_socket_for_run(self) -> None:
        """verl names the socket that carries weights by Ray's job id, which separate clusters on one machine share."""
        context = ray.get_runtime_context()
        self.rollout.zmq_handle = self.rollout.zmq_handle.replace(context.get_job_id(), context.namespace, 1)


@contextmanager
def started_workers(verl: VerlSettings, config: Any) -> Iterator[Any]:
    """One run's group of workers, with the model loaded. `config` is verl's own."""
    environment = OmegaConf.merge(get_ppo_ray_runtime_env(config), {"env_vars": {"VERL_ENGINE_VENDOR": VENDOR}})
    options = OmegaConf.merge({"runtime_env": environment}, config.ray_kwargs.ray_init)
    with connected(verl, OmegaConf.to_object(options)):
        require_gpus_for_a_run(verl)
        pool = RayResourcePool([verl.gpus] * verl.nodes, max_colocate_count=1)
        worker = RayClassWithInitArgs(ray.remote(Worker), config=config.actor_rollout_ref, role="actor_rollout")
        workers = RayWorkerGroup(pool, worker, device_name=get_device_name())
        workers.init_model()
        yield workers
