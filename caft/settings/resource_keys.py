"""Which of verl's and vLLM's settings only set a run's resources, such as memory, and so may change as it resumes."""

from collections.abc import Iterable


def is_verl_resource_key(key: str) -> bool:
    """Whether this key of verl's config only sets a run's resources."""
    key = key.removeprefix("actor_rollout_ref.")
    argument = key.removeprefix("rollout.engine_kwargs.vllm.").replace("-", "_")
    return is_under(key, _VERL_RESOURCE_KEYS) or is_under(argument, VLLM_RESOURCE_KEYS)


def is_under(key: str, tables: Iterable[str]) -> bool:
    """Whether the dotted `key` is one of `tables`, or lies within one."""
    return any(key == table or key.startswith(f"{table}.") for table in tables)


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


# These change memory, speed, logs or access, and the numbers only by rounding. Whatever is not listed is recorded.
_VERL_RESOURCE_KEYS = """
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
VLLM_RESOURCE_KEYS = """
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
