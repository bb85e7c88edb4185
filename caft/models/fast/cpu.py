"""Two things that make a CPU faster, and change nothing on a GPU."""

import ctypes
import gc
import platform
from functools import cache

import torch
from torch import Tensor


def product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `x @ weight.T + bias` with no gradient. On some CPUs oneDNN is up to 50% faster than torch's default."""
    if weight.is_mkldnn or _suits_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return torch.nn.functional.linear(x, weight, bias)


def prepacked(weight: Tensor) -> Tensor:
    """Lay `weight` out once for many small products, each of which would otherwise do it again."""
    return torch.ops.mkldnn._reorder_linear_weight(weight, 32) if _suits_onednn(weight) else weight


def _suits_onednn(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and _has_onednn()


@cache
def _has_onednn() -> bool:
    return torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"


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
