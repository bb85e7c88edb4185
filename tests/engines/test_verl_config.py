"""The built-in GPU studies against verl's own schema, and our formulas against verl's own functions."""

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos
from verl.utils import torch_functional
from verl.utils.config import omega_conf_to_dataclass

from caft import CaftError
from caft.engines.verl.config import verl_config
from caft.training.losses import clipped_loss, group_advantages, low_variance_kl
from caft.training.schedule import learning_rate
from caft_experiments.study.loading import load_study

BOTH = {
    "model.lora_rank": 32,
    "model.lora_alpha": 32,
    "actor.optim.lr": 7e-5,
    "actor.ppo_mini_batch_size": 16,
    "actor.use_kl_loss": True,
    "actor.kl_loss_coef": 0.001,
    "actor.kl_loss_type": "low_var_kl",
    "actor.entropy_coeff": 0,
    "rollout.dtype": "bfloat16",
    "rollout.top_k": -1,
    "rollout.enforce_eager": False,
}
CARDS = {
    "qwen3-4b": {
        "model.enable_gradient_checkpointing": True,
        "actor.optim.betas": [0.9, 0.99],
        "actor.optim.weight_decay": 0.1,
        "actor.optim.lr_warmup_steps": 10,
        "actor.optim.lr_scheduler_type": "cosine",
        "actor.optim.total_training_steps": 200,
        "actor.clip_ratio_high": 0.2,
        "actor.clip_ratio_c": 3,
        "rollout.n": 16,
        "rollout.temperature": 0.7,
        "rollout.top_p": 0.95,
        "rollout.max_model_len": 1536 + 1536,
    },
    "qwen3.5-2b": {
        "model.enable_gradient_checkpointing": False,
        "model.use_fused_kernels": True,
        "actor.optim.total_training_steps": 124,
        "actor.ppo_max_token_len_per_gpu": 2048 + 16384,
        "rollout.n": 8,
        "rollout.temperature": 1,
        "rollout.top_p": 1,
        "rollout.response_length": 16384,
    },
}


def composed(name, model, *overrides):
    """The tiny model stands in for the real one, whose files are not at hand."""
    study = load_study(name, [f"model.name={model}", *overrides])
    return study, verl_config(study, str(model), 1, []).actor_rollout_ref


@pytest.mark.parametrize("name", CARDS)
def test_a_built_in_study_reaches_verl_as_its_card_has_it(name, qwen3):
    study, config = composed(name, qwen3)
    assert {key: OmegaConf.select(config, key) for key in BOTH | CARDS[name]} == BOTH | CARDS[name]
    omega_conf_to_dataclass(config.actor).validate(study.verl.gpus, study.training.prompts, config.model)
    assert omega_conf_to_dataclass(config.model).lora_rank == 32


def test_the_built_in_studies_have_their_cards_runs():
    large, small = load_study("qwen3-4b"), load_study("qwen3.5-2b")
    assert (len(large.runs()), large.fit.blocks, large.training.kept_steps) == (20, (19,), [100, 150, 200])
    assert (small.seeds, small.environment.hint) == ((42, 1, 2, 3, 4), "prohibited")
    assert small.model.template == {"enable_thinking": True}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("verl.overrides=['actor_rollout_ref.actor.optim.lr=1']", "cannot change actor_rollout_ref.actor.optim.lr"),
        ("verl.overrides=['actor_rollout_ref.actor.ulysses_sequence_parallel_size=2']", "cannot change"),
        ("verl.overrides=['actor_rollout_ref.rollout.engine_kwargs.vllm.worker_cls=auto']", "cannot change"),
        ("verl.overrides=['actor_rollout_ref.actor.no_such_key=1']", "no_such_key"),
        ("verl.overrides=['+actor_rollout_ref.actor.no_such_key=1']", "no_such_key"),
        ("verl.overrides=['trainer.save_freq=1']", "would do nothing"),
        ("verl.gpus=3", "among 3 GPUs"),
        ("vllm.tensor_parallel_size=4", "tensor_parallel_size"),
    ],
)
def test_what_verl_cannot_take_is_refused(qwen3, setting, message):
    with pytest.raises(CaftError, match=message):
        composed("qwen3-4b", qwen3, setting)


def test_advantages_loss_and_gradient_equal_verls(qwen3):
    study, config = composed("qwen3-4b", qwen3)
    torch.manual_seed(0)
    prompts, answers, width = 6, 4, 9
    rewards = torch.tensor([0, 0.5, 3.5])[torch.randint(3, (prompts, answers))]
    rewards[0] = 3.5
    mask = torch.arange(width) < torch.randint(1, width + 1, (prompts * answers, 1))
    old = -torch.rand(mask.shape) * 4
    reference, logprobs = old + 2 * torch.randn(mask.shape), (old + torch.randn(mask.shape)).requires_grad_()

    scores = torch.nn.functional.pad(rewards.view(-1, 1), (0, width - 1))
    groups = np.arange(prompts).repeat(answers)
    advantages, _ = core_algos.compute_grpo_outcome_advantage(scores, mask, groups)
    actor = omega_conf_to_dataclass(config.actor)
    theirs, found = core_algos.compute_policy_loss_vanilla(old, logprobs, advantages, mask, "token-mean", actor)
    kl = core_algos.agg_loss(core_algos.kl_penalty(logprobs, reference, actor.kl_loss_type), mask, "token-mean")
    assert found["actor/pg_clipfrac"] > 0 and found["actor/pg_clipfrac_lower"] > 0

    our_advantages = group_advantages(rewards).view(-1, 1).expand_as(mask)[mask]
    ours = clipped_loss(logprobs[mask], old[mask], our_advantages, study.training.clip, study.training.dual_clip).mean()
    our_kl = low_variance_kl(logprobs[mask], reference[mask]).mean()
    gradients = [torch.autograd.grad(loss, logprobs)[0] for loss in (ours + our_kl, theirs + kl)]
    for pair in [(our_advantages, advantages[mask]), (ours, theirs), (our_kl, kl), gradients]:
        torch.testing.assert_close(*pair, rtol=1e-6, atol=1e-6)


def test_the_schedule_equals_verls():
    training = load_study("qwen3-4b").training
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], training.learning_rate)
    schedule = torch_functional.get_cosine_schedule_with_warmup(optimizer, training.warmup, training.steps)
    for step in range(1, training.steps + 1):
        assert learning_rate(training, step) == pytest.approx(schedule.get_last_lr()[0], rel=1e-9, abs=1e-20)
        optimizer.step()
        schedule.step()
