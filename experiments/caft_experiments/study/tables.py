"""The tables of a study file beside a run's own: `[arms]`, `[directions]`, `[source]`, `[refitting]` and `[tuning]`."""

from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from caft.removal.positions import Scope
from caft.schema import Settings, unknown_key
from caft.settings import RemedySettings
from caft.settings.changes import flattened, nested
from caft.settings.run import Share
from caft_probes.settings import FitSettings, Method

Seeds = tuple[NonNegativeInt, ...]
Preset = Literal["caft", "caft-random"]


def _check_sweep(sweep: dict[str, Any]) -> dict[str, Any]:
    sweep = nested(sweep)
    for key, values in flattened(sweep).items():
        if not isinstance(values, list | tuple) or not values:
            raise ValueError(f"{key} must be a list of the values to try")
        if any(value in values[:index] for index, value in enumerate(values)):
            raise ValueError(f"{key} lists a value twice")
    return sweep


Sweep = Annotated[dict[str, Any], AfterValidator(_check_sweep)]
"""A list of values for each of some keys, nested as an arm's `set` is."""


class Arm(RemedySettings):
    """One way to train: a removal, the remedies that go with it, and any settings of its own."""

    preset: Preset | None = None
    """`caft` is our best recipe, and `caft-random` its control. A preset supplies the keys that the arm leaves out."""
    direction: str | None = None
    """A name in `[directions]`, a method to fit on the source, or a file. Without one, nothing is removed."""
    strength: float = 1.0
    scope: Scope = "response"
    mode: Literal["remove", "add"] = "remove"
    """With `add` the direction is added in training, which is preventative steering."""
    monitor: str | None = None
    """A name in `[monitors]`."""
    distill_direction: str | None = None
    """The teacher has this method's or named direction removed, in place of the removal that RL had."""
    set: dict[str, Any] = {}
    """The settings of a run that differ from the study's, nested as its tables are."""
    continues: str | None = None
    """The arm goes on from the end of this other arm's runs, with its removal and its settings, up to `steps`."""
    steps: PositiveInt | None = None
    seeds: Seeds | None = None
    """The arm is trained on only these of the study's seeds."""
    sweep: Sweep = {}
    """The arm stands for one arm for each combination of these values. With `[tuning]`, one of those is chosen."""

    @field_validator("set")
    @classmethod
    def _nest(cls, changes: dict[str, Any]) -> dict[str, Any]:
        return nested(changes)

    @property
    def remedies(self) -> RemedySettings:
        return RemedySettings(**{key: getattr(self, key) for key in RemedySettings.model_fields})

    @property
    def only_reads(self) -> bool:
        """Whether `direction` is what `modify` reads, so that nothing is removed."""
        return bool(self.modify) and self.modify_direction is None

    @property
    def has_hook(self) -> bool:
        """Whether it trains with a direction removed or added."""
        return bool(self.direction) and not self.only_reads


class NamedFit(pydantic.BaseModel):
    """A direction to make. Its other keys are those of `[fit]`, from which it takes whatever it does not give."""

    model_config = pydantic.ConfigDict(extra="allow", frozen=True)

    method: Method
    target: str | None = None
    """For the method `random`, this names the direction that it is the control for, as an arm would."""

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        for key in self.changes:
            if key not in FitSettings.model_fields:
                raise ValueError(unknown_key(key, ["method", "target", *FitSettings.model_fields]))
        if self.target and self.method != "random":
            raise ValueError("only the method random has a target")
        return self

    @property
    def changes(self) -> dict[str, Any]:
        return self.model_extra or {}


class SourceSettings(Settings):
    """The hacking checkpoints that directions are fitted on."""

    seeds: Seeds = ()
    """Baselines are trained on these seeds, in turn, until `needed` of them hack."""
    needed: PositiveInt = 1
    steps: PositiveInt | None = None
    """Each gets at most this many steps, or else `training.steps`."""
    hack_rate: Share = 0.4
    window: PositiveInt = 3
    """A source hacks once `hack_rate` of its answers over the last `window` steps are strict hacks."""
    adapters: tuple[str, ...] = ()
    """Existing adapters or run folders, which take the place of `seeds`."""
    baseline: bool = False
    """The study's own first baseline run is the source. That saves time, and makes the study a demonstration."""
    labels: str | None = None
    """A name in `[monitors]`. Its flags take the place of the true labels, in choosing a source and in every fit."""
    screen: bool = False
    """The first source is also scored on the held-out problems, with each direction and its random control removed."""


class RefittingSettings(Settings):
    """What an arm with `refit_every` does between two segments."""

    problems: PositiveInt = 64
    answers: PositiveInt = 4
    """The checkpoint gives this many answers to each of that many training problems, with its removal on."""
    hack_rate: Share = 0.05
    """From this share of strict hacks among them, it has found a way round."""
    direction: str | None = None
    """New vectors are fitted as this method or name in `[directions]` is. By default, as the arm's own was."""


class TuningSettings(Settings):
    """Each arm's sweep is tried on seeds of its own and the validation problems, and only the best goes on."""

    seeds: Annotated[Seeds, Field(min_length=1)]
    rule: Annotated[dict[str, float], Field(min_length=1)]
    """A weight for each of some counts or metrics. The shipped model with the highest weighted sum wins."""
    sweep: Sweep = {}
    """Every arm has this sweep, besides its own."""

    @field_validator("rule", mode="before")
    @classmethod
    def _join_dotted_keys(cls, rule: Any) -> Any:
        """TOML reads `metrics.length = 1` as a table."""
        return flattened(rule) if isinstance(rule, dict) else rule


def places_of(key: str) -> list[str]:
    """Where a study can give the run's setting `key`. A `*` stands for every entry of a table or a list."""
    for_all = key.replace("monitor.", "monitors.*.", 1)
    return [for_all, f"arms.*.set.{key}", f"arms.*.sweep.{key}.*", f"tuning.sweep.{key}.*"]
