"""A hook that also measures how much of the direction the model writes, before it removes that."""

from collections import defaultdict

from torch import Tensor, nn

from caft.errors import CaftError
from caft.removal.formula import component
from caft.removal.hook import Hook
from caft.removal.spec import RemovalSpec


class MeasuringHook(Hook):
    def __init__(self, model: nn.Module, spec: RemovalSpec) -> None:
        super().__init__(model, spec)
        self._energies: dict[int, list[Tensor]] = defaultdict(list)

    def take_energies(self) -> dict[int, Tensor]:
        """Give, for each block, the sum of `Σ (q·h)²` over the tokens edited since this was last asked.

        The sums keep their gradients. A position that n answers share counts n times.
        """
        energies, self._energies = self._energies, defaultdict(list)
        return {block: sum(parts[1:], parts[0]) for block, parts in energies.items()}

    def _observe(self, block: int, stream: Tensor, mask: Tensor) -> None:
        basis = self._edits[block].basis
        if basis is None:
            raise CaftError("only a direction that is removed can be measured, and this one is added")
        # A block that checkpointing runs again must repeat the same operations, though its sum is not kept twice.
        energy = (component(stream, basis).square().sum(-1) * mask).sum()
        if not self._recomputing:
            self._energies[block].append(energy)
