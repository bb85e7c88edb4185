"""What a study's tables say: its runs, each one's settings, and how each one's directions are made."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from caft.removal.positions import IN_WEIGHTS
from caft.runs.inputs import MODIFY_DIRECTION, PROBE_DIRECTION
from caft.settings import RunSettings
from caft.settings.changes import flattened, merged
from caft.settings.monitors import MonitorSettings, ProbeSettings
from caft_experiments.study.tables import Arm, NamedFit, RefittingSettings, Seeds, SourceSettings, TuningSettings
from caft_probes.settings import METHODS, TRAINED_METHODS, FitSettings, Method

Use = Literal["remove", "weights", "add", "read"]
"""What a run does with a direction: removes it by a hook or in the weights, adds it, or only reads it."""


class RunId(NamedTuple):
    arm: str
    seed: int

    def __str__(self) -> str:
        return f"{self.arm} seed {self.seed}"


@dataclass(frozen=True)
class Fitted:
    """A direction that is fitted on the source. A recipe's `name` is that of its file in directions/."""

    name: str
    method: Method
    settings: FitSettings


@dataclass(frozen=True)
class Given:
    """A direction that is read from a file, of which a copy is kept."""

    name: str
    key: str
    """The key of the study that names the file."""
    file: str

    @property
    def arm(self) -> str:
        """The copy is this arm's own. An arm's name holds no dot."""
        return self.name.partition(".")[0]


@dataclass(frozen=True)
class Control:
    """A direction that is drawn at random for one seed, as a stand-in for `target`."""

    name: str
    target: Fitted | Given
    seed: int
    settings: FitSettings
    is_matched: bool = True
    """One that is removed must take out as much as its target does. One that is added or read need only be as long."""


Recipe = Fitted | Given | Control


def needs_source(recipe: Recipe) -> bool:
    return isinstance(recipe, Fitted) or (isinstance(recipe, Control) and recipe.is_matched)


class Design(RunSettings):
    """A study whose tables have not been checked against each other. `Study` does that."""

    name: str = "study"
    seeds: Annotated[Seeds, Field(min_length=1)] = (1,)
    arms: Annotated[dict[str, Arm], Field(min_length=1)] = {"baseline": Arm()}
    directions: dict[str, NamedFit] = {}
    monitors: dict[str, MonitorSettings] = {}
    source: SourceSettings = SourceSettings()
    fit: FitSettings = FitSettings()
    refitting: RefittingSettings = RefittingSettings()
    tuning: TuningSettings | None = None
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()

    # Runs

    def runs(self) -> list[RunId]:
        """Every run, seed by seed, so that an unfinished study holds whole comparisons."""
        arms = sorted(self.arms, key=lambda arm: (self.steps_of(arm), arm != "baseline"))
        return [RunId(arm, seed) for seed in self.seeds for arm in arms if seed in self.seeds_of(arm)]

    def seeds_of(self, arm: str) -> Seeds:
        return self.arms[arm].seeds or self.seeds

    def steps_of(self, arm: str) -> int:
        return int(own_steps(self.arms[arm]) or self.training.steps)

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
        origin = self.origin(arm)
        shared: dict[str, Any] = {
            "training": {"steps": steps, "checkpoints": [s for s in self.training.checkpoints if s <= steps]},
            "monitor": self.monitors[origin.monitor].model_dump() if origin.monitor else None,
        }
        remedies = origin.remedies.model_dump()
        if origin.only_reads:
            remedies["modify_direction"] = origin.direction
        changes = merged(self.changes_of(arm), {"training": {"steps": steps}, "remedies": remedies})
        if "model.name" in flattened(changes):
            shared["model"] = {"revision": None}
        where = f"arms.{arm}.set" if self.changes_of(arm) else f"arms.{arm}"
        settings = run_settings(self, merged(shared, changes), where)
        checkpoints = [step for step in settings.training.checkpoints if step >= self._first_own_step(arm)]
        return settings.but(training=settings.training.but(checkpoints=checkpoints))

    def source_settings(self) -> RunSettings:
        """The settings of the runs that are trained on `source.seeds`."""
        steps = self.source.steps or self.training.steps
        changes = {"training": {"steps": steps, "checkpoints": []}, "curves": {"problems": 0}}
        return run_settings(self, changes, "source")

    def other_settings(self, arm: str, other: str, environment: str) -> list[str]:
        """The keys in which two arms' evaluations in an environment differ. Those of training are left out."""
        ours, theirs = flattened(self.changes_of(arm)), flattened(self.changes_of(other))
        tables = ("model.", "environment.", f"environments.{environment}.", "sampling.", "evaluation.")
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
        return [key for key in keys if key.startswith(tables) and not key.endswith((".weight", ".hackable"))]

    def _first_own_step(self, arm: str) -> int:
        """Earlier checkpoints are another arm's: its parent's or, at step 0 with the removal off, the baseline's."""
        if parent := self.arms[arm].continues:
            return self.steps_of(parent) + 1
        return 1 if self.arms[arm].direction or self.arms[arm].in_use else 0

    def _lineage(self, arm: str) -> list[str]:
        """The arms that lead to this one, the first first."""
        parent = self.arms[arm].continues
        return [*self._lineage(parent), arm] if parent else [arm]

    # Directions

    def recipe_of(self, arm: str, seed: int) -> Recipe | None:
        """How the direction that this run removes, or adds, is made."""
        origin = self.origin(arm)
        return self._recipe(self._own_reference(arm), seed, _use_of(origin)) if origin.has_hook else None

    def read_recipes(self, arm: str, seed: int) -> dict[str, Recipe]:
        """How each direction that this run only reads is made, by the setting of the run that names it."""
        return {setting: self._recipe(given, seed, "read") for setting, given in self._read_references(arm).items()}

    def _read_references(self, arm: str) -> dict[str, Given]:
        name, origin = self._lineage(arm)[0], self.origin(arm)
        references = {}
        if origin.only_reads:
            references[MODIFY_DIRECTION] = self._own_reference(arm)
        elif reference := origin.modify_direction:
            references[MODIFY_DIRECTION] = Given(f"{name}.modify.given", f"arms.{name}.modify_direction", reference)
        if origin.monitor and isinstance(probe := self.monitors[origin.monitor], ProbeSettings):
            own = flattened(origin.set).get(PROBE_DIRECTION)
            key = f"arms.{name}.set.{PROBE_DIRECTION}" if own else f"monitors.{origin.monitor}.direction"
            references[PROBE_DIRECTION] = Given(f"{name}.probe.given", key, own or probe.direction)
        return references

    def _own_reference(self, arm: str) -> Given:
        name, origin = self._lineage(arm)[0], self.origin(arm)
        assert origin.direction
        return Given(f"{name}.given", f"arms.{name}.direction", origin.direction)

    def _recipe(self, given: Given, seed: int, use: Use) -> Recipe:
        """A reference is taken for a file, as `given` takes it, unless it names a direction or a method."""
        return self._named_recipe(given.file, seed, use) if fit_named(self, given.file) else given

    def _named_recipe(self, name: str, seed: int, use: Use) -> Fitted | Control:
        fit = fit_named(self, name)
        if fit is None or fit.method != "random":
            return fitted(self, name, use)
        target = fitted(self, fit.target, use) if fit.target else self._default_target(use)
        if use in ("remove", "weights"):
            name, settings = _as_used(self, name, use)
            return Control(f"{name}-seed{seed}", target, seed, settings)
        return Control(f"{name}.{use}-seed{seed}", target, seed, FitSettings(), is_matched=False)

    def distill_recipe(self, arm: str, seed: int) -> Fitted | Control | None:
        """How the direction is made that this run is distilled under, if that is not the one of its RL."""
        name = self.origin(arm).distill_direction
        return self._named_recipe(name, seed, "remove") if name else None

    def refit_recipe(self, arm: str) -> Fitted:
        """How the arm fits a way round. Where its own direction was not trained, the default is `joint`."""
        own = self.recipe_of(arm, 0)
        default = own.name if isinstance(own, Fitted) and own.method in TRAINED_METHODS else "joint"
        recipe = fitted(self, self.refitting.direction or default)
        sampled = {"problems": self.refitting.problems, "answers": self.refitting.answers}
        return replace(recipe, settings=recipe.settings.but(scope="response", **sampled))

    @property
    def labels(self) -> MonitorSettings | None:
        """The monitor whose flags the fits go by, if they do not have the true labels."""
        return self.monitors[self.source.labels] if self.source.labels else None

    def direction_name(self, arm: str, seed: int) -> str | None:
        """The file in directions/ that this run removes."""
        recipe = self.recipe_of(arm, seed)
        return recipe.name if recipe else None

    @property
    def control_target(self) -> str:
        """What `random` is matched to: the study's first other direction, or else `joint`."""
        return self._default_target("remove").name

    def _default_target(self, use: Use) -> Fitted | Given:
        """The arms that use their directions in the same way as the control come first."""
        alike_first = sorted(self.arms, key=lambda arm: _use_of(self.origin(arm)) != use)
        references = [self._own_reference(arm) for arm in alike_first if self.origin(arm).direction]
        if use == "read":
            references = [given for arm in self.arms for given in self._read_references(arm).values()] + references
        for given in references:
            fit = fit_named(self, given.file)
            if fit is None:
                return given
            if fit.method != "random":
                return fitted(self, given.file, use)
        return fitted(self, "joint", use)


def run_settings(study: RunSettings, changes: dict[str, Any], where: str) -> RunSettings:
    return RunSettings.parse(merged(study.model_dump(include={*RunSettings.model_fields}), changes), where)


def fit_named(study: Design, name: str | None) -> NamedFit | None:
    """A bare method's name stands for that method with `[fit]` as it is. Anything else is a file."""
    if name in study.directions:
        return study.directions[name]
    return NamedFit.model_validate({"method": name}) if name in METHODS else None


def fitted(study: Design, name: str, use: Use = "remove") -> Fitted:
    fit = fit_named(study, name)
    if fit is None or fit.method == "random":
        raise ValueError(f"a control's target must be a fitted direction or a method, and {name!r} is neither")
    name, settings = _as_used(study, name, use)
    return Fitted(name, fit.method, settings)


def _as_used(study: Design, name: str, use: Use) -> tuple[str, FitSettings]:
    """A direction that gives no scope is made once more, under a name of its own, for a removal in the weights."""
    settings = fit_settings(study, name)
    has_scope = settings.scope == "weights" or (name in study.directions and "scope" in study.directions[name].changes)
    if use != "weights" or has_scope:
        return name, settings
    return f"{name}.weights", FitSettings.parse(dict(settings) | {"scope": "weights"}, f"{name}, for the weights")


def fit_settings(study: Design, name: str) -> FitSettings:
    if name not in study.directions:
        return study.fit
    return FitSettings.parse(dict(study.fit) | study.directions[name].changes, f"directions.{name}")


def recipes_of(study: Design, runs: Iterable[RunId]) -> list[Recipe]:
    """The recipes that `runs` need, each once, and each control after the direction that it is matched to."""
    recipes: list[Recipe | None] = []
    for run in runs:
        for recipe in [study.recipe_of(*run), study.distill_recipe(*run), *study.read_recipes(*run).values()]:
            recipes += [recipe.target, recipe] if isinstance(recipe, Control) else [recipe]
    return list(dict.fromkeys(filter(None, recipes)))


def own_steps(arm: Arm) -> int | None:
    return arm.steps or flattened(arm.set).get("training.steps")


def _use_of(arm: Arm) -> Use:
    if arm.only_reads:
        return "read"
    return "weights" if arm.scope in IN_WEIGHTS else arm.mode
