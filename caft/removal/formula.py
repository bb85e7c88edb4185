"""The removal's formula. Training, fitting and vLLM all edit the stream through `Edit.apply`.

vLLM compiles this code, so it holds tensor operations only.
"""

from typing import NamedTuple

import torch
from torch import Tensor

FEW_VECTORS = 4


class Edit(NamedTuple):
    """What is done to each state h at one block: `h - strength Σ (q·h) q + step`. A part that is None is left out."""

    basis: Tensor | None = None
    """The vectors q, as the orthonormal columns of a [width, k] matrix."""
    strength: float | Tensor = 1.0
    step: Tensor | None = None
    """A [width] vector to add."""

    def apply(self, stream: Tensor, where: Tensor) -> Tensor:
        """Edit the states of `stream` [..., width] at which `where` [...] is true. The others stay bit for bit."""
        edited = stream
        if self.basis is not None:
            edited = edited - self.strength * component(stream, self.basis)
        if self.step is not None:
            edited = edited + self.step
        return torch.where(where[..., None], edited.to(stream.dtype), stream)

    def to(self, device: torch.device) -> "Edit":
        """The same edit, with its vectors on `device`."""
        basis = None if self.basis is None else self.basis.to(device)
        step = None if self.step is None else self.step.to(device)
        return Edit(basis, self.strength, step)


def component(stream: Tensor, basis: Tensor) -> Tensor:
    """`Σ (q·h) q` over the columns q of `basis` [width, k], for each h in `stream` [..., width], in float32.

    A few vectors are taken one at a time, which keeps full precision even where TF32 is switched on for matrix
    products. More would cost a pass over the stream each, so they go through two products.
    """
    stream = stream.float()
    if basis.shape[1] > FEW_VECTORS:
        with torch.autocast(stream.device.type, enabled=False):
            return (stream @ basis) @ basis.T
    first, *others = [(stream * q).sum(-1, keepdim=True) * q for q in basis.unbind(1)]
    return sum(others, first)


def added_step(basis: Tensor, sizes: Tensor) -> Tensor:
    """What steering adds at strength 1: the sum of the columns of `basis` [width, k], each at its size."""
    return (basis * sizes).sum(1)
