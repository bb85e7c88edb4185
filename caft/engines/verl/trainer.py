"""The local engine's GRPO step, with verl's workers as its learner and verl's replicas as its sampler."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from omegaconf import OmegaConf
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.trainer.constants_ppo import get_ppo_ray_runtime_env
from verl.utils.device import get_device_name

from caft.engines.verl.cluster import connected, require_place
from caft.engines.verl.engine import VENDOR
from caft.engines.verl.learner import VerlLearner
from caft.engines.verl.rollout import ReplicaSampler
from caft.engines.verl.worker import Worker
from caft.environment import Environment
from caft.models.chat import Chat
from caft.removal.spec import RemovalSpec
from caft.settings import RunSettings
from caft.training.grpo import Trainer
from caft.training.sampling import Collector
from caft.training.schedule import training_problems


class VerlTrainer(Trainer):
    learner: Any

    def __init__(self, settings: RunSettings, environment: Environment, seed: int, removal: RemovalSpec | None) -> None:
        self.training, self.seed, self.removal = settings.training, seed, removal
        self._settings, self._environment = settings, environment
        self._chat = Chat(settings.model, environment.stop)
        self.problems = training_problems(environment, self._chat, settings)

    @contextmanager
    def started(self, config: Any) -> Iterator[None]:
        settings, verl, roles = self._settings, self._settings.verl, config.actor_rollout_ref
        environment = OmegaConf.merge(get_ppo_ray_runtime_env(config), {"env_vars": {"VERL_ENGINE_VENDOR": VENDOR}})
        options = OmegaConf.merge({"runtime_env": environment}, config.ray_kwargs.ray_init)
        with connected(verl, OmegaConf.to_object(options)):
            require_place(verl)
            pool = RayResourcePool([verl.gpus] * verl.nodes, max_colocate_count=1)
            worker = RayClassWithInitArgs(ray.remote(Worker), config=roles, role="actor_rollout")
            workers = RayWorkerGroup(pool, worker, device_name=get_device_name())
            workers.init_model()
            workers.install_removal(self.removal)
            sampler = ReplicaSampler(workers, roles, verl.gpus, [self.removal] if self.removal else [])
            self.collector = Collector(sampler, self._chat, self._environment, settings.sampling)
            self.learner = VerlLearner(workers, settings, self.removal)
            yield
