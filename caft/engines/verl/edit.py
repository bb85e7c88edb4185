"""Tensors that FSDP has sharded, and the removal in such weights. Every rank must take part in each call here."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from caft.models.edit_ranks import EditRanks
from caft.removal.applying import WeightEdit
from caft.removal.leaks import check_leak, leak_of
from caft.removal.spec import RemovalSpec
from caft.removal.weights import projected, writing_tensors


def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().to("cpu", copy=True)


def sharded(tensor: Tensor, like: Tensor) -> Tensor:
    tensor = tensor.to(like.dtype)
    if isinstance(like, DTensor):
        tensor = distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
    return tensor.to(like.device)


def _own_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


class ShardedEdit(WeightEdit):
    """FSDP holds on to its parameters, so the frozen ones are edited in place. The model must be in shards for that."""

    @torch.no_grad()
    def __init__(self, model: nn.Module, spec: RemovalSpec) -> None:
        super().__init__(model, spec, trained=False)
        self.ranks = EditRanks.of(model, spec.basis, whole) if spec.scope == "weights" else None
        """The edit as vLLM gets it, whose base stays unedited."""
        self._others = [_own_shard(self._projected(tensor)).cpu() for tensor in self._frozen()]
        """This rank's shards as they are not now: edited while the edit is off, and unedited while it is on."""

    @torch.no_grad()
    def project_trained(self) -> None:
        for tensor in self._trained_tensors():
            tensor.copy_(self._projected(tensor))

    @torch.no_grad()
    def take_leak(self, name: str) -> float:
        """Check the passes of the kind `name` since this was last asked. Give their worst leak on this rank."""
        if self.scope == "adapter":
            leak = max(leak_of(whole(tensor), self.spec.basis) for tensor in self._trained_tensors())
            return check_leak(name, "the adapter", leak, torch.float32)
        passes, self._passes = self._passes, 0
        return self._meter.take(name) if passes else 0.0

    @torch.no_grad()
    def _switch(self, enabled: bool) -> None:
        for index, tensor in enumerate(self._frozen()):
            shard = _own_shard(tensor)
            other, self._others[index] = self._others[index], shard.to("cpu", copy=True)
            shard.copy_(other)

    def _projected(self, tensor: Tensor) -> Tensor:
        return sharded(projected(whole(tensor), self.spec.basis), tensor)

    def _frozen(self) -> list[Tensor]:
        return [each for each in writing_tensors(self._model) if self.scope == "weights" and not each.requires_grad]

    def _trained_tensors(self) -> list[Tensor]:
        return [each for each in writing_tensors(self._model) if each.requires_grad]
