"""Options that several commands share."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from caft.errors import CaftError
from caft.removal.positions import Scope

if TYPE_CHECKING:
    from caft.removal.spec import RemovalSpec
    from caft.runs.trained_with import Task
    from caft_experiments.study.settings import Study

Overrides = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="KEY=VALUE for any study setting, such as sampling.top_p=1. Repeatable."),
]
Unconfined = Annotated[
    bool,
    Parameter(help="Where generated code cannot be confined, run it with whatever walls can stand."),
]
TrustCode = Annotated[
    bool, Parameter(help="Run Python files that only a stored folder names, and that you have not run before.")
]
StudyName = Annotated[
    str | None, Parameter(help="The study whose model, problems and settings to use. By default, the checkpoint's own.")
]
ModelName = Annotated[str | None, Parameter(help="The base model, if neither the study nor the checkpoint gives it.")]
DirectionFile = Annotated[str | None, Parameter(help="A direction file to use instead of the checkpoint's own.")]
Strength = Annotated[float | None, Parameter(help="By default 1, or the checkpoint's own.")]
ScopeOption = Annotated[Scope | None, Parameter(help="By default `response`, or the checkpoint's own.")]
Add = Annotated[bool, Parameter(help="Add the direction (steer) instead of removing it.")]


def with_flags(overrides: tuple[str, ...], unconfined: bool) -> tuple[str, ...]:
    return (*overrides, "environment.unconfined=true") if unconfined else overrides


def settings_for(
    checkpoint: str | None,
    study: str | None,
    model: str | None,
    overrides: tuple[str, ...],
    trust_code: bool = False,
    task: "Task" = "needed",
) -> "Study":
    """The named study's settings, else those that the checkpoint was trained with, else the defaults."""
    from caft.runs.trained_with import rounded_as_trained
    from caft_experiments.study.loading import load_study, overridden
    from caft_experiments.study.of_checkpoint import study_of_checkpoint, with_model

    if study:
        # The overrides may complete the file, and they also have the last word over the model.
        named = rounded_as_trained(load_study(study, overrides, trust_code=trust_code), checkpoint)
        return overridden(with_model(named, model), overrides)
    own = study_of_checkpoint(checkpoint, model, overrides, task=task, trust_code=trust_code)
    return overridden(with_model(own, model), overrides)


def removal_for(
    settings: "Study",
    checkpoint: str | None,
    direction: str | None,
    strength: float | None,
    scope: Scope | None,
    add: bool,
) -> "RemovalSpec | None":
    """The stored removal with whatever the options change, or None if they change nothing."""
    from caft.direction import Direction
    from caft.evaluation.switch import stored_removal
    from caft.removal.spec import RemovalSpec

    options: dict[str, Any] = {"strength": strength, "scope": scope, "mode": "add" if add else None}
    changes = {key: value for key, value in options.items() if value is not None}
    if direction:
        return RemovalSpec(Direction.load(direction), **changes)
    if not changes:
        return None
    stored = stored_removal(settings.model, checkpoint)
    if stored is None:
        raise CaftError(f"{checkpoint or 'the base model'} carries no removal to change: give a direction")
    return replace(stored, **changes)
