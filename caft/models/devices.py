"""Using a device well: a CPU's threads, products and freed memory, and a GPU's memory between stages."""

import ctypes
import gc
import platform
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import joblib
import torch
from torch import Tensor

from caft.errors import CaftWarning


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """Compute with this many threads for a while. None changes nothing, and neither do more than there are cores."""
    before = torch.get_num_threads()
    if threads is None or threads == before:
        yield
        return
    if threads > joblib.cpu_count():
        warnings.warn(
            f"a run that began with {threads} threads goes on with {before}, since there are too few cores here. "
            "It stays valid, but will round differently than it would have",
            CaftWarning,
            stacklevel=1,
        )
        yield
        return
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def release_gpu_memory() -> None:
    """A model that has been let go may still lie in a cycle of references, and then in torch's cache."""
    gc.collect()
    torch.cuda.empty_cache()


def free_share(gpus: int) -> float:
    """Give the least share of memory that is free on the first `gpus`, whichever process holds the rest."""
    release_gpu_memory()
    sizes = [torch.cuda.mem_get_info(index) for index in range(min(gpus, torch.cuda.device_count()))]
    return min((free / total for free, total in sizes), default=1.0)


def computes_in_bfloat16(*, on_gpu: bool) -> bool:
    """Say whether the device has instructions for bfloat16, without which it is far slower than float32."""
    if on_gpu:  # A GPU that is only planned for is taken to have them.
        return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return _has_onednn(torch.bfloat16) and torch.cpu._is_avx512_bf16_supported()


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, onto: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias` with no gradient. On some CPUs oneDNN is twice as fast as torch's default.

    `onto` is added before the sum is rounded, so that it counts however small it is. It may be overwritten.
    """
    if weight.is_mkldnn or _suits_onednn(weight):
        if onto is None:
            return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
        return torch.ops.mkldnn._linear_pointwise.binary(x, onto, weight, bias, "add")
    if onto is None:
        return torch.nn.functional.linear(x, weight, bias)
    onto.view(-1, len(weight)).addmm_(x.flatten(0, -2), weight.T)
    return onto if bias is None else onto.add_(bias)


def prepacked(weight: Tensor) -> Tensor:
    """Lay `weight` out once for many small products, each of which would otherwise do it again."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and _has_onednn(weight.dtype)


@cache
def _has_onednn(dtype: torch.dtype) -> bool:
    if not (torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def release_freed_memory() -> None:
    """Give back to the system what `keep_freed_memory` has kept, before other processes need it."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


@cache
def keep_freed_memory() -> None:
    """Have glibc reuse the memory of freed tensors. By default it gives each back, and faults the next one in anew."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**26)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
