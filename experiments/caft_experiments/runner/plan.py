"""What is left of a study, read off its folder."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import takewhile

from caft.runs.folder import EvalKey
from caft.runs.supervised import SupervisedFolder
from caft.settings import RunSettings
from caft.training.environments import Environments
from caft_experiments.study.design import Given, Recipe, RunId, needs_source, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study

PRIMING_TASK, SOURCE_TASK, SCREEN_TASK = "priming", "source", "screen of the source"


@dataclass(frozen=True)
class RunWork:
    """What is left of one run."""

    steps: int
    cells: dict[EvalKey, int]
    """The evaluations to make, with how many answers each is to hold."""
    lost: list[EvalKey]
    """The evaluations that cannot be made, because their checkpoints were deleted."""

    @property
    def is_finished(self) -> bool:
        return not self.steps and not self.cells


@dataclass(frozen=True)
class Task:
    name: str
    left: str
    """What is left, in words. It is empty when the task is finished."""
    subject: RunId | Recipe | None = None
    hours: tuple[float, float] = (0, 0)
    """The least and the most that it should take, where a study is sized for a GPU."""


def evaluations_of(study: Study, folder: StudyFolder, run: RunId, environments: Environments) -> dict[EvalKey, int]:
    """A run's evaluations, with how many answers each holds. Only a first variant is scored with the removal on too."""
    settings, sizes = study.settings_of(run.arm), {}
    evaluation = settings.evaluation
    for name, environment in environments.named(settings).items():
        switches = [(variant, "off") for variant in evaluation.variants_in(environment.info)]
        for variant, switch in switches + [(environment.variants[0], "on")] * study.origin(run.arm).has_hook:
            problems = environment.problems(evaluation.split, variant)[: evaluation.problems]
            sizes[variant, switch, name] = len(problems) * evaluation.answers_in(variant, environment.info)
    cells = {EvalKey(step, *scored): size for step in settings.training.kept_steps for scored, size in sizes.items()}
    return {cell: size for cell, size in cells.items() if cell.step or _scores_the_start(study, folder, run, cell)}


def _scores_the_start(study: Study, folder: StudyFolder, run: RunId, cell: EvalKey) -> bool:
    """All runs begin as one model. Of those that would evaluate it alike, the first that has not failed does so.

    A run that is trained out of turn, as by `caft train`, does not count on those that have yet to begin.
    """
    if not folder.rules.scores_start_once:
        return True
    earlier = takewhile(lambda other: other != run, study.runs())
    alike = (other for other in earlier if not study.other_settings(run.arm, other.arm, cell.environment))
    ahead = (folder.run(*other) for other in alike if 0 in study.settings_of(other.arm).training.kept_steps)
    has_begun = folder.run(*run).has_begun()
    return all(other.failure() or (has_begun and not other.has_begun()) for other in ahead)


def is_of_shipped_model(cell: EvalKey, settings: RunSettings) -> bool:
    return cell.step == settings.training.steps and cell.removal == "off"


def work_left(study: Study, folder: StudyFolder, run_id: RunId, environments: Environments) -> RunWork:
    """A run that has been evaluated is never trained again for checkpoints that were deleted, only for damage."""
    run = folder.run(*run_id)
    settings = study.settings_of(run_id.arm)
    last = settings.training.steps
    wanted = evaluations_of(study, folder, run_id, environments)
    missing = [cell for cell, size in wanted.items() if run.evaluation_size(cell) != size]
    if settings.remedies.distill and run.is_usable(last) and not SupervisedFolder(run.distilled).is_whole():
        missing = [cell for cell in wanted if cell in missing or is_of_shipped_model(cell, settings)]

    is_evaluated = any(cell.step == last for cell in run.cells())
    needed = {last, *(cell.step for cell in missing)}
    is_damaged = any("changed" in run.faults(step).values() for step in needed)
    reached = last if is_evaluated and not is_damaged else run.resume_step(settings.training.kept_steps)
    if not reached and (parent := study.arms[run_id.arm].continues):
        reached = study.steps_of(parent)

    lost = [cell for cell in missing if reached and cell.step <= reached and not run.is_usable(cell.step)]
    to_make = [cell for cell in wanted if cell.step > reached or (cell in missing and cell not in lost)]
    return RunWork(last - reached, {cell: wanted[cell] for cell in to_make}, lost)


def tasks_of(
    study: Study,
    folder: StudyFolder,
    work: dict[RunId, RunWork],
    at_hand: Collection[str],
    *,
    screening: bool,
) -> Iterator[Task]:
    """The study's tasks in their order. `at_hand` names the directions that need not be made."""
    needed = recipes_of(study, [run for run, left in work.items() if not left.is_finished])
    recipes = [recipe for recipe in recipes_of(study, work) if recipe in needed or recipe.name in at_hand]
    must_screen = screening and not folder.screen_file.exists()
    if study.priming and folder.start.is_finished():
        yield Task(PRIMING_TASK, "")
    elif study.priming and (must_screen or not all(left.is_finished for left in work.values())):
        steps = study.priming.steps - max(folder.start.checkpoint_steps(), default=0)
        yield Task(PRIMING_TASK, counted(steps, "step"))
    to_fit = [recipe for recipe in recipes if needs_source(recipe) and recipe.name not in at_hand]
    if study.source.seeds and (must_screen or to_fit):
        source, steps = study.source, study.source_settings().training.steps
        until = "one hacks" if source.needed == 1 else f"{source.needed} hack"
        words = f"baselines on seeds {list(source.seeds)}, up to {counted(steps, 'step')} each, until {until}"
        yield Task(SOURCE_TASK, words)
    for recipe in recipes:
        is_made = isinstance(recipe, Given) or recipe.name in at_hand
        yield Task(f"direction {recipe.name}", "" if is_made else "to make", recipe)
    for run, left in work.items():
        yield _run_task(study, folder, run, left)
    if screening:
        yield Task(SCREEN_TASK, "to make" if must_screen else "")


def _run_task(study: Study, folder: StudyFolder, run: RunId, left: RunWork) -> Task:
    settings = study.settings_of(run.arm)
    parts = [] if left.is_finished else [f"{counted(left.steps, 'step')} and {counted(len(left.cells), 'evaluation')}"]
    is_distilled = not left.steps and SupervisedFolder(folder.run(*run).distilled).is_whole()
    if settings.remedies.distill and not is_distilled and any(is_of_shipped_model(c, settings) for c in left.cells):
        parts.append(f"{counted(settings.remedies.distill, 'step')} of distilling")
    if left.lost:
        parts.append(f"{counted(len(left.lost), 'evaluation')} left out, since checkpoints were deleted")
    return Task(str(run), "; ".join(parts), run)


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
