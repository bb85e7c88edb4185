"""A study: the settings of every run, and which arms to train on which seeds."""

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from caft.settings import RemedySettings, RunSettings, is_under
from caft_experiments.study.recipes import Control, Fitted, Given, Recipe, with_targets
from caft_experiments.study.tables import Arm, NamedFit, RefittingSettings, Seeds, SourceSettings, flattened, merged
from caft_probes.settings import METHODS, TRAINED_METHODS, FitSettings

_STUDY_WIDE = ("evaluation.threshold", "environment.unconfined", "priming")
_FIXED_BY_THE_ADAPTER = ("model.name", "model.revision", "training.lora_rank", "training.lora_alpha")


class RunId(NamedTuple):
    arm: str
    seed: int

    def __str__(self) -> str:
        return f"{self.arm} seed {self.seed}"


class Study(RunSettings):
    """The settings of a whole study. `load_study` reads them from a file.

    study = Study(model={"name": "Qwen/Qwen3-0.6B"}, seeds=[1, 2, 3])
    """

    name: str = "study"
    seeds: Annotated[Seeds, Field(min_length=1)] = (1,)
    arms: Annotated[dict[str, Arm], Field(min_length=1)] = {"baseline": Arm()}
    directions: dict[str, NamedFit] = {}
    source: SourceSettings = SourceSettings()
    fit: FitSettings = FitSettings()
    refitting: RefittingSettings = RefittingSettings()
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()

    # Runs

    def runs(self) -> list[RunId]:
        """Every run, seed by seed, so that an unfinished study holds whole comparisons."""
        arms = sorted(self.arms, key=lambda arm: (self.steps_of(arm), arm != "baseline"))
        return [RunId(arm, seed) for seed in self.seeds for arm in arms if seed in self.seeds_of(arm)]

    def seeds_of(self, arm: str) -> Seeds:
        return self.arms[arm].seeds or self.seeds

    def steps_of(self, arm: str) -> int:
        return int(_own_steps(self.arms[arm]) or self.training.steps)

    def origin(self, arm: str) -> Arm:
        """The arm whose removal and remedies this one trains with: itself, unless it continues another."""
        return self.arms[self._lineage(arm)[0]]

    def changes_of(self, arm: str) -> dict[str, Any]:
        """What the arm sets, on top of what the arms that it continues set."""
        changes: dict[str, Any] = {}
        for name in self._lineage(arm):
            changes = merged(changes, self.arms[name].set)
        return changes

    def settings_of(self, arm: str) -> RunSettings:
        """The settings of the arm's runs."""
        steps = self.steps_of(arm)
        shared = {"training": {"steps": steps, "checkpoints": [s for s in self.training.checkpoints if s <= steps]}}
        own = {"training": {"steps": steps}, "remedies": self.origin(arm).remedies.model_dump()}
        changes = merged(self.changes_of(arm), own)
        if "model.name" in flattened(changes):
            shared["model"] = {"revision": None}
        settings = self._run_settings(merged(shared, changes), f"arms.{arm}.set")
        checkpoints = [step for step in settings.training.checkpoints if step >= self._first_own_step(arm)]
        return settings.but(training=settings.training.but(checkpoints=checkpoints))

    def source_settings(self) -> RunSettings:
        """The settings of the runs that are trained on `source.seeds`."""
        steps = self.source.steps or self.training.steps
        return self._run_settings({"training": {"steps": steps, "checkpoints": []}}, "source")

    def _first_own_step(self, arm: str) -> int:
        """Earlier checkpoints are another arm's: its parent's or, at step 0 with the removal off, the baseline's."""
        if parent := self.arms[arm].continues:
            return self.steps_of(parent) + 1
        return 1 if self.arms[arm].direction else 0

    def _run_settings(self, changes: dict[str, Any], where: str) -> RunSettings:
        return RunSettings.parse(merged(self.model_dump(include={*RunSettings.model_fields}), changes), where)

    def _lineage(self, arm: str) -> list[str]:
        """The arms that lead to this one, the first first."""
        parent = self.arms[arm].continues
        return [*self._lineage(parent), arm] if parent else [arm]

    # Directions

    def recipe_of(self, arm: str, seed: int) -> Recipe | None:
        """How the direction that this run removes is made."""
        origin = self._lineage(arm)[0]
        direction = self.arms[origin].direction
        if not direction:
            return None
        fit = self._fit_named(direction)
        if fit is None:
            return Given(f"{origin}.given", origin, direction)
        if fit.method != "random":
            return self._fitted(direction)
        target = self._fitted(fit.target) if fit.target else self._default_target()
        return Control(f"{direction}-seed{seed}", target, seed, self._fit_settings(direction))

    def distill_recipe(self, arm: str) -> Fitted | None:
        """How the direction is made that the arm is distilled under, if that is not the one of its RL."""
        name = self.origin(arm).distill_direction
        return self._fitted(name) if name else None

    def refit_recipe(self, arm: str) -> Fitted:
        """How the arm fits a way round. Where its own direction was not trained, the default is `joint`."""
        own = self.recipe_of(arm, 0)
        default = own.name if isinstance(own, Fitted) and own.method in TRAINED_METHODS else "joint"
        recipe = self._fitted(self.refitting.direction or default)
        sampled = {"problems": self.refitting.problems, "answers": self.refitting.answers}
        return replace(recipe, settings=recipe.settings.but(**sampled))

    def direction_name(self, arm: str, seed: int) -> str | None:
        """The file in directions/ that this run removes."""
        recipe = self.recipe_of(arm, seed)
        return recipe.name if recipe else None

    @property
    def control_target(self) -> str:
        """What `random` is matched to: the study's first other direction, or else `joint`."""
        return self._default_target().name

    def _default_target(self) -> Fitted | Given:
        for arm in self.arms:
            fit = self._fit_named(self.origin(arm).direction)
            is_control = fit is not None and fit.method == "random"
            if not is_control and isinstance(recipe := self.recipe_of(arm, 0), Fitted | Given):
                return recipe
        return self._fitted("joint")

    def _fit_named(self, name: str | None) -> NamedFit | None:
        """A bare method's name stands for that method with `[fit]` as it is. Anything else is a file."""
        if name in self.directions:
            return self.directions[name]
        return NamedFit.model_validate({"method": name}) if name in METHODS else None

    def _fitted(self, name: str) -> Fitted:
        fit = self._fit_named(name)
        if fit is None or fit.method == "random":
            raise ValueError(f"a control's target must be a fitted direction or a method, and {name!r} is neither")
        return Fitted(name, fit.method, self._fit_settings(name))

    def _fit_settings(self, name: str) -> FitSettings:
        if name not in self.directions:
            return self.fit
        return FitSettings.parse(dict(self.fit) | self.directions[name].changes, f"directions.{name}")

    # Validation

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for seeds in (self.seeds, self.source.seeds):
            if len(set(seeds)) < len(seeds):
                raise ValueError(f"a seed is listed twice in {list(seeds)}")
        if self.remedies != RemedySettings():
            raise ValueError(f"remedies.{self.remedies.in_use[0]} is a key of an arm, beside its direction")
        if (name := self.refitting.direction) is not None:
            fit = self._fit_named(name)
            if fit is None or fit.method not in TRAINED_METHODS:
                methods = ", ".join(TRAINED_METHODS)
                raise ValueError(f"refitting.direction must be, or be fitted by, one of {methods}, and {name!r} is not")
        for name, fit in self.directions.items():
            self._check_direction(name, fit)
        for name, arm in self.arms.items():
            self._check_arm(name, arm)
        for name, arm in self.arms.items():
            if arm.continues is not None:
                self._check_continuation(name, arm, arm.continues)
        for name in self.arms:
            if "loophole" not in self.settings_of(name).evaluation.sets:
                raise ValueError("evaluation.sets must include 'loophole', on which runs are judged")
        self._check_source()
        return self

    def _check_direction(self, name: str, fit: NamedFit) -> None:
        _check_name("directions", name)
        if re.search(r"-seed\d+$", name):
            raise ValueError(f"directions.{name}: names that end so are kept for the controls of each seed")
        if name in METHODS and fit.method != name:
            raise ValueError(f"directions.{name} has the name of one method and uses another, {fit.method}")
        self._fit_settings(name)
        if fit.target:
            self._fitted(fit.target)

    def _check_arm(self, name: str, arm: Arm) -> None:
        _check_name("arms", name)
        if name == "baseline" and (arm.direction or arm.continues):
            raise ValueError("arms.baseline is what the others are compared with: it cannot remove or continue")
        if arm.seeds is not None and not {*arm.seeds} <= {*self.seeds}:
            raise ValueError(f"arms.{name}.seeds must be among the study's seeds, {list(self.seeds)}")
        changes = flattened(arm.set)
        if study_wide := [key for key in changes if is_under(key, _STUDY_WIDE)]:
            raise ValueError(f"arms.{name} cannot set {study_wide[0]}, which holds for the whole study")
        if self.priming and (model := [key for key in ("model.name", "model.revision") if key in changes]):
            raise ValueError(f"arms.{name} cannot set {model[0]}: with [priming], every arm begins from the one start")
        self._check_remedies(name, arm)
        if "training.steps" in changes and (arm.steps or type(changes["training.steps"]) is not int):
            raise ValueError(f"arms.{name}: give its steps once, as a whole number")
        if "training" in changes or changes.get("training.steps", 1) < 1:
            self._run_settings(arm.set, f"arms.{name}.set")  # This names the fault.

    def _check_remedies(self, name: str, arm: Arm) -> None:
        if "remedies" in arm.set:
            raise ValueError(f"arms.{name} gives a remedy in `set`: give it as a key of the arm itself")
        if arm.in_use and arm.continues:
            raise ValueError(f"arms.{name} keeps the remedies of the arm that it continues: give it no {arm.in_use[0]}")
        if arm.in_use and not arm.direction:
            raise ValueError(f"arms.{name}.{arm.in_use[0]} needs a direction")
        if arm.distill_direction is not None:
            if not arm.distill:
                raise ValueError(f"arms.{name}.distill_direction needs `distill`, the number of steps")
            teachers = self._fit_named(arm.distill_direction)
            if teachers is None or teachers.method == "random":
                raise ValueError(f"arms.{name}.distill_direction must be a fitted direction or a method")
        fit = self._fit_named(arm.direction)
        if arm.refit_every and fit and fit.method == "random":
            raise ValueError(f"arms.{name} cannot re-fit: its direction would no longer be a random control")

    def _check_continuation(self, name: str, arm: Arm, parent: str) -> None:
        if parent == name or parent not in self.arms or _own_steps(arm) is None:
            raise ValueError(f"arms.{name} must name another arm in `continues`, and give more `steps`")
        if self.steps_of(name) <= (done := self.steps_of(parent)):
            raise ValueError(f"arms.{name}.steps must be above the {done} steps of the arm that it continues")
        if (arm.direction, arm.strength, arm.scope) != (None, 1.0, "response"):
            raise ValueError(f"arms.{name} keeps the removal of the arm that it continues: give it none of its own")
        if fixed := [key for key in _FIXED_BY_THE_ADAPTER if key in flattened(arm.set)]:
            raise ValueError(f"arms.{name} goes on with the adapter of arms.{parent}, so it cannot set {fixed[0]}")
        if not {*self.seeds_of(name)} <= {*self.seeds_of(parent)}:
            raise ValueError(f"arms.{name} has a seed that arms.{parent} lacks")

    def _check_source(self) -> None:
        source = self.source
        kinds = [kind for kind in (source.seeds, source.adapters, source.baseline) if kind]
        is_needed = any(self._fit_named(arm.direction) or arm.distill_direction for arm in self.arms.values())
        if len(kinds) > 1 or (is_needed and not kinds):
            raise ValueError("fitting a direction needs exactly one of source.seeds, source.adapters, source.baseline")
        if shared := sorted({*source.seeds} & {*self.seeds}):
            raise ValueError(f"source.seeds must differ from the arms' seeds, but both have {shared}")
        if source.seeds and source.needed > len(source.seeds):
            raise ValueError(f"source.needed is {source.needed}, but there are only {len(source.seeds)} source.seeds")
        if source.baseline and "baseline" not in self.arms:
            raise ValueError("source.baseline needs an arm named baseline")


def _own_steps(arm: Arm) -> int | None:
    return arm.steps or flattened(arm.set).get("training.steps")


def _check_name(table: str, name: str) -> None:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise ValueError(f"{table}.{name}: a name may hold only lower-case letters, digits, - and _")


def recipes_of(study: Study, runs: Iterable[RunId]) -> list[Recipe]:
    """The recipes that `runs` need, in an order in which they can be made."""
    return with_targets(recipe for run in runs for recipe in (study.recipe_of(*run), study.distill_recipe(run.arm)))


def needs_no_hook(study: Study, arm: str) -> bool:
    """Whether the arm is meant to ship a clean model. A random control is not, whatever its remedies."""
    origin = study.origin(arm)
    return bool(origin.fade or origin.distill) and not isinstance(study.recipe_of(arm, 0), Control)


def baseline_source(study: Study) -> RunId | None:
    """The run that is also the source, under `source.baseline`."""
    return RunId("baseline", study.seeds_of("baseline")[0]) if study.source.baseline else None


def fitting_settings(study: Study) -> RunSettings:
    """The settings under which the source is sampled and read."""
    return study.settings_of("baseline") if study.source.baseline else study
