"""Each way in which the two sides of a run can disagree must stop it."""

import os
import signal
from contextlib import closing, contextmanager

import psutil
import pytest
import ray
import torch
from engine_models import REMOVALS
from verl_settings import tiny_run

import caft
from caft.engines.verl.config import verl_config
from caft.engines.verl.trainer import VerlTrainer
from caft.engines.vllm.messages import serialise_removals
from caft.environment import load_environment
from caft.errors import CaftError, ReceiptError, RunError
from caft.settings import RunSettings

REMOVAL = REMOVALS[0]


@contextmanager
def started(settings):
    with closing(load_environment(settings.environment)) as environment:
        trainer = VerlTrainer(settings, environment, 1, REMOVAL)
        with trainer.started(verl_config(settings, settings.model.name, 1, [REMOVAL])):
            yield trainer


def living():
    """Every process in the loopback wrapper's namespace, orphans too."""
    return {process for process in psutil.process_iter(["status"]) if process.info["status"] != psutil.STATUS_ZOMBIE}


def test_a_run_stops_when_one_side_is_wrong_and_ends_its_processes_on_sigterm(qwen3):
    """One start of verl serves for all of these, since a start takes a minute."""
    overrides = ["actor_rollout_ref.model.use_remove_padding=False"]
    settings, before = RunSettings(**tiny_run(qwen3, overrides=overrides)), living()
    with pytest.raises(SystemExit) as stopped, started(settings) as trainer:
        workers, sampler = trainer.learner._workers, trainer.collector.sampler

        def in_actor(action):
            ray.get([worker.__ray_call__.remote(lambda self: action(self.actor.engine)) for worker in workers.workers])

        in_actor(lambda engine: setattr(engine.hook, "enabled", False))
        with pytest.raises(ReceiptError, match=r"the old pass should have edited \d+ tokens at block 1, but edited 0"):
            trainer.step(1)
        in_actor(lambda engine: setattr(engine.hook, "enabled", True))

        fresh = workers.gather_state()[0][1]
        workers.scatter_state({name: {"weight": torch.ones_like(kept["weight"]) / 9} for name, kept in fresh.items()})
        with pytest.raises(RunError, match="the KL from the reference must be 0"):
            trainer.step(1)
        workers.scatter_state(fresh)

        metrics, _ = trainer.step(1)
        assert metrics["drift"] < 1e-4 and metrics["kl"] == 0

        # At strength 0 the rollouts still count every token, so only the log-probs can tell.
        sampler._ask("fill_removals", serialise_removals([caft.RemovalSpec(REMOVAL.direction, strength=0)]))
        with pytest.raises(RunError, match=r"over training\.max_drift") as drifted:
            trainer.step(2)
        print(metrics, drifted.value)

        assert len(living() - before) > 3
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()
    assert stopped.value.code == 128 + signal.SIGTERM
    psutil.wait_procs(living() - before, timeout=30)
    assert not [process.cmdline() for process in living() - before]


def test_verls_stock_engine_stops_the_run(qwen3, tmp_path):
    variables = {"VERL_ENGINE_VENDOR": "nobody", "VERL_ENGINE_DEVICE": "cuda"}
    overrides = [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
    with pytest.raises(RunError, match="fell back to its stock engine"):
        caft.train(RunSettings(**tiny_run(qwen3, overrides=overrides)), tmp_path, removal=REMOVAL)


def test_too_few_gpus_are_refused(qwen3, tmp_path):
    values = tiny_run(qwen3)
    values["verl"]["gpus"] = 2
    with pytest.raises(CaftError, match=r"needs 2 GPUs \(verl.gpus\) on each of 1 nodes .* have \[1\]"):
        caft.train(RunSettings(**values), tmp_path)
