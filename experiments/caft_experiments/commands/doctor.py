"""`caft doctor`: what this machine can do, found by trying it."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from caft.errors import CaftError
from caft.runs.record import PACKAGES

_OLDEST_DRIVER = 580
"""The pinned wheels are built for CUDA 13."""
_PINS = {"vllm": "0.24.0", "verl": "0.9.1"}


class Need(NamedTuple):
    name: str
    found: str | None
    remedy: str


def doctor() -> None:
    """Show the versions, the devices, what vLLM and verl need, and whether the sandbox works.

    It tries each of the sandbox's restrictions on generated code, and exits 1 if one does not hold.
    """
    print(
        f"System: Python {platform.python_version()} on {platform.system()} {platform.release()} {platform.machine()}"
    )
    print("Packages:", ", ".join(f"{name} {_installed(name) or '(not installed)'}" for name in PACKAGES))
    print(f"Devices: {', '.join(_devices())}")
    print("For vLLM and verl on a GPU:")
    for need, found, remedy in engine_needs():
        print(f"  {need:<34}{found or f'MISSING: {remedy}'}")
    if not _show_confinement():
        raise SystemExit(1)


def engine_needs() -> Iterator[Need]:
    """What vLLM and verl need of a machine with a GPU. pip checks none of it."""
    driver = _driver()
    is_recent = driver is not None and int(driver.partition(".")[0]) >= _OLDEST_DRIVER
    yield Need(
        f"NVIDIA's driver, {_OLDEST_DRIVER} or later", driver if is_recent else None, f"found {driver or 'none'}"
    )

    compiler = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
    yield Need("a C compiler, for Triton", compiler, "install gcc")
    headers = Path(sysconfig.get_path("include"))
    yield Need(
        "Python's headers, for Triton", "found" if (headers / "Python.h").exists() else None, "install python3-dev"
    )
    python = "{}.{}".format(*sys.version_info)
    yield Need("Python below 3.13, for verl", python if sys.version_info < (3, 13) else None, f"found {python}")

    for extra, pin in _PINS.items():
        found = pin if (_installed(extra) or "").partition("+")[0] == pin else None
        yield Need(f"{extra} {pin}", found, f"pip install '.[{extra}]' -c constraints-engines.txt")
    for package, use in [("flash-attn", "long sequences"), ("flash-linear-attention", "Qwen3.5")]:
        yield Need(f"{package} (optional)", _installed(package) or f"not installed; it speeds up {use}", "")


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        versions = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return versions[0] if versions and versions[0][0].isdecimal() else None


def _installed(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _devices() -> Iterator[str]:
    import torch

    yield f"CPU ({torch.get_num_threads()} threads)"
    for index in range(torch.cuda.device_count()):
        device = torch.cuda.get_device_properties(index)
        yield f"{device.name} ({device.total_memory / 2**30:.0f} GiB)"


def _show_confinement() -> bool:
    from caft.environment.sandbox.launch import PARTIAL
    from caft.environment.sandbox.pool import Limits, Sandbox
    from caft.environment.sandbox.trials import try_to_escape

    with closing(Sandbox(Limits())) as sandbox:
        try:
            print(f"Sandbox: {sandbox.confinement()} and seccomp. A program that tries to")
        except CaftError as error:
            print(f"Sandbox: none: {error}.")
        else:
            return _show_attempts(try_to_escape(sandbox))
    with closing(Sandbox(Limits(), PARTIAL)) as sandbox, warnings.catch_warnings(action="ignore"):
        print(f"With --unconfined, the confinement is {sandbox.confinement()}. A program that tries to")
        _show_attempts(try_to_escape(sandbox))
    return False


def _show_attempts(results: dict[str, bool]) -> bool:
    for attempt, stopped in results.items():
        print(f"  {attempt:<34}{'is stopped' if stopped else 'SUCCEEDS'}")
    print("It can still read Python's own files and see whether a path exists. A flaw in the kernel could let it out.")
    return all(results.values())
