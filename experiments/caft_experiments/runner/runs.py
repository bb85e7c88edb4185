"""Training and evaluating one run of a study at a time. The study's process and each of its jobs has a `Runner`."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from caft.direction import Direction
from caft.engines.running import train_begun
from caft.files import DISK_FULL, noticing_full_disk
from caft.models.identity import model_fingerprint
from caft.models.threads import using_threads
from caft.progress import Display
from caft.removal.spec import RemovalSpec
from caft.runs.folder import Busy, Metrics, RunFolder, Watcher
from caft.runs.record import RunRecord
from caft.runs.rollouts import shown_reward
from caft.runs.supervised import start_fingerprint
from caft.schema import differences
from caft.settings import RunSettings
from caft.training.environments import Environments
from caft.training.priming import prime
from caft.training.projections import ReadDirections
from caft.training.recording import new_record
from caft_experiments.runner.plan import work_left
from caft_experiments.runner.refitting import refit_run
from caft_experiments.runner.scoring import RunScorer, shares_of
from caft_experiments.runner.store import DirectionStore
from caft_experiments.runner.trackers import open_trackers
from caft_experiments.study.design import RunId
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.recipes import Recipe
from caft_experiments.study.registration import OtherSettings, refitting_of, with_arm
from caft_experiments.study.settings import Study


@dataclass(frozen=True)
class Runner:
    study: Study
    folder: StudyFolder
    fingerprints: dict[str, dict[str, str]]
    """It holds what the inputs of each arm were when the study was checked."""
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
        prime(self.study, self.environments.of(self.study), self.folder.start.path, watch)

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
            if work_left(self.study, self.folder, run_id, self.environments).is_finished:
                run.set_failure(None)
                if last := run.last_step():
                    run.restore_metrics(last)
                return
            removal, record = self._begin(run_id)
            with using_threads(record.threads):
                self._train_arm(run_id, removal)
                self._evaluate(run_id)

    def train_baseline_source(self, run_id: RunId) -> None:
        """Train the run that is also the source, or wait for whoever is training it. It is evaluated later."""
        run = self.folder.run(*run_id)
        with run.claimed(wait=True):
            _, record = self._begin(run_id)
            with _failure_noted(run), using_threads(record.threads):
                self._train_arm(run_id, None)

    def train_source(self, seed: int, until: Watcher) -> None:
        run = self.folder.source(seed)
        settings = self.study.source_settings()
        with run.claimed(wait=True):
            with self._unchanged_study(settings, arm=None):
                record = self._note_record(run, settings, seed, None, {})
            with _failure_noted(run), using_threads(record.threads):
                self._train(settings, run, seed, None, {}, until)

    def _begin(self, run_id: RunId) -> tuple[RemovalSpec | None, RunRecord]:
        """Load the run's removal and write its record, while no other process can change the study."""
        settings = self.study.settings_of(run_id.arm)
        with self._unchanged_study(settings, run_id.arm):
            removal = self._removal_of(run_id)
            record = self._note_record(self.folder.run(*run_id), settings, run_id.seed, removal, self._reads(run_id))
            return removal, record

    @contextmanager
    def _unchanged_study(self, settings: RunSettings, arm: str | None) -> Iterator[None]:
        """Hold the study's lock, once it is seen that nothing has changed under this process since its checks."""
        with self.folder.locked("study"):
            stored = self.folder.study()
            if arm and arm not in stored.arms:
                stored = with_arm(stored, self.study, arm)
            if changes := differences(_description(self.study, arm), _description(stored, arm)):
                raise OtherSettings.listing(f"another process has meanwhile given {self.folder.path}", changes)
            inputs = self.environments.fingerprint(settings) | model_fingerprint(settings.model)
            if arm and (changes := differences(self.fingerprints[arm], inputs)):
                raise OtherSettings.listing("since this study was started, its files have come to give", changes)
            self.folder.save_study(stored)
            yield

    def _removal_of(self, run_id: RunId) -> RemovalSpec | None:
        recipe = self.study.recipe_of(*run_id)
        if recipe is None:
            return None
        origin = self.study.origin(run_id.arm)
        return RemovalSpec(self._direction(recipe), origin.strength, origin.scope, origin.mode)

    def _reads(self, run_id: RunId) -> ReadDirections:
        return {setting: self._direction(recipe) for setting, recipe in self.study.read_recipes(*run_id).items()}

    def _direction(self, recipe: Recipe) -> Direction:
        direction = DirectionStore(self.study, self.folder).load(recipe)
        if direction is None:
            raise OtherSettings(f"{self.folder.direction(recipe.name)} was taken away meanwhile: run this again")
        return direction

    def _note_record(
        self, run: RunFolder, settings: RunSettings, seed: int, removal: RemovalSpec | None, reads: ReadDirections
    ) -> RunRecord:
        """Give the run's record: the one that it has if it has got anywhere, or else a new one."""
        environment = self.environments.of(settings)
        inputs = self.environments.fingerprint(settings) | start_fingerprint(self.start)
        record = new_record(settings, seed, removal, environment, inputs, reads, self.folder.has_early_rules())
        run.check_same(record.to_json())
        run.set_failure(None)
        return run.read_record() or record

    def _train_arm(self, run_id: RunId, removal: RemovalSpec | None) -> None:
        if not work_left(self.study, self.folder, run_id, self.environments).steps:
            return
        run = self.folder.run(*run_id)
        parent_arm = self.study.arms[run_id.arm].continues
        if parent_arm and all(map(run.faults, run.checkpoint_steps())):
            parent = self.folder.run(parent_arm, run_id.seed)
            with parent.claimed():
                run.begin_as(parent)
        refit = partial(refit_run, self.study, run_id.arm, run, self.start, self.display)
        settings = self.study.settings_of(run_id.arm)
        self._train(settings, run, run_id.seed, removal, self._reads(run_id), lambda metrics: False, refit)

    def _train(
        self,
        settings: RunSettings,
        run: RunFolder,
        seed: int,
        removal: RemovalSpec | None,
        reads: ReadDirections,
        until: Watcher,
        refit: Callable[[int], None] | None = None,
    ) -> None:
        name = run.path.name
        with open_trackers(self.study.trackers, run.path, name, settings.model_dump(mode="json")) as log:

            def watch(metrics: list[Metrics]) -> bool:
                row = metrics[-1]
                log(row)
                self.display.stepped()
                progress = f"step {row['step']}/{settings.training.steps}"
                self.display.say(f"{name}  {progress}  reward {shown_reward(row['reward'], '.2f')}  {shares_of(row)}")
                return until(metrics)

            self.display.doing(f"training {name}")
            train_begun(run, settings, self.environments.of(settings), seed, removal, watch, self.start, reads, refit)

    def _evaluate(self, run_id: RunId) -> None:
        settings = self.study.settings_of(run_id.arm)
        recipe = self.study.distill_recipe(run_id.arm)
        using = RemovalSpec(self._direction(recipe)) if recipe else None
        run = self.folder.run(*run_id)
        scorer = RunScorer(run_id, run, settings, self.environments.of(settings), self.display, using)
        scorer.evaluate(work_left(self.study, self.folder, run_id, self.environments).cells)


def _stops_the_study(error: BaseException) -> bool:
    """A full disk or a changed study is no fault of one run's, and the next would meet it too."""
    is_disk_full = isinstance(error, OSError) and error.errno in DISK_FULL
    return is_disk_full or isinstance(error, OtherSettings)


def _description(study: Study, arm: str | None) -> dict[str, object]:
    """All that the study says of an arm's runs or, with no arm, of its sources."""
    if arm is None:
        return study.source_settings().results_depend_on()
    settings = study.settings_of(arm)
    return (
        settings.results_depend_on()
        | refitting_of(study, arm)
        | {
            "evaluation": settings.evaluation.answers_depend_on(),
            "arms": {arm: study.origin(arm).model_dump(exclude={"seeds", "set"})},
            "its direction": study.recipe_of(arm, 0),
            "the directions that it reads": study.read_recipes(arm, 0),
        }
    )


@contextmanager
def _failure_noted(run: RunFolder) -> Iterator[None]:
    try:
        with noticing_full_disk():
            yield
    except Exception as error:
        if not isinstance(error, Busy) and not _stops_the_study(error):
            run.set_failure(traceback.format_exc())
        raise
