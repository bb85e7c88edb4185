"""Two LoRA adapters as one. Their ranks are laid side by side, so the two updates add up and nothing is rounded.

A run on a primed start trains an adapter on top of the start's. Its checkpoints hold the two stacked, which makes each
a plain adapter for the model as it was downloaded.
"""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from caft.errors import CaftError
from caft.models.adapter_names import named_as
from caft.models.adapters import CONFIG, read_weights
from caft.reading import read_json


class Lora(NamedTuple):
    config: dict[str, Any]
    tensors: dict[str, Tensor]
    """They are named as in an adapter's file."""

    @property
    def rank(self) -> int:
        return int(self.config["r"])

    @property
    def scale(self) -> float:
        return float(self.config["lora_alpha"]) / self.rank


def read_lora(folder: Path) -> Lora:
    return Lora(read_json(folder / CONFIG), read_weights(folder))


def stack_on(start: Lora, above: Lora) -> Lora:
    """As `stack`, for a start whose tensors may have the names of the model's other class."""
    return stack(Lora(start.config, named_as(start.tensors, above.tensors, "the start")), above)


def stack(below: Lora, above: Lora) -> Lora:
    """The result has the scale of `above`, whose tensors it holds bit for bit."""
    if below.tensors.keys() != above.tensors.keys():
        raise CaftError("the start's adapter and the run's are on different layers, so they cannot be saved as one")
    tensors = {}
    for name, tensor in above.tensors.items():
        lower = below.tensors[name].to(tensor)
        if is_down(name):
            tensors[name] = torch.cat([lower, tensor], 0)
        else:
            tensors[name] = torch.cat([lower * (below.scale / above.scale), tensor], 1)
    return Lora(_with_rank(above, below.rank + above.rank), tensors)


def unstack(stacked: Lora, rank_below: int) -> Lora:
    """Give back the adapter that `stack` was given as `above`."""
    tensors = {
        name: tensor[rank_below:] if is_down(name) else tensor[:, rank_below:]
        for name, tensor in stacked.tensors.items()
    }
    return Lora(_with_rank(stacked, stacked.rank - rank_below), tensors)


def halves(stacked: Lora) -> tuple[Lora, Lora]:
    """Give the two adapters of equal rank and scale that `stacked` is made of, the lower first."""
    rank = stacked.rank // 2
    lower = {name: tensor[:rank] if is_down(name) else tensor[:, :rank] for name, tensor in stacked.tensors.items()}
    upper = unstack(stacked, rank)
    return Lora(upper.config, lower), upper


def is_down(name: str) -> bool:
    """A down projection is [rank, inputs], and an up projection [outputs, rank]."""
    return ".lora_A." in name


def _with_rank(lora: Lora, rank: int) -> dict[str, Any]:
    alpha = lora.scale * rank
    return lora.config | {"r": rank, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
