"""What `caft study --dry-run` prints: the tasks that are left, their memory and, with `--gpu`, their hours."""

import textwrap
from pathlib import Path
from typing import Any

from caft.settings.changes import flattened
from caft.text import printable
from caft.training.environments import Environments
from caft_experiments.report import report_output
from caft_experiments.runner import memory
from caft_experiments.runner.hours import CASES, Gpu, timed_tasks
from caft_experiments.runner.memory import GIB, Need, gib
from caft_experiments.runner.plan import Task
from caft_experiments.runner.running import checked_tasks, dry_run
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study


def print_dry_run(study: Study, out: Path, gpu_gib: float | None, trust_code: bool) -> None:
    report_output(out).check()
    gpu = Gpu(gpu_gib * GIB) if gpu_gib else None
    if gpu and study.model.dtype == "fastest" and not StudyFolder(out).record_file.exists():
        study = study.but(model=study.model.but(dtype="bfloat16"))  # This machine's processor must not settle it.
    needs: list[Need] = []
    sized = study  # The study as it would run has left out its faulty problems.

    def plan(whole: Study, *where: Any) -> list[Task]:
        nonlocal needs, sized
        tasks = timed_tasks(gpu, whole, *where) if gpu else checked_tasks(whole, *where)
        if any(task.left for task in tasks):
            sized = whole
            needs = memory.needs_of(whole, memory.on_one_gpu) if gpu else memory.needs_of(whole)
            if not gpu:
                memory.warn_of_shortfalls(whole, needs, memory.gpu_bytes(), memory.host_bytes())
        return tasks

    with Environments() as environments:
        tasks = dry_run(study, out, environments, trust_code, plan)
        print(printable(f"{study.name}: {study.model.name} on the {study.engine} engine, into {out}"))
        for name, environment in environments.named(sized).items():
            sizes = [f"{len(environment.problems(split))} {split}" for split in ("train", "validation", "heldout")]
            print(f"problems{f' of {name}' if study.environments else ''}: {', '.join(sizes)}")
    for task in tasks:
        print(f"  {task.name:<27} {task.left or 'finished'}{f': {_hours([task])}' if any(task.hours) else ''}")
    if needs:
        print(f"{'estimated memory of one run':<28}{'on each GPU':>13}{'on the host':>13}")
    for need in needs:
        print(f"  {need.stage:<26}{gib(need.gpu) if need.gpu else 'none':>13}{gib(need.host):>13}")
    if gpu and needs:
        for paragraph in filter(None, [_verdict(gpu, needs, tasks), _changes_needed(sized), _assumptions(gpu)]):
            print(f"\n{textwrap.fill(paragraph, 100, break_on_hyphens=False)}")


def _hours(tasks: list[Task]) -> str:
    low, high = (float(f"{sum(ends):.2g}") for ends in zip(*(task.hours for task in tasks), strict=True))
    return f"{low:g} to {high:g} hours" if high >= 0.01 else "under 0.01 hours"


def _verdict(gpu: Gpu, needs: list[Need], tasks: list[Task]) -> str:
    where = f"On one GPU of {gpu.memory / GIB:g} GiB the study"
    if short := [f"{need.stage} ({gib(need.gpu)})" for need in needs if need.gpu > gpu.memory]:
        return f"{where} does not fit, for want of memory in {', '.join(short)}. With more, it takes {_hours(tasks)}."
    return f"{where} should fit, with a peak of {gib(max(need.gpu for need in needs))}, and take {_hours(tasks)}."


def _changes_needed(study: Study) -> str:
    """Name the settings in which the study that was sized differs from the one that was given."""
    every = [flattened(study.settings_of(arm).model_dump()) for arm in study.arms]
    changes = [f"{key}={one}" for key, one in memory.ONE_GPU.items() if any(own.get(key, one) != one for own in every)]
    changes += ["model.device=cuda"] if any(own["model.device"] == "cpu" for own in every) else []
    return " --set ".join(["To run it on one GPU, add", *changes]) if changes else ""


def _assumptions(gpu: Gpu) -> str:
    fast, slow = CASES
    return (
        f"These are estimates, and have not been measured on a GPU. The hours assume {fast.efficiency:.0%} to "
        f"{slow.efficiency:.0%} of an H100's {gpu.flops / 1e12:g} TFLOP/s and {gpu.bandwidth / 1e12:g} TB/s, and "
        f"answers that average {fast.length:.0%} to {slow.length:.0%} of sampling.max_tokens. They leave out grading, "
        "tools, monitors and starting the engines. On the machine itself, --dry-run without --gpu checks the study, "
        "and `caft preflight` times a real step."
    )
