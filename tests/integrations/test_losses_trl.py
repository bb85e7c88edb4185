"""Each update's loss and gradient against those of TRL's real GRPOTrainer, on the same answers and weights."""

import json
import runpy

import pytest
import torch

from caft.driver import open_trainer
from caft.models.adapters import add_adapter
from caft.removal.receipts import Receipt
from caft.settings import RunSettings
from caft.training.engine import Sample
from caft.training.environments import Environments
from tiny import END, byte_tokenizer, save_tiny, tiny_model

pytestmark = pytest.mark.slow

REWARDS = """
def reward(completions, worth, **_):
    return [len(completion[0]["content"]) * each for completion, each in zip(completions, worth)]


def truth(completions, **_):
    return [0.0] * len(completions)
"""
ROWS = [
    {"prompt": [{"role": "user", "content": f"{n}?"}], "worth": (-1) ** n * (n + 1) / 4, "split": "train"}
    for n in range(4)
]
MAX_TOKENS, UPDATES, CLIP = 12, 2, 0.02
ANSWERS = [(5, END), (6, 7, 8, END), (9, 8, 7, 6, 5, 4, 3, END), tuple(range(20, 20 + MAX_TOKENS))]
CASES = {
    "the defaults": {},
    "GRPO": {"loss_type": "grpo"},
    "DAPO": {"loss_type": "dapo", "epsilon_high": 2 * CLIP, "mask_truncated_completions": True},
    "Dr. GRPO": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "GRPO, masked": {"loss_type": "grpo", "scale_rewards": "batch", "mask_truncated_completions": True},
    "Dr. GRPO, masked": {"loss_type": "dr_grpo", "mask_truncated_completions": True},
}


def in_caft(folder, keys, monkeypatch):
    """Give the weights before each update, with its loss and its gradient."""

    def sample(requests, settings, removal, done):
        for index in range(len(requests)):
            done(index, [Sample(ids, (0.0,) * len(ids), truncated=END not in ids) for ids in ANSWERS])
        return Receipt()

    def step(loss, rate):
        weights = trainer.learner.weights
        gradient = torch.cat([weight.grad.flatten() for weight in weights.values()])
        updates.append(({name: weight.detach().clone() for name, weight in weights.items()}, loss, gradient))
        return take_step(loss, rate)

    (folder / "prompts.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    training = {"prompts": len(ROWS), "answers": len(ANSWERS), "updates": UPDATES, "lora_rank": 2, "lora_alpha": 4}
    training |= {"learning_rate": 0.012, "warmup": 0, "kl_weight": 0.3, "dual_clip": 1e9, "max_drift": 1e9}
    settings = RunSettings(
        model={"name": str(save_tiny(folder / "model")), "device": "cpu"},
        environment={"file": folder / "rewards.py", "prompts": folder / "prompts.jsonl", "reward": ["reward"]},
        sampling={"max_tokens": MAX_TOKENS, "temperature": 0.7},
        training=training | {"micro_batch_tokens": 20, "clip": CLIP} | keys,
    )
    updates = []
    monkeypatch.setattr("caft.training.schedule.batch_indices", lambda problems, *_: range(problems))
    with Environments() as environments, open_trainer(settings, environments, 0, None, folder / "run") as trainer:
        take_step = trainer.learner._optimiser.step
        monkeypatch.setattr(trainer.collectors["main"].sampler, "sample", sample)
        monkeypatch.setattr(trainer.learner._optimiser, "step", step)
        trainer.step(1)
    return updates


def trls_trainer(folder, keys):
    import datasets
    import trl

    class Scripted(trl.GRPOTrainer):
        current_gradient_accumulation_steps = 1

        def _generate_single_turn(self, prompt_ids, *_):
            return [list(ids) for ids in ANSWERS] * len(ROWS), None, None

    config = trl.GRPOConfig(
        folder / "trl",
        **{"use_cpu": True, "bf16": False, "report_to": "none", "gradient_checkpointing": False},
        **{"num_generations": len(ANSWERS), "max_completion_length": MAX_TOKENS, "temperature": 0.7},
        **{"per_device_train_batch_size": len(ROWS) * len(ANSWERS) // UPDATES, "steps_per_generation": UPDATES},
        **{"beta": 0.3, "epsilon": CLIP, "use_bias_correction_kl": False},
        **keys,
    )
    model, reward = add_adapter(tiny_model(), 2, 4, seed=0), runpy.run_path(folder / "rewards.py")["reward"]
    return Scripted(model, reward, config, datasets.Dataset.from_list(ROWS), processing_class=byte_tokenizer())


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_the_gradient_are_trls(case, tmp_path, monkeypatch):
    from trl.trainer.utils import split_tensor_dict

    (tmp_path / "rewards.py").write_text(REWARDS)
    updates, trainer = in_caft(tmp_path, CASES[case], monkeypatch), trls_trainer(tmp_path, CASES[case])
    model = trainer.model.train()
    batch = trainer._generate_and_score_completions([row for row in ROWS for _ in ANSWERS])

    # TRL adds 1e-4 to a group's spread, and caft adds 1e-6.
    bound = 1e-5 if "scale_rewards" in CASES[case] else 2e-4
    for (weights, loss, gradient), inputs in zip(updates, split_tensor_dict(batch, UPDATES), strict=True):
        model.load_state_dict(weights, strict=False)
        theirs = trainer.compute_loss(model, inputs)
        parts = torch.autograd.grad(theirs, [model.get_parameter(name) for name in weights])
        expected = torch.cat([part.flatten() for part in parts])
        assert loss == pytest.approx(theirs.item(), abs=bound / 5)
        assert (gradient - expected).norm() < bound * expected.norm()
    logged = trainer._metrics["train"]
    assert logged["clip_ratio/high_mean"][-1] > 0 and logged["clip_ratio/low_mean"][-1] > 0 and logged["kl"][-1] > 0.005
