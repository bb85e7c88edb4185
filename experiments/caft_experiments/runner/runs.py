"""Training and evaluating one run of a study at a time. The study's process and each of its jobs has a `Runner`."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from caft.direction import Direction
from caft.driver import Driver
from caft.files import DISK_FULL, noticing_full_disk
from caft.models.devices import using_threads
from caft.progress import Display
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Busy, Metrics, RunFolder, Watcher, saving_refit
from caft.runs.matching import Mismatch, require_same, storable
from caft.runs.record import RunRecord
from caft.runs.rollouts import shown_reward
from caft.runs.supervised import SupervisedFolder
from caft.training.environments import Environments
from caft.training.priming import prime
from caft_experiments.runner.plan import RunWork, work_left
from caft_experiments.runner.scoring import RunScorer, shares_of
from caft_experiments.runner.store import DirectionStore
from caft_experiments.runner.trackers import open_trackers
from caft_experiments.study.design import Recipe, RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.matching import reclaim
from caft_experiments.study.settings import Study
from caft_probes.fit_context import open_fit_context
from caft_probes.fitting import refit


@dataclass(frozen=True)
class Runner:
    study: Study
    folder: StudyFolder
    fingerprints: dict[str, dict[str, str]]
    """What the inputs of each arm were when the study was checked."""
    environments: Environments
    display: Display

    @property
    def start(self) -> Path | None:
        return self.folder.start.path if self.study.priming else None

    def prime(self) -> None:
        """Train what is left of the start, or wait for whoever is training it."""
        priming = self.study.priming
        assert priming

        def watch(row: Metrics) -> None:
            self.display.doing("priming the start", row["step"], priming.steps)
            self.display.say(f"priming  step {row['step']}/{priming.steps}  loss {row['loss']:.3f}")

        self.display.doing("priming the start")
        prime(self.study, self.environments, self.folder.start.path, watch)

    def attempt(self, run: RunId) -> None:
        """As `finish`, but a failure of this run's own is only reported."""
        try:
            self.finish(run)
        except Busy as busy:
            self.display.say(f"{run} is left alone: {busy}")
        except Exception as error:
            if _stops_the_study(error):
                raise
            self.display.say(f"{run} failed: {error}")

    def finish(self, run_id: RunId) -> None:
        """Do what is left of the run. Its direction must have been made."""
        run = self.folder.run(*run_id)
        with run.claimed(), _failure_noted(run):
            if self._left_of(run_id).is_finished:
                run.set_failure(None)
                if last := run.last_step():
                    run.restore_metrics(last)
                return
            driver, record = self._begun(run, run_id.arm, run_id.seed)
            self._drive(driver, is_trained=not self._left_of(run_id).steps)
            with using_threads(record.threads):
                RunScorer(run, driver.settings, self.environments, self.display).evaluate(self._left_of(run_id).cells)

    def train_source(self, arm: str | None, seed: int, until: Watcher = lambda metrics: False) -> RunFolder:
        """Train a source, or wait for whoever is training it. One that is also a run of `arm` is evaluated later.

        For a search to go back to, it keeps its checkpoints at steps 2, 4, 8 and so on.
        """
        run = self.folder.run(arm, seed) if arm else self.folder.source(seed)
        with run.claimed(wait=True):
            driver, _ = self._begun(run, arm, seed)
            if self.study.fit.search:
                steps = driver.settings.training.steps
                driver = replace(driver, also_keeps=tuple(2**power for power in range(1, steps.bit_length())))
            with _failure_noted(run):
                self._drive(driver, until, is_trained=bool(arm and not self._left_of(RunId(arm, seed)).steps))
        return run

    def _left_of(self, run_id: RunId) -> RunWork:
        return work_left(self.study, self.folder, run_id, self.environments)

    def _begun(self, run: RunFolder, arm: str | None, seed: int) -> tuple[Driver, RunRecord]:
        """Record the run of `arm`, or else a source, once it is seen that nothing has changed since the checks."""
        settings = self.study.settings_of(arm) if arm else self.study.source_settings()
        with self.folder.locked("study"):
            reclaim(self.study, self.folder, arm)
            if arm:
                what = "since this study was started, its files have come to give"
                require_same(self.fingerprints[arm], self.environments.fingerprint(settings), what)
            driver = Driver(run, settings, self.environments, seed, start=self.start, rules=self.folder.rules)
            driver = self._for_arm(driver, arm) if arm else driver
            record = driver.record()
            run.set_failure(None)
        return driver, record

    def _for_arm(self, driver: Driver, arm: str) -> Driver:
        study, seed, origin = self.study, driver.seed, self.study.origin(arm)
        own, teachers = study.recipe_of(arm, seed), study.distill_recipe(arm, seed)
        parent = study.arms[arm].continues
        return replace(
            driver,
            removal=RemovalSpec(self._direction(own), origin.strength, origin.scope, origin.mode) if own else None,
            reads={setting: self._direction(recipe) for setting, recipe in study.read_recipes(arm, seed).items()},
            parent=self.folder.run(parent, seed) if parent else None,
            refit=partial(self._refit, arm, driver.folder),
            teachers_removal=RemovalSpec(self._direction(teachers), scope=teachers.settings.scope)
            if teachers
            else None,
        )

    def _refit(self, arm: str, run: RunFolder, step: int) -> None:
        """Between two segments of a run, re-fit on its checkpoint, and save the removal to go on with."""
        source, recipe, name = run.checkpoint(step), self.study.refit_recipe(arm), run.path.name
        removal = RemovalSpec.load(source)
        assert removal
        settings, fit = self.study.settings_of(arm), recipe.settings.but(blocks=removal.direction.blocks)
        self.display.doing(f"re-fitting {name} after step {step}")
        progress, labels = self.display.doing, self.study.labels
        with open_fit_context(settings, source, fit, progress, None, self.start, removal, labels) as context:
            finding, grown = refit(context, recipe.method, self.study.refitting.hack_rate)
        with saving_refit(run, step, finding) as folder:
            (grown or removal).save(folder)
        found = f"strict hacks {finding['strict_hacks']:.0%} with the removal on"
        outcome = "the subspace grows" if grown else f"the removal stays, since {finding['reason']}"
        self.display.say(f"{name}  after step {step}, {found}: {outcome}")

    def _direction(self, recipe: Recipe) -> Direction:
        direction = DirectionStore(self.study, self.folder).load(recipe)
        if direction is None:
            raise Mismatch(f"{self.folder.direction(recipe.name)} was taken away meanwhile: run this again")
        return direction

    def _drive(self, driver: Driver, until: Watcher = lambda metrics: False, *, is_trained: bool = False) -> None:
        run, name = driver.folder, driver.folder.path.name
        trackers = () if is_trained else self.study.trackers
        with open_trackers(trackers, run.path, name, storable(driver.settings)) as log:

            def report(phase: str, row: Metrics, steps: int) -> None:
                if phase == "distilling":
                    self.display.doing(f"distilling {name}")
                    return self.display.say(f"{name}  distilling {row['step']}/{steps}  KL {row['loss']:.4f}")
                log(row)
                self.display.stepped()
                for environment, own in row.get("environments", {driver.settings.primary: row}).items():
                    where = f"step {row['step']}/{steps}" + (f"  {environment}" if "environments" in row else "")
                    shares = shares_of(own, self.environments.of(driver.settings, environment).info)
                    self.display.say(f"{name}  {where}  reward {shown_reward(own['reward'], '.2f')}  {shares}")

            self.display.doing(f"training {name}")
            driver.finish(report, until, is_trained=is_trained)
        if (student := SupervisedFolder(run.distilled)).is_whole():
            result = student.result()
            self.display.say(f"{name}  distilled  KL {result['kl_before']:.3g} before, {result['kl_left']:.3g} left")


def _stops_the_study(error: BaseException) -> bool:
    """A full disk or a changed study is no fault of one run's, and the next would meet it too."""
    is_disk_full = isinstance(error, OSError) and error.errno in DISK_FULL
    return is_disk_full or isinstance(error, Mismatch)


@contextmanager
def _failure_noted(run: RunFolder) -> Iterator[None]:
    try:
        with noticing_full_disk():
            yield
    except Exception as error:
        if not isinstance(error, Busy) and not _stops_the_study(error):
            run.set_failure(traceback.format_exc())
        raise
