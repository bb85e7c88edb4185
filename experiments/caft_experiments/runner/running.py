"""Running a study. Everything that is finished is in the folder, so the same call again does only what is left."""

import errno
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import groupby
from os import PathLike
from pathlib import Path
from typing import cast

from rich.console import Console

from caft.direction import Direction
from caft.engines import train
from caft.environment import Environment, ProblemSet, load_environment
from caft.errors import CaftError, CaftWarning
from caft.evaluation.inference import examine, open_collector
from caft.models.chat import Chat
from caft.models.loading import load_config
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Busy, Metrics, RunFolder, Watcher
from caft.runs.rollouts import count
from caft.settings import RunSettings
from caft.training.schedule import training_problems
from caft_experiments.report import Summary, write_report
from caft_experiments.runner.directions import Directions, keep_given
from caft_experiments.runner.jobs import spread
from caft_experiments.runner.progress import Display, cells_of, plan
from caft_experiments.runner.smoke import make_smoke_model
from caft_experiments.runner.trackers import check_trackers, open_trackers
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.loading import load_study
from caft_experiments.study.registration import combined
from caft_experiments.study.settings import Study

Run = tuple[str, int]


def run_study(
    study: Study | str | PathLike[str], out: str | PathLike[str], *, console: Console | None = None
) -> Summary:
    """Run whatever is left of `study` in the folder `out`, write the report, and give its summary.

    A run that fails does not stop the others: the summary holds its `failure`. Progress goes to `console`.
    """
    study = study if isinstance(study, Study) else load_study(study)
    with _opened(study, Path(out), study.runs(), console) as runner:
        runner.directions.make(runner.runs)
        spread(runner.study, runner.folder.path, [run for run in runner.runs if not runner.is_finished(*run)])
        for run in runner.runs:
            runner.attempt(*run)
        try:
            if study.source.screen:
                runner.directions.screen()
        finally:
            summary = write_report(out, out)
    return summary


def run_one(
    study: Study | str | PathLike[str], arm: str, seed: int, out: str | PathLike[str], *, console: Console | None = None
) -> RunFolder:
    """Train and evaluate one run of `study`, fitting its direction first if need be."""
    study = study if isinstance(study, Study) else load_study(study)
    if arm not in study.arms:
        raise CaftError(f"the study has no arm {arm!r}, only {', '.join(study.arms)}")
    if seed not in study.seeds_of(arm):
        raise CaftError(
            f"arm {arm} has no seed {seed}, only {list(study.seeds_of(arm))}: add it with --set seeds=[...]"
        )
    with _opened(study, Path(out), [(arm, seed)], console) as runner:
        runner.directions.make(runner.runs)
        runner.finish(arm, seed)
        return runner.folder.run(arm, seed)


@contextmanager
def _opened(study: Study, out: Path, runs: Sequence[Run], console: Console | None) -> Iterator["_Runner"]:
    """Whatever would be wrong with every run is refused here, before any has begun."""
    folder, display = StudyFolder(out), Display(console)
    check_trackers(study.trackers)
    with display.shown(), closing(load_environment(study.environment)) as environment:
        with folder.locked("study"):
            whole = combined(folder.placed(study), folder)
            if Path(whole.model.name) == folder.smoke_model and not folder.smoke_model.exists():
                display.doing("making the tiny model")
                make_smoke_model(folder.smoke_model, environment)
            config = load_config(whole.model).get_text_config()
            keep_given(whole, folder, (config.num_hidden_layers, config.hidden_size))
            training_problems(environment, Chat(whole.model), whole)
            folder.save_study(whole)
        runner = _Runner(whole, folder, list(runs), environment, display)
        if not all(runner.is_finished(*run) for run in runs):
            display.doing("checking the problems")
            for fault in environment.check():
                warnings.warn(fault, CaftWarning, stacklevel=4)
        yield runner


class _Runner:
    def __init__(self, study: Study, folder: StudyFolder, runs: list[Run], environment: Environment, display: Display):
        self.study, self.folder, self.runs, self._display = study, folder, runs, display
        self.directions = Directions(study, folder, display, self._train_source)
        self._sets, self._heldout = environment.sets, len(environment.problems("heldout"))
        self._update()

    def is_finished(self, arm: str, seed: int) -> bool:
        run = self.folder.run(arm, seed)
        return {*cells_of(self.study, arm, self._sets)} <= {*run.cells()}

    def attempt(self, arm: str, seed: int) -> None:
        try:
            self.finish(arm, seed)
        except Busy as busy:
            self._display.say(f"{arm} seed {seed} is left alone: {busy}")
        except Exception as error:
            if _disk_is_full(error):
                raise
            self._display.say(f"{arm} seed {seed} failed: {error}")

    def finish(self, arm: str, seed: int) -> None:
        run, settings = self.folder.run(arm, seed), self.study.settings_of(arm)
        name, origin = self.study.direction_name(arm, seed), self.study.origin(arm)
        with run.claimed(), _failure_noted(run):
            removal = (
                RemovalSpec(Direction.load(self.folder.direction(name)), origin.strength, origin.scope)
                if name
                else None
            )
            parent, last = self.study.arms[arm].continues, settings.training.steps
            if self.is_finished(arm, seed) and "changed" not in run.faults(last).values():
                # Checkpoints that were deleted to save space are not trained again.
                return run.restore_metrics(last) if run.last_step() else None
            if parent and all(map(run.faults, run.checkpoint_steps())):
                with self.folder.run(parent, seed).claimed():
                    run.begin_as(self.folder.run(parent, seed))
            self._train(settings, run, seed, removal, lambda metrics: False)
            self._evaluate(arm, settings, run, removal)

    def _train_source(self, settings: RunSettings, run: RunFolder, seed: int, until: Watcher) -> None:
        with run.claimed(wait=True), _failure_noted(run):
            self._train(settings, run, seed, None, until)

    def _train(
        self, settings: RunSettings, run: RunFolder, seed: int, removal: RemovalSpec | None, until: Watcher
    ) -> None:
        name = run.path.name
        with open_trackers(self.study.trackers, run.path, name, settings.model_dump(mode="json")) as log:

            def watch(metrics: list[Metrics]) -> bool:
                log(metrics[-1])
                self._update()
                self._display.step(name, metrics[-1], settings.training.steps)
                return until(metrics)

            self._display.doing(f"training {name}")
            train(settings, run.path, seed=seed, removal=removal, watch=watch)

    def _evaluate(self, arm: str, settings: RunSettings, run: RunFolder, removal: RemovalSpec | None) -> None:
        missing = [cell for cell in cells_of(self.study, arm, self._sets) if cell not in run.cells()]
        for step, cells in groupby(missing, key=lambda cell: cell.step):
            self._display.doing(f"evaluating {run.path.name} at step {step}")
            if not run.is_usable(step):
                raise CaftError(f"{run.checkpoint(step)} is missing or damaged, so it cannot be evaluated")
            with open_collector(settings, run.checkpoint(step), [removal] if removal else []) as collector:
                for cell in cells:
                    size = settings.evaluation.answers_in(cell.problem_set), settings.evaluation.problems
                    on = removal if cell.removal == "on" else None
                    rollouts = examine(collector, on, *size, "heldout", cast(ProblemSet, cell.problem_set))
                    run.save_evaluation(cell, rollouts)
                    self._update()
                    self._display.evaluation(run.path.name, cell, count(rollouts))

    def _update(self) -> None:
        self._display.remaining(plan(self.study, self.folder, self.runs, self._sets, self._heldout))


@contextmanager
def _failure_noted(run: RunFolder) -> Iterator[None]:
    run.set_failure(None)
    try:
        yield
    except Exception as error:
        if not isinstance(error, Busy) and not _disk_is_full(error):
            run.set_failure(traceback.format_exc())
        raise


def _disk_is_full(error: Exception) -> bool:
    """That is no fault of one run's, and the next would meet it too."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
