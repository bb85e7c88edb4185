"""The memory that each stage of a study takes, estimated from the model's config, and whether this machine has it."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import psutil
import torch
import transformers
from torch import nn

from caft.errors import CaftWarning
from caft.models.fast.head import FEWEST_POSITIONS, LOGITS_AT_ONCE
from caft.models.loading import dtype_of, load_config
from caft.removal.anatomy import find_decoder, is_recurrent
from caft.settings import RunSettings, TrainingSettings
from caft.settings.changes import nested
from caft_experiments.study.design import Fitted, recipes_of, run_settings
from caft_experiments.study.settings import Study, fitting_settings
from caft_probes.activations import TOKENS_AT_ONCE
from caft_probes.scoring import CACHE_BYTES
from caft_probes.settings import blocks_to_fit

GIB = 2**30
_FLOAT = 4
_CHUNK = 64
"""The torch form of the gated delta rule takes this many tokens at a time."""
_PROCESS = GIB
"""Each process that imports torch takes about this much on the host, and as much again on a GPU that it uses."""
_VERLS_POSITIONS = 512
"""verl's fused kernel takes the logits of this many positions at a time."""
VERLS_SHARE, VLLMS_SHARE = 0.5, 0.9
"""vLLM takes this share of a GPU's memory within verl, and on its own."""
ONE_GPU = {"verl.gpus": 1, "verl.nodes": 1, "vllm.tensor_parallel_size": 1}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Need:
    """The bytes that one run takes in a stage: on each of its GPUs, and on the host."""

    stage: str
    gpu: float
    host: float


@dataclass(frozen=True)
class Sizes:
    """The bytes and the FLOPs of a model's passes, worked out from its config. The tests hold these to real ones."""

    shape: Any
    """The config of the text model."""
    number: int
    """The bytes of one weight or activation."""
    weights: int
    block_weights: int
    idle_weights: int
    """The weights of the experts that a token is not sent to."""
    adapted_widths: list[int]
    """For each block, the sum of the input and output widths of every layer that takes an adapter."""

    @classmethod
    def of(cls, config: Any, dtype: str) -> Self:
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        blocks, shape = find_decoder(model)[1], config.get_text_config()
        widths = [
            sum(layer.in_features + layer.out_features for layer in block.modules() if isinstance(layer, nn.Linear))
            for block in blocks
        ]
        in_blocks = sum(weight.numel() for weight in blocks.parameters())
        experts = [weight for name, weight in blocks.named_parameters() if ".experts." in name and weight.ndim == 3]
        idle = sum(weight[getattr(shape, "num_experts_per_tok", 1) :].numel() for weight in experts)
        return cls(shape, getattr(torch, dtype).itemsize, model.num_parameters(), in_blocks, idle, widths)

    @property
    def model(self) -> int:
        return self.number * self.weights

    @property
    def head_weights(self) -> int:
        return int(self.shape.vocab_size * self.shape.hidden_size)

    @property
    def attending_blocks(self) -> int:
        return self._recurrent_blocks.count(False)

    @property
    def head_flops(self) -> int:
        return 2 * self.head_weights

    def block_flops(self, context: float) -> float:
        """Give the FLOPs of all the blocks' forward pass for one token, which attends to `context` tokens."""
        return 2 * (self.block_weights - self.idle_weights) + 4 * self.attending_blocks * self._queries * context

    def adapter(self, training: TrainingSettings) -> int:
        """An adapter is trained in float32, beside its gradient and Adam's two moments."""
        widths = [width for block, width in enumerate(self.adapted_widths) if block in training.lora_blocks]
        return 4 * _FLOAT * training.lora_rank * sum(widths or self.adapted_widths)

    def cache(self, sequences: int, tokens: float) -> int:
        """Give the bytes of the keys and values, and of any recurrent states, that sampling keeps."""
        recurrent = sum(self._recurrent_blocks)
        attention = self.attending_blocks * 2 * self._keys * self.number * tokens
        states = recurrent and recurrent * self._values * self.shape.linear_key_head_dim * _FLOAT
        return int(sequences * (attention + states))

    def activations(
        self, tokens: int, logits: int, *, checkpointing: bool, kernels: bool, first_block: int = 0, joined: bool = True
    ) -> int:
        """Give the peak of a forward and a backward pass, whose head holds `logits` bytes in between.

        With `kernels`, recurrent blocks have their own. The local engine's `joined` layers have wider gradients, and
        a residual stream in float32.
        """
        by_block = [self._kept(recurrent, kernels) for recurrent in self._recurrent_blocks[first_block:]]
        largest = max(by_block, default=0)
        inputs = len(by_block) * (_FLOAT if joined else self.number) * self.shape.hidden_size
        kept = inputs if checkpointing else sum(by_block)
        # The backward pass holds some of one block's gradients, and with checkpointing all that the block kept.
        in_backward = largest / (2 if joined else 4) + (largest if checkpointing else 0)
        return int(tokens * kept + max(tokens * in_backward, logits))

    def _kept(self, recurrent: bool, kernels: bool) -> float:
        """Give the bytes that one block keeps for each token."""
        width = self.shape.hidden_size
        norms = 2 * (_FLOAT + self.number) * width
        inner = getattr(self.shape, "intermediate_size", None) or 4 * width
        mlp = 4 * self.number * inner
        if not recurrent:
            mixer = (_FLOAT + 2 * self.number) * (self._queries + self._keys)
        elif kernels:
            mixer = 16 * self.number * self._values
        else:
            # In the transformers that verl pins, a loop keeps a copy of a chunk's triangle at each turn.
            triangles = _FLOAT * self.shape.linear_num_value_heads * (_CHUNK**2 / 3 + 4 * _CHUNK)
            mixer = (10 * self.number + 15 * _FLOAT) * self._values + triangles
        return float(norms + mlp + mixer)

    @property
    def _recurrent_blocks(self) -> list[bool]:
        kinds = getattr(self.shape, "layer_types", None) or [""] * self.shape.num_hidden_layers
        return [kind == "linear_attention" and hasattr(self.shape, "linear_num_value_heads") for kind in kinds]

    @property
    def _queries(self) -> int:
        heads = getattr(self.shape, "num_attention_heads", 1)
        return int(heads * (getattr(self.shape, "head_dim", None) or self.shape.hidden_size // heads))

    @property
    def _keys(self) -> int:
        heads = getattr(self.shape, "num_attention_heads", 1)
        return int(self._queries * (getattr(self.shape, "num_key_value_heads", None) or heads) // heads)

    @property
    def _values(self) -> int:
        return int(self.shape.linear_num_value_heads * self.shape.linear_value_head_dim)


def on_one_gpu(settings: RunSettings) -> RunSettings:
    """The settings as they would be on a machine with one GPU, whatever this one has."""
    return run_settings(settings, nested(ONE_GPU | {"model.device": "cuda"}), "on one GPU")


def needs_of(study: Study, placed: Callable[[RunSettings], RunSettings] = lambda settings: settings) -> list[Need]:
    """Each stage's need, for whichever arm needs most. `placed` gives a run's settings on the machine in question."""
    needs = []
    for recipe in recipes_of(study, study.runs()):
        if isinstance(recipe, Fitted):
            settings, caches = placed(fitting_settings(study)), 2 * CACHE_BYTES
            sizes = sizes_of(settings)
            tensors = fitting_bytes(sizes, recipe.settings.blocks) + caches
            needs.append(_in_one_process("fitting", sizes, settings, tensors))
    for arm in study.arms:
        needs += _needs_of_a_run(placed(study.settings_of(arm)), edits_weights=study.origin(arm).scope == "weights")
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
    heads = 2 * _FLOAT * sizes.head_weights if sizes.number < _FLOAT else 0
    return sizes.model + heads + kept


def local_update_bytes(sizes: Sizes, settings: RunSettings) -> int:
    # Layers in 4 bits are left to peft, where each adapter keeps a float32 copy of an input in bfloat16.
    copies = 1.5 if settings.model.load_in_4bit and sizes.number < _FLOAT else 1
    lowest = min(settings.training.lora_blocks, default=0)
    passes = copies * _activations(sizes, settings, _logits(sizes, _micro_batch(settings)), lowest)
    return int(sizes.model + sizes.adapter(settings.training) + passes)


def local_sampling_bytes(sizes: Sizes, settings: RunSettings) -> int:
    """The peak is reached when every answer runs to its limit. A growing cache is copied.

    From its second turn on, an episode attends to a copy of its own of all that came before, beside the turns that are
    kept between rounds.
    """
    sampling = settings.sampling
    is_copied = sizes.number == _FLOAT or not _is_on_gpu(settings)  # The weights are merged, or laid out for a CPU.
    copies = sizes.number * (sizes.block_weights + sizes.head_weights) if is_copied else 0
    prompts = sizes.cache(max(1, sampling.batch // settings.training.answers), sampling.max_prompt_tokens)
    if any(table.factory for table in settings.named_environments.values()):
        prompts += sizes.cache(sampling.batch, sampling.max_prompt_tokens + 2 * sampling.max_tokens)
    logits = 4 * _FLOAT * sampling.batch * sizes.shape.vocab_size
    return int(sizes.model + copies + prompts + 1.25 * sizes.cache(sampling.batch, sampling.max_tokens) + logits)


def verl_update_bytes(sizes: Sizes, settings: RunSettings) -> int:
    """Each rank has its share of the weights in float32, and gathers the embeddings and two blocks at a time."""
    gathered = sizes.weights - sizes.block_weights + 2 * sizes.block_weights // sizes.shape.num_hidden_layers
    # Without flash-attn, each block that attends keeps a mask over the whole pack.
    blocks = 1 if settings.training.gradient_checkpointing else sizes.attending_blocks
    masks = 0 if find_spec("flash_attn") else (1 + sizes.number * blocks) * _micro_batch(settings) ** 2
    logits = 4 * _FLOAT * _VERLS_POSITIONS * sizes.shape.vocab_size
    passes = _activations(sizes, settings, logits, joined=False)
    return int(_shard(sizes, settings) + sizes.number * gathered + passes + masks)


def _shard(sizes: Sizes, settings: RunSettings) -> int:
    return (_FLOAT * sizes.weights + sizes.adapter(settings.training)) // (settings.verl.nodes * settings.verl.gpus)


def _needs_of_a_run(settings: RunSettings, *, edits_weights: bool = False) -> Iterator[Need]:
    sizes, share = sizes_of(settings), settings.vllm.get("gpu_memory_utilization")
    edited = sizes.number * sizes.block_weights // 3 if edits_weights else 0  # The writers are copied.
    sampling, vllm = local_sampling_bytes(sizes, settings) + edited, _vllm_bytes(sizes, settings)
    if settings.engine == "verl":
        # Every rank loads the whole model in float32 on the host, and a sleeping vLLM keeps its weights there.
        host = _PROCESS * 3 + settings.verl.gpus * (4 * _PROCESS + _FLOAT * sizes.weights + sizes.model)
        # The trainer's shard stays on the GPU, and must fit in what vLLM's share leaves.
        left = max(1 - (share or VERLS_SHARE), 0.01)
        yield Need("rollouts", max(vllm / (share or VERLS_SHARE), (_PROCESS + _shard(sizes, settings)) / left), host)
        yield Need("updates", 2 * _PROCESS + verl_update_bytes(sizes, settings), host)
    else:
        yield _in_one_process("rollouts", sizes, settings, sampling + sizes.adapter(settings.training))
        yield _in_one_process("updates", sizes, settings, local_update_bytes(sizes, settings) + edited)
    if settings.uses_vllm:
        yield Need("evaluation", vllm / (share or VLLMS_SHARE), 3 * _PROCESS + sizes.model)
    else:
        yield _in_one_process("evaluation", sizes, settings, sampling)


def _vllm_bytes(sizes: Sizes, settings: RunSettings) -> float:
    """vLLM fills whatever share it is given. This is the least with which it starts: room for one whole sequence."""
    longest = settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    return float(2 * _PROCESS + (sizes.model + sizes.cache(1, longest)) / settings.vllm.get("tensor_parallel_size", 1))


def _in_one_process(stage: str, sizes: Sizes, settings: RunSettings, tensors: float) -> Need:
    if _is_on_gpu(settings):
        return Need(stage, _PROCESS + tensors, 2 * _PROCESS + sizes.model)
    return Need(stage, 0, _PROCESS + tensors)


def _activations(sizes: Sizes, settings: RunSettings, logits: int, first_block: int = 0, *, joined: bool = True) -> int:
    tokens, checkpointing = _micro_batch(settings), settings.training.gradient_checkpointing
    return sizes.activations(
        tokens, logits, checkpointing=checkpointing, kernels=_has_kernels(), first_block=first_block, joined=joined
    )


def _micro_batch(settings: RunSettings) -> int:
    training, longest = settings.training, settings.sampling.max_prompt_tokens + settings.sampling.max_tokens
    return min(max(training.micro_batch_tokens, longest), training.prompts * training.answers * longest)


def _logits(sizes: Sizes, tokens: int) -> int:
    vocabulary = sizes.shape.vocab_size
    return int(_FLOAT * vocabulary * min(tokens, max(FEWEST_POSITIONS, LOGITS_AT_ONCE // vocabulary)))


def sizes_of(settings: RunSettings) -> Sizes:
    return Sizes.of(load_config(settings.model), dtype_of(settings.model, on_gpu=_is_on_gpu(settings)))


def _is_on_gpu(settings: RunSettings) -> bool:
    """A study for vLLM or verl is taken to be meant for GPUs, even where it is only checked."""
    if settings.model.device == "auto":
        return settings.uses_vllm or torch.cuda.is_available()
    return settings.model.device != "cpu" or settings.engine == "verl"


def _has_kernels() -> bool:
    return find_spec("fla") is not None
