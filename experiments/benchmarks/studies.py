"""Whole studies, timed from the command line as a user would run them."""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

FOUR_RUNS = ["seeds=[1, 2, 3, 4]", "arms={baseline={}}", "source={}"]
"""These overrides leave four of the `cpu` study's baseline runs, each at its full length."""


def whole(study: str, parent: Path) -> dict[str, float]:
    """A built-in study, from start-up to its report."""
    parent.mkdir(exist_ok=True)
    seconds, peak = _timed(study, "--out", tempfile.mkdtemp(prefix=f"bench-{study}-", dir=parent))
    return {f"{study}_minutes": seconds / 60, f"{study}_peak_gb": peak}


def jobs(rounds: int) -> dict[str, float]:
    """One job with every core, against two jobs that share them. They take turns, and each one's best time counts."""
    overrides = [f"--set={override}" for override in FOUR_RUNS]
    times: dict[int, list[float]] = {1: [], 2: []}
    for _ in range(rounds):
        for count, taken in times.items():
            with tempfile.TemporaryDirectory() as out:
                taken.append(_timed("cpu", *overrides, "--out", out, "--jobs", str(count))[0])
    one, two = min(times[1]), min(times[2])
    return {"one_job_seconds": one, "two_jobs_seconds": two, "two_jobs_speedup": one / two}


def gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def _timed(*arguments: str) -> tuple[float, float]:
    """The seconds that `caft study` takes with these arguments, and the peak memory in GB of its largest process."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "caft_experiments", "study", *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("the study failed")
    return time.perf_counter() - began, gigabytes(usage)
