"""A CPU platform for verl. Ray is told that it has GPUs, and hands out their numbers."""

import os
import types
from contextlib import nullcontext

import psutil
import torch
from verl.plugin.platform.platform_base import PlatformBase
from verl.plugin.platform.platform_manager import PlatformRegistry


def _gives(value):
    return staticmethod(lambda *args, **kwargs: value)


def _set_device(_index):
    # verl would ask for the backend "cpu:gloo,cpu:gloo", which torch refuses. It keeps a group that is already open.
    if {"MASTER_PORT", "RANK"} <= os.environ.keys() and not torch.distributed.is_initialized():
        torch.distributed.init_process_group("gloo")


# verl keeps a separate reference in pinned memory, which takes a GPU's driver.
torch.Tensor.pin_memory = lambda tensor, *_, **__: tensor

_device = types.ModuleType("cpu_device")
vars(_device).update(
    dict.fromkeys(["synchronize", "empty_cache", "reset_peak_memory_stats", "ipc_collect"], _gives(None)),
    **dict.fromkeys(["memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved"], _gives(0)),
    is_available=_gives(True),
    device_count=_gives(1),
    current_device=_gives("cpu"),
    get_device_name=_gives("CPU"),
    set_device=_set_device,
    mem_get_info=lambda *_: (psutil.virtual_memory().available, psutil.virtual_memory().total),
)


@PlatformRegistry.register(platform="cpu")
class Platform(PlatformBase):
    device_name, vendor_name, device_module = "cpu", "generic", _device
    synchronize = set_allocator_settings = empty_cache = profiler_start = profiler_stop = cudart = _gives(None)
    is_available = is_platform_available = _gives(True)
    is_ipc_supported = _gives(False)
    current_device = _gives("cpu")
    device_count = _gives(1)
    set_device = staticmethod(_set_device)
    manual_seed = manual_seed_all = staticmethod(torch.manual_seed)
    get_device_capability = _gives((None, None))
    communication_backend_name = _gives("gloo")
    visible_devices_envvar = _gives("CUDA_VISIBLE_DEVICES")
    nvtx_range = _gives(nullcontext())
    ray_resource_name = _gives("GPU")
    ray_noset_envvars = _gives(("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",))
