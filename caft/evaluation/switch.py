"""Which adapter is sampled, and which removal is on, when the user sets the switch to off, on or both."""

import warnings
from os import PathLike
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.models.identity import warn_if_other_model
from caft.removal.spec import RemovalSpec, as_spec
from caft.runs.finding import find_checkpoint
from caft.settings import ModelSettings, RunSettings

Switch = Literal["off", "on", "both"]
Positions = dict[str, RemovalSpec | None]
"""It holds the removal under each position of the switch that was asked for."""


class Subject(NamedTuple):
    adapter: Path | None
    positions: Positions


def removals_in(positions: Positions) -> list[RemovalSpec]:
    return [removal for removal in positions.values() if removal]


def stored_removal(model: ModelSettings, adapter: str | PathLike[str] | None) -> RemovalSpec | None:
    """The removal that the adapter carries or, with no adapter, the one that lies beside a merged model."""
    if adapter:
        return find_checkpoint(adapter).removal
    return RemovalSpec.load(model.name) if Path(model.name).is_dir() else None


def subject_of(
    settings: RunSettings,
    adapter: str | PathLike[str] | None,
    switch: Switch | None,
    using: RemovalSpec | Direction | None,
) -> Subject:
    """`using` takes the place of the stored removal."""
    switch, using = _checked(switch, using)
    model = settings.model
    folder = find_checkpoint(adapter).folder if adapter else None
    if settings.priming and not adapter:
        message = (
            "with no checkpoint this is the model before priming: for the primed one, name the study's `start` folder"
        )
        warnings.warn(message, CaftWarning, stacklevel=4)
    if switch == "off":
        return Subject(folder, {"off": None})

    stored = stored_removal(model, adapter)
    removal = using or stored
    if removal is None:
        raise CaftError(f"{adapter or 'the base model'} carries no removal to switch on: give a direction")
    # A merged model has another name than the model that its own direction was fitted on.
    is_merged_models_own = stored and not adapter and _vectors_of(stored) == _vectors_of(removal)
    if not is_merged_models_own:
        warn_if_other_model(removal.direction, model)
    return Subject(folder, _positions(switch, removal))


def _vectors_of(removal: RemovalSpec) -> str:
    return str(RemovalSpec(removal.direction).describe()["sha256"])


def positions_of_loaded(
    model: ModelSettings, switch: Switch | None, using: RemovalSpec | Direction | None
) -> Positions:
    """As `subject_of`, for a model that is loaded already and so has no stored removal."""
    switch, using = _checked(switch, using)
    if switch == "off":
        return {"off": None}
    if using is None:
        raise CaftError("a loaded model carries no removal to switch on: give a direction as `using`")
    warn_if_other_model(using.direction, model)
    return _positions(switch, using)


def _checked(switch: Switch | None, using: RemovalSpec | Direction | None) -> tuple[Switch, RemovalSpec | None]:
    """Whoever gives a direction and leaves the switch alone wants to see what it does, and so gets `both`."""
    if switch is None:
        switch = "off" if using is None else "both"
    if switch not in get_args(Switch):
        raise CaftError(f"the removal is 'off', 'on' or 'both', not {switch!r}: a direction or a spec goes in `using`")
    spec = as_spec(using, "using")
    if spec and switch == "off":
        message = "the removal that was given does nothing while the switch is off: set removal to 'on' or 'both'"
        warnings.warn(message, CaftWarning, stacklevel=5)
    return switch, spec


def _positions(switch: Switch | None, removal: RemovalSpec) -> Positions:
    return {"on": removal} if switch == "on" else {"off": None, "on": removal}
