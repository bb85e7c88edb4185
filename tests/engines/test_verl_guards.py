"""Each way in which the two sides of a run can disagree must stop it."""

import os
import signal
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import psutil
import pytest
import ray
import torch
from crowded import check_prefixes, prompt_of
from engine_models import REMOVALS, gaps, load_reference
from verl_settings import tiny_run

import caft
from caft.driver import open_trainer
from caft.engines.factory import open_sampler
from caft.engines.vllm.messages import serialise_removals
from caft.errors import CaftError, ReceiptError, RunError
from caft.models.adapters import add_adapter
from caft.patching import patched
from caft.settings import RunSettings, SamplingSettings, TrainingSettings
from caft.training.engine import Request
from caft.training.environments import Environments
from caft.training.grpo import Trainer
from gapped import check_learner
from tiny import shake_adapter

REMOVAL = REMOVALS[0]


class LaterTrainingSettings(TrainingSettings):
    new_setting: int = 0


@contextmanager
def started(settings, folder):
    with (
        Environments() as environments,
        open_trainer(settings, environments, 1, REMOVAL, folder) as trainer,
    ):
        yield trainer


def with_a_new_setting(values):
    return RunSettings(**values | {"training": LaterTrainingSettings(**values["training"], new_setting=7)})


def check_holds_the_new_setting(trainer):
    assert type(trainer) is Trainer
    assert trainer.settings.training.new_setting == trainer.learner.training.new_setting == 7


def test_a_new_setting_reaches_the_local_engine(qwen3, tmp_path):
    with started(with_a_new_setting(tiny_run(qwen3) | {"engine": "local"}), tmp_path) as trainer:
        assert type(trainer.learner).__name__ == "LocalLearner"
        check_holds_the_new_setting(trainer)


def living():
    """Every process in the loopback wrapper's namespace, orphans too."""
    return {process for process in psutil.process_iter(["status"]) if process.info["status"] != psutil.STATUS_ZOMBIE}


def check_closed_to_the_network(replica, folder):
    keys, model, has_token = ray.get(
        replica.server_handle.__ray_call__.remote(
            lambda self: (self.keys, self.model_config.local_path, ray._raylet.get_authentication_mode())
        )
    )
    assert has_token == ray._raylet.AuthenticationMode.TOKEN
    with httpx.Client(base_url=f"http://{replica.server_address}", timeout=120) as client:
        routes = client.get("/openapi.json", headers={"Authorization": f"Bearer {keys[0]}"}).json()["paths"]
        assert {"/v1/completions", "/invocations", "/tokenize", "/health"} <= routes.keys()
        request = {"model": model, "prompt": "a", "max_tokens": 1}
        for headers in ({}, {"Authorization": "Bearer another"}):
            statuses = {
                client.request(method, route, json=request, headers=headers).status_code
                for route, methods in routes.items()
                for method in methods
            }
            assert statuses == {401} and client.get("/metrics", headers=headers).status_code == 401
    files = [file for root in (folder, Path(os.environ["RAY_TMPDIR"])) for file in root.rglob("*") if file.is_file()]
    assert {"verl.yaml", "raylet.out"} <= {file.name for file in files}
    texts = [file.read_text(errors="replace") for file in files]
    texts += [str(process.info) for process in psutil.process_iter(["cmdline", "environ"])]
    assert len(keys[0]) > 32 and not any(keys[0] in text for text in texts)


def test_a_run_stops_when_one_side_is_wrong_and_ends_its_processes_on_sigterm(qwen3, tmp_path):
    """One start of verl serves for all of these, since a start takes a minute."""
    overrides = ["actor_rollout_ref.model.use_remove_padding=False"]
    overrides += ["actor_rollout_ref.actor.fsdp_config.reshard_after_forward=False"]
    values = tiny_run(qwen3, overrides=overrides) | {"curves": {"every": 0}, "remedies": {"fade": 0.5}}
    settings, before = with_a_new_setting(values), living()
    with pytest.raises(SystemExit) as stopped, started(settings, tmp_path) as trainer:
        check_holds_the_new_setting(trainer)
        workers, sampler = trainer.learner._workers, trainer.collectors["main"].sampler

        def in_actor(action):
            ray.get([worker.__ray_call__.remote(lambda self: action(self.actor.engine)) for worker in workers.workers])

        def variables(*_):
            return [os.environ[name] for name in ("VLLM_USE_FLASHINFER_SAMPLER", "VLLM_WORKER_MULTIPROC_METHOD")]

        assert ray.get(sampler._replicas[0].server_handle.__ray_call__.remote(variables)) == ["0", "spawn"]
        check_closed_to_the_network(sampler._replicas[0], tmp_path)

        # Here the rollouts keep the fresh adapter, whatever the trainer has.
        ray.get(workers.update_weights(mode="naive"))
        with patched(workers, update_weights=lambda mode: []), pytest.raises(RunError, match="does not apply the"):
            trainer.learner.check_reaches(sampler)

        in_actor(lambda engine: setattr(engine.hook, "enabled", False))
        with pytest.raises(ReceiptError, match=r"the old pass should have edited \d+ tokens at block 1, but edited 0"):
            trainer.step(1)
        in_actor(lambda engine: setattr(engine.hook, "enabled", True))

        fresh = trainer.learner.state()
        shifted = {name: torch.ones_like(weight) / 9 for name, weight in fresh.weights.items()}
        workers.ask_engine("scatter_state", replace(fresh, weights=shifted))
        with pytest.raises(RunError, match="the KL from the reference must be 0"):
            trainer.step(1)
        workers.ask_engine("scatter_state", fresh)

        metrics, _ = trainer.step(1)
        assert metrics["drift"] < 5e-6 and metrics["kl"] == 0

        model = shake_adapter(add_adapter(load_reference(qwen3), 4, 8, seed=0), size=0.02).eval()
        trainer.learner.load_state(replace(fresh, weights={name: model.get_parameter(name).data for name in shifted}))
        check_prefixes(sampler, model, REMOVAL)
        check_learner(trainer.learner, model, REMOVAL, settings.sampling.temperature, fade=0.5)

        # At strength 0 the rollouts still count every token, so only the log-probs can tell.
        sampler._ask("fill_removals", serialise_removals([caft.RemovalSpec(REMOVAL.direction, strength=0)]))
        with pytest.raises(RunError, match=r"over training\.max_drift") as drifted:
            trainer.step(2)
        print(metrics, drifted.value)

        assert len(living() - before) > 3
        pids = [worker.__ray_call__.remote(lambda _: os.getpid()) for worker in workers.workers]
        holding_gpus = [psutil.Process(pid) for pid in ray.get(pids)]
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()
    assert stopped.value.code == 128 + signal.SIGTERM
    assert not [process for process in holding_gpus if process in living()]
    psutil.wait_procs(living() - before, timeout=30)
    assert not [process.cmdline() for process in living() - before]


def test_verls_stock_engine_stops_the_run(qwen3, tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "cpu_harness.without_trl", prepend=",")
    variables = {"VERL_ENGINE_VENDOR": "nobody", "VERL_ENGINE_DEVICE": "cuda"}
    overrides = [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
    with pytest.raises(RunError, match="fell back to its stock engine"):
        caft.train(RunSettings(**tiny_run(qwen3, overrides=overrides)), tmp_path, removal=REMOVAL)


def test_too_few_gpus_are_refused(qwen3, tmp_path):
    values = tiny_run(qwen3)
    values["verl"]["gpus"] = 2
    with pytest.raises(CaftError, match=r"needs 2 GPUs \(verl.gpus\) on each of 1 nodes .* have \[1\]"):
        caft.train(RunSettings(**values), tmp_path)


def test_a_run_with_two_gpus_samples_on_both_in_a_cluster_that_is_only_as_large_as_it_needs(
    qwen3, qwen3_adapter, monkeypatch
):
    monkeypatch.setattr(ray, "init", partial(ray.init, num_gpus=2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    requests, groups = [Request(prompt_of(length), (1, 2)) for length in (5, 6, 7)], {}
    brief, turns = SamplingSettings(max_tokens=4, temperature=1), {}
    with open_sampler(RunSettings(**tiny_run(qwen3, gpus=2)), qwen3_adapter, [REMOVAL]) as sampler:
        assert len(sampler.hosts) == 2 and ray.cluster_resources()["CPU"] == 4
        receipt = sampler.sample(requests, brief, REMOVAL, groups.__setitem__)
        # Dealt in turn, these later turns would each go to the host that lacks the earlier one.
        later = [replace(requests[n], prefix=groups[n][0].tokens, cache=groups[n][0].cache) for n in (1, 2)]
        assert sampler.sample(later, brief, REMOVAL, turns.__setitem__).edited == 2 * 2 * 8
    assert [groups[n][0].cache for n in (1, 2)] == [turns[n][0].cache for n in (0, 1)] == [1, 0]
    assert receipt.edited == 3 * 2 * 4 and len(groups) == 3
    reference = load_reference(qwen3, qwen3_adapter)
    for index, group in groups.items():
        assert all(gaps(reference, requests[index].prompt, s.tokens, s.logprobs, REMOVAL).max() < 1.5e-5 for s in group)
