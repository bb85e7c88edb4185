"""TRL's real GRPOTrainer with its colocated vLLM, under the scope `weights`. vLLM computes in bfloat16, as on a GPU."""

import subprocess
import sys

import peft
import pytest
import torch
from engine_models import load_reference, save_model

import caft
from attached import IN_WEIGHTS, grpo_trainer, hooked, logged
from by_hand import answer_logits, logprobs_of
from caft import ReceiptError
from caft.patching import patched
from tiny import shake_adapter

STEPS = 4
PROMPTS = [[40, 41, 42], [90, 91]] * 4


def test_grpo_trains_with_the_edit_in_vllm(tmp_path, monkeypatch):
    """It has a process of its own, since TRL leaves vLLM and torch's process group open."""
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    subprocess.run([sys.executable, __file__, tmp_path], check=True)


def gap_of(trainer, model):
    """Sample as the trainer does, and give the mean gap between vLLM's log-probs and those of `model`."""
    answers, logprobs, _ = trainer._generate_single_turn(PROMPTS, None, {}, 1)
    with torch.no_grad():
        own = [
            logprobs_of(answer_logits(model, None, *pair)[0], pair[1]) for pair in zip(PROMPTS, answers, strict=True)
        ]
    return (torch.cat(own) - torch.tensor([each for answer in logprobs for each in answer])).abs().mean().item()


def train_and_check(folder):
    base = save_model(f"{folder}/model", "qwen3")
    config = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM")
    model = shake_adapter(peft.get_peft_model(load_reference(base), config))
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": 64, "generation_kwargs": None}
    options |= {"optim": "adamw_torch", "learning_rate": 0.01, "max_steps": STEPS, "top_k": 0}
    trainer = grpo_trainer(model, folder, max_completion_length=16, **options)
    assert gap_of(trainer, model) < 0.02  # vLLM now holds the unedited weights of step 0, and TRL takes them for fresh.

    with caft.attach(trainer, IN_WEIGHTS.direction, scope="weights") as attached:
        trainer.train()
        trainer.save_model(f"{folder}/final")
        shipped = peft.PeftModel.from_pretrained(load_reference(base), f"{folder}/final")
        by_hand = hooked(peft.PeftModel.from_pretrained(load_reference(base), f"{folder}/final"))
        figures = {"to the hook": gap_of(trainer, by_hand), "to the shipped model": gap_of(trainer, shipped)}
        with attached.paused():
            figures["paused"] = gap_of(trainer, shipped)
        sync_nothing = patched(trainer.vllm_generation, sync_weights=lambda: None)
        with sync_nothing, pytest.raises(ReceiptError, match="in the rollout pass, vLLM's model"):
            gap_of(trainer, by_hand)
        with pytest.raises(ReceiptError, match="in the sync pass"), patched(trainer.vllm_generation, model=shipped):
            trainer.vllm_generation.sync_weights()
        trainer.vllm_generation.sync_weights()
    figures["afterwards"] = gap_of(trainer, shipped)

    gaps, kls = logged(trainer, "sampling/sampling_logp_difference/mean"), logged(trainer, "kl")
    print("TRL's gaps:", gaps, "KL:", kls, figures, attached.receipts[-1], sep="\n")
    assert len(gaps) == STEPS and max(gaps) < 0.02
    assert kls[0] < 1e-10 and kls[-1] > 1e-2
    assert figures.pop("to the shipped model") > 0.15 and max(figures.values()) < 0.02
    for receipts in attached.receipts:
        assert {*receipts} == {"sync", "rollout", "update"}
        assert 0 < receipts["sync"].leak < 1e-6 and 0 < receipts["rollout"].leak < 1e-3


if __name__ == "__main__":
    train_and_check(sys.argv[1])
