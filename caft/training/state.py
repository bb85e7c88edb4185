"""A learner's state and its files in a checkpoint, which are the same for every engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from caft.models.adapters import CONFIG, read_weights, write_adapter
from caft.reading import read_json
from caft.runs.folder import OPTIMIZER


@dataclass(frozen=True)
class LearnerState:
    adapter_config: dict[str, Any]
    weights: dict[str, Tensor]
    """The adapter's parameters, by their names in the model."""
    moments: dict[str, dict[str, Tensor]]
    """What the optimiser keeps of each parameter. It keeps nothing before the first update."""

    def save(self, folder: Path) -> None:
        weights = {_name_in_file(name): weight for name, weight in self.weights.items()}
        write_adapter(folder, self.adapter_config, weights)
        moments = {f"{kind}/{name}": value for name, kept in self.moments.items() for kind, value in kept.items()}
        (folder / OPTIMIZER).write_bytes(safetensors.torch.save(moments))

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a checkpoint that was saved after an update."""
        moments: dict[str, dict[str, Tensor]] = {}
        for label, value in safetensors.torch.load_file(folder / OPTIMIZER).items():
            kind, name = label.split("/", 1)
            moments.setdefault(name, {})[kind] = value
        saved = read_weights(folder)
        weights = {name: saved[_name_in_file(name)] for name in moments}
        return cls(read_json(folder / CONFIG), weights, moments)


def _name_in_file(parameter: str) -> str:
    """peft leaves the adapter's own name out of what it saves."""
    return parameter.replace(".default.", ".")
