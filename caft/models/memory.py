"""Handing a GPU's memory from one stage to the next."""

import gc

import torch


def release_gpu_memory() -> None:
    """A model that has been let go may still lie in a cycle of references, and then in torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def free_share(gpus: int) -> float:
    """Give the least share of memory that is free on the first `gpus`, whichever process holds the rest."""
    release_gpu_memory()
    sizes = [torch.cuda.mem_get_info(index) for index in range(min(gpus, torch.cuda.device_count()))]
    return min((free / total for free, total in sizes), default=1.0)
