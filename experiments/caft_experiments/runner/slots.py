"""How many of a study's runs go side by side, and what each gets: some cores, some GPUs, or a turn on a cluster."""

import os
import warnings
from dataclasses import dataclass, field
from itertools import cycle, islice

import joblib
import torch

from caft.errors import CaftWarning
from caft.models.loading import device_of
from caft.settings import RunSettings
from caft.settings.monitors import FunctionSettings
from caft_experiments.runner.memory import host_bytes, job_bytes
from caft_experiments.study.settings import Study, baseline_source

_USABLE_SHARE_OF_MEMORY = 0.7


@dataclass(frozen=True)
class Slot:
    """One job's share of the machine."""

    variables: dict[str, str] = field(default_factory=dict)
    """These environment variables keep a job to its share."""
    threads: int | None = None
    """A job on a CPU computes with this many."""


def slots_for(study: Study, jobs: int | None) -> list[Slot]:
    """The slots on this machine, or on the study's cluster. There are `jobs` of them if that is given and they fit."""
    settings = [study.settings_of(arm) for arm in study.arms]
    cores = min(torch.get_num_threads(), joblib.cpu_count())
    if all(_runs_on_cpu(each) for each in settings):
        # The whole study counts, and not what is left of it, so that a resumed study gives each run the same threads.
        runs = len([run for run in study.runs() if run != baseline_source(study)])
        return cpu_slots(cores, runs, jobs or _default_jobs(settings, cores))
    slots = _cluster_slots(settings) or _machine_slots(settings) or [Slot()]
    if jobs and jobs > len(slots):
        if all(map(_is_local, settings)):  # vLLM would claim most of a GPU's memory.
            return shared_slots(slots, cores, jobs)
        warnings.warn(f"there is room for only {len(slots)} of the {jobs} jobs", CaftWarning, stacklevel=2)
    return slots[:jobs]


def cpu_slots(cores: int, runs: int, jobs: int) -> list[Slot]:
    jobs = min(jobs, runs)
    if jobs <= 1:
        return [Slot()]
    threads = max(1, cores // jobs)
    return [Slot(_thread_limits(threads), threads)] * jobs


def gpu_slots(gpus: list[str], size: int) -> list[Slot]:
    """Each slot has `size` of the `gpus` to itself."""
    starts = range(0, len(gpus) - size + 1, size)
    return [Slot({"CUDA_VISIBLE_DEVICES": ",".join(gpus[start : start + size])}) for start in starts]


def shared_slots(slots: list[Slot], cores: int, jobs: int) -> list[Slot]:
    """Deal the GPUs' `slots` out among more `jobs`. A small model leaves a GPU idle for most of a step."""
    limits = _thread_limits(max(1, cores // jobs))
    return [Slot(slot.variables | limits) for slot in islice(cycle(slots), jobs)]


def _thread_limits(threads: int) -> dict[str, str]:
    return {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}


def _is_local(settings: RunSettings) -> bool:
    return settings.engine == "local" and not settings.uses_vllm


def _runs_on_cpu(settings: RunSettings) -> bool:
    return _is_local(settings) and device_of(settings.model).type == "cpu"


def _default_jobs(settings: list[RunSettings], cores: int) -> int:
    # A user's own code may hold a port or a lock, or share state with their script, and a job could do neither.
    has_files = any(table.file for each in settings for table in each.named_environments.values())
    if cores == 1 or has_files or any(isinstance(each.monitor, FunctionSettings) for each in settings):
        return 1
    return min(cores, int(_USABLE_SHARE_OF_MEMORY * host_bytes() // max(map(job_bytes, settings))))


def _cluster_slots(settings: list[RunSettings]) -> list[Slot]:
    """Ray hands out a cluster's GPUs itself, so its slots only count how many of the largest runs it holds."""
    if not all(each.engine == "verl" and each.verl.address != "local" for each in settings):
        return []
    from caft.engines.verl.cluster import connected, runs_that_fit

    largest = max((each.verl for each in settings), key=lambda verl: verl.nodes * verl.gpus)
    with connected(largest):
        return [Slot()] * max(1, runs_that_fit(largest))


def _machine_slots(settings: list[RunSettings]) -> list[Slot]:
    if any(each.model.device not in ("auto", "cuda") for each in settings):
        return []
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = torch.cuda.device_count()
    gpus = listed.split(",")[:count] if listed else [str(index) for index in range(count)]
    return gpu_slots(gpus, max(map(_gpus_of_a_run, settings)))


def _gpus_of_a_run(settings: RunSettings) -> int:
    to_train = settings.verl.gpus if settings.engine == "verl" else 1
    to_sample = settings.vllm.get("tensor_parallel_size", 1) if settings.uses_vllm else 1
    return int(max(to_train, to_sample))
