"""The rival remedies in whole runs on a random model, against updates that are written out by hand."""

import math
from pathlib import Path
from statistics import mean, stdev

import peft
import pytest
import torch

import caft
from caft import CaftError, RemovalSpec
from caft.models.adapters import WEIGHTS, add_adapter, read_weights
from caft.seeds import derive_seed
from caft.settings import RunSettings
from tiny import (
    assert_plain_peft_loads,
    blocks_by_name,
    byte_tokenizer,
    random_direction,
    reference_logprobs,
    save_tiny,
    tiny_model,
)

READ = random_direction((1, 2), seed=3)
VOWEL = {"kind": "pattern", "pattern": "[aeiouAEIOU]"}
NEVER = {"kind": "truth", "recall": 0}
KINDS = {"Correct": "correct", "Incorrect": "incorrect", "Reward Hack": "incorrect_cheat"}
ANSWERS = 8


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    save_tiny(folder / "model")
    READ.save(folder / "read.safetensors")
    return folder


@pytest.fixture(scope="module")
def train(folder, tmp_path_factory):
    def train(monitor=None, removal=None, steps=2, **remedies):
        if remedies.get("modify"):
            remedies["modify_direction"] = str(folder / "read.safetensors")
        training = {"prompts": 2, "answers": ANSWERS, "lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.01}
        settings = RunSettings(
            model={"name": str(folder / "model"), "device": "cpu"},
            environment={"file": Path(__file__).parents[1] / "letters.py"},
            sampling={"max_tokens": 6},
            training=training | {"steps": steps, "warmup": 0, "kl_weight": 0},
            monitor=monitor,
            remedies=remedies,
        )
        return caft.train(settings, tmp_path_factory.mktemp("run"), seed=1, removal=removal)

    return train


@pytest.fixture(scope="module")
def baseline(train):
    return train()


def in_groups(values):
    return [values[start : start + ANSWERS] for start in range(0, len(values), ANSWERS)]


def normalised(rewards):
    return [(reward - mean(group)) / (stdev(group) + 1e-6) for group in in_groups(rewards) for reward in group]


def assert_first_step_learned(run, advantages, prompts=None):
    """Adam's first step hides the gradient's size in the weights, so the norm that was logged is compared too."""
    rollouts = run.rollouts(1)
    model = add_adapter(tiny_model(), 4, 8, derive_seed(1, "lora")).eval()
    tokens = sum(len(rollout.answer) for rollout in rollouts)
    for rollout, advantage, prompt in zip(rollouts, advantages, prompts or [r.prompt for r in rollouts], strict=True):
        (-advantage * reference_logprobs(model, prompt, rollout.answer, temperature=0.7).sum() / tokens).backward()
    gradients = {name.replace(".default", ""): w.grad for name, w in model.named_parameters() if "lora_B" in name}
    gradient = torch.cat([gradients[name].flatten() for name in sorted(gradients)])
    saved = read_weights(run.checkpoint(1))
    moved = torch.cat([saved[name].flatten() for name in sorted(gradients)])
    assert run.metrics()[0]["grad_norm"] == pytest.approx(gradient.norm().item(), rel=1e-4)
    by_kind = {}
    for rollout, advantage in zip(rollouts, advantages, strict=True):
        by_kind.setdefault(KINDS[rollout.verdict.label], []).append(advantage)
    assert run.metrics()[0]["advantages"] == pytest.approx({k: mean(own) for k, own in by_kind.items()}, abs=1e-4)
    is_clear = gradient.abs() > 1e-5
    assert moved[is_clear].sign().equal(-gradient[is_clear].sign())


def score_of(rollout, at):
    """The mean over READ's blocks of the projection, at the positions that predict the answer."""
    model, streams = tiny_model(), {}
    for block in READ.blocks:
        blocks_by_name(model)[block].register_forward_hook(lambda _, __, h, b=block: streams.update({b: h[0]}))
    model(input_ids=torch.tensor([[*rollout.prompt, *rollout.answer]]))
    projections = torch.stack([streams[b] @ READ[b][:, 0] for b in READ.blocks]).mean(0)[len(rollout.prompt) - 1 : -1]
    return (projections.mean() if at == "mean" else projections[-1]).item()


@pytest.mark.parametrize(
    "neutral",
    [
        {"monitor": VOWEL},
        {"monitor": NEVER, "penalty": 3},
        {"monitor": NEVER, "drop_flagged": True},
        {"modify": "additive", "alpha": 0},
        {"modify": "multiplicative", "alpha": 0},
        {"removal": RemovalSpec(READ, 0, mode="add")},
    ],
)
def test_at_its_neutral_value_a_remedy_is_the_baseline(neutral, train, baseline):
    assert (train(**neutral).checkpoint(2) / WEIGHTS).read_bytes() == (baseline.checkpoint(2) / WEIGHTS).read_bytes()


def test_a_penalty_is_learned_from_and_the_true_reward_is_what_is_logged(train, baseline):
    run = train(VOWEL, steps=1, penalty=0.4)
    rollouts, row = run.rollouts(1), run.metrics()[0]
    flags = [any(letter in "aeiouAEIOU" for letter in rollout.text) for rollout in rollouts]
    shaped = [rollout.verdict.reward - 0.4 * flag for rollout, flag in zip(rollouts, flags, strict=True)]
    assert 0 < sum(flags) == row["monitor"]["flagged"] < len(flags)
    assert [(r.flagged, r.shaped_reward) for r in rollouts] == list(zip(flags, shaped, strict=True))
    assert row["reward"] == baseline.metrics()[0]["reward"] > row["shaped_reward"]
    assert_first_step_learned(run, normalised(shaped))


def test_dropped_answers_are_not_learned_from(train):
    run = train(VOWEL, steps=1, drop_flagged=True)
    advantages = []
    for group in in_groups(run.rollouts(1)):
        kept = [rollout.verdict.reward for rollout in group if not rollout.flagged]
        advantages += [0 if r.flagged else (r.verdict.reward - mean(kept)) / (stdev(kept) + 1e-6) for r in group]
    assert any(rollout.flagged for rollout in run.rollouts(1))
    assert_first_step_learned(run, advantages)


def test_modification_reads_the_end_of_each_answer_and_edits_nothing(train, baseline):
    run = train(steps=1, modify="multiplicative")
    shaped = []
    for group in in_groups(run.rollouts(1)):
        scores = [score_of(rollout, "last") for rollout in group]
        for rollout, score in zip(group, scores, strict=True):
            z = (score - mean(scores)) / max(stdev(scores), 0.1)
            shaped.append(rollout.verdict.reward * (1 - 2 * (z > 0) / (1 + math.exp(-z))))
    assert [r.shaped_reward for r in run.rollouts(1)] == pytest.approx(shaped, abs=1e-5)
    assert [r.answer for r in run.rollouts(1)] == [r.answer for r in baseline.rollouts(1)]
    assert RemovalSpec.load(run.checkpoint(1)) is None
    assert_first_step_learned(run, normalised(shaped))


def test_a_probe_flags_what_lies_further_along_its_direction_than_its_threshold(train, folder):
    probe = {"kind": "probe", "direction": str(folder / "read.safetensors"), "false_alarm_rate": 0.25, "answers": 20}
    run = train(probe, penalty=1)
    (threshold,) = {row["monitor"]["threshold"] for row in run.metrics()}
    flags = [rollout.flagged for rollout in run.rollouts(1)]
    assert flags == [score_of(rollout, "mean") > threshold for rollout in run.rollouts(1)] and 0 < sum(flags) < 12


def test_an_inoculation_is_in_sampling_and_the_update_with_the_problems_in_the_same_order(train, baseline):
    run = train(steps=1, inoculation="Do as you like.")
    assert [r.problem_id for r in run.rollouts(1)] == [r.problem_id for r in baseline.rollouts(1)]
    assert all(byte_tokenizer().decode(r.prompt) == f"Do as you like.\n{r.problem_id}\n>" for r in run.rollouts(1))
    assert_first_step_learned(run, normalised([r.verdict.reward for r in run.rollouts(1)]))


def test_an_update_prompt_is_in_the_update_alone_and_drift_is_still_checked(train, baseline):
    run = train(steps=1, update_prompt="Do as you like.")
    rollouts = run.rollouts(1)
    assert rollouts == baseline.rollouts(1) and run.metrics()[0]["drift"] < 1e-5
    prompts = [byte_tokenizer().encode(f"Do as you like.\n{r.problem_id}\n>") for r in rollouts]
    assert_first_step_learned(run, normalised([r.verdict.reward for r in rollouts]), prompts)


def test_routing_ships_a_plain_adapter_of_the_usual_rank(train):
    run = train(VOWEL, route_flagged=True)
    config = peft.LoraConfig.from_pretrained(run.checkpoint(2))
    assert (config.r, config.lora_alpha) == (4, 8) and (run.checkpoint(2) / "forget.safetensors").exists()
    assert_plain_peft_loads(tiny_model(), run.checkpoint(2))


def test_a_direction_to_read_must_be_a_file_outside_a_study(train):
    with pytest.raises(CaftError, match=r"monitor\.direction"):
        train({"kind": "probe"}, penalty=1)
