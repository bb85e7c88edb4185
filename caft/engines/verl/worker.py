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

from caft.direction import Direction
from caft.engines.verl.cluster import connected, require_gpus_for_a_run
from caft.engines.verl.engine import VENDOR, PassReport, RemovalEngine
from caft.errors import RunError
from caft.models.lora import Lora
from caft.removal.spec import RemovalSpec
from caft.settings import VerlSettings
from caft.training.losses import ByBlock, LossTerms
from caft.training.optimiser import LearnerState
from caft.training.projections import Position

on_every_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class Worker(ActorRolloutRefWorker):
    @on_every_rank
    def install_removal(self, removal: RemovalSpec | None, terms: LossTerms) -> None:
        if not isinstance(engine := self.actor.engine, RemovalEngine):
            raise RunError(f"verl fell back to its stock engine, {type(engine).__name__}, which removes nothing")
        engine.install(removal, terms)

    @on_every_rank
    def install_start(self, start: Lora) -> None:
        self.actor.engine.install_start(start)

    @on_every_rank
    def name_socket_for_run(self) -> None:
        """verl names the socket that carries weights by Ray's job id, which separate clusters on one machine share."""
        context = ray.get_runtime_context()
        self.rollout.zmq_handle = self.rollout.zmq_handle.replace(context.get_job_id(), context.namespace, 1)

    @on_every_rank
    def take_report(self) -> PassReport:
        return self.actor.engine.take_report()

    @on_every_rank
    def set_reading(self, reading: tuple[Direction, Position] | None, removal_on: bool) -> None:
        self.actor.engine.reading, self.actor.engine.hook.enabled = reading, removal_on

    @on_every_rank
    def prepare_update(self, learning_rate: float, scales: ByBlock) -> None:
        """The rate follows from the step's number, so verl's scheduler need not be saved or wound forward."""
        self.actor.engine.terms.scales = scales
        for group in self.actor.engine.optimizer.param_groups:
            group["lr"] = learning_rate

    @on_every_rank
    def gather_state(self) -> LearnerState | None:
        """Every rank takes part, and rank 0 answers. So no file system need be shared."""
        state = self.actor.engine.gather_state()
        return state if self.rank == 0 else None

    @on_every_rank
    def scatter_state(self, state: LearnerState) -> None:
        self.actor.engine.scatter_state(state)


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
