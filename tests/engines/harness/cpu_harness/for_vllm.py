"""vLLM's own CPU backend, whose Python is in the CUDA wheel, with the kernels that build_kernels.sh compiles."""

import os

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        torch.ops.load_library(os.environ["CPU_KERNELS"])

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """Keep the piecewise compiler and async scheduling, which a GPU uses and the CPU backend would turn off."""
        compilation, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
        mode, is_async = compilation.mode, scheduler.async_scheduling
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.compile_sizes, scheduler.async_scheduling = mode, [], is_async
