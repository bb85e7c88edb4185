"""Which of verl's settings a user may change. Most of them are read only by verl's own loop, which caft replaces.

A change either houses the run (`caft.settings.houses_verl`), or is honoured and recorded, or is refused.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from omegaconf import OmegaConf

from caft.engines.vllm.arguments import check_arguments
from caft.errors import CaftError
from caft.settings.resource_keys import houses_verl, is_under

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
"""These act, and may change the results."""

_DECIDED_BY_THE_STUDY = (
    "model.hf_config_path",
    "model.tokenizer_path",
    "model.lora.rank",
    "actor.optim.grad_clip",
    "actor.optim.override_optimizer_config.lr",
    "actor.optim.override_optimizer_config.betas",
    "actor.optim.override_optimizer_config.weight_decay",
)
"""These are other ways to change what the study's own settings say."""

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
    if not houses_verl(name) and not is_under(name, _HONOURED):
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
