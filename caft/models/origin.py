"""Where a model that the user has loaded came from."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from caft.removal.anatomy import language_model
from caft.settings import ModelSettings


def settings_of(model: nn.Module, template: Mapping[str, Any]) -> ModelSettings:
    """A model that was built in memory has the name "". transformers does not keep the revision."""
    name = language_model(model).name_or_path
    if name and Path(name).is_dir():
        name = str(Path(name).resolve())
    return ModelSettings.parse({"name": name, "template": template}, "the model")
