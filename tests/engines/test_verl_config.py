"""A study's settings against verl's own schema, and our formulas against verl's own functions."""

import shutil

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from engine_models import save_model
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache
from verl.trainer.ppo import core_algos
from verl.utils import torch_functional
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config.optimizer import build_optimizer

from caft import CaftError
from caft.engines.verl.config import verl_config
from caft.engines.verl.learner import _folder_of
from caft.settings import ModelSettings
from caft.training.losses import clipped_loss, group_advantages, low_variance_kl
from caft.training.schedule import learning_rate
from caft_experiments.study.loading import load_study

POSITIONS = 32768


@pytest.fixture(scope="module")
def qwen3(qwen3, tmp_path_factory):
    """The tiny model stands in for the real ones, whose files are not at hand, so it claims a context like theirs."""
    folder = shutil.copytree(qwen3, tmp_path_factory.mktemp("long") / "model")
    transformers.AutoConfig.from_pretrained(folder, max_position_embeddings=POSITIONS).save_pretrained(folder)
    return folder


def composed(name, model, *settings, overrides=None):
    study = load_study(name, [f"model.name={model}", *settings])
    if overrides:
        keys = [f"++actor_rollout_ref.{override}" for override in overrides]
        study = study.but(verl=study.verl.but(overrides=keys))
    return study, verl_config(study, str(model), 1, []).actor_rollout_ref


@pytest.mark.parametrize("gpus", [1, 2])
@pytest.mark.parametrize("name", ["qwen3-4b", "qwen3.5-2b"])
def test_a_built_in_study_passes_verls_own_checks(name, gpus, qwen3):
    study, config = composed(name, qwen3, f"verl.gpus={gpus}")
    omega_conf_to_dataclass(config.actor).validate(study.verl.gpus, study.training.prompts, config.model)
    assert omega_conf_to_dataclass(config.model).use_fused_kernels and config.model.enable_gradient_checkpointing


def test_each_setting_reaches_what_verl_builds(qwen3):
    """No two values are equal, and none is a default of ours or of verl's."""
    training = "prompts=12, answers=5, updates=3, lora_rank=6, lora_alpha=7, learning_rate=0.011, betas=[0.81, 0.82]"
    training += ", weight_decay=0.03, max_grad_norm=0.4, clip=0.13, epsilon_high=0.29, dual_clip=2.5, kl_weight=0.07"
    sampling = "temperature=0.6, top_p=0.85, max_tokens=50, max_prompt_tokens=70"
    _, config = composed("qwen3-4b", qwen3, f"training={{{training}}}", f"sampling={{{sampling}}}")
    model, actor, rollout = (omega_conf_to_dataclass(config[part]) for part in ("model", "actor", "rollout"))

    optimizer = build_optimizer([torch.zeros(1, requires_grad=True)], actor.optim)
    (group,) = optimizer.param_groups
    assert type(optimizer) is torch.optim.AdamW
    assert (group["lr"], list(group["betas"]), group["weight_decay"]) == (0.011, [0.81, 0.82], 0.03)
    assert (actor.optim.clip_grad, actor.ppo_mini_batch_size, actor.kl_loss_coef) == (0.4, 4, 0.07)
    assert (actor.clip_ratio_low, actor.clip_ratio_high, actor.clip_ratio_c) == (0.13, 0.29, 2.5)
    assert (model.lora_rank, model.lora_alpha) == (6, 7)
    assert (rollout.n, rollout.temperature, rollout.top_p, rollout.max_model_len) == (5, 0.6, 0.85, 120)


def test_values_reach_verl_as_they_are(qwen3):
    """Hydra's grammar for overrides has no way to write these."""
    study, _ = composed("qwen3-4b", qwen3)
    table = {"a, b": "it's", "1": "\\"}
    config = verl_config(study.but(vllm={"hf_overrides": table}), "C:\\models\\", 1, []).actor_rollout_ref
    assert (config.model.path, config.rollout.engine_kwargs.vllm.hf_overrides) == ("C:\\models\\", table)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.optim.lr=1", "cannot change actor_rollout_ref.actor.optim.lr"),
        ("actor.optim.grad_clip=9", "cannot change .*optim.grad_clip"),
        ("actor.optim.override_optimizer_config={weight_decay:0}", "cannot change .*config.weight_decay"),
        ("actor.ulysses_sequence_parallel_size=2", "cannot change"),
        ("model.tokenizer_path=other", "cannot change .*tokenizer_path"),
        ("model.mtp.enable=True", "mtp.enable: the removal does not support"),
        ("rollout.engine_kwargs.vllm.worker_cls=auto", "cannot change"),
        ("rollout.engine_kwargs.vllm.worker-cls=auto", "cannot change"),
        ("rollout.engine_kwargs.vllm.tensor_parallel_size=2", "set vllm.tensor_parallel_size"),
        ("rollout.engine_kwargs.vllm.load_format=dummy", "load_format cannot be set"),
        ("rollout.engine_kwargs.vllm.max_num_seq=1", "the nearest is 'max_num_seqs'"),
        ("rollout.engine_kwargs.vllm.seed=3", "seed would do nothing"),
        ("rollout.engine_kwargs.vllm.api-key=secret", "set VLLM_API_KEY instead"),
        ("actor.no_such_key=1", "no_such_key"),
        ("model.exclude_modules=q_proj", "exclude_modules would do nothing"),
        ("actor.optim.min_lr_ratio=0.1", "min_lr_ratio would do nothing"),
        ("actor.grad_clip=9", "grad_clip would do nothing"),
        ("rollout.ignore_eos=True", "ignore_eos would do nothing"),
        ("actor.ppo_micro_batch_size_per_gpu=2", "since actor_rollout_ref.actor.use_dynamic_bsz is True"),
        ("rollout.max_model_len=3071", "at least 3072"),
        ("rollout.engine_kwargs.vllm.max_model_len=3071", "at least 3072"),
    ],
)
def test_an_override_that_does_nothing_or_contradicts_the_study_is_refused(qwen3, override, message):
    with pytest.raises(CaftError, match=message):
        composed("qwen3-4b", qwen3, overrides=[override])


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("verl.overrides=['actor_rollout_ref.actor.no_such_key=1']", "no_such_key"),
        ("verl.overrides=['trainer.save_freq=1']", "would do nothing"),
        ("verl.gpus=3", "among 3 GPUs"),
        ("vllm.tensor_parallel_size=4", "tensor_parallel_size"),
        ("vllm.max_model_len=3071", "at least 3072"),
        (f"vllm.max_model_len={POSITIONS + 1}", f"is made for {POSITIONS}"),
        ("vllm.hf_token=secret", "set HF_TOKEN instead"),
        ("vllm.dtype=float16", "vllm.dtype cannot be set"),
        ("vllm.pipeline_parallel_size=2", "does not support vLLM's pipeline_parallel_size"),
    ],
)
def test_what_verl_cannot_take_is_refused(qwen3, setting, message):
    with pytest.raises(CaftError, match=message):
        composed("qwen3-4b", qwen3, setting)


def test_an_override_that_the_vllm_table_hides_is_refused(qwen3):
    with pytest.raises(CaftError, match=r"rollout\.max_num_seqs would do nothing"):
        composed("qwen3-4b", qwen3, "vllm.max_num_seqs=128", overrides=["rollout.max_num_seqs=64"])


def test_overrides_that_act_or_repeat_the_study_are_taken(qwen3):
    overrides = [
        "rollout.gpu_memory_utilization=0.6",
        "rollout.max_model_len=3072",
        "rollout.repetition_penalty=1.1",
        "rollout.engine_kwargs.vllm.kv_cache_dtype=fp8",
        "model.override_config.attn_implementation=eager",
        "actor.optim.override_optimizer_config={eps:1e-6}",
        "actor.use_dynamic_bsz=False",
        "actor.ppo_micro_batch_size_per_gpu=2",
        "rollout.log_prob_micro_batch_size_per_gpu=2",
        "actor.optim.lr=7e-5",
    ]
    _, config = composed("qwen3-4b", qwen3, "vllm.max_num_seqs=128", overrides=overrides)
    actor, rollout = omega_conf_to_dataclass(config.actor), omega_conf_to_dataclass(config.rollout)
    assert (rollout.gpu_memory_utilization, rollout.repetition_penalty) == (0.6, 1.1)
    assert not rollout.log_prob_use_dynamic_bsz
    assert build_optimizer([torch.zeros(1, requires_grad=True)], actor.optim).defaults["eps"] == 1e-6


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
    ours = clipped_loss(logprobs[mask], old[mask], our_advantages, study.training).mean()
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


def test_a_recurrent_model_goes_without_the_prefix_cache_and_without_nvcc(qwen3, tmp_path):
    hybrid = transformers.AutoConfig.from_pretrained(save_model(tmp_path, "qwen3.5"))
    hybrid.text_config.max_position_embeddings = POSITIONS
    hybrid.save_pretrained(tmp_path)
    rollout = composed("qwen3.5-2b", tmp_path)[1].rollout
    assert not rollout.enable_prefix_caching and rollout.engine_kwargs.vllm.gdn_prefill_backend == "triton"
    assert composed("qwen3-4b", qwen3)[1].rollout.enable_prefix_caching


def test_offline_a_cache_that_lacks_only_the_readme_will_do(qwen3, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--owner--tiny", "c" * 40
    snapshot = shutil.copytree(qwen3, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    listed = {
        name: TreeCacheEntry(size=1, blob_id="0") for name in ("README.md", *(file.name for file in snapshot.iterdir()))
    }
    write_tree_cache(str(repository), commit, listed)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(huggingface_hub.errors.IncompleteSnapshotError):
        huggingface_hub.snapshot_download("owner/tiny")
    assert _folder_of(ModelSettings(name="owner/tiny")) == str(snapshot)
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(CaftError, match="holds no weights"):
        _folder_of(ModelSettings(name="owner/tiny"))
