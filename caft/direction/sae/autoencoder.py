"""What every format of SAE is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

Activation = Callable[[Tensor], Tensor]
"""It turns [tokens, latents] of the encoder's linear map into the latents' activations."""

Normalisation = Literal["none", "constant_norm_rescale", "layer_norm"]


@dataclass(frozen=True)
class Encoder:
    """It computes `activation((normalised stream - input_bias) @ weight)`, in float32."""

    weight: Tensor
    """It is [width, latents]."""
    activation: Activation
    input_bias: Tensor | None = None
    normalisation: Normalisation = "none"

    def __call__(self, stream: Tensor) -> Tensor:
        inputs = stream / self.scale(stream)
        if self.normalisation == "layer_norm":
            inputs = inputs - inputs.mean(dim=-1, keepdim=True)
        if self.input_bias is not None:
            inputs = inputs - self.input_bias
        return self.activation(inputs @ self.weight)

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
    """It is [latents, width], whichever way round the file has it."""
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
