"""The removal in the weights. With P = I - qqᵀ, each tensor T that writes to the residual stream becomes PT.

Those tensors are a writer's weight and bias, and the up projection of each LoRA on it. The embedding is left alone.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from caft.errors import CaftError
from caft.removal.anatomy import find_decoder
from caft.removal.leaks import leak_of
from caft.removal.writers import QUANTISED, refusal
from caft.removal.writers import writers_of as writers_of

_EDITED: WeakSet[nn.Module] = WeakSet()
"""The blocks of each model that has the edit in it now."""


class _Slot(NamedTuple):
    """Where a tensor that writes is held."""

    owner: Any
    name: str
    axis: int = 0
    """The tensor's axis that runs along the stream."""

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.name)


def check_editable(model: nn.Module) -> None:
    """Refuse a model whose writers cannot be found, or whose tensors cannot be projected."""
    _slots(model)


def has_edit(model: nn.Module) -> bool:
    return find_decoder(model)[1] in _EDITED


def projected(tensor: Tensor, basis: Tensor, axis: int = 0) -> Tensor:
    """P times `tensor`, whose `axis` runs along the stream. It is worked out in float32, and rounded once."""
    turned, basis = tensor.detach().movedim(axis, 0), basis.to(tensor.device)
    matrix = turned.reshape(len(basis), -1).to(torch.float32, copy=True)
    with torch.autocast(tensor.device.type, enabled=False):
        matrix.addmm_(basis, basis.T @ matrix, alpha=-1)
    return matrix.to(tensor.dtype).reshape(turned.shape).movedim(0, axis).contiguous()


@contextmanager
def edited(model: nn.Module, basis: Tensor, *, trained: bool = True) -> Iterator[None]:
    """Keep `model`'s blocks from writing along `basis` [width, k], and afterwards leave it bit for bit as it was.

    A frozen tensor is swapped for a projected copy, so a model that shares it is untouched. One that takes a gradient
    may be in an optimiser, so it is projected in place, and keeps whatever it learns. Without `trained`, it is skipped.
    """
    if has_edit(model):
        raise CaftError("this model has a removal in its weights already: put all the vectors in one direction")
    blocks = find_decoder(model)[1]
    with ExitStack() as undo:
        for slot in _slots(model):
            if not slot.tensor.requires_grad:
                undo.enter_context(_swapped(slot, basis))
            elif trained:
                undo.enter_context(_overwritten(slot, basis))
        _EDITED.add(blocks)
        undo.callback(_EDITED.discard, blocks)
        yield


@torch.no_grad()
def project_trained(model: nn.Module, basis: Tensor) -> None:
    """Project, for good, the tensors that write and take a gradient. Each of Adam's steps needs this."""
    for slot in _slots(model):
        if slot.tensor.requires_grad:
            slot.tensor.copy_(projected(slot.tensor, basis, slot.axis))


def writing_tensors(model: nn.Module) -> list[Tensor]:
    """Give every tensor that writes, with the stream along its first axis. Writing to one changes the model."""
    return [slot.tensor.T if slot.axis else slot.tensor for slot in _slots(model)]


def trained_leak(model: nn.Module, basis: Tensor) -> float:
    """The largest share along `basis` of any tensor that writes and takes a gradient."""
    trained = [slot for slot in _slots(model) if slot.tensor.requires_grad]
    return max((leak_of(slot.tensor.movedim(slot.axis, 0), basis) for slot in trained), default=0.0)


@contextmanager
def _swapped(slot: _Slot, basis: Tensor) -> Iterator[None]:
    original = slot.tensor
    with torch.inference_mode(False):  # A copy made in inference mode could not be used for training.
        copy = projected(original, basis, slot.axis)
        setattr(slot.owner, slot.name, nn.Parameter(copy, False) if isinstance(original, nn.Parameter) else copy)
    del copy
    try:
        yield
    finally:
        if (original.device, original.dtype) != (slot.tensor.device, slot.tensor.dtype):  # The model was moved.
            original.data = original.data.to(slot.tensor)
        setattr(slot.owner, slot.name, original)


@contextmanager
def _overwritten(slot: _Slot, basis: Tensor) -> Iterator[None]:
    tensor, device = slot.tensor, slot.tensor.device
    original = tensor.detach().to("cpu", copy=True)
    tensor.detach().copy_(projected(tensor, basis, slot.axis))
    try:
        yield
    finally:
        unlearned = projected(original.to(device), basis, slot.axis).to(tensor) - tensor.detach()
        tensor.detach().copy_(original.to(tensor) - unlearned)


def _slots(model: nn.Module) -> list[_Slot]:
    return [slot for writer in writers_of(model) for slot in _slots_in(writer, model)]


def _slots_in(layer: Any, model: nn.Module) -> Iterator[_Slot]:
    """peft's layers are told by their attributes, so that a model with no adapter need not import it."""
    if hasattr(layer, "base_layer"):
        if not hasattr(layer, "lora_B") or layer.lora_variant:
            raise refusal(model, "it has an adapter that is no plain LoRA, as DoRA and IA3 are not")
        yield from _slots_in(layer.base_layer, model)
        for up in layer.lora_B.values():
            yield from _slots_in(up, model)
            if hasattr(up.forward, "start"):  # These are the frozen ranks of a primed start.
                yield _Slot(up.forward, "start")
        return
    if not isinstance(layer, nn.Linear | Conv1D) or layer.weight.itemsize < 2 or hasattr(layer.weight, "quant_type"):
        raise refusal(model, QUANTISED)
    yield _Slot(layer, "weight", axis=int(isinstance(layer, Conv1D)))
    if layer.bias is not None:
        yield _Slot(layer, "bias")
