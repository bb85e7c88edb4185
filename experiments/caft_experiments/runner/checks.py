"""Every mistake that can be known before training. The dry run and the start of a study both come here."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from caft.direction import Direction
from caft.driver import check_trainable
from caft.environment import EnvironmentSettings
from caft.errors import CaftError, CaftWarning, about
from caft.models.adapters import check_adapter_fits
from caft.models.chat import Chat
from caft.models.identity import warn_if_other_model
from caft.models.loading import load_config, without_weights
from caft.removal.positions import IN_WEIGHTS
from caft.removal.spec import RemovalSpec
from caft.removal.weights import check_editable
from caft.runs.finding import find_checkpoint
from caft.settings import RunSettings
from caft.training.environments import Environments, naming
from caft.training.monitors.kinds import check_monitor
from caft.training.priming import priming_lessons
from caft.training.problems import (
    check_fits_context,
    check_not_trained_on,
    faults_in,
    listed,
    priming_problems,
    refused_under,
    split_title,
    without_faulty,
)
from caft.training.projections import check_readable
from caft_experiments.runner.plan import RunWork, Task, tasks_of, work_left
from caft_experiments.runner.store import Directions, DirectionStore, check_records, source_names
from caft_experiments.runner.text_losses import check_text
from caft_experiments.runner.trackers import check_trackers
from caft_experiments.study.design import Control, Fitted, Given, Recipe, RunId, needs_source, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import Study, baseline_source, fitting_settings, labelling_settings, removers
from caft_experiments.study.validation import unused_settings
from caft_probes.control import check_room_for_control
from caft_probes.search import other_blocks
from caft_probes.settings import blocks_to_fit


@dataclass(frozen=True)
class Checked:
    """What the checks found out on their way."""

    directions: Directions
    unfinished: list[RunId]
    tasks: list[Task]
    fingerprints: dict[str, dict[str, str]]
    """What the inputs of each arm were found to be."""


def check_study(
    study: Study, folder: StudyFolder, runs: Sequence[RunId], environments: Environments, *, screen: bool
) -> Checked:
    """Raise a CaftError, or warn, for whatever is wrong with training `runs` in `folder`. Nothing is written.

    What only training needs is asked for only if something is left to train, so a finished study opens anywhere.
    With `screen`, the source is to be screened afterwards.
    """
    for sentence in unused_settings(study):
        warnings.warn(sentence, CaftWarning, stacklevel=2)
    fingerprints = {arm: environments.fingerprint(study.settings_of(arm)) for arm in study.arms}
    directions = DirectionStore(study, folder).at_hand()
    check_records(study, folder, directions, environments)
    for arm in dict.fromkeys(run.arm for run in runs):
        _check_evaluation(study.settings_of(arm), environments, folder)

    work = {run: work_left(study, folder, run, environments) for run in runs}
    unfinished = [run for run, left in work.items() if not left.is_finished]
    to_make = [recipe for recipe in recipes_of(study, unfinished) if recipe.name not in directions]
    screening = screen and any(isinstance(recipe, Fitted) for recipe in recipes_of(study, runs))
    if any(map(needs_source, to_make)) or (screening and not folder.screen_file.exists()):
        _check_source(study, folder, environments)
        _warn_of_lost_sources(study, folder, directions)
    refits = any(study.origin(run.arm).refit_every for run in unfinished)
    if study.labels and (refits or any(map(needs_source, to_make))):
        with about(f"monitors.{study.source.labels}"):
            check_monitor(labelling_settings(study), 0, [environments.of(study).info])
    for recipe in to_make:
        _check_recipe(recipe, study, directions, environments)
    if unfinished:
        check_trackers(study.trackers)
    if unfinished and study.priming:
        _check_priming(study, folder, environments)
    for run in {run.arm: run for run in unfinished}.values():
        _check_arm(study, folder, run, directions, environments)
    with refused_under(folder.rules):
        for arm in dict.fromkeys(run.arm for run in unfinished):
            _check_scores_would_be_true(study, arm, environments)
    for run, left in work.items():
        _check_run(study, folder, run, left, work)

    needed = [study.settings_of(run.arm) for run in unfinished]
    for environment in dict.fromkeys(each for settings in needed for each in environments.named(settings).values()):
        for fault in environment.check():
            warnings.warn(fault, CaftWarning, stacklevel=2)
    tasks = [*tasks_of(study, folder, work, directions, screening=screening), *check_text(study, folder, work)]
    return Checked(directions, unfinished, tasks, fingerprints)


def without_faulty_problems(study: Study, folder: StudyFolder) -> Study:
    """`study` with each environment's faulty problems in its `exclude`, found once so that all runs have the same."""
    earlier: list[RunSettings] = [*folder.records()]
    if not earlier and folder.record_file.exists() and any(folder.home.glob("directions/*.safetensors")):
        earlier = [folder.study()]
    study = without_faulty(study, {}, earlier)
    if not (rules := folder.rules).checks_problems:
        return rules.applied_to(study)
    every = [study, *map(study.settings_of, study.arms)]
    faults: dict[str, dict[str, str]] = {}
    for name in study.named_environments:
        checked, wanted = _tables_by_files(earlier, name), _tables_by_files(every, name)
        faults[name] = {
            id: why for files in wanted if files not in checked for id, why in faults_in(wanted[files]).items()
        }
        if faults[name] and checked:
            raise CaftError(
                f"a new arm brings faulty problems into {folder.path}, which has begun, and so can leave no more out. "
                f"Mend them, or give another --out. {listed(faults[name])}"
            )
    return without_faulty(study, faults)


def _tables_by_files(every: Sequence[RunSettings], name: str) -> dict[tuple[str, str | None], EnvironmentSettings]:
    """The first table that any of these settings gives for the environment `name`, for each choice of problem files."""
    tables = [settings.named_environments[name] for settings in every if name in settings.named_environments]
    return {(table.problems, table.heldout_problems): table for table in reversed(tables)}


def _check_evaluation(settings: RunSettings, environments: Environments, folder: StudyFolder) -> None:
    evaluation, split, named = settings.evaluation, settings.evaluation.split, environments.named(settings)
    for name, environment in named.items():
        with naming(settings, name):
            if not all(environment.problems(split, variant) for variant in evaluation.variants_in(environment.info)):
                raise CaftError(
                    f"there are no {split_title(split)} problems to judge a run on: see environment.{split}_share"
                )
    known = dict.fromkeys(variant for environment in named.values() for variant in environment.variants)
    for variant in evaluation.named_variants or ():
        if variant not in known:
            message = f"evaluation.sets: no environment has the variant {variant!r}, only {', '.join(known)}"
            if not any(run.holds_work() for run in folder.all_runs()):
                raise CaftError(message)
            warnings.warn(message, CaftWarning, stacklevel=3)  # A study that has begun must still finish.


def _check_scores_would_be_true(study: Study, arm: str, environments: Environments) -> None:
    settings, earlier = study.settings_of(arm), list[EnvironmentSettings]()
    while parent := study.arms[arm].continues:
        earlier += study.settings_of(parent).trained_environments.values()
        arm = parent
    split, chat = settings.evaluation.split, Chat(settings.model)
    for name, environment in environments.named(settings).items():
        check_not_trained_on(settings, environments, name, split, earlier)
        with naming(settings, name):
            scored = [problem for variant in environment.variants for problem in environment.problems(split, variant)]
            check_fits_context(settings, map(chat.prompt, scored))


def _check_priming(study: Study, folder: StudyFolder, environments: Environments) -> None:
    primary = environments.of(study)
    with naming(study, study.primary):
        taught = [problem.id for problem in priming_problems(study.priming, primary)]
    if not folder.start.is_finished():
        priming_lessons(study, primary, folder.start)
    for arm in study.arms:
        own = priming_problems(study.priming, environments.of(study.settings_of(arm)))
        if [problem.id for problem in own] != taught:
            raise CaftError(f"arms.{arm} has other training problems than the study's, which [priming] takes some from")


def _check_arm(
    study: Study, folder: StudyFolder, run: RunId, directions: Directions, environments: Environments
) -> None:
    arm, settings, removals = run.arm, study.settings_of(run.arm), []
    if recipe := study.recipe_of(*run):
        direction = _checked_direction(recipe, study, arm, "direction", directions)
        origin = study.origin(arm)
        with about(f"arms.{arm}"):
            removals.append(RemovalSpec(direction, origin.strength, origin.scope, origin.mode))
        if isinstance(recipe, Fitted) and (recipe.settings.scope == "weights") != (origin.scope in IN_WEIGHTS):
            scopes = f"under the scope {recipe.settings.scope}, and arms.{arm} has the scope {origin.scope}"
            warnings.warn(f"{recipe.name} is fitted and checked {scopes}", CaftWarning, stacklevel=3)
    for setting, recipe in study.read_recipes(*run).items():
        direction = _checked_direction(recipe, study, arm, setting.removeprefix("remedies."), directions)
        check_readable(direction, f"arms.{arm}: {recipe.name}")
    if recipe := study.distill_recipe(*run):
        _checked_direction(recipe, study, arm, "distill_direction", {})
    check_trainable(settings, environments, removals, folder.rules, f"monitors.{study.origin(arm).monitor}")
    if settings.remedies.refit_every:
        _check_can_fit(f"the re-fits of arms.{arm}", study.refit_recipe(arm), settings, environments)


def _checked_direction(recipe: Recipe, study: Study, arm: str, key: str, directions: Directions) -> Direction:
    model = study.settings_of(arm).model
    direction = _direction_or_its_shape(recipe, study, directions)
    shape = load_config(model).get_text_config()
    with about(f"arms.{arm}"):
        direction.check_fits(shape.num_hidden_layers, shape.hidden_size)
    if recipe.name in directions:
        warn_if_other_model(direction, model, f"arms.{arm}.{key}")
    return direction


def _check_run(study: Study, folder: StudyFolder, run: RunId, left: RunWork, work: dict[RunId, RunWork]) -> None:
    if left.lost:
        steps = ", ".join(map(str, sorted({cell.step for cell in left.lost})))
        message = f"{run} is left without {len(left.lost)} evaluations: its checkpoints at step {steps} were deleted"
        warnings.warn(f"{message}. To train it anew, move its folder away", CaftWarning, stacklevel=3)
    parent_arm = study.arms[run.arm].continues
    if parent_arm is None or not left.steps or folder.run(*run).checkpoint_steps():
        return
    parent = RunId(parent_arm, run.seed)
    will_be_trained = parent in work and work[parent].steps
    if not will_be_trained and folder.run(*parent).faults(study.steps_of(parent_arm)):
        raise CaftError(f"{run} goes on from {parent}, which has no whole last checkpoint with its optimiser")


def _check_source(study: Study, folder: StudyFolder, environments: Environments) -> None:
    source = study.source
    if source.adapters:
        with about("source.adapters"):
            model = without_weights(study.model)
            for adapter in source.adapters:
                check_adapter_fits(model, find_checkpoint(adapter).folder)
        return
    settings = study.settings_of("baseline") if source.baseline else study.source_settings()
    check_trainable(settings, environments, [], folder.rules)
    if source.window > settings.training.steps:
        steps = settings.training.steps
        raise CaftError(f"source.window is {source.window}, so a source of {steps} steps could never count as hacking")
    if run := baseline_source(study):
        if source.needed > 1:
            raise CaftError(f"source.needed is {source.needed}, but source.baseline gives only one source")
        is_trained = not work_left(study, folder, run, environments).steps
        if is_trained and not folder.run(*run).is_usable(settings.training.steps):
            raise CaftError(f"a direction must be fitted on {run}, whose last checkpoint was deleted")


def _warn_of_lost_sources(study: Study, folder: StudyFolder, directions: Directions) -> None:
    made_here = [recipe for recipe in recipes_of(study, study.runs()) if not isinstance(recipe, Given)]
    used = {name for recipe in made_here if recipe.name in directions for name in source_names(directions[recipe.name])}
    for run in map(folder.source, study.source.seeds):
        last = run.last_step()
        if run.path.name in used and not (last and run.is_usable(last)):
            warnings.warn(
                f"{run.path} has lost its last checkpoint, and is trained again. On a GPU it may then differ from "
                "the source that the study's directions were fitted on",
                CaftWarning,
                stacklevel=3,
            )


def _check_recipe(recipe: Recipe, study: Study, directions: Directions, environments: Environments) -> None:
    settings = fitting_settings(study)
    shape = load_config(settings.model).get_text_config()
    direction = _direction_or_its_shape(recipe, study, directions)
    direction.check_fits(shape.num_hidden_layers, shape.hidden_size)
    if not isinstance(recipe, Given):
        _check_can_fit(recipe.name, recipe, settings, environments)
    if isinstance(recipe, Fitted) and not study.source.adapters:
        searches = "blocks" in recipe.settings.left_open and removers(study, recipe)
        block = max(other_blocks(shape.num_hidden_layers)) if searches else direction.blocks[0]
        _check_source_differs(recipe, block, settings.training.lora_blocks)
    if not isinstance(recipe, Given) and needs_source(recipe) and recipe.settings.scope == "weights":
        check_editable(without_weights(settings.model))
    if isinstance(recipe, Control) and recipe.is_matched and recipe.settings.control == "matched":
        with about(recipe.name):
            for block in direction.blocks:
                check_room_for_control(direction[block])


def _check_source_differs(recipe: Fitted, block: int, trained: Sequence[int]) -> None:
    """Most methods begin from the difference between the source and the start."""
    compares_models = recipe.method not in ("mean-diff", "logistic")
    if compares_models and block < min(trained, default=0):
        raise CaftError(
            f"{recipe.name}: at block {block} the source would not differ from the start, since "
            f"training.lora_blocks begins at {trained[0]}: fit at that block or above it"
        )


def _check_can_fit(name: str, recipe: Fitted | Control, settings: RunSettings, environments: Environments) -> None:
    if isinstance(recipe, Fitted) and not environments.of(settings).problems("validation"):
        raise CaftError("there are no validation problems to check a fit on: see environment.validation_share")
    if (most := recipe.settings.examples) < (least := recipe.settings.min_examples):
        raise CaftError(f"{name}: fit.examples is {most}, so fit.min_examples of {least} can never be met")


def _direction_or_its_shape(recipe: Recipe, study: Study, directions: Directions) -> Direction:
    """For a direction that is still to be made, this gives one with the same blocks, rank and width."""
    if isinstance(recipe, Given) or recipe.name in directions:
        return directions[recipe.name]
    if isinstance(recipe, Control):
        return _direction_or_its_shape(recipe.target, study, directions)
    shape = load_config(fitting_settings(study).model).get_text_config()
    if recipe.settings.rank >= shape.hidden_size:
        raise CaftError(
            f"{recipe.name}: a rank of {recipe.settings.rank} is too high for a width of {shape.hidden_size}"
        )
    blocks = blocks_to_fit(recipe.settings.blocks, shape.num_hidden_layers)
    return Direction(dict.fromkeys(blocks, torch.eye(shape.hidden_size, recipe.settings.rank)))
