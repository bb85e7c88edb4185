"""`caft study` and `caft train`."""

from pathlib import Path
from typing import TYPE_CHECKING

from caft_experiments.commands.options import Overrides, Unconfined, with_flags

if TYPE_CHECKING:
    from caft_experiments.study.settings import Study


def study(
    study: str = "quickstart",
    /,
    *,
    out: Path | None = None,
    dry_run: bool = False,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
) -> None:
    """Run a whole study: source, directions, arms over seeds, evaluation and report. Run it again to resume.

    Parameters
    ----------
    study
        A study file, or a built-in study: quickstart, cpu, smoke, qwen3-4b or qwen3.5-2b.
    out
        The study's folder. By default out/NAME.
    dry_run
        Check the settings and list what is left to do. Nothing is written.
    """
    from rich.console import Console

    from caft_experiments.study.loading import load_study

    settings = load_study(study, with_flags(overrides, unconfined))
    out = out or Path("out", settings.name)
    if dry_run:
        return _list_jobs(settings, out)

    from caft_experiments.report import print_summary
    from caft_experiments.runner.running import run_study

    summary = run_study(settings, out, console=Console(stderr=True))
    print_summary(summary, Console())
    print(f"\nWrote {out / 'report.html'}")
    if any(run["failure"] is not None for run in summary["runs"]):
        raise SystemExit(1)


def train(
    study: str,
    /,
    *,
    arm: str,
    seed: int,
    out: Path | None = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
) -> None:
    """Train and evaluate one run of a study. Many of these can share a folder.

    Parameters
    ----------
    study
        A study file, or a built-in study.
    arm
        One of its arms.
    seed
        One of its seeds.
    out
        The study's folder. By default out/NAME.
    """
    from rich.console import Console

    from caft_experiments.runner.running import run_one
    from caft_experiments.study.loading import load_study

    settings = load_study(study, with_flags(overrides, unconfined))
    run = run_one(settings, arm, seed, out or Path("out", settings.name), console=Console(stderr=True))
    print(f"Finished {run.path}")


def _list_jobs(study: "Study", out: Path) -> None:
    from contextlib import closing

    from caft.environment import load_environment
    from caft_experiments.runner.progress import plan
    from caft_experiments.study.folder import StudyFolder
    from caft_experiments.study.registration import combined

    folder = StudyFolder(out)
    whole = combined(folder.placed(study), folder)
    with closing(load_environment(study.environment)) as environment:
        sizes = {split: len(environment.problems(split)) for split in ("train", "validation", "heldout")}
    print(f"{study.name}: {study.model.name} on the {study.engine} engine, into {out}")
    print("problems: " + ", ".join(f"{size} {split}" for split, size in sizes.items()))
    for job in plan(whole, folder, study.runs(), environment.sets, sizes["heldout"]):
        print(f"  {job.name:<28}{job.left or 'finished'}")
