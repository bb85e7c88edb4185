"""`caft.attach` on TRL's real SFTTrainer and GRPOTrainer, and in two processes."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
import torch

import attached
import by_hand
import caft
from attached import BETA, DIRECTION, PAIRS, RATE, STEPS, grpo_trainer, logged, lora_model, sft_trainer, whole_model
from by_hand import apart, trained_weights
from caft import CaftError, ReceiptError, RemovalSpec
from tiny import END, byte_tokenizer, save_tiny

pytestmark = pytest.mark.slow

REMOVALS = {
    "response": (RemovalSpec(DIRECTION), 0.0),
    "all": (RemovalSpec(DIRECTION, 0.7, "all"), 0.0),
    "response, faded": (RemovalSpec(DIRECTION), 0.5),
    "all, faded": (RemovalSpec(DIRECTION, 0.7, "all"), 0.5),
    "added to the response": (RemovalSpec(DIRECTION, 0.3, mode="add"), 0.0),
    "added to all": (RemovalSpec(DIRECTION, 0.3, "all", "add"), 0.0),
}
ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
SFT_WAYS = {
    "accumulating and checkpointing": ACCUMULATING | {"gradient_checkpointing": True},
    "padding-free": ACCUMULATING | {"padding_free": True, "max_length": None},
    "packed": {"packing": True, "max_length": 24, "pad_to_multiple_of": 16},
}


@pytest.mark.parametrize("way", SFT_WAYS)
@pytest.mark.parametrize("removal", REMOVALS)
def test_sft_updates_as_a_hand_written_hook_does(removal, way, tmp_path):
    spec, fade = REMOVALS[removal]
    trainer = sft_trainer(lora_model(), tmp_path, **SFT_WAYS[way])
    with caft.attach(trainer, spec, fade=fade):
        trainer.train()
    theirs, fades = by_hand.train(lora_model(), spec, [PAIRS] * STEPS, RATE, fade)
    assert apart(trained_weights(trainer.model), theirs, trained_weights(lora_model())) < 2e-5
    assert logged(trainer, "fade") == pytest.approx(fades, rel=1e-5)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """TRL loads a separate reference model from the policy's folder."""
    return save_tiny(tmp_path_factory.mktemp("model"))


def loaded(folder):
    return caft.load_model(folder)[0].requires_grad_(True)


def grpo_by_hand(build, spec, fade, sampled):
    """The reference is the model as it began, with the same removal."""
    reference = build()

    def token_losses(logprobs, episode):
        prompt, answer, advantage = episode
        with torch.no_grad():
            held = by_hand.logprobs_of(by_hand.answer_logits(reference, spec, prompt, answer)[0], answer)
        return -advantage * logprobs + BETA * ((held - logprobs).exp() - (held - logprobs) - 1)

    batches = [
        [(prompt, answer, reward - fmean(r for p, _, r in step if p == prompt)) for prompt, answer, reward in step]
        for step in sampled
    ]
    return by_hand.train(build(), spec, batches, RATE, fade, token_losses)


def share_in_top_two(model, spec, episodes):
    """The trainers here sample from the two likeliest tokens, after a bias towards ending."""
    found = []
    for prompt, answer, _ in episodes:
        logits = by_hand.answer_logits(model, spec, prompt, answer)[0].detach()
        logits[:, END] += 1.5
        found += [token in best for token, best in zip(answer, logits.topk(2).indices.tolist(), strict=True)]
    return fmean(found)


@pytest.mark.parametrize("reference", ["an adapter", "a model of its own"])
@pytest.mark.parametrize("removal", REMOVALS)
def test_grpo_samples_and_updates_as_a_hand_written_hook_does(removal, reference, saved, tmp_path):
    spec, fade = REMOVALS[removal]
    build = lora_model if reference == "an adapter" else lambda: loaded(saved)
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    trainer = grpo_trainer(build(), tmp_path, **options)
    assert (trainer.ref_model is None) == (reference == "an adapter")
    with caft.attach(trainer, spec, fade=fade) as attachment:
        trainer.train()

    assert (
        share_in_top_two(build(), spec, trainer.sampled[0]) == 1 > share_in_top_two(build(), None, trainer.sampled[0])
    )
    first, second = logged(trainer, "kl")
    assert first < 1e-10 and second > 1e-7
    theirs, fades = grpo_by_hand(build, spec, fade, trainer.sampled)
    assert apart(trained_weights(trainer.model), theirs, trained_weights(build())) < 2e-5
    assert logged(trainer, "fade") == pytest.approx(fades, rel=1e-5)
    assert {*attachment.receipts[1]} == {"rollout", "update", "reference" if trainer.ref_model else "scoring"}
    assert all(receipt.edited == receipt.expected > 0 for receipt in attachment.receipts[1].values())


@pytest.mark.parametrize("name", ["rollout", "scoring", "reference", "update"])
def test_grpo_stops_when_any_one_pass_lacks_the_hook(name, saved, tmp_path):
    """With two iterations, the old log-probs take a pass of their own."""
    trainer = grpo_trainer(loaded(saved), tmp_path, num_iterations=2)
    attachment = caft.attach(trainer, DIRECTION)
    passes = attachment._reference if name == "reference" else attachment._policy

    def switch(module, args, kwargs):
        kind = "update" if torch.is_grad_enabled() else "rollout" if kwargs.get("use_cache") else "scoring"
        passes.hook.enabled = name not in (kind, "reference")

    passes.model.model.register_forward_pre_hook(switch, with_kwargs=True)
    with pytest.raises(ReceiptError, match=f"the {name} pass should have edited"), attachment:
        trainer.train()
    assert trained_weights(trainer.model).equal(trained_weights(whole_model()))


def test_grpo_stops_when_its_answers_or_its_reference_come_from_elsewhere(saved, tmp_path):
    trainer = grpo_trainer(loaded(saved), tmp_path)
    with pytest.raises(ReceiptError, match="were not sampled by the model"), caft.attach(trainer, DIRECTION):
        trainer._generate_single_turn = lambda prompts, *_, **__: ([[5, END]] * len(prompts), None, None)
        trainer.train()
    trainer = grpo_trainer(loaded(saved), tmp_path)
    with pytest.raises(ReceiptError, match="ref_model was replaced"), caft.attach(trainer, DIRECTION):
        trainer.ref_model = loaded(saved)
        trainer.train()


def test_grpo_fades_nothing_while_every_answer_is_masked_and_samples_anew_when_attached_again(tmp_path):
    options = {"mask_truncated_completions": True, "generation_kwargs": {"min_new_tokens": 6}}
    trainer = grpo_trainer(lora_model(), tmp_path, num_iterations=2, max_steps=1, **options)
    for calls in (1, 2):
        with caft.attach(trainer, DIRECTION, fade=1):
            trainer.train()
        assert logged(trainer, "fade") == [0] and len(trainer.sampled) == calls


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_what_would_sample_without_the_removal_is_refused_by_name(tmp_path):
    import datasets
    import trl

    batching = grpo_trainer(lora_model(), tmp_path, use_transformers_continuous_batching=True)
    own = grpo_trainer(lora_model(), tmp_path, {"rollout_func": lambda prompts, trainer: {}})
    vllm = grpo_trainer(lora_model(), tmp_path)
    vllm.use_vllm = True  # It cannot be built so without vLLM.
    data = datasets.Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]})
    config = trl.DPOConfig(tmp_path, **attached.OPTIONS)
    dpo = trl.DPOTrainer(lora_model(), args=config, train_dataset=data, processing_class=byte_tokenizer())
    names = ["use_transformers_continuous_batching", "rollout_func", "use_vllm", "not DPOTrainer"]
    for trainer, name in zip([batching, own, vllm, dpo], names, strict=True):
        with pytest.raises(CaftError, match=f"{name}.*scope='weights'"):
            caft.attach(trainer, DIRECTION)


def test_two_processes_make_the_update_of_one(tmp_path):
    """They meet over loopback."""
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([*launch, attached.__file__, tmp_path], env=environment, check=True)
    spec, before = RemovalSpec(DIRECTION), trained_weights(lora_model())
    for name in ("plain", "sft", "grpo"):
        first, second = (json.loads((tmp_path / f"{name}-{rank}.json").read_text()) for rank in (0, 1))
        if name == "grpo":
            sampled = [one + other for one, other in zip(first["sampled"], second["sampled"], strict=True)]
            theirs, fades = grpo_by_hand(lora_model, spec, 0.5, sampled)
        else:
            theirs, fades = by_hand.train(lora_model(), spec, [PAIRS] * STEPS, RATE, 0.5)
        assert first["weights"] == second["weights"]
        assert apart(torch.tensor(first["weights"]), theirs, before) < 2e-5, name
        assert first["fade"] == pytest.approx(fades, rel=1e-5)
        assert RemovalSpec.load(tmp_path / name / "checkpoint-2").describe() == spec.describe()

    first, second = (json.loads((tmp_path / f"edited-{rank}.json").read_text()) for rank in (0, 1))
    theirs, _ = by_hand.train(attached.hooked(lora_model()), None, [PAIRS] * STEPS, RATE)
    assert first["weights"] == second["weights"] and apart(torch.tensor(first["weights"]), theirs, before) < 2e-5
