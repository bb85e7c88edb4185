"""What `evaluate` and `generate` sample: the settings, the weights, and the removal with the switch off and on."""

import warnings
from collections.abc import Collection, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from torch import nn

from caft.direction import Direction
from caft.errors import CaftError, CaftWarning
from caft.models.identity import warn_if_other_model
from caft.models.loading import Loaded
from caft.models.user_model import check_can_borrow
from caft.removal.anatomy import language_model
from caft.removal.spec import ONLY_IN_TRAINING, RemovalSpec, as_spec
from caft.runs.finding import WholeModel, find_checkpoint
from caft.runs.folder import RunFolder
from caft.runs.trained_with import Task, rounded_as_trained, trained_with
from caft.schema import unknown_key
from caft.settings import ModelSettings, RunSettings
from caft.settings.changes import changed, flattened, nested
from caft.settings.resource_keys import is_under

Reference = str | PathLike[str]
Sampled = Reference | RunFolder | nn.Module
"""A user names what to sample by a checkpoint's path, a run or a loaded model."""
Switch = Literal["off", "on", "both"]

_OF_SAMPLING = ("model", "sampling", "sampler", "engine", "vllm", "verl")
_OF_LOADING = ("model.name", "model.revision", "model.dtype", "model.device", "model.load_in_4bit", "vllm", "verl")


class Subject(NamedTuple):
    weights: Path | Loaded | None
    """An adapter's folder or a loaded model. None is the settings' own model."""
    positions: dict[str, RemovalSpec | None]
    """The removal under each position of the switch that was asked for."""

    @property
    def removals(self) -> list[RemovalSpec]:
        return [removal for removal in self.positions.values() if removal]


def subject_of(
    settings: RunSettings,
    sampled: Reference | Loaded | None,
    switch: Switch | None,
    using: RemovalSpec | Direction | None,
) -> Subject:
    """`using` takes the place of the stored removal. Whoever gives it and leaves the switch alone gets `both`."""
    if switch is None:
        switch = "off" if using is None else "both"
    if switch not in get_args(Switch):
        raise CaftError(f"the removal is 'off', 'on' or 'both', not {switch!r}: a direction or a spec goes in `using`")
    given = as_spec(using, "using")
    if given and switch == "off":
        message = "the removal that was given does nothing while the switch is off: set removal to 'on' or 'both'"
        warnings.warn(message, CaftWarning, stacklevel=4)
    if settings.priming and not sampled:
        message = (
            "with no checkpoint this is the model before priming: for the primed one, name the study's `start` folder"
        )
        warnings.warn(message, CaftWarning, stacklevel=4)
    weights = sampled if isinstance(sampled, Loaded) else find_checkpoint(sampled).folder if sampled else None
    if switch == "off":
        return Subject(weights, {"off": None})

    stored = None if isinstance(sampled, Loaded) else stored_removal(settings.model, sampled)
    removal = given or stored
    if removal is None and isinstance(sampled, Loaded):
        raise CaftError("a loaded model carries no removal to switch on: give a direction as `using`")
    if removal is None:
        raise CaftError(f"{sampled or 'the base model'} carries no removal to switch on: give a direction")
    if removal.scope == "adapter" and not (stored and stored.describe() == removal.describe()):
        raise CaftError(ONLY_IN_TRAINING)
    # A merged model has another name than the model that its own direction was fitted on.
    is_merged_models_own = stored and not sampled and _vectors_of(stored) == _vectors_of(removal)
    if not is_merged_models_own:
        warn_if_other_model(removal.direction, settings.model)
    return Subject(weights, {"on": removal} if switch == "on" else {"off": None, "on": removal})


def stored_removal(model: ModelSettings, adapter: Reference | None) -> RemovalSpec | None:
    """The removal that the adapter carries or, with no adapter, the one that lies beside a merged model."""
    if adapter:
        return find_checkpoint(adapter).removal
    return RemovalSpec.load(model.name) if Path(model.name).is_dir() else None


def _vectors_of(removal: RemovalSpec) -> str:
    return str(RemovalSpec(removal.direction).describe()["sha256"])


def resolved(
    first: RunSettings | Sampled,
    second: Sampled | None,
    tokenizer: Any,
    changes: Mapping[str, Any],
    task: Task,
    trust_code: bool,
) -> tuple[RunSettings, Reference | Loaded | None]:
    """Give the settings with `changes` made, and the checkpoint or the loaded model. None is the settings' own model.

    Either `first` is the settings and `second` what to sample, or `first` alone is what to sample.
    """
    if isinstance(first, RunSettings):
        sampled = None if second is None and tokenizer is None else _checked(second, tokenizer)
        settings = first if isinstance(sampled, Loaded) else rounded_as_trained(first, sampled)
    else:
        if second is not None:
            raise CaftError("give one checkpoint or model, after any settings. A tokenizer goes in `tokenizer=`")
        sampled = _checked(first, tokenizer)
        settings, sampled = _own_settings(sampled, changes, task, trust_code)
    if changes:
        values = settings.model_dump(include={*RunSettings.model_fields})
        settings = RunSettings.parse(changed(values, nested(changes)), "set")
    if isinstance(sampled, Loaded):
        settings = _for_loaded(settings, sampled, changes)
    return settings, sampled


def changes_of(given: Mapping[str, Any] | None, short: Mapping[str, Any], also: Collection[str]) -> dict[str, Any]:
    """Join a call's `set` and its `short` arguments as dotted keys. The call reads sampling's tables and `also`."""
    if not isinstance(given, Mapping | None) or not all(isinstance(key, str) for key in given or ()):
        raise CaftError(f'`set` takes a dictionary such as {{"sampling.temperature": 0}}, not {given!r}')
    changes = flattened(given or {})
    changes |= {key: fspath(value) for key, value in changes.items() if isinstance(value, PathLike)}
    for key in changes:
        table = key.partition(".")[0]
        if table not in RunSettings.model_fields:
            raise CaftError(f"set: {unknown_key(table, RunSettings.model_fields)}")
        if not is_under(key, [*_OF_SAMPLING, *also]):
            raise CaftError(f"set: {key} does nothing in this call, which reads {', '.join([*_OF_SAMPLING, *also])}")
    for key, value in short.items():
        if value is not None and changes.setdefault(key, value) != value:
            raise CaftError(f"{key} is given twice: as {changes[key]!r} in `set`, and as {value!r}")
    return changes


def _checked(sampled: object, tokenizer: Any) -> Reference | Loaded:
    if isinstance(sampled, nn.Module):
        if not hasattr(tokenizer, "apply_chat_template"):
            raise CaftError("a loaded model needs its tokenizer: give it as `tokenizer=`")
        check_can_borrow(sampled)
        return Loaded(sampled, tokenizer)
    if tokenizer is not None:
        raise CaftError("`tokenizer` goes with a loaded model: a checkpoint has its base model's")
    if isinstance(sampled, RunFolder):
        return sampled.path
    if isinstance(sampled, str | PathLike):
        return sampled
    raise CaftError(f"expected settings, a checkpoint's path or a loaded model, not a {type(sampled).__name__}")


def _own_settings(
    sampled: Reference | Loaded, changes: Mapping[str, Any], task: Task, trust_code: bool
) -> tuple[RunSettings, Reference | Loaded | None]:
    if isinstance(sampled, Loaded):
        return RunSettings(model=ModelSettings(name="")), sampled
    try:
        checkpoint = find_checkpoint(sampled)
    except WholeModel:
        return trained_with(None, sampled, changes, task=task, trust_code=trust_code), None
    return trained_with(checkpoint, sampled, changes, task=task, trust_code=trust_code), sampled


def _for_loaded(settings: RunSettings, loaded: Loaded, changes: Collection[str]) -> RunSettings:
    """The loaded model takes the place of `[model]`, of which only the template's options stay."""
    if idle := [key for key in changes if is_under(key, _OF_LOADING)]:
        raise CaftError(f"set: {idle[0]} does nothing to a model that is loaded already")
    if settings.uses_vllm:
        raise CaftError('vLLM cannot sample a model that is loaded already: add set={"sampler": "local"}')
    name = language_model(loaded.model).name_or_path
    return settings.but(model=ModelSettings(name=name, template=settings.model.template))
