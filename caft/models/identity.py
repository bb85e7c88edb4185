"""Telling one model from another by more than its name, and where a loaded one came from."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from torch import nn

from caft.direction import Direction
from caft.direction.provenance import other_model_warning
from caft.errors import CaftWarning
from caft.models.loading import load_config
from caft.removal.anatomy import language_model
from caft.runs.inputs import MODEL, hash_input, hash_label
from caft.runs.matching import MODEL_COMMIT
from caft.settings import ModelSettings


def model_fingerprint(model: ModelSettings) -> dict[str, str]:
    """The hash of a model's folder, or the commit that its name and revision now come to on the hub."""
    load_config(model)  # This refuses what is no model, and brings the hub's cache up to date.
    if sha256 := _folder_hash(model):
        return {hash_label(MODEL): sha256}
    config = try_to_load_from_cache(model.name, "config.json", revision=model.revision)
    return {MODEL_COMMIT: Path(config).parent.name} if isinstance(config, str) else {}


def describe_model(model: ModelSettings) -> dict[str, Any]:
    """What a direction's provenance says of the model that it was fitted on."""
    return model.model_dump(include={"name", "revision", "template"}) | {"sha256": _folder_hash(model)}


def warn_if_other_model(direction: Direction, model: ModelSettings, name: str = "the direction") -> None:
    if "model" not in direction.provenance or not model.name:  # A model that was built in memory has no name.
        return
    if warning := other_model_warning(direction.provenance, model.name, model.revision, _folder_hash(model)):
        warnings.warn(f"{name}: {warning}", CaftWarning, stacklevel=3)


def _folder_hash(model: ModelSettings) -> str | None:
    return hash_input(Path(model.name)) if Path(model.name).is_dir() else None


def settings_of(model: nn.Module, template: Mapping[str, Any]) -> ModelSettings:
    """A model that was built in memory has the name "". transformers does not keep the revision."""
    name = language_model(model).name_or_path
    if name and Path(name).is_dir():
        name = str(Path(name).resolve())
    return ModelSettings.parse({"name": name, "template": template}, "the model")
