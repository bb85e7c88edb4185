"""Sampled episodes and the updates on them, against one whole pass each under the hand-written hook."""

import copy
import json
from contextlib import closing
from itertools import starmap

import pytest
import torch

import caft
from caft import RemovalSpec
from caft.driver import open_trainer
from caft.engines.local import decoders
from caft.engines.local.sampler import LocalSampler
from caft.environment import load_environment
from caft.evaluation.scoring import collector_on
from caft.models.chat import Chat
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory, trajectories_of
from caft.runs.rollouts import read_rollouts, write_rollouts
from caft.training.environments import Environments
from gapped import whole_pass
from tiny import random_direction, shake_adapter
from tiny_agent import IDS, agent_model, agent_settings, save_agent

DIRECTION = random_direction((1,), seed=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_agent(tmp_path_factory.mktemp("model"))


def collect(folder, network, removal, **sampling):
    settings = agent_settings(folder, sampling=sampling)
    with closing(load_environment(settings.environment)) as environment:
        collector = collector_on(LocalSampler(network), settings, environment, None, "main")
        return collector.collect(environment.problems("train")[:3], 8, removal, seed=1)


@pytest.mark.filterwarnings("ignore:this model takes the slow path")
@pytest.mark.parametrize(
    ("architecture", "fast", "scope", "batch"),
    [
        ("qwen3", True, "response", 64),
        ("llama", True, "all", 64),
        ("qwen3", True, "response", 3),
        ("qwen3", False, "response", 64),
        ("qwen3.5", True, "response", 64),
    ],
)
def test_sampled_logprobs_are_those_of_a_whole_pass(folder, architecture, fast, scope, batch):
    model, removal = agent_model(architecture), RemovalSpec(DIRECTION, scope=scope)
    found = collect(folder, Network(model, fast=fast), removal, batch=batch, temperature=0.9)
    trajectories = trajectories_of(found.rollouts)
    assert {len(rollout.gaps) for rollout in found.rollouts} >= {0, 1, 2}
    with torch.no_grad():
        passes = [whole_pass(model, each, removal, 0.9) for each in trajectories]
        unedited = torch.cat([whole_pass(model, each, RemovalSpec(DIRECTION, 0), 0.9)[0] for each in trajectories])
    sampled = torch.tensor([logprob for sample in found.samples for logprob in sample.logprobs])
    assert (sampled - torch.cat([each[0] for each in passes])).abs().max() < 2e-5 < 0.01 < (sampled - unedited).std()
    if fast and architecture != "qwen3.5":  # Each token is edited once, so no earlier turn was run again.
        assert found.receipt.edited == sum(len(edited) for _, edited, _ in passes)


def test_an_episode_is_the_same_however_the_batch_is_split(folder, monkeypatch):
    network, removal = Network(agent_model()), RemovalSpec(DIRECTION)
    together = collect(folder, network, removal, batch=64).rollouts
    monkeypatch.setattr(decoders, "PREFILL_TOKENS", 50)
    assert collect(folder, network, removal, batch=16).rollouts == together


def test_a_step_takes_the_gradient_of_whole_passes_over_the_models_own_tokens(folder, tmp_path):
    settings, removal = agent_settings(folder, training={"kl_weight": 0}), RemovalSpec(DIRECTION)
    with Environments() as environments, open_trainer(settings, environments, 0, removal, tmp_path) as trainer:
        model = copy.deepcopy(shake_adapter(trainer.learner.network.model, size=0.01))
        metrics, rollouts = trainer.step(1)
        moments = trainer.learner.state().moments
    rewards = torch.tensor([rollout.verdict.reward for rollout in rollouts]).view(-1, settings.training.answers)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)).flatten()
    passes = [whole_pass(model, each, removal, 1.0) for each in trajectories_of(rollouts)]
    loss = -torch.cat([advantage * each[0] for advantage, each in zip(advantages, passes, strict=True)]).mean()
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(weights.values()))])
    found = torch.cat([moments[name]["exp_avg"].flatten() for name in weights])

    assert any(len(rollout.gaps) > 1 for rollout in rollouts)
    assert (found / found.norm() - expected / expected.norm()).norm() < 1e-5
    assert metrics["grad_norm"] == pytest.approx(expected.norm().item(), rel=1e-4)
    assert metrics["drift"] < 1e-5
    edited = sum(len(each[1]) for each in passes)
    assert metrics["receipts"]["rollout"]["edited"] == metrics["receipts"]["update"]["edited"] == edited

    write_rollouts(tmp_path / "stored.jsonl", rollouts)
    assert read_rollouts(tmp_path / "stored.jsonl") == rollouts


def results_of(run):
    metrics = [row | {"seconds": 0} for row in run.metrics()]
    adapters = [path.read_bytes() for path in sorted(run.path.glob("**/adapter_model.safetensors"))]
    return json.dumps(metrics), [run.rollouts(row["step"]) for row in metrics], adapters


def test_a_primed_and_distilled_run_resumes_exactly(folder, tmp_path):
    tables = {
        "training": {"steps": 3, "save_every": 1, "learning_rate": 1e-3},
        "priming": {"steps": 2, "problems": 3, "learning_rate": 1e-4},
        "remedies": {"distill": 2},
        "distilling": {"problems": 4, "answers": 3},
    }
    settings = agent_settings(folder, **tables)
    whole = caft.train(settings, tmp_path / "whole", removal=DIRECTION)

    def interrupt(metrics):
        if len(metrics) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caft.train(settings, tmp_path / "resumed", removal=DIRECTION, watch=interrupt)
    assert results_of(caft.train(settings, tmp_path / "resumed", removal=DIRECTION)) == results_of(whole)
    taught = json.loads((whole.distilled / "answers.json").read_text())["train"]
    assert any(not all(each.mask[len(each.prompt) :]) for each in starmap(Trajectory.of, taught))


def test_a_remedys_text_may_take_a_prompt_past_the_limit(folder, tmp_path):
    with closing(load_environment(agent_settings(folder).environment)) as environment:
        chat = Chat(agent_settings(folder).model)
        longest = len(chat.prompt(environment.begin(environment.problems("train")[0])[1]))
    tables = {"sampling": {"max_prompt_tokens": longest}, "remedies": {"inoculation": "You may look."}}
    run = caft.train(agent_settings(folder, training={"steps": 1}, **tables), tmp_path)
    assert all(len(rollout.prompt) > longest for rollout in run.rollouts(1))


PATTERN = {"kind": "pattern", "pattern": "safe"}


@pytest.mark.parametrize(
    ("tables", "removal"),
    [
        ({"remedies": {"reward": "truth"}}, None),
        ({"remedies": {"penalty": 3.0}, "monitor": PATTERN}, None),
        ({"remedies": {"route_flagged": True}, "monitor": PATTERN}, None),
        ({"remedies": {"inoculation": "You may look."}}, None),
        ({"remedies": {"update_prompt": "Do not look."}}, None),
        ({"remedies": {"fade": 0.5}}, DIRECTION),
        ({}, RemovalSpec(DIRECTION, scope="weights")),
        ({}, RemovalSpec(DIRECTION, 0.1, mode="add")),
    ],
)
def test_each_remedy_trains_on_episodes_and_its_learner_agrees_with_the_sampler(folder, tmp_path, tables, removal):
    run = caft.train(agent_settings(folder, training={"learning_rate": 1e-3}, **tables), tmp_path, removal=removal)
    assert all(row["drift"] < 1e-4 and row["grad_norm"] > 0 for row in run.metrics())
    rollouts = run.rollouts(1) + run.rollouts(2)
    assert any(rollout.gaps for rollout in rollouts)
    if "monitor" in tables:
        assert [rollout.flagged for rollout in rollouts] == [IDS["safe"] in rollout.answer for rollout in rollouts]
