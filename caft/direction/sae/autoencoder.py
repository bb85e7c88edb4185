"""What every format of SAE is read into: its weights by name, its decoder, and an encoder that computes its latents."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from caft.direction.arrays import load_torch, numpy_faults, refuse_lfs_pointer
from caft.errors import CaftError

Activation = Callable[[Tensor], Tensor]
"""An activation turns [tokens, latents] of the encoder's linear map into the latents' activations."""

Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]

Axis = Literal["latents", "width"]


@dataclass(frozen=True)
class Encoder:
    """`activation((normalised stream - input_bias) @ weight)` in float32, where `weight` is [width, latents]."""

    weight: Tensor
    activation: Activation
    input_bias: Tensor | float = 0.0
    normalisation: Normalisation = "none"

    def __call__(self, stream: Tensor) -> Tensor:
        inputs = stream / self.scale(stream)
        if self.normalisation == "layer_norm":
            inputs = inputs - inputs.mean(dim=-1, keepdim=True)
        return self.activation((inputs - self.input_bias) @ self.weight)

    def scale(self, stream: Tensor) -> Tensor:
        """What each token's stream is divided by, as [tokens, 1]. The decoder's output is multiplied by it again."""
        if self.normalisation == "layer_norm":
            return stream.std(dim=-1, keepdim=True) + 1e-5
        if self.normalisation == "constant_norm_rescale":
            size = stream.square().mean(dim=-1, keepdim=True).sqrt()
            return size.where(size > 0, 1)
        return torch.ones_like(stream[..., :1])


@dataclass(frozen=True)
class Sae:
    format: str
    block: int | None
    """The block whose output it reads, or None if its files do not say."""
    decoder: Tensor
    """The decoder is [latents, width], whichever way round the file has it."""
    read_encoder: Callable[[], Encoder]
    """A direction needs only the decoder, so an encoder that caft cannot compute is refused no sooner than this."""
    doubt: str | None = None
    """Why it is refused, unless the user gives the block and so vouches that it reads that block's output."""


def relu(bias: Tensor) -> Activation:
    return lambda linear: (linear + bias).relu()


def jump_relu(bias: Tensor, threshold: Tensor) -> Activation:
    def activation(linear: Tensor) -> Tensor:
        values = linear + bias
        return values.relu() * (values > threshold)

    return activation


def top_k(bias: Tensor, k: int, *, signed: bool = False, gains: Tensor | float = 1.0) -> Activation:
    """Keep each token's `k` largest values. If `signed`, they are the largest in size, and may be negative."""

    def activation(linear: Tensor) -> Tensor:
        values = (linear + bias) * gains
        if not signed:
            values = values.relu()
        kept = values.abs().topk(min(k, values.shape[-1])).indices
        return torch.zeros_like(values).scatter(-1, kept, values.gather(-1, kept))

    return activation


def gated(gate_bias: Tensor, log_gains: Tensor, magnitude_bias: Tensor) -> Activation:
    return lambda linear: (linear + gate_bias > 0) * (linear * log_gains.exp() + magnitude_bias).relu()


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

    def vector(self, name: str) -> Tensor:
        """A tensor with one number for each latent."""
        return self.get(name, "latents")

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
