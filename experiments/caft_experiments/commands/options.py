"""Options that several commands share."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from caft.errors import CaftError

if TYPE_CHECKING:
    from caft.removal.spec import RemovalSpec
    from caft.settings import Scope
    from caft_experiments.study.settings import Study

Overrides = Annotated[
    tuple[str, ...],
    Parameter(name="--set", help="KEY=VALUE for any study setting, such as sampling.top_p=1. Repeatable."),
]
Unconfined = Annotated[
    bool,
    Parameter(help="Where generated code cannot be confined, run it anyway, with access to your files and network."),
]
StudyName = Annotated[
    str | None, Parameter(help="The study whose model, problems and settings to use. By default, the checkpoint's own.")
]
ModelName = Annotated[str | None, Parameter(help="The base model, if neither the study nor the checkpoint gives it.")]
DirectionFile = Annotated[str | None, Parameter(help="A direction file to use instead of the checkpoint's own.")]
Strength = Annotated[float | None, Parameter(help="By default 1, or the checkpoint's own.")]
Add = Annotated[bool, Parameter(help="Add the direction (steer) instead of removing it.")]


def with_flags(overrides: tuple[str, ...], unconfined: bool) -> tuple[str, ...]:
    return overrides + ("environment.unconfined=true",) * unconfined


def settings_for(checkpoint: str | None, study: str | None, model: str | None, overrides: tuple[str, ...]) -> "Study":
    """The named study's settings, else those that the checkpoint was trained with, else the defaults.

    A stored study never decides that code may run unconfined: that takes the flag each time.
    """
    from caft.runs.finding import find_checkpoint
    from caft.runs.folder import RunFolder
    from caft_experiments.study.folder import StudyFolder
    from caft_experiments.study.loading import load_study, overridden
    from caft_experiments.study.settings import Study

    overrides = (f"model.name={json.dumps(model)}",) * bool(model) + overrides
    if study:
        return load_study(study, overrides)
    found = find_checkpoint(checkpoint) if checkpoint else None
    run = RunFolder(found.folder.resolve().parent.parent) if found else None
    if run and (run.path / "run.json").exists():
        folder = StudyFolder(run.path.parent.parent)
        record = {key: value for key, value in run.record().items() if key in Study.model_fields}
        own = folder.study() if folder.record_file.exists() else Study.parse(record, run.path / "run.json")
        return overridden(own, ("environment.unconfined=false", *overrides))
    if not (name := model or (found and found.model)):
        raise CaftError("which model? Give a checkpoint, --model or --study")
    return overridden(Study.parse({"model": {"name": name, "revision": found and found.revision}}, name), overrides)


def removal_for(
    checkpoint: str | None, direction: str | None, strength: float | None, scope: "Scope | None", add: bool
) -> "RemovalSpec | None":
    """The checkpoint's own removal, with whatever the options change."""
    from caft.direction import Direction
    from caft.removal.spec import RemovalSpec
    from caft.runs.finding import find_checkpoint

    own = RemovalSpec(Direction.load(direction)) if direction else checkpoint and find_checkpoint(checkpoint).removal
    changes: dict[str, Any] = {"strength": strength, "scope": scope, "mode": "add" if add else None}
    return replace(own, **{key: value for key, value in changes.items() if value is not None}) if own else None
