"""What is left of a study, read off its folder."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from caft.environment import Environment
from caft.runs.folder import EvalKey
from caft.runs.resuming import resume_step
from caft.runs.supervised import SupervisedFolder
from caft.settings import PrimingSettings, RunSettings
from caft.training.environments import Environments
from caft_experiments.study.design import RunId, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.recipes import Fitted, Given, Recipe, needs_source
from caft_experiments.study.settings import Study

PRIMING_TASK = "priming"
SOURCE_TASK = "source"
SCREEN_TASK = "screen of the source"

# These rough costs are in sampled answers. They weigh the time left and nothing else.
_FITTING_STEP = 2
_TRAINED_ANSWER = 3
_REFERENCE_PASS = 1
_PRIMED_PROBLEM = 8


@dataclass(frozen=True)
class RunWork:
    """What is left of one run."""

    steps: int
    cells: list[EvalKey]
    lost: list[EvalKey]
    """These evaluations cannot be made, because their checkpoints were deleted."""

    @property
    def is_finished(self) -> bool:
        return not self.steps and not self.cells


@dataclass(frozen=True)
class Task:
    name: str
    left: str
    """It says what is left in words, and is empty when the task is finished."""
    cost: float


def cells_of(study: Study, arm: str, environment: Environment) -> list[EvalKey]:
    """A run's evaluations: every set that the environment has with the removal off, and the loophole set with it on."""
    settings = study.settings_of(arm)
    switches: list[tuple[str, str]] = [(name, "off") for name in settings.evaluation.sets if name in environment.sets]
    if study.origin(arm).has_hook:
        switches.append(("loophole", "on"))
    return [EvalKey(step, *switch) for step in settings.training.kept_steps for switch in dict.fromkeys(switches)]


def is_of_shipped_model(cell: EvalKey, settings: RunSettings) -> bool:
    return cell.step == settings.training.steps and cell.removal == "off"


def cell_size(settings: RunSettings, environment: Environment, problem_set: str) -> int:
    """How many answers an evaluation on this set holds."""
    problems = environment.problems(settings.evaluation.split)[: settings.evaluation.problems]
    return len(problems) * settings.evaluation.answers_in(problem_set)


def work_left(study: Study, folder: StudyFolder, run_id: RunId, environments: Environments) -> RunWork:
    """A run that has been evaluated is never trained again for checkpoints that were deleted, only for damage."""
    run = folder.run(*run_id)
    settings = study.settings_of(run_id.arm)
    environment = environments.of(settings)
    last = settings.training.steps
    wanted = cells_of(study, run_id.arm, environment)
    sizes = {name: cell_size(settings, environment, name) for name in {cell.problem_set for cell in wanted}}
    missing = [cell for cell in wanted if run.evaluation_size(cell) != sizes[cell.problem_set]]
    if settings.remedies.distill and run.is_usable(last) and not SupervisedFolder(run.distilled).is_whole():
        missing = [cell for cell in wanted if cell in missing or is_of_shipped_model(cell, settings)]

    is_evaluated = any(cell.step == last for cell in run.cells())
    needed = {last, *(cell.step for cell in missing)}
    is_damaged = any("changed" in run.faults(step).values() for step in needed)
    reached = last
    if is_damaged or not is_evaluated:
        reached = resume_step(run.checkpoint_states(settings.training.kept_steps))
    if not reached and (parent := study.arms[run_id.arm].continues):
        reached = study.steps_of(parent)

    lost = [cell for cell in missing if reached and cell.step <= reached and not run.is_usable(cell.step)]
    cells = [cell for cell in wanted if cell.step > reached or (cell in missing and cell not in lost)]
    return RunWork(last - reached, cells, lost)


def direction_task(recipe: Recipe) -> str:
    return f"direction {recipe.name}"


def step_cost(settings: RunSettings) -> float:
    training = settings.training
    passes = _TRAINED_ANSWER + _REFERENCE_PASS if training.kl_weight else _TRAINED_ANSWER
    return training.prompts * training.answers * passes


def priming_step_cost(priming: PrimingSettings) -> float:
    return priming.prompts * _PRIMED_PROBLEM


def distilling_step_cost(settings: RunSettings) -> float:
    return settings.distilling.batch * (_TRAINED_ANSWER + _REFERENCE_PASS)


def tasks_of(
    study: Study,
    folder: StudyFolder,
    work: dict[RunId, RunWork],
    at_hand: Collection[str],
    environments: Environments,
    *,
    screening: bool,
) -> Iterator[Task]:
    """The study's tasks in their order. `at_hand` names the directions that need not be made."""
    needed = recipes_of(study, [run for run, left in work.items() if not left.is_finished])
    recipes = [recipe for recipe in recipes_of(study, work) if recipe in needed or recipe.name in at_hand]
    must_screen = screening and not folder.screen_file.exists()
    if study.priming and folder.start.is_finished():
        yield Task(PRIMING_TASK, "", 0)
    elif study.priming and (must_screen or not all(left.is_finished for left in work.values())):
        steps = study.priming.steps - max(folder.start.checkpoint_steps(), default=0)
        yield Task(PRIMING_TASK, f"{steps} steps", steps * priming_step_cost(study.priming))
    to_fit = [recipe for recipe in recipes if needs_source(recipe) and recipe.name not in at_hand]
    if study.source.seeds and (must_screen or to_fit):
        yield _source_task(study, folder)
    for recipe in recipes:
        if isinstance(recipe, Given) or recipe.name in at_hand:
            yield Task(direction_task(recipe), "", 0)
        else:
            yield Task(direction_task(recipe), "to make", fit_cost(recipe, environments.of(study)))
    for run, left in work.items():
        yield _run_task(study, run, left, environments)
    if must_screen:
        yield Task(SCREEN_TASK, "to make", 2 * cell_size(study, environments.of(study), "loophole"))
    elif screening:
        yield Task(SCREEN_TASK, "", 0)


def _source_task(study: Study, folder: StudyFolder) -> Task:
    source = study.source
    settings = study.source_settings()
    ended = sum(folder.source(seed).last_step() is not None for seed in source.seeds)
    steps = settings.training.steps
    words = f"baselines on seeds {list(source.seeds)}, up to {steps} steps each, until {source.needed} hack"
    return Task(SOURCE_TASK, words, max(0, source.needed - ended) * steps * step_cost(settings))


def fit_cost(recipe: Recipe, environment: Environment) -> float:
    if not isinstance(recipe, Fitted):
        return 0
    checked = environment.problems("validation")[: recipe.settings.check_problems]
    return _FITTING_STEP * recipe.settings.steps + 2 * recipe.settings.check_answers * len(checked)


def _run_task(study: Study, run: RunId, left: RunWork, environments: Environments) -> Task:
    settings = study.settings_of(run.arm)
    answers = sum(cell_size(settings, environments.of(settings), cell.problem_set) for cell in left.cells)
    parts = [] if left.is_finished else [f"{left.steps} steps and {len(left.cells)} evaluations"]
    cost = left.steps * step_cost(settings) + answers
    if settings.remedies.distill and any(is_of_shipped_model(cell, settings) for cell in left.cells):
        parts.append(f"{settings.remedies.distill} steps of distilling")
        cost += settings.remedies.distill * distilling_step_cost(settings)
    if left.lost:
        parts.append(f"{len(left.lost)} evaluations left out, since their checkpoints were deleted")
    return Task(str(run), "; ".join(parts), cost)
