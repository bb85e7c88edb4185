"""The memory that each stage of a study takes, estimated from the model's config, and whether this machine has it."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import psutil
import torch

from caft.errors import CaftWarning
from caft.models.fast.head import FEWEST_POSITIONS, LOGITS_AT_ONCE
from caft.models.loading import dtype_of, load_config
from caft.models.sizes import Sizes
from caft.removal.anatomy import is_recurrent
from caft.settings import RunSettings
from caft_experiments.study.design import Fitted, recipes_of
from caft_experiments.study.settings import Study, fitting_settings
from caft_probes.activations import TOKENS_AT_ONCE
from caft_probes.scoring import CACHE_BYTES
from caft_probes.settings import blocks_to_fit

GIB = 2**30
_FLOAT = 4
_PROCESS = GIB
"""Each process that imports torch takes about this much on the host, and as much again on a GPU that it uses."""
_VERLS_POSITIONS = 512
"""verl's fused kernel takes the logits of this many positions at a time."""
_VERLS_SHARE, _VLLMS_SHARE = 0.5, 0.9
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Need:
    """The bytes that one run takes in a stage: on each of its GPUs, and on the host."""

    stage: str
    gpu: float
    host: float


def needs_of(study: Study) -> list[Need]:
    """Each stage's need, for whichever arm needs most."""
    needs = []
    for recipe in recipes_of(study, study.runs()):
        if isinstance(recipe, Fitted):
            settings, caches = fitting_settings(study), 2 * CACHE_BYTES
            sizes = _sizes(settings)
            tensors = fitting_bytes(sizes, recipe.settings.blocks) + caches
            needs.append(_in_one_process("fitting", sizes, settings, tensors))
    for settings in map(study.settings_of, study.arms):
        needs += _needs_of_a_run(settings)
    return [
        Need(stage, *(max(getattr(need, part) for need in needs if need.stage == stage) for part in ("gpu", "host")))
        for stage in dict.fromkeys(need.stage for need in needs)
    ]


def job_bytes(settings: RunSettings) -> float:
    """The most memory that training and evaluating one run takes on the host."""
    return max(need.host for need in _needs_of_a_run(settings))


def warn_of_shortfalls(study: Study, needs: Sequence[Need], gpus: Sequence[int], host: int) -> None:
    """`gpus` and `host` are this machine's bytes. They say nothing of a cluster's other nodes."""
    if study.engine == "verl" and study.verl.address != "local":
        return
    said = []
    if study.engine == "verl" and len(gpus) < study.verl.gpus:
        said.append(f"a run takes {study.verl.gpus} GPUs (verl.gpus), and this machine has {len(gpus)}")
    for need in needs:
        if gpus and need.gpu > min(gpus):
            said.append(f"{need.stage} needs about {gib(need.gpu)} on a GPU, and one here has {gib(min(gpus))}")
        if need.host > host:
            said.append(f"{need.stage} needs about {gib(need.host)} on the host, which has {gib(host)}")
    if gpus and is_recurrent(load_config(study.model)) and not _has_kernels():
        said.append("recurrent blocks train very slowly without `pip install flash-linear-attention==0.5.2`")
    for sentence in said:
        warnings.warn(sentence, CaftWarning, stacklevel=2)


def gpu_bytes() -> list[int]:
    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def host_bytes() -> int:
    """The machine's memory, or its container's limit if that is lower."""
    limits = [Path(file).read_text().strip() for file in _CONTAINER_LIMITS if Path(file).exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdecimal())])


def gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"


def fitting_bytes(sizes: Sizes, blocks: Sequence[int]) -> int:
    """Only the blocks above the direction's first keep anything. The start and the source each have a float32 head."""
    first = min(blocks_to_fit(blocks, sizes.shape.num_hidden_layers)) + 1
    logits = _logits(sizes, TOKENS_AT_ONCE)
    kept = sizes.activations(TOKENS_AT_ONCE, logits, checkpointing=False, kernels=_has_kernels(), first_block=first)
    heads = 2 * _FLOAT * sizes.head if sizes.number < _FLOAT else 0
    return sizes.model + heads + kept


def local_update_bytes(sizes: Sizes, settings: RunSettings) -> int:
    # Beside a model in bfloat16, each of the adapter's layers keeps a float32 copy of its input.
    copies = 1.5 if sizes.number < _FLOAT else 1
    adapter = sizes.adapter(settings.training.lora_rank)
    passes = copies * _activations(sizes, settings, _logits(sizes, _micro_batch(settings)))
    return int(sizes.model + adapter + passes)


def local_sampling_bytes(sizes: Sizes, settings: RunSettings) -> int:
    """The peak is reached when every answer runs to its limit. A growing cache is copied."""
    sampling = settings.sampling
    merged = sizes.number * (sizes.block_weights + sizes.head) if sizes.number == _FLOAT else 0
    prompts = sizes.cache(max(1, sampling.batch // settings.training.answers), sampling.max_prompt_tokens)
    logits = 4 * _FLOAT * sampling.batch * sizes.shape.vocab_size
    return int(sizes.model + merged + prompts + 1.25 * sizes.cache(sampling.batch, sampling.max_tokens) + logits)


def verl_update_bytes(sizes: Sizes, settings: RunSettings) -> int:
    """Each rank has its share of the weights in float32, and gathers the embeddings and two blocks at a time."""
    ranks = settings.verl.nodes * settings.verl.gpus
    shards = (_FLOAT * sizes.weights + sizes.adapter(settings.training.lora_rank)) // ranks
    gathered = sizes.weights - sizes.block_weights + 2 * sizes.block_weights // sizes.shape.num_hidden_layers
    # Without flash-attn, each block that attends keeps a mask over the whole pack.
    blocks = 1 if settings.training.gradient_checkpointing else sizes.attending_blocks
    masks = 0 if find_spec("flash_attn") else (1 + sizes.number * blocks) * _micro_batch(settings) ** 2
    logits = 4 * _FLOAT * _VERLS_POSITIONS * sizes.shape.vocab_size
    return int(shards + sizes.number * gathered + _activations(sizes, settings, logits) + masks)


def _needs_of_a_run(settings: RunSettings) -> list[Need]:
    sizes = _sizes(settings)
    training = _on_verl if settings.engine == "verl" else _on_the_local_engine
    return [*training(sizes, settings), _evaluating(sizes, settings)]


def _on_the_local_engine(sizes: Sizes, settings: RunSettings) -> list[Need]:
    sampling = local_sampling_bytes(sizes, settings) + sizes.adapter(settings.training.lora_rank)
    return [
        _in_one_process("rollouts", sizes, settings, sampling),
        _in_one_process("updates", sizes, settings, local_update_bytes(sizes, settings)),
    ]


def _on_verl(sizes: Sizes, settings: RunSettings) -> list[Need]:
    """Every rank loads the whole model in float32 on the host, and a sleeping vLLM keeps its weights there."""
    host = _PROCESS * 3 + settings.verl.gpus * (4 * _PROCESS + _FLOAT * sizes.weights + sizes.model)
    rollouts = _vllm_bytes(sizes, settings) / settings.vllm.get("gpu_memory_utilization", _VERLS_SHARE)
    return [Need("rollouts", rollouts, host), Need("updates", 2 * _PROCESS + verl_update_bytes(sizes, settings), host)]


def _evaluating(sizes: Sizes, settings: RunSettings) -> Need:
    if not settings.uses_vllm:
        return _in_one_process("evaluation", sizes, settings, local_sampling_bytes(sizes, settings))
    share = settings.vllm.get("gpu_memory_utilization", _VLLMS_SHARE)
    return Need("evaluation", _vllm_bytes(sizes, settings) / share, 3 * _PROCESS + sizes.model)


def _vllm_bytes(sizes: Sizes, settings: RunSettings) -> float:
    """vLLM fills whatever share it is given. This is the least with which it starts: room for one whole sequence."""
    longest = settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    return float(2 * _PROCESS + (sizes.model + sizes.cache(1, longest)) / settings.vllm.get("tensor_parallel_size", 1))


def _in_one_process(stage: str, sizes: Sizes, settings: RunSettings, tensors: float) -> Need:
    if _is_on_gpu(settings):
        return Need(stage, _PROCESS + tensors, 2 * _PROCESS + sizes.model)
    return Need(stage, 0, _PROCESS + tensors)


def _activations(sizes: Sizes, settings: RunSettings, logits: int) -> int:
    checkpointing = settings.training.gradient_checkpointing
    return sizes.activations(_micro_batch(settings), logits, checkpointing=checkpointing, kernels=_has_kernels())


def _micro_batch(settings: RunSettings) -> int:
    training, longest = settings.training, settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    return min(max(training.micro_batch_tokens, longest), training.prompts * training.answers * longest)


def _logits(sizes: Sizes, tokens: int) -> int:
    vocabulary = sizes.shape.vocab_size
    return int(_FLOAT * vocabulary * min(tokens, max(FEWEST_POSITIONS, LOGITS_AT_ONCE // vocabulary)))


def _sizes(settings: RunSettings) -> Sizes:
    return Sizes.of(load_config(settings.model), dtype_of(settings.model, on_gpu=_is_on_gpu(settings)))


def _is_on_gpu(settings: RunSettings) -> bool:
    """A study for vLLM or verl is taken to be meant for GPUs, even where it is only checked."""
    if settings.model.device == "auto":
        return settings.uses_vllm or torch.cuda.is_available()
    return settings.model.device != "cpu" or settings.engine == "verl"


def _has_kernels() -> bool:
    return find_spec("fla") is not None
