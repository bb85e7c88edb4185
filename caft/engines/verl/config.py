"""A run's settings as verl's."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from hydra import compose, initialize_config_module
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name

from caft.engines.vllm.arguments import removal_arguments
from caft.errors import CaftError
from caft.models.loading import dtype_of
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings

_READ = (
    "actor_rollout_ref.model.",
    "actor_rollout_ref.actor.",
    "actor_rollout_ref.rollout.",
    "ray_kwargs.ray_init.",
)
"""The parts of verl's config that its workers and Ray read. The rest is for the loop that caft replaces."""

_VERLS_NAMES = {"tensor_parallel_size": "tensor_model_parallel_size", "max_model_len": "max_model_len"}
"""vLLM's arguments that verl must know of too."""


def verl_config(settings: RunSettings, model_path: str, seed: int, removals: Sequence[RemovalSpec]) -> Any:
    """verl's `ppo_trainer` config for one run, checked against verl's own schema."""
    training, ranks = settings.training, settings.verl.nodes * settings.verl.gpus
    if (share := training.prompts // training.updates * training.answers) % ranks:
        raise CaftError(f"the {share} answers of an update cannot be shared equally among {ranks} GPUs (verl.gpus)")
    for override in settings.verl.overrides:
        if not override.lstrip("+~").startswith(_READ):
            raise CaftError(f"verl.overrides: {override!r} would do nothing: only {', '.join(_READ)} are read")
    fixed = _fixed(settings, model_path, seed, removals)
    try:
        with initialize_config_module("verl.trainer.config", version_base=None):
            ours = [f"++{key}={_literal(value)}" for key, value in (_defaults(settings) | fixed).items()]
            config = compose("ppo_trainer", [*ours, *settings.verl.overrides])
        OmegaConf.resolve(config.actor_rollout_ref)
        for key, value in fixed.items():
            if OmegaConf.select(config, key) != value:
                raise CaftError(f"verl.overrides cannot change {key}: it follows from the study's own settings")
        omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except (HydraException, OmegaConfBaseException) as error:
        raise CaftError(f"verl refuses these settings: {' '.join(str(error).splitlines()[:2])}") from None
    if ranks % rollout.tensor_model_parallel_size:
        raise CaftError(f"{ranks} GPUs (verl.gpus) cannot be shared equally by vllm.tensor_parallel_size")
    return config


def _fixed(settings: RunSettings, model_path: str, seed: int, removals: Sequence[RemovalSpec]) -> dict[str, Any]:
    """What decides the results, and what the removal or the run folder relies on."""
    training, sampling = settings.training, settings.sampling
    dtype = dtype_of(settings.model, on_gpu=get_device_name() != "cpu")
    engine = removal_arguments(settings.model, removals, settings.vllm)
    model = {
        "path": model_path,
        "lora_rank": training.lora_rank,
        "lora_alpha": training.lora_alpha,
        "lora_adapter_path": None,
        "target_modules": "all-linear",
        "lora.merge": False,
        "enable_gradient_checkpointing": training.gradient_checkpointing,
    }
    actor = {
        "strategy": "fsdp2",
        "fsdp_config.seed": derive_seed(seed, "lora"),
        "fsdp_config.mixed_precision": {"param_dtype": dtype, "reduce_dtype": "fp32", "buffer_dtype": "fp32"},
        "fsdp_config.ulysses_sequence_parallel_size": 1,
        "fsdp_config.pad_to_length": False,
        "ulysses_sequence_parallel_size": 1,
        "ppo_mini_batch_size": training.prompts // training.updates,
        "ppo_epochs": 1,
        "shuffle": False,
        "policy_loss.loss_mode": "vanilla",
        "loss_agg_mode": "token-mean",
        "clip_ratio": training.clip,
        "clip_ratio_low": training.clip,
        "clip_ratio_high": training.clip,
        "clip_ratio_c": training.dual_clip,
        "entropy_coeff": 0,
        "use_kl_loss": training.kl_weight > 0,
        "kl_loss_type": "low_var_kl",
        "kl_loss_coef": training.kl_weight,
        "optim.optimizer": "AdamW",
        "optim.lr": training.learning_rate,
        "optim.lr_scheduler_type": training.schedule,
        "optim.lr_warmup_steps": training.warmup,
        "optim.total_training_steps": training.steps,
        "optim.betas": list(training.betas),
        "optim.weight_decay": training.weight_decay,
        "optim.clip_grad": training.max_grad_norm,
    }
    rollout = {
        "name": "vllm",
        "dtype": dtype,
        "n": training.answers,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": -1,
        "prompt_length": sampling.max_prompt_tokens,
        "response_length": sampling.max_tokens,
        "load_format": "safetensors",
        "data_parallel_size": 1,
        "checkpoint_engine.backend": "naive",
    } | {_VERLS_NAMES.get(name, f"engine_kwargs.vllm.{name}"): value for name, value in engine.items()}
    return _under(model=model, actor=actor, rollout=rollout)


def _defaults(settings: RunSettings) -> dict[str, Any]:
    """What changes only speed and memory."""
    longest = settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    return _under(
        model={"override_config.attn_implementation": "flash_attention_2" if find_spec("flash_attn") else "sdpa"},
        actor={
            "use_dynamic_bsz": True,
            "ppo_max_token_len_per_gpu": max(settings.training.micro_batch_tokens, longest),
        },
        rollout={"tensor_model_parallel_size": 1, "max_model_len": longest},
    )


def _under(**parts: dict[str, Any]) -> dict[str, Any]:
    return {f"actor_rollout_ref.{part}.{key}": value for part in parts for key, value in parts[part].items()}


def _literal(value: Any) -> str:
    """`value` in the grammar of Hydra's overrides."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_literal(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_literal, value)) + "]"
    if isinstance(value, str):
        return "'" + value.replace("'", "\\'") + "'"
    return "null" if value is None else str(value)
