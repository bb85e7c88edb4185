"""The directions and the runs that a study has at hand, each held against what the study says that it should be.

A study keeps its own copy of an arm's direction file, and refuses other vectors once the arm has begun.
"""

import warnings
from pathlib import Path
from typing import Any, get_args

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.removal.spec import Mode, RemovalSpec
from caft.runs.folder import RunFolder
from caft.runs.matching import Identity, changes, require_same
from caft.runs.record import RunRecord
from caft.runs.supervised import start_fingerprint
from caft.training.environments import Environments
from caft.training.priming import start_record
from caft_experiments.study.design import Control, Fitted, Given, Recipe, recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.matching import check_run
from caft_experiments.study.settings import Study, baseline_source
from caft_probes.labels import hash_labels
from caft_probes.settings import METHODS, FitSettings

Directions = dict[str, Direction]
"""Directions by the names of their recipes."""


class DirectionStore:
    def __init__(self, study: Study, folder: StudyFolder) -> None:
        self._study = study
        self._folder = folder
        self._recipes = {run: [study.recipe_of(*run), *study.read_recipes(*run).values()] for run in study.runs()}
        """For each run it holds the recipe of its removal, and then those of the directions that it reads."""

    def at_hand(self) -> Directions:
        """Those that need not be made, with the files that arms name read afresh. Nothing is written."""
        found: Directions = {}
        for recipe in recipes_of(self._study, self._study.runs()):
            if isinstance(recipe, Given):
                found[recipe.name] = self._given(recipe)
            elif isinstance(recipe, Fitted) and (fitted := self._fitted(recipe)):
                found[recipe.name] = fitted
            elif isinstance(recipe, Control) and (control := self._control(recipe, found.get(recipe.target.name))):
                found[recipe.name] = control
        return found

    def keep(self, directions: Directions) -> None:
        """Save those of `directions` that the folder lacks or has otherwise, so that it needs nothing outside it."""
        for name, direction in directions.items():
            file = self._folder.direction(name)
            if not file.exists() or not _is_same(Direction.load(file), direction):
                direction.save(file)

    def load(self, recipe: Recipe) -> Direction | None:
        """The folder's direction for `recipe`, or None if it is still to be made."""
        if isinstance(recipe, Control):
            return self._control(recipe, self.load(recipe.target))
        return self._fitted(recipe) if isinstance(recipe, Fitted) else self._kept(recipe)

    def _users(self, recipe: Recipe) -> list[RunFolder]:
        """The runs that have begun to train with this direction."""
        runs = [self._folder.run(*run) for run, own in self._recipes.items() if recipe in own]
        return [run for run in runs if run.has_begun()]

    def _kept(self, recipe: Recipe) -> Direction | None:
        """If the direction's file was deleted, a checkpoint that was trained with it still has a copy."""
        if (file := self._folder.direction(recipe.name)).exists():
            return Direction.load(file)
        for run in [self._folder.run(*run) for run, own in self._recipes.items() if own[0] == recipe]:
            record = run.read_record()
            for step in filter(run.is_usable, run.checkpoint_steps()):
                removal = RemovalSpec.load(run.checkpoint(step))
                if removal and record and removal.describe() == record.removal:  # Re-fitting may have grown it.
                    return removal.direction
        return None

    def _given(self, recipe: Given) -> Direction:
        kept = self._kept(recipe)
        if kept and self._is_original_gone(recipe):
            return kept
        try:
            given = Direction.load(recipe.file)
        except CaftError as error:
            names = ", ".join(dict.fromkeys([*METHODS, *self._study.directions]))
            raise CaftError(f"{recipe.key} is no method ({names}), and as a file: {error}") from None
        if not kept or not self._users(recipe):
            return given
        mode = self._study.arms[recipe.arm].mode  # The lengths of its vectors matter only where it is added.
        what = f"{recipe.file} is not the direction that arms.{recipe.arm} began with, which had"
        require_same(digest(kept, mode), digest(given, mode), what, "Give it a new arm.")
        return kept

    def _is_original_gone(self, recipe: Given) -> bool:
        """Whether the arm names the very file that was copied into the folder, and that file is there no longer."""
        stored = self._folder.stored_study()
        earlier = recipes_of(stored, stored.runs()) if stored else []
        copied = next((each.file for each in earlier if isinstance(each, Given) and each.name == recipe.name), None)
        if copied is None or _path_of(recipe.file).exists():
            return False
        if copied == recipe.file:
            return True
        has_moved = Path(copied).name == Path(recipe.file).name and not _path_of(copied).parent.exists()
        if has_moved and self._users(recipe):
            message = f"{recipe.file} is not there, so arms.{recipe.arm} goes on with the study's copy of {copied}"
            warnings.warn(message, CaftWarning, stacklevel=2)
            return True
        return False

    def _fitted(self, recipe: Fitted) -> Direction | None:
        kept = self._kept(recipe)
        if kept is None or ("settings" not in kept.provenance and self._users(recipe)):
            return kept
        file = self._folder.direction(recipe.name)
        if "settings" not in kept.provenance:
            raise CaftError(f"{file} was not fitted by caft: move it away, and name it as an arm's direction")
        name = recipe.name.partition(".")[0]
        table = f"directions.{name}" if name in self._study.directions else "fit"
        was: Identity = {table: {"method": kept.provenance.get("method"), **_fit_settings(kept).results_depend_on()}}
        now: Identity = {table: {"method": recipe.method, **recipe.settings.results_depend_on()}}
        was["hash of source.labels"] = kept.provenance.get("labels")
        now["hash of source.labels"] = self._study.labels and hash_labels(self._study.labels)
        if not source_names(kept) <= self._possible_sources():
            was["source"], now["source"] = sorted(source_names(kept)), sorted(self._possible_sources())
        require_same(was, now, f"{file} was fitted with")
        return kept

    def _possible_sources(self) -> set[str]:
        source = self._study.source
        paths = [*map(Path, source.adapters), *(self._folder.source(seed).path for seed in source.seeds)]
        if run := baseline_source(self._study):
            paths.append(self._folder.run(*run).path)
        return {path.name for path in paths}

    def _control(self, recipe: Control, target: Direction | None) -> Direction | None:
        """A control is quick to draw, so one that has gone stale is drawn anew, unless a run has trained with it."""
        kept = self._kept(recipe)
        if kept is None:
            return None
        was: Identity = {"fit": _fit_settings(kept).results_depend_on(), "shape": _shape_of(kept)}
        was |= {key: kept.provenance[key] for key in {"target"} & kept.provenance.keys()}
        now: Identity = {"fit": recipe.settings.results_depend_on()}
        if target:
            now |= {
                "shape": _shape_of(target),
                "target": digest(target, "remove" if recipe.is_matched else "add")["sha256"],
            }
        if not self._users(recipe):
            return kept if target and not changes(was, now) else None
        what = f"runs have begun with the control {recipe.name}, which was matched to another direction or drawn with"
        require_same(was, now, what)
        return kept


def check_records(study: Study, folder: StudyFolder, directions: Directions, environments: Environments) -> None:
    """Every run that has begun must be the one that this study would train."""

    def vectors(name: str, strength: float, mode: Any) -> dict[str, Any] | None:
        return RemovalSpec(directions[name], strength, mode=mode).describe() if name in directions else None

    start = {}
    if study.priming and folder.start.holds_work():
        folder.start.require_same(start_record(study, environments, folder.start))
        start = start_fingerprint(folder.start.path)
    for seed in [seed for seed in study.source.seeds if folder.source(seed).has_begun()]:
        inputs = environments.fingerprint(study.source_settings()) | start
        folder.source(seed).require_same(RunRecord.of(study.source_settings(), seed=seed, fingerprint=inputs))
    inputs_of = {arm: environments.fingerprint(study.settings_of(arm)) | start for arm in study.arms}
    for run in study.runs():
        check_run(study, folder, run, inputs_of[run.arm], vectors)


def digest(direction: Direction, mode: Mode) -> dict[str, Any]:
    return RemovalSpec(direction, mode=mode).describe()


def source_names(direction: Direction) -> set[str]:
    """The last part of the path of each source that it was made from. The rest changes when a project is moved."""
    return {Path(source["name"]).name for source in direction.provenance.get("sources", ())}


def _shape_of(direction: Direction) -> dict[str, list[int]]:
    return {f"block {block}": list(direction[block].shape) for block in direction.blocks}


def _fit_settings(direction: Direction) -> FitSettings:
    return FitSettings.parse(direction.provenance.get("settings", {}), "a direction's record")


def _is_same(one: Direction, other: Direction) -> bool:
    have_same_vectors = all(digest(one, mode) == digest(other, mode) for mode in get_args(Mode))
    return have_same_vectors and one.provenance == other.provenance


def _path_of(reference: str) -> Path:
    """A reference may end in `#` and options."""
    return Path(reference) if Path(reference).exists() else Path(reference.partition("#")[0]).expanduser()
