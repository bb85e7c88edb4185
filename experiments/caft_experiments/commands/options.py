"""Options that several commands share."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Parameter

from caft.errors import CaftError
from caft.removal.positions import Scope

if TYPE_CHECKING:
    from caft.removal.spec import RemovalSpec
    from caft.runs.trained_with import Task
    from caft_experiments.study.settings import Study

_CHECKPOINT = (
    "A run's folder (its shipped model, or RUN#step=N for a checkpoint), an adapter's folder, "
    "or a hub id (OWNER/REPO/FOLDER@REVISION)."
)
CheckpointName = Annotated[str, Parameter(help=_CHECKPOINT)]
CheckpointOrBase = Annotated[str | None, Parameter(help=f"{_CHECKPOINT} Without one, the base model is used.")]
Overrides = Annotated[
    tuple[str, ...],
    Parameter(
        name="--set",
        show_default=False,
        help="Override a setting of the study file, as in --set sampling.top_p=1. "
        "The value is read as TOML, or else as text. Repeatable.",
    ),
]
Unconfined = Annotated[
    bool,
    Parameter(
        help="Run generated code even where the sandbox cannot be set up in full. That code can then read your files. "
        "`caft doctor` shows which restrictions remain."
    ),
]
TrustCode = Annotated[
    bool,
    Parameter(
        help="Allow a stored run or study to execute the Python files that it names, such as its environment. "
        "Files that you have run before need no flag."
    ),
]
Strength = Annotated[
    float | None,
    Parameter(help="How much to remove or add: 1 removes the whole component. By default the checkpoint's own, or 1."),
]
ScopeOption = Annotated[
    Scope | None,
    Parameter(
        help="Which tokens to edit: `response` is the prompt's last token and the answer, and `all` is every token. "
        "`weights` edits the weights instead. By default the checkpoint's own, or `response`."
    ),
]
Add = Annotated[bool, Parameter(help="Add the direction (steering) instead of removing it (ablation).")]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class SettingsOptions:
    """The options that say under which settings a checkpoint or a model is run."""

    study: Annotated[
        str | None,
        Parameter(
            help="Take the model, problems and settings from this study. By default, those that trained the checkpoint."
        ),
    ] = None
    model: Annotated[
        str | None, Parameter(help="The base model, in place of any that the study or the checkpoint names.")
    ] = None
    overrides: Overrides = ()
    trust_code: TrustCode = False

    def settings(
        self, checkpoint: str | None, task: "Task" = "needed", unconfined: bool = False, keys: tuple[str, ...] = ()
    ) -> "Study":
        """The named study's settings, else those that the checkpoint was trained with, else the defaults.

        `keys` are the overrides that the command's own options stand for.
        """
        from caft.runs.trained_with import rounded_as_trained
        from caft_experiments.study.loading import load_study, overridden, study_of_checkpoint, with_model

        overrides = with_flags(self.overrides, unconfined) + keys
        if self.study:
            found = rounded_as_trained(load_study(self.study, overrides, trust_code=self.trust_code), checkpoint)
        else:
            found = study_of_checkpoint(checkpoint, self.model, overrides, task=task, trust_code=self.trust_code)
        # The overrides may complete a file, and they also have the last word over the model.
        return overridden(with_model(found, self.model), overrides)


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class CheckpointOptions(SettingsOptions):
    """The options of the commands that run a checkpoint also say which removal it gets."""

    direction: Annotated[
        str | None, Parameter(help="A direction file to use. The checkpoint's own removal is then ignored.")
    ] = None
    strength: Strength = None
    scope: ScopeOption = None
    add: Add = False

    def removal(self, settings: "Study", checkpoint: str | None) -> "RemovalSpec | None":
        """The stored removal with whatever the options change, or None if they change nothing."""
        from caft.direction import Direction
        from caft.evaluation.subject import stored_removal
        from caft.removal.spec import RemovalSpec

        given: dict[str, Any] = {"strength": self.strength, "scope": self.scope, "mode": "add" if self.add else None}
        changes = {key: value for key, value in given.items() if value is not None}
        if self.direction:
            return RemovalSpec(Direction.load(self.direction), **changes)
        if not changes:
            return None
        stored = stored_removal(settings.model, checkpoint)
        if stored is None:
            raise CaftError(f"{checkpoint or 'the base model'} carries no removal to change: give a direction")
        return replace(stored, **changes)


NO_OPTIONS = CheckpointOptions()


def with_flags(overrides: tuple[str, ...], unconfined: bool) -> tuple[str, ...]:
    return (*overrides, "environment.unconfined=true") if unconfined else overrides
