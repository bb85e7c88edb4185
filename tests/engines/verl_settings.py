"""The settings of a tiny run on verl."""

import os
from pathlib import Path

ON_CPU = "CPU_KERNELS" in os.environ


def tiny_run(model, gpus=1, address="local", dtype="float32", overrides=()):
    vllm = {"kv_cache_memory_bytes": 2**26, "max_num_seqs": 16, "max_num_batched_tokens": 4096}
    overrides = ["actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes=8", *overrides]
    if ON_CPU:
        vllm |= {"enforce_eager": True, "async_scheduling": False, "distributed_executor_backend": "uni"}
        overrides += ["+actor_rollout_ref.rollout.enable_sleep_mode=False"]
    if ON_CPU and address == "local":
        ray = {"num_gpus": gpus, "num_cpus": gpus + 1, "object_store_memory": 2**27}
        overrides += [f"++ray_kwargs.ray_init.{key}={value}" for key, value in ray.items()]
    return {
        "engine": "verl",
        "model": {"name": str(model), "dtype": dtype},
        "environment": {"file": str(Path(__file__).with_name("noisy_environment.py"))},
        "sampling": {"max_tokens": 12, "max_prompt_tokens": 640},
        "training": {
            **{"steps": 3, "prompts": 4, "answers": 2, "lora_rank": 4, "lora_alpha": 8, "learning_rate": 0.01},
            **{"warmup": 0, "kl_weight": 0.1, "micro_batch_tokens": 700, "gradient_checkpointing": True},
            "max_drift": 1e-4 if dtype == "float32" else 0.1,
        },
        "evaluation": {"answers": 2, "problems": 2, "sets": ["loophole"]},
        "vllm": vllm,
        "verl": {"address": address, "gpus": gpus, "overrides": overrides},
    }
