"""A run's settings as verl's."""

from collections.abc import Sequence
from importlib import metadata
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name

from caft.engines.verl.overrides import check_changes, check_replica_arguments, check_tables
from caft.engines.vllm.arguments import ARCHITECTURES, kernel_arguments, removal_arguments
from caft.errors import CaftError
from caft.models.loading import context_length, dtype_of, load_config
from caft.removal.anatomy import is_recurrent
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings

_VERLS_NAMES = {"tensor_parallel_size": "tensor_model_parallel_size", "max_model_len": "max_model_len"}
"""verl must know of these arguments of vLLM's too, and this is what it calls them."""


def verl_config(
    settings: RunSettings, model_path: str, seed: int, removals: Sequence[RemovalSpec], frozen_rank: int = 0
) -> Any:
    """verl's `ppo_trainer` config for one run, checked against verl's own schema.

    `frozen_rank` is that of a start which is not merged into the model at `model_path`.
    """
    training, ranks = settings.training, settings.verl.nodes * settings.verl.gpus
    if (share := training.prompts // training.updates * training.answers) % ranks:
        raise CaftError(f"the {share} answers of an update cannot be shared equally among {ranks} GPUs (verl.gpus)")
    check_tables(settings.verl.overrides)
    check_replica_arguments(settings.vllm, "vllm.")
    fixed = _fixed(settings, model_path, seed, removals)
    if frozen_rank:  # With FSDP only vLLM reads this key, and makes room for an adapter of that rank.
        fixed |= _under(model={"lora.rank": frozen_rank + training.lora_rank})
    try:
        ours, config = _compose(_defaults(settings) | fixed, settings.verl.overrides)
        check_changes(ours, config, fixed)
        config.actor_rollout_ref.actor.use_kl_loss = False  # Our engine adds the KL, among the loss terms.
        OmegaConf.resolve(config.actor_rollout_ref)
        omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except (HydraException, OmegaConfBaseException) as error:
        raise CaftError(f"verl refuses these settings: {' '.join(str(error).splitlines()[:2])}") from None
    replica_gpus = rollout.tensor_model_parallel_size
    if not isinstance(replica_gpus, int) or replica_gpus < 1 or ranks % replica_gpus:
        raise CaftError(f"{ranks} GPUs (verl.gpus) cannot be shared equally by vllm.tensor_parallel_size")
    _check_room(settings, config.actor_rollout_ref)
    return config


def precision(settings: RunSettings) -> str:
    """The dtype that the workers and the replicas compute in."""
    return dtype_of(settings.model, on_gpu=get_device_name() != "cpu")


def _compose(values: dict[str, Any], overrides: Sequence[str]) -> tuple[Any, Any]:
    """Give verl's config with our `values` in it, first without and then with the user's `overrides`."""
    with initialize_config_module("verl.trainer.config", version_base=None):
        ours = compose("ppo_trainer")
        for key, value in values.items():
            OmegaConf.update(ours, key, value, merge=False, force_add=True)
        ConfigStore.instance().store("caft_run", OmegaConf.to_container(ours))
        return ours, compose("caft_run", list(overrides))


def _check_room(settings: RunSettings, config: Any) -> None:
    """verl shortens an answer that would not fit in `max_model_len`, and says nothing."""
    longest = settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    models_own = context_length(settings.model)
    limit = config.model.override_config.get("max_position_embeddings", models_own)
    verls = config.rollout.get("max_model_len") or limit
    vllms = config.rollout.engine_kwargs.vllm.get("max_model_len") or verls
    for length in (verls, vllms):
        if not isinstance(length, int) or length < longest:
            raise CaftError(
                f"on verl, max_model_len must be at least {longest} (sampling.max_prompt_tokens and "
                f"sampling.max_tokens), or answers would be cut short, but it is {length!r}"
            )
    if limit and verls > limit:
        raise CaftError(
            f"verl cannot make room for {verls} tokens, since {settings.model.name} is made for {limit}: "
            "lower sampling.max_tokens, sampling.max_prompt_tokens or vllm.max_model_len"
        )


def _fixed(settings: RunSettings, model_path: str, seed: int, removals: Sequence[RemovalSpec]) -> dict[str, Any]:
    """These decide the results, or the removal or the run folder relies on them. No override may change one."""
    training, sampling = settings.training, settings.sampling
    dtype = precision(settings)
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
    """These change only speed and memory, so an override may change them."""
    longest = settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    shape = load_config(settings.model)
    rollout: dict[str, Any] = {"tensor_model_parallel_size": 1, "max_model_len": longest}
    rollout |= {f"engine_kwargs.vllm.{name}": value for name, value in kernel_arguments(shape).items()}
    if is_recurrent(shape):
        rollout["enable_prefix_caching"] = False  # verl would switch on a cache that vLLM calls experimental.
    return _under(
        model={
            "override_config.attn_implementation": "flash_attention_2" if _has_flash_attention_2() else "sdpa",
            # Otherwise verl loops over a pack's tokens in Python. Its fused head knows no cap or scale on the logits.
            "use_fused_kernels": any(name in ARCHITECTURES for name in shape.architectures or ()),
        },
        actor={
            "use_dynamic_bsz": True,
            "ppo_max_token_len_per_gpu": max(settings.training.micro_batch_tokens, longest),
        },
        rollout=rollout,
    )


def _has_flash_attention_2() -> bool:
    """FlashAttention 4 has a module of the same name."""
    return any(found.version.startswith("2.") for found in metadata.distributions(name="flash-attn"))


def _under(**parts: dict[str, Any]) -> dict[str, Any]:
    return {f"actor_rollout_ref.{part}.{key}": value for part in parts for key, value in parts[part].items()}
