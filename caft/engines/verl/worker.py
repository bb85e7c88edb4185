"""verl's worker on each GPU, with what caft needs to ask of it."""

from typing import Any

import ray
from verl.single_controller.base.decorator import Dispatch, register
from verl.workers.engine_workers import ActorRolloutRefWorker

from caft.engines.verl.engine import RemovalEngine, State
from caft.errors import RunError
from caft.removal.spec import RemovalSpec

on_every_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL)


class Worker(ActorRolloutRefWorker):
    @on_every_rank
    def install_removal(self, removal: RemovalSpec | None) -> None:
        if not isinstance(engine := self.actor.engine, RemovalEngine):
            raise RunError(f"verl fell back to its stock engine, {type(engine).__name__}, which removes nothing")
        engine.install(removal)

    @on_every_rank
    def name_socket_for_run(self) -> None:
        """verl names the socket that carries weights by Ray's job id, which separate clusters on one machine share."""
        context = ray.get_runtime_context()
        self.rollout.zmq_handle = self.rollout.zmq_handle.replace(context.get_job_id(), context.namespace, 1)

    @on_every_rank
    def take_counts(self) -> dict[int, int]:
        return dict(self.actor.engine.hook.take_counts())

    @on_every_rank
    def set_learning_rate(self, rate: float) -> None:
        """It follows from the step's number, so verl's scheduler need not be saved or wound forward."""
        for group in self.actor.engine.optimizer.param_groups:
            group["lr"] = rate

    @on_every_rank
    def gather_state(self) -> tuple[dict[str, Any], State] | None:
        """From rank 0, the adapter's peft config and its state. No file system need be shared."""
        state = self.actor.engine.gather_state()
        return (self.actor.engine.module.peft_config["default"].to_dict(), state) if self.rank == 0 else None

    @on_every_rank
    def scatter_state(self, state: State) -> None:
        self.actor.engine.scatter_state(state)
