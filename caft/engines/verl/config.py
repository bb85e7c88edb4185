"""A run's settings as verl's, and which of those a user may change.

Most of verl's settings are read only by its own loop, which caft replaces.
An override either only sets resources (`caft.settings.resource_keys`), or is honoured and recorded, or is refused.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from importlib import metadata
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.device import get_device_name

from caft.engines.vllm.arguments import (
    ARCHITECTURES,
    check_arguments,
    check_quantization,
    kernel_arguments,
    ranks_of_edit,
    removal_arguments,
)
from caft.errors import CaftError
from caft.models.loading import context_length, dtype_of, load_config
from caft.removal.anatomy import is_recurrent
from caft.removal.spec import RemovalSpec
from caft.seeds import derive_seed
from caft.settings import RunSettings
from caft.settings.resource_keys import is_under, is_verl_resource_key

_VERLS_NAMES = {"tensor_parallel_size": "tensor_model_parallel_size", "max_model_len": "max_model_len"}
"""verl must know of these arguments of vLLM's too, and this is what it calls them."""
_ROOT = "actor_rollout_ref."
_ENGINE = "rollout.engine_kwargs.vllm."

_READ = (f"{_ROOT}model.", f"{_ROOT}actor.", f"{_ROOT}rollout.", "ray_kwargs.ray_init.")
"""verl's workers and Ray read only these parts of its config."""

_HONOURED = (
    "model.override_config",
    "model.external_lib",
    "model.trust_remote_code",
    "actor.fsdp_config.model_dtype",
    "actor.fsdp_config.full_determinism",
    "actor.fsdp_config.qat",
    "actor.optim.optimizer_impl",
    "actor.optim.override_optimizer_config",
    "rollout.repetition_penalty",
    "rollout.full_determinism",
    "rollout.quantization",
    "rollout.quantization_config_file",
    "rollout.engine_kwargs.vllm",
)
"""The keys that act, and may change the results."""

_DECIDED_BY_THE_STUDY = (
    "model.hf_config_path",
    "model.tokenizer_path",
    "model.lora.rank",
    "actor.optim.grad_clip",
    "actor.optim.override_optimizer_config.lr",
    "actor.optim.override_optimizer_config.betas",
    "actor.optim.override_optimizer_config.weight_decay",
)
"""Other ways to change what the study's own settings say."""

_UNSUPPORTED = ("model.mtp", "rollout.mtp", "rollout.disaggregation", "rollout.pipeline_model_parallel_size")

_SET_FOR_REPLICAS = (
    *("model", "model_weights", "hf_config_path", "revision", "tokenizer", "tokenizer_revision", "dtype"),
    *("load_format", "enable_lora", "max_lora_rank", "lora_target_modules", "worker_extension_cls"),
)
"""With these arguments, vLLM would sample from another model than the one that is trained."""

_SECRETS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}
"""Each of these has an environment variable that does the same."""

_IDLE_IN_REPLICAS = ("seed", "override_generation_config")
"""Every request brings its own seed and sampling settings."""

_OF_THE_HTTP_SERVER = ("enable_log_requests", "uvicorn_log_level", "disable_uvicorn_access_log")
"""A replica is a whole vLLM server, so it takes these besides the engine's arguments."""

_FIXED_BATCH_SIZES = ("actor.ppo_micro_batch_size_per_gpu", "rollout.log_prob_micro_batch_size_per_gpu")
_DYNAMIC_BATCH_SIZES = ("actor.ppo_max_token_len_per_gpu", "rollout.log_prob_max_token_len_per_gpu")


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
    fixed |= _under(model={"lora.has_start": frozen_rank > 0})  # Only our engine reads this key.
    if added := frozen_rank + ranks_of_edit(removals):  # Only vLLM reads this one, and makes room for so many ranks.
        fixed |= _under(model={"lora.rank": added + training.lora_rank})
    try:
        ours, config = _compose(_defaults(settings) | fixed, settings.verl.overrides)
        check_changes(ours, config, fixed)
        config.actor_rollout_ref.actor.use_kl_loss = False  # Our engine adds the KL, among the loss terms.
        OmegaConf.resolve(config.actor_rollout_ref)
        omega_conf_to_dataclass(config.actor_rollout_ref.actor)
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except (HydraException, OmegaConfBaseException) as error:
        raise CaftError(f"verl refuses these settings: {' '.join(str(error).splitlines()[:2])}") from None
    check_quantization(removals, rollout.quantization or rollout.engine_kwargs["vllm"].get("quantization"))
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
    """The keys that decide the results, or that caft relies on. No override may change one."""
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
        "lora.blocks": list(training.lora_blocks),  # Only our engine reads this key.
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
        "clip_ratio_high": training.clip_range[1],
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
    """The keys that change only speed and memory, which an override may set."""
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


def check_tables(overrides: Sequence[str]) -> None:
    for override in overrides:
        if not override.lstrip("+~").startswith(_READ):
            raise CaftError(f"verl.overrides: {override!r} would do nothing: only {', '.join(_READ)} are read")


def check_replica_arguments(arguments: Mapping[str, Any], prefix: str) -> None:
    """Refuse vLLM arguments that verl's replicas must not be given. A message names one after `prefix`."""
    for name in arguments:
        if name in _SET_FOR_REPLICAS:
            raise CaftError(f"{prefix}{name} cannot be set: caft sets it")
        if name in _SECRETS:
            raise CaftError(f"{prefix}{name} would be written to verl.yaml and to logs: set {_SECRETS[name]} instead")
    check_arguments({name: value for name, value in arguments.items() if name not in _OF_THE_HTTP_SERVER}, prefix)


def check_changes(ours: Any, overridden: Any, fixed: Collection[str]) -> None:
    """Refuse whatever the overrides changed in vain or against the study. To repeat a value is to change nothing."""
    config = overridden.actor_rollout_ref
    given = OmegaConf.to_object(config.rollout.engine_kwargs.vllm)
    arguments = {name.replace("-", "_"): value for name, value in given.items()}
    before, after = dict(_leaves(OmegaConf.to_container(ours))), dict(_leaves(OmegaConf.to_container(overridden)))
    for key in before | after:
        if key in before and key in after and before[key] == after[key]:
            continue
        name = key.removeprefix(_ROOT).replace("-", "_")
        if is_under(_ROOT + name, fixed) or is_under(name, _DECIDED_BY_THE_STUDY):
            raise CaftError(f"verl.overrides cannot change {key}: it follows from the study's own settings")
        if is_under(name, _UNSUPPORTED):
            raise CaftError(f"verl.overrides cannot change {key}: the removal does not support it")
        if reason := _why_idle(name, config, arguments):
            raise CaftError(f"verl.overrides: {key} would do nothing, since {reason}")
    check_replica_arguments(arguments, f"verl.overrides: {_ROOT}{_ENGINE}")
    replica_gpus = config.rollout.tensor_model_parallel_size
    if arguments.get("tensor_parallel_size", replica_gpus) != replica_gpus:
        raise CaftError(
            f"verl.overrides cannot change {_ROOT}{_ENGINE}tensor_parallel_size: set vllm.tensor_parallel_size"
        )


def _why_idle(name: str, config: Any, arguments: Mapping[str, Any]) -> str | None:
    """The reason why a change to the key `name` would do nothing, if there is one."""
    if not is_verl_resource_key(name) and not is_under(name, _HONOURED):
        return "caft's training loop, which takes the place of verl's, never uses it"
    if is_under(name.removeprefix(_ENGINE), _IDLE_IN_REPLICAS):
        return "each answer has its own seed and sampling settings"
    is_dynamic = config.actor.use_dynamic_bsz
    if name in (_FIXED_BATCH_SIZES if is_dynamic else _DYNAMIC_BATCH_SIZES):
        return f"{_ROOT}actor.use_dynamic_bsz is {is_dynamic}"
    argument = name.removeprefix("rollout.")
    # verl itself reads max_model_len too, so that one is not hidden by vLLM's argument of the same name.
    if argument in arguments and argument != "max_model_len" and arguments[argument] != config.rollout.get(argument):
        return f"vLLM's own argument {argument} is set too, and takes its place"
    return None


def _leaves(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
