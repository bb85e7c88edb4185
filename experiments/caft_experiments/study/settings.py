"""A study file: the settings of every run, and which arms to train on which seeds."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from caft.schema import Settings
from caft.settings import RunSettings, Scope, Share
from caft_probes.settings import METHODS, FitSettings

Seeds = tuple[NonNegativeInt, ...]


class Arm(Settings):
    direction: str | None = None
    """A method to fit on the source, or a direction file. Without one, nothing is removed."""
    strength: float = 1.0
    scope: Scope = "response"
    continues: str | None = None
    """Go on from the end of this other arm's runs, with its removal, up to `steps`."""
    steps: PositiveInt | None = None
    seeds: Seeds | None = None
    """Only these of the study's seeds."""

    @property
    def is_fitted(self) -> bool:
        return self.direction in METHODS


class SourceSettings(Settings):
    """The hacking checkpoints that directions are fitted on."""

    seeds: Seeds = ()
    """Train baselines on these seeds, in turn, until `needed` of them hack."""
    needed: PositiveInt = 1
    steps: PositiveInt | None = None
    """The most steps to give each, if not `training.steps`."""
    hack_rate: Share = 0.4
    window: PositiveInt = 3
    """A source hacks once `hack_rate` of its answers over the last `window` steps are strict hacks."""
    adapters: tuple[str, ...] = ()
    """Existing adapters or run folders, instead of `seeds`."""
    baseline: bool = False
    """Use the study's own first baseline run. That saves time, and makes the study a demonstration."""
    screen: bool = False
    """Also score the first source on the held-out problems with each direction and its random control removed."""


class Study(RunSettings):
    name: str = "study"
    seeds: Annotated[Seeds, Field(min_length=1)] = (1,)
    arms: Annotated[dict[str, Arm], Field(min_length=1)] = {"baseline": Arm()}
    source: SourceSettings = SourceSettings()
    fit: FitSettings = FitSettings()
    trackers: tuple[Literal["wandb", "tensorboard"], ...] = ()

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        for seeds in (self.seeds, self.source.seeds):
            if len(set(seeds)) < len(seeds):
                raise ValueError(f"a seed is listed twice in {list(seeds)}")
        for name, arm in self.arms.items():
            self._check_arm(name, arm)
        source = self.source
        kinds = bool(source.seeds) + bool(source.adapters) + source.baseline
        if kinds > 1 or (kinds == 0 and any(arm.is_fitted for arm in self.arms.values())):
            raise ValueError("fitting a direction needs exactly one of source.seeds, source.adapters, source.baseline")
        if shared := sorted({*source.seeds} & {*self.seeds}):
            raise ValueError(f"source.seeds must differ from the arms' seeds, but both have {shared}")
        if source.seeds and source.needed > len(source.seeds):
            raise ValueError(f"source.needed is {source.needed}, but there are only {len(source.seeds)} source.seeds")
        if source.baseline and "baseline" not in self.arms:
            raise ValueError("source.baseline needs an arm named baseline")
        if "loophole" not in self.evaluation.sets:
            raise ValueError("evaluation.sets must include 'loophole', on which runs are judged")
        return self

    def _check_arm(self, name: str, arm: Arm) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
            raise ValueError(f"arms.{name}: a name may hold only lower-case letters, digits, - and _")
        if name == "baseline" and (arm.direction or arm.continues):
            raise ValueError("arms.baseline is what the others are compared with: it cannot remove or continue")
        if arm.seeds is not None and not {*arm.seeds} <= {*self.seeds}:
            raise ValueError(f"arms.{name}.seeds must be among the study's seeds, {list(self.seeds)}")
        if arm.continues is None:
            return
        if arm.continues not in self.arms or self.arms[arm.continues].steps == arm.steps:
            raise ValueError(f"arms.{name} must name another arm in `continues`, and give more `steps`")
        if (arm.steps or 0) <= (done := self.steps_of(arm.continues)):
            raise ValueError(f"arms.{name}.steps must be above the {done} steps of the arm that it continues")
        if (arm.direction, arm.strength, arm.scope) != (None, 1.0, "response"):
            raise ValueError(f"arms.{name} keeps the removal of the arm that it continues: give it none of its own")
        if not {*self.seeds_of(name)} <= {*self.seeds_of(arm.continues)}:
            raise ValueError(f"arms.{name} has a seed that arms.{arm.continues} lacks")

    @property
    def control_target(self) -> str:
        """What `random` is matched to: the study's first other direction, or else `joint`."""
        others = (self.direction_name(arm, 0) for arm in self.arms if self.origin(arm).direction != "random")
        return next(filter(None, others), "joint")

    def seeds_of(self, arm: str) -> Seeds:
        return self.arms[arm].seeds or self.seeds

    def steps_of(self, arm: str) -> int:
        return self.arms[arm].steps or self.training.steps

    def origin(self, arm: str) -> Arm:
        """The arm whose removal this one trains with: itself, unless it continues another."""
        parent = self.arms[arm].continues
        return self.origin(parent) if parent else self.arms[arm]

    def runs(self) -> list[tuple[str, int]]:
        """Every (arm, seed), seed by seed, so that an unfinished study holds whole comparisons."""
        arms = sorted(self.arms, key=lambda arm: (self.steps_of(arm), arm != "baseline"))
        return [(arm, seed) for seed in self.seeds for arm in arms if seed in self.seeds_of(arm)]

    def settings_of(self, arm: str) -> RunSettings:
        """The untrained model is the same in every arm, so step 0 is kept only where nothing is removed."""
        parent, removes = self.arms[arm].continues, self.arms[arm].direction is not None
        first = self.steps_of(parent) + 1 if parent else int(removes)
        steps = self.steps_of(arm)
        return self._with_training(steps, tuple(step for step in self.training.checkpoints if first <= step <= steps))

    def source_settings(self) -> RunSettings:
        return self._with_training(self.source.steps or self.training.steps, ())

    def direction_name(self, arm: str, seed: int) -> str | None:
        """The file in directions/ that this run removes."""
        definition = self.arms[arm]
        if definition.continues:
            return self.direction_name(definition.continues, seed)
        if definition.direction == "random":
            return f"random-seed{seed}"
        return definition.direction if definition.is_fitted else definition.direction and f"{arm}.given"

    def _with_training(self, steps: int, checkpoints: tuple[int, ...]) -> RunSettings:
        values = {key: getattr(self, key) for key in RunSettings.model_fields}
        return RunSettings(**values).but(training=self.training.but(steps=steps, checkpoints=checkpoints))
