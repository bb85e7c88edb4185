"""The engine arguments that put the removal into vLLM, and those that it cannot live with."""

import dataclasses
import hashlib
import inspect
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch

from caft.engines.vllm import edit
from caft.errors import CaftError, CaftWarning
from caft.models.loading import dtype_of, load_config, without_weights
from caft.removal import formula
from caft.removal.anatomy import is_recurrent
from caft.removal.spec import RemovalSpec
from caft.removal.weights import writers_of
from caft.schema import unknown_key
from caft.settings import ModelSettings

ARCHITECTURES = ("LlamaForCausalLM", "Qwen3ForCausalLM", "Qwen3_5ForConditionalGeneration")
"""The blocks of these are known to return two tensors that sum to the stream. Others return two that do not."""

ENGINE_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    # FlashInfer's sampler is compiled with nvcc as vLLM starts, and no request that has a seed ever uses it.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    # A process that has so much as asked whether there is a GPU cannot be forked.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}

_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "pipeline_parallel_size": (1,),
    "data_parallel_size": (1,),
    "prefill_context_parallel_size": (1,),
    "decode_context_parallel_size": (1,),
    "enable_dbo": (False,),
    "ubatch_size": (0, 1),
    "compilation_config.pass_config.enable_sp": (False,),
    "speculative_config": (),
    "spec_method": (),
    "spec_model": (),
    "kv_transfer_config": (),
    "kv_offloading_size": (),
    "kv_sharing_fast_prefill": (False,),
    "enable_prompt_embeds": (False,),
    "model_impl": ("auto", "vllm"),
    "runner": ("auto", "generate"),
}
"""The arguments that ask for what `refuse_unsupported` refuses, unless they are None or have one of these values."""


def set_default_variables(log_level: str = "WARNING") -> None:
    """Call before vLLM is imported. What the user has set stays."""
    logging = {"VLLM_LOGGING_LEVEL": log_level, "VLLM_LOGGING_STREAM": "ext://sys.stderr"}
    for name, value in (ENGINE_VARIABLES | logging).items():
        os.environ.setdefault(name, value)


def removal_arguments(
    model: ModelSettings, removals: Sequence[RemovalSpec], given: Mapping[str, Any]
) -> dict[str, Any]:
    """The user's `given` arguments, and ours. They make room for `removals`, whose vectors follow after start-up."""
    _check_device(model.device)
    config = load_config(model)
    check_architecture(config, removals)
    check_quantization(removals, given.get("quantization"))
    if ranks_of_edit(removals) and any(writer.bias is not None for writer in writers_of(without_weights(model))):
        raise CaftError(
            f'vLLM takes scope = "weights" as an adapter, which cannot edit the biases of {model.name}: '
            'use engine = "local" and sampler = "local"'
        )
    return joined(given, worker_arguments(removals) | {"logprobs_mode": "raw_logprobs", "generation_config": "vllm"})


def check_architecture(config: Any, removals: Sequence[RemovalSpec]) -> None:
    text = config.get_text_config()
    is_supported = any(name in ARCHITECTURES for name in config.architectures or ())
    if not is_supported and not all(removal.in_weights for removal in removals):
        raise CaftError(f"in vLLM the removal supports {', '.join(ARCHITECTURES)}, but not {config.architectures}")
    for removal in removals:
        removal.direction.check_fits(text.num_hidden_layers, text.hidden_size)


def ranks_of_edit(removals: Sequence[RemovalSpec]) -> int:
    """vLLM takes a removal in the weights as more ranks of the adapter. Count those that any of `removals` adds."""
    return max((removal.basis.shape[1] for removal in removals if removal.scope == "weights"), default=0)


def check_quantization(removals: Sequence[RemovalSpec], quantization: str | None) -> None:
    if quantization and ranks_of_edit(removals):
        raise CaftError('vLLM\'s quantization does not go with scope = "weights", whose edit cancels the exact weights')


def worker_arguments(removals: Sequence[RemovalSpec]) -> dict[str, Any]:
    return {
        "worker_cls": "caft.engines.vllm.worker.RemovalWorker",
        "scheduler_cls": "caft.engines.vllm.scheduler.salting_scheduler",
        "additional_config": {"caft": layout_of(removals)},
        "language_model_only": True,
    }


def layout_of(removals: Sequence[RemovalSpec]) -> dict[str, Any]:
    """vLLM keys its compiled code by `additional_config`, so this holds what shapes the graph, and no vectors.

    The scopes are here because the scheduler needs them too, and nothing else reaches it.
    """
    ranks_by_block: dict[int, list[int]] = {}
    for removal in removals:
        for block in () if removal.in_weights else removal.direction.blocks:
            ranks_by_block.setdefault(block, []).append(removal.direction[block].shape[1])
    code = inspect.getsource(edit) + inspect.getsource(formula)
    return {
        "blocks": [[block, len(ranks), max(ranks)] for block, ranks in sorted(ranks_by_block.items())],
        "scopes": [removal.scope for removal in removals],
        "code": hashlib.sha256(code.encode()).hexdigest(),
    }


def kernel_arguments(config: Any) -> dict[str, Any]:
    """On an H100, vLLM's own choice for recurrent blocks is compiled with nvcc, which many machines lack."""
    return {"gdn_prefill_backend": "triton"} if is_recurrent(config) else {}


def standalone_arguments(
    model: ModelSettings, removals: Sequence[RemovalSpec], lora_rank: int | None, given: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of an engine that we start ourselves."""
    ours: dict[str, Any] = {"model": model.name, "revision": model.revision, "tokenizer_revision": model.revision}
    ours["dtype"] = dtype_of(model, on_gpu=torch.cuda.is_available())
    if rank := (lora_rank or 0) + ranks_of_edit(removals):
        ours |= {"enable_lora": True, "max_lora_rank": _room_for(rank), "lora_target_modules": None}
    return kernel_arguments(load_config(model)) | joined(removal_arguments(model, removals, given), ours)


def check_arguments(arguments: Mapping[str, Any], prefix: str = "vllm.") -> None:
    """Refuse a name that vLLM does not know, and a feature that the removal does not support.

    This needs no GPU. Only `engine_config` can judge the other values, and it asks the device and starts a process.
    """
    from vllm import EngineArgs

    names = [field.name for field in dataclasses.fields(EngineArgs)]
    for name in arguments:
        if name not in names:
            raise CaftError(f"{prefix.removesuffix('.')}: {unknown_key(name, names)}")
    for key, supported in _SUPPORTED_VALUES.items():
        value: Any = arguments
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        if value is not None and value not in supported:
            raise CaftError(f"the removal does not support vLLM's {key}")


def engine_config(arguments: Mapping[str, Any], *, serving: bool = False) -> Any:
    """vLLM's own config for `arguments`, with its objections and ours as one message."""
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    check_arguments(arguments)
    # Unless it is told its use, vLLM runs only 128 sequences at once, whatever the GPU.
    use = UsageContext.OPENAI_API_SERVER if serving else UsageContext.LLM_CLASS
    try:
        config = EngineArgs(**arguments).create_engine_config(use)
    except (TypeError, ValueError, RuntimeError) as error:
        raise CaftError(f"vLLM cannot start with these settings: {error}") from None
    refuse_unsupported(config)
    return config


def refuse_unsupported(config: Any) -> None:
    """Each of these reorders or splits a batch's rows, or brings in keys and values whose edits we cannot know."""
    parallel = config.parallel_config
    in_use = {
        "pipeline_parallel_size": parallel.pipeline_parallel_size > 1,
        "data_parallel_size": parallel.data_parallel_size > 1,
        "prefill_context_parallel_size": parallel.prefill_context_parallel_size > 1,
        "decode_context_parallel_size": parallel.decode_context_parallel_size > 1,
        "enable_dbo": parallel.use_ubatching,
        "compilation_config.pass_config.enable_sp": config.compilation_config.pass_config.enable_sp,
        "speculative_config": config.speculative_config,
        "kv_transfer_config": config.kv_transfer_config,
        "kv_sharing_fast_prefill": config.cache_config.kv_sharing_fast_prefill,
        "enable_prompt_embeds": config.model_config.enable_prompt_embeds,
        "model_impl": config.model_config.model_impl not in ("auto", "vllm"),
        "runner": config.model_config.runner_type != "generate",
    }
    if refused := [name for name, used in in_use.items() if used]:
        raise CaftError(f"the removal does not support vLLM's {', '.join(refused)}")


def _check_device(device: str) -> None:
    if device not in ("auto", "cpu", "cuda"):
        raise CaftError(f"vLLM cannot take model.device = {device!r}: choose its GPUs with CUDA_VISIBLE_DEVICES")
    if device == "cpu" or (device == "cuda" and not torch.cuda.is_available()):
        warnings.warn(
            f"model.device = {device!r} does not apply to vLLM or verl, which choose their own device. "
            "It places only the models that caft loads itself, as for fitting",
            CaftWarning,
            stacklevel=1,
        )


def _room_for(lora_rank: int) -> int:
    """The least `max_lora_rank` that vLLM allows and that holds an adapter of this rank."""
    from vllm.config.lora import MaxLoRARanks

    return min((rank for rank in get_args(MaxLoRARanks) if rank >= lora_rank), default=lora_rank)


def joined(given: Mapping[str, Any], ours: Mapping[str, Any]) -> dict[str, Any]:
    if taken := sorted(given.keys() & ours.keys()):
        raise CaftError(f"vllm.{taken[0]} cannot be set: caft sets it")
    return {**given, **ours}
