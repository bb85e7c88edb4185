"""Training a study's runs side by side, on the GPUs or the Ray cluster at hand."""

import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

from caft.errors import CaftWarning
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study

Run = tuple[str, int]
Place = dict[str, str]
"""The environment variables that keep a run to its own GPUs."""

_SECONDS_TO_STOP = 60


def spread(study: Study, folder: Path, runs: list[Run]) -> None:
    """Train and evaluate `runs`, each in a process of its own, if more than one fits. Otherwise do nothing.

    A run that fails is left for the caller to finish or to report, as are the runs that continue it.
    """
    free = _places(study) if len(runs) > 1 else []
    if len(free) < 2:
        return
    waiting, unfinished = list(runs), set(runs)
    running: dict[subprocess.Popen[bytes], tuple[Run, Place]] = {}
    try:
        while True:
            ready = [(arm, seed) for arm, seed in waiting if (study.arms[arm].continues, seed) not in unfinished]
            for run in ready[: len(free)]:
                waiting.remove(run)
                place = free.pop(0)
                running[_start(folder, run, place)] = run, place
            if not running:
                return
            time.sleep(0.2)
            for process in [process for process in running if process.poll() is not None]:
                run, place = running.pop(process)
                free.append(place)
                if process.returncode:
                    warnings.warn(f"a run failed: see {_log(folder, run)}", CaftWarning, stacklevel=2)
                else:
                    unfinished.remove(run)
    finally:
        _stop(list(running))


def _places(study: Study) -> list[Place]:
    if study.engine == "verl" and study.verl.address != "local":
        from caft.engines import require

        require("verl")
        from caft.engines.verl.cluster import connected, places

        with connected(study.verl):
            return [{}] * places(study.verl)  # Ray hands out the GPUs
    if study.model.device not in ("auto", "cuda"):
        return []
    size = study.verl.gpus if study.engine == "verl" else 1
    size = max(size, study.vllm.get("tensor_parallel_size", 1) if study.uses_vllm else 1)
    gpus = _visible_gpus()
    return [{"CUDA_VISIBLE_DEVICES": ",".join(gpus[i : i + size])} for i in range(0, len(gpus) - size + 1, size)]


def _visible_gpus() -> list[str]:
    import torch

    torch.cuda.empty_cache()  # what fitting left on the first GPU
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    return listed.split(",")[:count] if listed else [str(index) for index in range(count)]


def _start(folder: Path, run: Run, place: Place) -> subprocess.Popen[bytes]:
    arm, seed = run
    command = [sys.executable, "-m", "caft_experiments", "train", str(StudyFolder(folder).record_file)]
    command += ["--arm", arm, "--seed", str(seed), "--out", str(folder)]
    path = _log(folder, run)
    path.parent.mkdir(parents=True, exist_ok=True)
    print(f"Training {arm}, seed {seed}; its log is {path}", file=sys.stderr)
    with path.open("ab") as log:
        return subprocess.Popen(command, env=os.environ | place, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def _log(folder: Path, run: Run) -> Path:
    return folder / "logs" / f"{StudyFolder(folder).run(*run).path.name}.log"


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
