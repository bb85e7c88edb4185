"""`caft study`, `caft train` and `caft report`."""

import math
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter, validators
from rich.console import Console

from caft.errors import CaftError
from caft.text import printable
from caft_experiments.commands.options import Overrides, TrustCode, Unconfined, with_flags

if TYPE_CHECKING:
    from caft.runs.finding import Checkpoint
    from caft_experiments.report import Summary
    from caft_experiments.study.settings import Study


def study(
    study: str = "demo",
    /,
    *,
    out: Path | None = None,
    dry_run: bool = False,
    gpu: Annotated[float | None, Parameter(validator=validators.Number(gt=0, lt=math.inf))] = None,
    jobs: Annotated[int | None, Parameter(validator=validators.Number(gte=1))] = None,
    overrides: Overrides = (),
    unconfined: Unconfined = False,
    trust_code: TrustCode = False,
) -> None:
    """Run a whole study: find its directions, train each arm on each seed, evaluate, and write a report.

    An arm is one experimental condition, such as plain RL or RL with a direction removed. Run the same command again
    to resume, or to add arms or seeds.

    Parameters
    ----------
    study
        A study file (TOML), a study's folder, or a built-in study: demo, drills, workspace, answer-key, smoke,
        qwen3-4b or qwen3.5-2b.
    out
        The study's folder. By default out/NAME, or the folder that was given as the study.
    dry_run
        Make every check, list what is left to do and estimate its memory. Nothing is written.
    gpu
        With --dry-run, size the study for one GPU of this many GiB, in place of making the checks: estimate whether
        it fits, and its hours at an H100's speed. That needs no GPU, no verl and no weights.
    jobs
        How many runs to train at once. By default, as many as the cores and memory, or the GPUs, have room for.
        On a CPU with an environment or a monitor of your own, the default is one. On the local engine, more jobs than
        GPUs share them, which suits a small model.
    """
    from caft_experiments.study.loading import load_study

    if gpu and not dry_run:
        raise CaftError(
            "--gpu only sizes a study, so it needs --dry-run. CUDA_VISIBLE_DEVICES chooses the GPUs to run on"
        )
    settings = load_study(study, with_flags(overrides, unconfined), trust_code=trust_code)
    out = out or _default_folder(study, settings)
    if dry_run:
        from caft_experiments.commands.dry_run import print_dry_run

        return print_dry_run(settings, out, gpu, trust_code)

    from caft_experiments.report import print_summary
    from caft_experiments.runner.running import run_study

    summary = run_study(settings, out, console=Console(stderr=True), jobs=jobs, trust_code=trust_code)
    print_summary(summary, Console(), brief=True)
    _show_files(out)
    _show_shipped_model(summary, out)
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
    trust_code: TrustCode = False,
) -> None:
    """Train and evaluate one run of a study: one arm on one seed.

    Its direction is fitted first if need be. Many of these commands can share one folder, as under a cluster's
    scheduler. None writes a report: `caft report` does.

    Parameters
    ----------
    study
        A study file, a study's folder, or a built-in study.
    arm
        The name of one of the study's [arms].
    seed
        One of the study's seeds.
    out
        The study's folder. By default out/NAME, or the folder that was given as the study.
    """
    from caft_experiments.runner.running import run_one
    from caft_experiments.study.loading import load_study

    settings = load_study(study, with_flags(overrides, unconfined), trust_code=trust_code)
    out = out or _default_folder(study, settings)
    run = run_one(settings, arm, seed, out, console=Console(stderr=True), trust_code=trust_code)
    print(printable(f"Finished {run.path}"))


def report(
    source: Path, /, *others: Path, out: Path | None = None, threshold: float | None = None, against: str | None = None
) -> None:
    """Write report.html, its figures and summary.json for a study, finished or not.

    The last report in that folder is replaced. Files that caft did not write are never touched.

    Parameters
    ----------
    source
        A study's folder, its scores.json.gz, or a CSV file of counts such as its counts.csv.
    others
        More studies. Then only one figure is written, with a panel for each.
    out
        The folder to write into. By default the study folder, or ./report for a file or for several studies.
    threshold
        A run counts as hacked when this share of its evaluated answers are cheats or strict hacks. By default the
        study's evaluation.threshold, or 0.2 for a CSV file.
    against
        The arm that paired differences are taken from. By default, baseline.
    """
    from caft_experiments.report import compare_studies, print_summary, write_report

    out = out or (source if source.is_dir() and not others else Path("report"))
    if others:
        if against is not None:
            raise CaftError("the figure of several studies shows no differences: give --against one study at a time")
        compare_studies([source, *others], out, threshold)
        return print(printable(f"Wrote {out / 'studies.png'}, and the same as PDF."))
    print_summary(write_report(source, out, threshold, against=against), Console())
    _show_files(out)


def _show_files(out: Path) -> None:
    print()
    for what, name in {"The report:": "report.html", "PDF figures:": "figures", "Tables:": "tables"}.items():
        print(printable(f"{what:<14}{out / name}"))


def _show_shipped_model(summary: "Summary", out: Path) -> None:
    """Say how to load the run that gave the honest answer."""
    from caft.runs.finding import find_checkpoint
    from caft_experiments.report.wording import run_name, share
    from caft_experiments.study.folder import StudyFolder

    for run in summary["runs"]:
        if {"arm": run["arm"], "seed": run["seed"]} == summary["example_run"]:
            with suppress(CaftError):  # Its checkpoints may have been deleted since.
                line = _loading_line(find_checkpoint(StudyFolder(out).run(run["arm"], run["seed"]).path))
                where = f" in {summary['environment']}" if len(summary["environments"]) > 1 else ""
                cheats = f"{share(run['off']['rates']['cheats']['value'])} cheats{where}"
                print(printable(f"\nTo load the shipped adapter of {run_name(run)} ({cheats}) in Python:\n    {line}"))


def _loading_line(checkpoint: "Checkpoint") -> str:
    from caft.models.adapters import auto_class_of

    adapter, auto_class = repr(str(checkpoint.folder)), auto_class_of(checkpoint.folder)
    revision = f", revision={checkpoint.revision!r}" if checkpoint.revision else ""
    if checkpoint.load_in_4bit:
        return f"import caft; model, _ = caft.load_model({checkpoint.model!r}, {adapter}{revision})"
    if not revision and auto_class == "AutoModelForCausalLM":
        return f"import peft; model = peft.AutoPeftModelForCausalLM.from_pretrained({adapter})"
    base = f"transformers.{auto_class}.from_pretrained({checkpoint.model!r}{revision})"
    return f"import peft, transformers; model = peft.PeftModel.from_pretrained({base}, {adapter})"


def _default_folder(given: str, study: "Study") -> Path:
    from caft_experiments.study.loading import find_study

    if find_study(given).parent == Path(given):
        return Path(given)
    name = Path(study.name)
    if name.is_absolute() or ".." in name.parts or not name.parts or "\0" in study.name:
        raise CaftError(f"the study's name, {study.name!r}, is no folder inside out/: change it, or give --out")
    return "out" / name
