"""What vLLM and verl need of a machine with a GPU. pip checks none of it."""

import os
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

_OLDEST_DRIVER = 580
"""The pinned wheels are built for CUDA 13."""
_PINS = {"vllm": "0.24.0", "verl": "0.9.1"}


class Need(NamedTuple):
    name: str
    found: str | None
    remedy: str


def engine_needs() -> Iterator[Need]:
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
        found = pin if (version_of(extra) or "").partition("+")[0] == pin else None
        yield Need(f"{extra} {pin}", found, f"pip install '.[{extra}]' -c constraints-engines.txt")
    for package, use in [("flash-attn", "long sequences"), ("flash-linear-attention", "Qwen3.5")]:
        yield Need(f"{package} (optional)", version_of(package) or f"not installed; it speeds up {use}", "")


def _driver() -> str | None:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        versions = subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()
    except (OSError, subprocess.SubprocessError):
        return None
    return versions[0] if versions and versions[0][0].isdecimal() else None


def version_of(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)
