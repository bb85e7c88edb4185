"""Running a study. Everything that is finished is in the folder, so the same call again does only what is left."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path

import torch
from rich.console import Console

from caft.errors import CaftError, RunError
from caft.models.devices import release_freed_memory, release_gpu_memory, using_threads
from caft.models.loading import with_settled_dtype
from caft.progress import Display
from caft.runs.folder import RunFolder
from caft.training.environments import Environments
from caft_experiments.report import report_output, write_report
from caft_experiments.runner.checks import check_study, without_faulty_problems
from caft_experiments.runner.directions import DirectionMaker
from caft_experiments.runner.jobs import run_in_jobs
from caft_experiments.runner.plan import PRIMING_TASK, Task, work_left
from caft_experiments.runner.runs import Runner
from caft_experiments.runner.slots import Slot, slots_for
from caft_experiments.runner.smoke import make_smoke_model
from caft_experiments.runner.store import DirectionStore, check_records
from caft_experiments.runner.study_results import StudyResults
from caft_experiments.runner.text_losses import score_text
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import load_study
from caft_experiments.study.matching import check_destination, combined, fitting_as_before, trust_folder
from caft_experiments.study.settings import Study, trials_of, tuned_arms, with_choices
from caft_experiments.study.sweeps import candidates_of
from caft_experiments.study.tuning import Findings, check_keeps_tuning, check_rule, choices_in, choose, settled


def run_study(
    study: Study | str | PathLike[str],
    out: str | PathLike[str],
    *,
    console: Console | None = None,
    jobs: int | None = None,
    trust_code: bool = False,
    figures: bool = True,
) -> StudyResults:
    """Run whatever is left of `study` in the folder `out`, write the report, and give what `open_study` would.

    Up to `jobs` runs go side by side: by default as many as the cores and memory, or the GPUs, have room for. On
    a CPU with an environment of your own the default is one, since each job is a process that loads it afresh. A run
    that fails does not stop the others: the summary holds its `failure`. Progress goes to `console`. `trust_code`
    allows a Python file that only a study's folder names. With `figures=False` the report has no figures, which take
    most of its time.

        summary = run_study("smoke", "out/smoke", jobs=2)
    """
    if jobs is not None and jobs < 1:
        raise CaftError(f"the number of jobs must be at least 1, not {jobs}")
    study = _admitted(study, Path(out), trust_code)
    report_output(Path(out)).check()
    folder, display = StudyFolder(Path(out)), Display(console)
    study = _tuned(study, folder, display, jobs)
    with _opened(study, folder, study.runs(), display, screen=study.source.screen) as (runner, unfinished):
        for run in study.runs():
            if run not in unfinished:
                runner.attempt(run)  # This only mends a finished run's log, if that was cut short.
        directions = DirectionMaker(runner)
        _run_all(runner, directions, unfinished, jobs)
        try:
            score_text(runner.study, folder, study.runs(), display)
            if study.source.screen:
                directions.screen()
        finally:
            summary = write_report(out, out, figures=figures)
    return StudyResults(summary, folder.path)


def run_one(
    study: Study | str | PathLike[str],
    arm: str,
    seed: int,
    out: str | PathLike[str],
    *,
    console: Console | None = None,
    trust_code: bool = False,
) -> RunFolder:
    """Train and evaluate one run of `study`, tuning the study and fitting its direction first if need be.

    run = run_one("smoke", "joint", 1, "out/smoke")
    """
    study = _admitted(study, Path(out), trust_code)
    if arm not in study.arms:
        raise CaftError(f"the study has no arm {arm!r}, only {', '.join(study.arms)}")
    if seed not in study.seeds_of(arm):
        raise CaftError(
            f"arm {arm} has no seed {seed}, only {list(study.seeds_of(arm))}: add it with --set seeds=[...]"
        )
    run = RunId(arm, seed)
    folder, display = StudyFolder(Path(out)), Display(console)
    study = _tuned(study, folder, display, jobs=1)
    with _opened(study, folder, [run], display, screen=False) as (runner, unfinished):
        if unfinished:
            DirectionMaker(runner).make([run])
        runner.finish(run)
        score_text(runner.study, folder, [run], display)
        return folder.run(arm, seed)


Planner = Callable[[Study, StudyFolder, Sequence[RunId], Environments], list[Task]]


def checked_tasks(study: Study, folder: StudyFolder, runs: Sequence[RunId], environments: Environments) -> list[Task]:
    """Make every check that the start of the study would, and give its tasks."""
    return check_study(study, folder, runs, environments, screen=study.source.screen).tasks


def dry_run(
    study: Study, out: Path, environments: Environments, trust_code: bool = False, plan: Planner = checked_tasks
) -> list[Task]:
    """Give the tasks that `plan` finds in the study and its trials, each as it would run, and write nothing."""
    study, folder = _admitted(study, out, trust_code), StudyFolder(out)
    check_destination(folder)
    check_keeps_tuning(study, folder)
    if study.tuning is None:
        return _dry_run(study, folder, study.runs(), environments, plan)
    check_rule(study, environments.of(study).info)
    findings = settled(study, folder)
    tasks = []
    if runs := _trial_runs(study, findings):
        tasks = _dry_run(trials_of(study), folder.trials, runs, environments, plan)
    trial_names = set(map(str, runs))
    tasks = [replace(task, name=f"tuning {task.name}") if task.name in trial_names else task for task in tasks]
    # Until an arm's choice is made, its first candidate stands in for it.
    real = with_choices(study, choices_in(study, findings))
    listed = {task.name for task in tasks}
    of_real = _dry_run(real, folder, real.runs(), environments, plan)
    return tasks + [task for task in of_real if task.name not in listed]


def _admitted(study: Study | str | PathLike[str], out: Path, trust_code: bool) -> Study:
    folder = StudyFolder(out)
    if trust_code:
        trust_folder(folder)
    study = study if isinstance(study, Study) else load_study(study, trust_code=trust_code)
    study = with_settled_dtype(study, folder.stored_study() or next(folder.records(), None))
    return fitting_as_before(study, folder)


def _dry_run(
    study: Study, folder: StudyFolder, runs: Sequence[RunId], environments: Environments, plan: Planner
) -> list[Task]:
    whole = _as_run_in(study, folder)
    with tempfile.TemporaryDirectory(prefix="caft-") as scratch:
        if _lacks_smoke_model(whole, folder):
            make_smoke_model(Path(scratch, "model"), environments.of(whole))
            whole = whole.but(model=whole.model.but(name=str(Path(scratch, "model"))))
        return plan(whole, folder, runs, environments)


def _tuned(study: Study, folder: StudyFolder, display: Display, jobs: int | None) -> Study:
    """Give the study that is run on the real seeds, after running whatever is left of its trials."""
    check_keeps_tuning(study, folder)
    if study.tuning is None:
        return study
    study = without_faulty_problems(study, folder)  # The trials do not have every arm, and so every file.
    with Environments() as environments:
        dry_run(study, folder.path, environments)  # A study that is refused must not reach tuning.json.
    findings = settled(study, folder)
    if runs := _trial_runs(study, findings):
        with folder.locked("study"):
            folder.save_tuning(study, settled(study, folder))
        trials = _run_trials(trials_of(study), folder.trials, runs, display, jobs)
        for arm in [arm for arm in tuned_arms(study) if arm not in findings]:
            findings[arm] = found = choose(study, arm, trials, folder.trials)
            display.say(f"tuning chose {found['tried'][found['chosen']]['name']} for {arm}")
    with folder.locked("study"):
        folder.save_tuning(study, findings)
    return with_choices(study, choices_in(study, findings))


def _trial_runs(study: Study, findings: Findings) -> list[RunId]:
    """The trials of the arms whose choices are not settled yet."""
    open_arms = [arm for arm in tuned_arms(study) if arm not in findings]
    names = {candidate.name for arm in open_arms for candidate in candidates_of(study, arm)}
    return [run for run in trials_of(study).runs() if run.arm in names]


def _run_trials(trials: Study, folder: StudyFolder, runs: list[RunId], display: Display, jobs: int | None) -> Study:
    """A choice that left out a failed trial would depend on that accident, so every trial must finish."""
    with _opened(trials, folder, runs, display, screen=False) as (runner, unfinished):
        if unfinished:
            _run_all(runner, DirectionMaker(runner), unfinished, jobs)
        for run in unfinished:
            with folder.run(*run).claimed(wait=True):  # Another process may be at work on it.
                if folder.run(*run).failure() is None:
                    runner.attempt(run)
                if failure := folder.run(*run).failure():
                    reason = failure.strip().rpartition("\n")[2]
                    raise RunError(f"nothing can be chosen, since the trial {run} failed: {reason}")
        return runner.study


@contextmanager
def _opened(
    study: Study, folder: StudyFolder, runs: Sequence[RunId], display: Display, *, screen: bool
) -> Iterator[tuple[Runner, list[RunId]]]:
    """Check the study, and only then let it into the folder and prime its start. Give the unfinished `runs` too."""
    check_destination(folder)
    with display.shown(), Environments() as environments:
        with folder.locked("study"):
            whole = _as_run_in(study, folder)
            if _lacks_smoke_model(whole, folder):
                display.doing("making the tiny model")
                make_smoke_model(folder.smoke_model, environments.of(whole))
            display.doing("checking the study")
            checked = check_study(whole, folder, runs, environments, screen=screen)
            folder.save_study(whole)  # This comes first, since it marks the folder as a study's.
            DirectionStore(whole, folder).keep(checked.directions)
        runner = Runner(whole, folder, checked.fingerprints, environments, display)
        if any(task.name == PRIMING_TASK and task.left for task in checked.tasks):
            runner.prime()
            check_records(whole, folder, checked.directions, environments)  # A start made anew may not be the runs'.
        yield runner, checked.unfinished


def _as_run_in(study: Study, folder: StudyFolder) -> Study:
    return combined(without_faulty_problems(folder.placed(study), folder), folder)


def _lacks_smoke_model(study: Study, folder: StudyFolder) -> bool:
    return Path(study.model.name) == folder.smoke_model and not folder.smoke_model.exists()


def _run_all(runner: Runner, directions: DirectionMaker, runs: list[RunId], jobs: int | None) -> None:
    """Runs go to jobs wherever two can go side by side. The others are trained in this process, one after another."""
    slots = slots_for(runner.study, jobs) if runs else [Slot()]
    directions.make(runs)
    runner.display.expect(sum(work_left(runner.study, runner.folder, run, runner.environments).steps for run in runs))
    threads = slots[0].threads
    for_jobs = [run for run in runs if not _needs_more_threads(runner.folder.run(*run), threads)]
    if len(slots) < 2 or len(for_jobs) < 2:
        for_jobs = []
    for run in runs:
        if run not in for_jobs:
            with using_threads(None if _needs_more_threads(runner.folder.run(*run), threads) else threads):
                runner.attempt(run)
    if for_jobs:
        at_once = min(len(slots), len(for_jobs))
        runner.display.say(f"training {at_once} runs at a time; their logs are in {runner.folder.path / 'logs'}")
        release_freed_memory()
        release_gpu_memory()  # Fitting has used the first GPU.
        run_in_jobs(runner, for_jobs, slots)


def _needs_more_threads(run: RunFolder, threads: int | None) -> bool:
    """Whether the run was begun with more than a job's share, which it must keep to go on bit for bit."""
    record = run.read_record() if threads and run.checkpoint_steps() else None
    if threads is None or record is None:
        return False
    return (record.threads or torch.get_num_threads()) > threads  # A run that recorded no number had them all.
