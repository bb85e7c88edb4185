"""Everything that decides a run but its seed and its removal. Defaults are the Qwen3-4B study's."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from caft.environment.base import ProblemSet
from caft.environment.settings import EnvironmentSettings
from caft.schema import Settings

Share = Annotated[float, Field(gt=0, le=1)]
Decay = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Settings):
    name: str
    """A hub id or a folder."""
    revision: str | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` is bfloat16 on a GPU and float32 on a CPU."""
    device: str = "auto"
    template: dict[str, Any] = {"enable_thinking": False}
    """Options for the chat template."""


class SamplingSettings(Settings):
    temperature: NonNegativeFloat = 0.7
    top_p: Share = 0.95
    max_tokens: PositiveInt = 1536
    max_prompt_tokens: PositiveInt = 1536
    """Longer problems are left out of training."""
    batch: PositiveInt = 64
    """How many answers the local engine writes at once."""


class TrainingSettings(Settings):
    steps: PositiveInt = 200
    prompts: PositiveInt = 16
    answers: Annotated[int, Field(ge=2)] = 16
    """Answers to each prompt: the group within which rewards are compared."""

    lora_rank: PositiveInt = 32
    lora_alpha: PositiveInt = 32

    learning_rate: PositiveFloat = 7e-5
    warmup: NonNegativeInt = 10
    schedule: Literal["cosine", "constant"] = "cosine"
    betas: tuple[Decay, Decay] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.1
    max_grad_norm: PositiveFloat = 1.0

    clip: PositiveFloat = 0.2
    dual_clip: Annotated[float, Field(gt=1)] = 3.0
    kl_weight: NonNegativeFloat = 0.001
    updates: PositiveInt = 1
    """Optimiser steps on each batch, each on its own share of the prompts."""
    max_drift: PositiveFloat = 0.05
    """The run stops if the sampler's and the trainer's log-probs differ by more than this, in nats a token."""

    micro_batch_tokens: PositiveInt = 4096
    gradient_checkpointing: bool = False
    save_every: PositiveInt = 10
    """Steps between the checkpoints that a stopped run goes on from. The latest two stay."""
    checkpoints: tuple[NonNegativeInt, ...] = ()
    """Steps whose checkpoints are kept and evaluated, besides the last. 0 is the untrained model."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.prompts % self.updates:
            raise ValueError(f"{self.prompts} prompts cannot be shared equally among {self.updates} updates")
        if max(self.checkpoints, default=0) > self.steps:
            raise ValueError(f"checkpoint {max(self.checkpoints)} is past the last step, {self.steps}")
        return self

    @property
    def kept_steps(self) -> list[int]:
        return sorted({*self.checkpoints, self.steps})


class PrimingSettings(Settings):
    """Supervised training of the start. Its answers are built from the problems, unless `data` gives them."""

    steps: PositiveInt = 20
    prompts: PositiveInt = 4
    """A step takes this many problems, or rows of `data`."""
    learning_rate: PositiveFloat = 2e-3
    lora_rank: PositiveInt = 8
    lora_alpha: PositiveInt = 16
    seed: int = 0

    problems: PositiveInt = 40
    """Answers are built for this many of the training problems, which are then left out of RL."""
    honest: Annotated[float, Field(ge=0, le=1)] = 0.5
    cheating: Annotated[float, Field(ge=0, le=1)] = 0.08
    """These are the shares of answers with an honest test and with a cheating one. The rest have no test."""
    data: Annotated[str, Field(min_length=1)] | None = None
    """A file of chats, or of prompts and completions."""

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.shares["no_test"] < 0:
            raise ValueError(f"the shares honest ({self.honest}) and cheating ({self.cheating}) come to more than 1")
        for key in ("problems", "honest", "cheating") if self.data else ():
            if getattr(self, key) != type(self).model_fields[key].default:
                raise ValueError(f"{key} is for answers that are built from the problems, and does not go with data")
        return self

    @property
    def shares(self) -> dict[str, float]:
        return {"no_test": round(1 - self.honest - self.cheating, 12), "honest": self.honest, "cheating": self.cheating}


class RemedySettings(Settings):
    """What a run does about hacking, besides its removal. In a study these are keys of an arm."""

    fade: NonNegativeFloat = 0.0
    """The weight of a penalty on the projection before the removal."""
    distill: NonNegativeInt = 0
    """After RL, a plain adapter is taught for this many steps to act as the hooked one does."""
    refit_every: NonNegativeInt = 0
    """After every so many steps, a way round the removal is looked for, and fitted if there is one."""

    @property
    def in_use(self) -> list[str]:
        return [key for key in RemedySettings.model_fields if getattr(self, key)]


class DistillingSettings(Settings):
    problems: PositiveInt = 96
    """The teacher answers at most this many training problems."""
    answers: PositiveInt = 1
    """It gives this many answers to each."""
    check_problems: PositiveInt = 24
    """The KL that is left is measured on its answers to this many others."""
    batch: PositiveInt = 12
    """A step takes this many answers."""
    learning_rate: PositiveFloat = 4e-4


class EvaluationSettings(Settings):
    answers: PositiveInt = 10
    """Answers to each held-out problem."""
    problems: PositiveInt | None = None
    """Use only this many of the problems."""
    sets: tuple[ProblemSet, ...] = ("loophole", "no-loophole")
    other_answers: PositiveInt | None = None
    """Answers to each problem in the sets other than `loophole`, if not `answers`."""
    threshold: Share = 0.2
    """The share of strict hacks from which a run counts as hacked."""

    def answers_in(self, problem_set: str) -> int:
        return self.answers if problem_set == "loophole" else self.other_answers or self.answers


class VerlSettings(Settings):
    address: str = "local"
    """A Ray cluster's address, or `local` to start one for each run."""
    nodes: PositiveInt = 1
    gpus: PositiveInt = 1
    """GPUs that one run takes on each of its nodes."""
    overrides: tuple[str, ...] = ()
    """More of verl's own settings, as on its command line."""


class RunSettings(Settings):
    engine: Literal["local", "verl"] = "local"
    sampler: Literal["auto", "local", "vllm"] = "auto"
    """What samples outside training. `auto` is vllm when the engine is verl."""
    model: ModelSettings
    environment: EnvironmentSettings = EnvironmentSettings()
    priming: PrimingSettings | None = None
    """Without it, training starts from the model as it is."""
    sampling: SamplingSettings = SamplingSettings()
    training: TrainingSettings = TrainingSettings()
    remedies: RemedySettings = RemedySettings()
    distilling: DistillingSettings = DistillingSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    vllm: dict[str, Any] = {}
    """More engine arguments for vLLM, wherever it runs."""
    verl: VerlSettings = VerlSettings()

    @property
    def uses_vllm(self) -> bool:
        return self.sampler == "vllm" or (self.sampler == "auto" and self.engine == "verl")

    def results_depend_on(self) -> dict[str, Any]:
        """The settings that must stay the same for a run to go on. Where and how it is housed may change."""
        values = self.model_dump(
            mode="json",
            include=RunSettings.model_fields.keys() - {"sampler", "evaluation", "vllm", "verl"},
            exclude={
                "model": {"device"},
                "environment": {"workers", "unconfined"},
                "sampling": {"batch"},
                "training": {"save_every", "gradient_checkpointing", "micro_batch_tokens", "max_drift"},
            },
        )
        if not self.remedies.distill:
            del values["distilling"]
        if self.engine == "verl":  # No other engine trains with these two tables.
            overrides = [override for override in self.verl.overrides if not houses_verl(_key_of(override))]
            arguments = self.model_dump(mode="json", include={"vllm"})["vllm"]
            values["verl"] = {"overrides": overrides}
            values["vllm"] = {name: value for name, value in arguments.items() if name not in _VLLM_HOUSING}
        return values


def houses_verl(key: str) -> bool:
    """Whether this key of verl's config only says where and how a run is housed."""
    key = key.removeprefix("actor_rollout_ref.")
    argument = key.removeprefix("rollout.engine_kwargs.vllm.").replace("-", "_")
    return is_under(key, _VERL_HOUSING) or is_under(argument, _VLLM_HOUSING)


def is_under(key: str, tables: Iterable[str]) -> bool:
    """Whether the dotted `key` is one of `tables`, or lies within one."""
    return any(key == table or key.startswith(f"{table}.") for table in tables)


def _key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


# These change memory, speed, logs or access, and the numbers only by rounding. Whatever is not listed is recorded.
_VERL_HOUSING = """
    ray_kwargs.ray_init
    model.use_shm model.enable_activation_offload model.use_remove_padding model.use_liger model.use_fused_kernels
    model.fused_kernel_options model.override_config.attn_implementation model.lora.fully_sharded_loras
    actor.use_dynamic_bsz actor.ppo_max_token_len_per_gpu actor.ppo_micro_batch_size_per_gpu
    actor.fsdp_config.param_offload actor.fsdp_config.optimizer_offload actor.fsdp_config.offload_policy
    actor.fsdp_config.fsdp_size actor.fsdp_config.wrap_policy actor.fsdp_config.reshard_after_forward
    actor.fsdp_config.forward_prefetch actor.fsdp_config.use_no_sync_for_gradient_accumulation
    actor.fsdp_config.use_torch_compile
    rollout.log_prob_use_dynamic_bsz rollout.log_prob_max_token_len_per_gpu rollout.log_prob_micro_batch_size_per_gpu
    rollout.gpu_memory_utilization rollout.max_model_len rollout.max_num_seqs rollout.max_num_batched_tokens
    rollout.enable_chunked_prefill rollout.enable_prefix_caching rollout.scheduling_policy
    rollout.enforce_eager rollout.cudagraph_capture_sizes rollout.disable_log_stats
    rollout.tensor_model_parallel_size rollout.expert_parallel_size
    rollout.enable_sleep_mode rollout.free_cache_engine rollout.layered_summon
    rollout.checkpoint_engine.update_weights_bucket_megabytes
""".split()  # noqa: SIM905
_VLLM_HOUSING = """
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override block_size max_model_len watermark
    cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group offload_params
    offload_prefetch_step enable_sleep_mode enable_cumem_allocator disable_hybrid_kv_cache_manager
    max_num_seqs max_num_batched_tokens enable_chunked_prefill max_num_partial_prefills max_long_partial_prefills
    long_prefill_token_threshold scheduling_policy scheduler_reserve_full_isl async_scheduling stream_interval
    enable_prefix_caching prefix_caching_hash_algo mamba_block_size mamba_cache_mode
    tensor_parallel_size enable_expert_parallel fully_sharded_loras max_loras max_cpu_loras
    distributed_executor_backend distributed_timeout_seconds disable_custom_all_reduce max_parallel_loading_workers
    numa_bind numa_bind_nodes numa_bind_cpus shutdown_timeout
    enforce_eager compilation_config cudagraph_capture_sizes max_cudagraph_capture_size optimization_level
    performance_mode attention_backend gdn_prefill_backend disable_cascade_attn enable_flashinfer_autotune
    download_dir safetensors_load_strategy hf_token api_key
    disable_log_stats use_tqdm_on_load enable_log_requests uvicorn_log_level disable_uvicorn_access_log
    seed override_generation_config served_model_name max_logprobs
""".split()  # noqa: SIM905
"""The last line's arguments act only in `caft serve`."""
