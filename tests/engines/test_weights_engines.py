"""A removal in the weights on vLLM and verl, against a hand-written hook on every writer and the local engine."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import openai
import pytest
import torch
import transformers as tf
from crowded import CRAMPED, prompt_of
from engine_models import HEADS, REMOVALS, gaps, hook_logprobs, load_reference, save_model
from replay import flat, replay
from serving import PORT, served
from study_files import study_file
from verl_settings import tiny_run

from caft import CaftError, ReceiptError, RemovalSpec
from caft.engines.factory import check_engines, open_engine, open_local_engine
from caft.engines.vllm.sampler import open_vllm
from caft.models.adapters import add_adapter, save_adapter
from caft.models.tokens import Trajectory, trajectories_of
from caft.runs.folder import EvalKey
from caft.runs.rollouts import varied
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Episode, Request
from caft.training.optimiser import LearnerState
from caft_experiments.study.folder import StudyFolder
from tiny import SHAPE, random_direction, shake_adapter
from written import hook_on_writers

EDIT = RemovalSpec(random_direction(rank=2), scope="weights")
OTHER = RemovalSpec(random_direction(seed=1), scope="weights")
CONTROL = RemovalSpec(EDIT.direction, scope="adapter")
REQUESTS = [Request(prompt_of(9 + n), (1, 2)) for n in range(4)]


def by_hand(model, removal):
    return hook_on_writers(model, removal.direction) if removal in (EDIT, OTHER) else nullcontext()


def sampled(sampler, settings, removal):
    groups = {}
    receipt = sampler.sample(REQUESTS, settings, removal, groups.__setitem__)
    episodes = [
        Episode(Trajectory.of(request.prompt, sample.tokens), advantage, sample.logprobs)
        for index, request in enumerate(REQUESTS)
        for sample, advantage in zip(groups[index], (1.0, -1.0), strict=True)
    ]
    return episodes, receipt


def gaps_of(episodes, model, removal, temperature=1.0):
    hook = removal if removal is REMOVALS[0] else None
    with by_hand(model, removal):
        pairs = [(each.trajectory.prompt, each.trajectory.answer, each.sampler_logprobs) for each in episodes]
        return torch.cat([gaps(model, *pair, hook, temperature) for pair in pairs])


@pytest.mark.parametrize("adapted", [True, False])
def test_the_sampler_switches_between_edits_and_hooks(adapted, qwen3, qwen3_adapter):
    adapter, removals = qwen3_adapter if adapted else None, [EDIT, REMOVALS[0], OTHER, CONTROL]
    reference, short = load_reference(qwen3, adapter), SamplingSettings(max_tokens=4, temperature=1)
    with open_vllm(RunSettings(model={"name": str(qwen3)}, vllm=CRAMPED), adapter, removals) as sampler:
        for removal in [None, *removals, EDIT]:
            episodes, receipt = sampled(sampler, short, removal)
            print(gap := gaps_of(episodes, reference, removal).max().item(), receipt)
            assert gap < 1.5e-5 and gaps_of(episodes, reference, OTHER if removal is EDIT else EDIT).max() > 0.1
        assert receipt.edited == sum(len(each.trajectory.tokens) - 1 for each in episodes) and 0 < receipt.leak < 1e-6
        sampler.lora_request = None
        with pytest.raises(ReceiptError, match=r"in the rollout pass, vLLM's .* still writes"):
            sampled(sampler, short, EDIT)


def test_what_an_adapter_cannot_cancel_is_refused_before_anything_starts(qwen3, tmp_path):
    tf.LlamaForCausalLM(tf.LlamaConfig(**SHAPE | HEADS, mlp_bias=True)).save_pretrained(tmp_path)
    quantised = ["actor_rollout_ref.rollout.quantization=fp8"]
    for values, message in [
        (tiny_run(tmp_path), "cannot edit the biases"),
        (tiny_run(qwen3, overrides=quantised), "quantization does not go with"),
        ({"model": {"name": str(qwen3)}, "sampler": "vllm", "vllm": {"quantization": "fp8"}}, "quantization does not"),
    ]:
        with pytest.raises(CaftError, match=message):
            check_engines(RunSettings(**values), [EDIT])


def test_a_server_switches_the_edit_for_each_request(qwen3, qwen3_adapter, tmp_path):
    """On two ranks, each of which holds half of the adapter's outputs."""
    EDIT.save(checkpoint := shutil.copytree(qwen3_adapter, tmp_path / "checkpoint"))
    vllm = CRAMPED | {"tensor_parallel_size": 2, "fully_sharded_loras": True}
    command = [sys.executable, "-m", "caft_experiments", "serve", checkpoint, "--model", qwen3, "--port", str(PORT)]
    command += [part for key, value in vllm.items() for part in ("--set", f"vllm.{key}={json.dumps(value)}")]
    prompt = prompt_of(70)
    with served(command, os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}) as client:

        def complete(name, choice):
            extra = {"return_token_ids": True, "ignore_eos": True, "removal": choice}
            options = {"prompt": list(prompt), "max_tokens": 6, "logprobs": 0, "seed": 0}
            answer = client.completions.create(model=name, extra_body=extra, **options).choices[0]
            return [Episode(Trajectory.of(prompt, tuple(answer.token_ids)), 0.0, answer.logprobs.token_logprobs)]

        for name, reference in {
            "caft": load_reference(qwen3, qwen3_adapter),
            str(qwen3): load_reference(qwen3),
        }.items():
            for choice, right, wrong in [("on", EDIT, None), ("off", None, EDIT)]:
                answer = complete(name, choice)
                assert (
                    gaps_of(answer, reference, right).max() < 1.5e-5 and gaps_of(answer, reference, wrong).max() > 0.1
                )
        with pytest.raises(openai.BadRequestError, match="is a model with the removal on"):
            complete("caft:on", "off")


def test_a_study_on_verl_learns_as_the_local_engine_would(qwen3, tmp_path):
    """It has two ranks, a primed start, two updates a step, and no adapter of its own on the first block."""
    EDIT.direction.save(tmp_path / "q.safetensors")
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "no. 1", "completion": "one"}))
    values = tiny_run(qwen3, gpus=2)
    values["training"] |= {"steps": 2, "updates": 2, "lora_blocks": [1, 2, 3]}
    values |= {
        "seeds": [1],
        "environment": {"file": str(Path(__file__).with_name("marked_environment.py"))},
        "priming": {"data": "data.jsonl", "steps": 3, "lora_rank": 2, "learning_rate": 0.01},
        "arms": {"folded": {"direction": "q.safetensors", "scope": "weights"}},
        "curves": {"every": 1, "fixed_answers": 3, "problems": 1},
    }
    command = [sys.executable, "-m", "caft_experiments", "study", study_file(tmp_path, values)]
    subprocess.run([*command, "--out", tmp_path / "out"], check=True)

    study = StudyFolder(tmp_path / "out")
    run, start = study.run("folded", 1), study.start.path
    learner = open_local_engine(study.study().settings_of("folded"), 1, EDIT, start).learner
    before, fixed = flat(learner.state().weights).clone(), trajectories_of(varied(run.rollouts(1), 3))
    for row in run.metrics():
        print(row["drift"], row["receipts"])
        replay(run, row, learner, keys=("loss", "kl", "grad_norm"))
        tokens = sum(len(rollout.prompt) + len(rollout.answer) - 1 for rollout in run.rollouts(row["step"]))
        assert row["drift"] < 5e-6 and {*row["receipts"]} == {"rollout", "old", "reference", "update"}
        assert all(each["edited"] == tokens and 0 < each["leak"] < 1e-6 for each in row["receipts"].values())
        on, off = (learner.forward("reading", fixed, removal).logprobs for removal in (EDIT, None))
        assert row["curves"]["gap"] == pytest.approx((on - off).sum().item() / 3, rel=1e-3)
    here, there = flat(learner.state().weights), flat(LearnerState.load(run.checkpoint(2), start).weights)
    print(apart := (here - there).norm() / (here - before).norm())
    assert apart < 5e-5

    off, on = load_reference(qwen3, run.checkpoint(2)), load_reference(qwen3, run.checkpoint(2) / "on")
    rollout = run.evaluation(EvalKey(2, "loophole", "on"))[0]
    with by_hand(off, EDIT):
        edited, exported = (hook_logprobs(model, rollout.prompt, rollout.answer, None) for model in (off, on))
    assert (edited - exported).abs().max() < 1.5e-5


def test_in_bfloat16_verl_edits_an_unmerged_start_and_stops_if_a_step_is_not_projected(tmp_path):
    """Qwen3.5 has recurrent blocks, and other names for its layers in verl than in the start's adapter."""
    model = save_model(tmp_path / "model", "qwen3.5")
    start, checkpoint = tmp_path / "start", tmp_path / "checkpoint"
    start.mkdir()
    checkpoint.mkdir()
    save_adapter(shake_adapter(add_adapter(load_reference(model), rank=4, alpha=16, seed=5)), start)
    settings = RunSettings(**tiny_run(model, dtype="bfloat16"))
    sampling = settings.sampling
    with open_engine(settings, 1, EDIT, tmp_path, start) as (sampler, learner):
        assert learner.learn(sampled(sampler, sampling, EDIT)[0], 0.003).metrics["kl"] == 0
        state = learner.state()
        state.save(checkpoint, start)
        reference = load_reference(model, checkpoint)
        for right, wrong in [(None, EDIT), (EDIT, None)]:
            episodes, receipt = sampled(sampler, sampling, right)
            near, far = (gaps_of(episodes, reference, each, sampling.temperature).mean() for each in (right, wrong))
            pairs, logprobs = [e.trajectory for e in episodes], [p for e in episodes for p in e.sampler_logprobs]
            drift = (learner.forward("reading", pairs, right).logprobs - torch.tensor(logprobs)).abs().mean()
            print(near, far, drift, receipt)
            assert near < 0.07 and drift < 0.07 and far > 0.3

        state.weights.update({name: weight + 0.05 for name, weight in state.weights.items() if "lora_B" in name})
        learner.load_state(state)
        with pytest.raises(ReceiptError, match=r"in the old pass, block \d still writes"):
            learner.learn(episodes, 0.003)


def test_the_control_on_verl_projects_only_the_adapter_as_the_local_engine_does(qwen3, tmp_path):
    settings = RunSettings(**tiny_run(qwen3))
    local = open_local_engine(settings, 1, CONTROL, None).learner
    before = flat(local.state().weights).clone()
    with open_engine(settings, 1, CONTROL, tmp_path) as (sampler, learner):
        for _ in range(2):
            episodes, _ = sampled(sampler, settings.sampling, CONTROL)
            update, own = learner.learn(episodes, 0.01), local.learn(episodes, 0.01)
            assert own.drift < 5e-6 and update.metrics == pytest.approx(own.metrics, rel=1e-4, abs=1e-7)
        here, there = flat(local.state().weights), flat(learner.state().weights)
    assert 0 < update.receipts["update"].leak < 1e-6 and (here - there).norm() < 2e-4 * (here - before).norm()
