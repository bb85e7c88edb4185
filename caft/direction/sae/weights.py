"""An SAE's weights file. Nothing in it is unpickled beyond plain tensors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from caft.direction.arrays import load_torch
from caft.direction.faults import numpy_faults, refuse_lfs_pointer
from caft.errors import CaftError

Axis = Literal["latents", "width"]


class Weights:
    """The caller names each tensor's axes, as its format has them. Shapes are checked against that, never guessed."""

    def __init__(self, file: Path, device: torch.device) -> None:
        self.file = file
        self._device = device
        self._tensors = _load(file)
        self._lengths: dict[Axis, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def get(self, name: str, *axes: Axis) -> Tensor:
        """A tensor in float32, which must agree with those got before it on the length of each axis."""
        tensor = self._tensors.get(name)
        if not isinstance(tensor, Tensor):
            raise CaftError(f"it has no tensor {name!r}, only {', '.join(map(str, self._tensors)) or 'nothing'}")
        for axis, length in zip(axes, tensor.shape, strict=False):
            self._lengths.setdefault(axis, length)
        expected = [self._lengths.get(axis, axis) for axis in axes]
        if list(tensor.shape) != expected:
            raise CaftError(f"its {name} has shape {list(tensor.shape)}, but [{', '.join(axes)}] is {expected}")
        return tensor.detach().to(self._device, torch.float32)

    def decoder(self, name: str, *axes: Axis) -> Tensor:
        """The decoder as [latents, width]. It must agree with its bias, so a transposed one is refused."""
        for bias in ("b_dec", "bias", "decoder_bias", "decoder.bias"):
            if bias in self:
                self.get(bias, "width")
        decoder = self.get(name, *axes)
        return decoder if axes[0] == "latents" else decoder.T


def _load(file: Path) -> Mapping[str, Any]:
    with file.open("rb") as opened:
        refuse_lfs_pointer(opened.read(64))
    if file.suffix == ".safetensors":
        return safetensors.torch.load_file(file)
    if file.suffix == ".npz":
        with numpy_faults(), file.open("rb") as opened, np.load(opened, allow_pickle=False) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    loaded = load_torch(file)
    if not isinstance(loaded, Mapping):
        raise CaftError(f"it holds a {type(loaded).__name__}, not an SAE's tensors by their names")
    return loaded
