"""A learner's state and its files in a checkpoint, which are the same for every engine."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors.torch
from torch import Tensor

from caft.files import write_json
from caft.models.adapters import write_adapter
from caft.models.stacking import Lora, halves, read_lora, stack, stack_on, unstack
from caft.reading import read_json
from caft.runs.folder import FORGET, OPTIMIZER
from caft.training.losses import ByBlock, StreamTerm


@dataclass(frozen=True)
class LearnerState:
    adapter_config: dict[str, Any]
    weights: dict[str, Tensor]
    """The adapter's parameters, by their names in the model."""
    moments: dict[str, dict[str, Tensor]]
    """What the optimiser keeps of each parameter. It keeps nothing before the first update."""
    scales: ByBlock = field(default_factory=dict)
    """What each stream term of the loss is divided by. It is empty until a batch has been seen."""
    is_routed: bool = False
    """The upper half of the ranks is then the forget half, which is saved apart from the adapter."""

    def save(self, folder: Path, start: Path | None = None) -> None:
        """If the adapter was trained on top of the one in `start`, the two are saved as one."""
        adapter = Lora(self.adapter_config, {_name_in_file(name): weight for name, weight in self.weights.items()})
        if self.is_routed:
            adapter, forget = map(_contiguous, halves(adapter))
            (folder / FORGET).write_bytes(safetensors.torch.save(forget.tensors))
        if start:
            adapter = stack_on(read_lora(start), adapter)
        write_adapter(folder, adapter.config, adapter.tensors)
        moments = {f"{kind}/{name}": value for name, kept in self.moments.items() for kind, value in kept.items()}
        (folder / OPTIMIZER).write_bytes(safetensors.torch.save(moments))
        for term, scales in self.scales.items():
            write_json(folder / f"{term}.json", scales)

    @classmethod
    def load(cls, folder: Path, start: Path | None = None) -> Self:
        """Read a checkpoint that was saved after an update, with the same `start`."""
        moments: dict[str, dict[str, Tensor]] = {}
        for label, value in safetensors.torch.load_file(folder / OPTIMIZER).items():
            kind, name = label.split("/", 1)
            moments.setdefault(name, {})[kind] = value
        adapter = read_lora(folder)
        if start:
            adapter = unstack(adapter, read_lora(start).rank)
        if is_routed := (folder / FORGET).exists():
            adapter = stack(adapter, Lora(adapter.config, safetensors.torch.load_file(folder / FORGET)))
        weights = {name: adapter.tensors[_name_in_file(name)].contiguous() for name in moments}
        scales = {
            term.name: {int(block): scale for block, scale in read_json(file).items()}
            for term in StreamTerm.__subclasses__()
            if (file := folder / f"{term.name}.json").exists()
        }
        return cls(adapter.config, weights, moments, scales, is_routed)


def _contiguous(lora: Lora) -> Lora:
    return Lora(lora.config, {name: tensor.contiguous() for name, tensor in lora.tensors.items()})


def _name_in_file(parameter: str) -> str:
    """peft leaves the adapter's own name out of what it saves."""
    return parameter.replace(".default.", ".")
