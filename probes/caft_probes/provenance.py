"""What a direction's record says of a model that the user loaded, and the warnings that a record holds."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from caft.direction import Direction
from caft.errors import CaftWarning
from caft.models.identity import describe_model
from caft.models.origin import settings_of


def loaded_model_record(model: nn.Module, template: Mapping[str, Any]) -> dict[str, Any]:
    settings = settings_of(model, template)
    described = describe_model(settings) if settings.name else {"name": None, "template": dict(template)}
    return {"model": described, "adapters": list(getattr(model, "peft_config", ()))}


def raise_warnings(direction: Direction, name: str) -> None:
    for note in direction.provenance.get("warnings", ()):
        warnings.warn(f"{name}: {note}", CaftWarning, stacklevel=4)
