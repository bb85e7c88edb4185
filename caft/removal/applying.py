"""Putting a removal of any scope on a model: as a hook, or in its weights."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Self

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError
from caft.removal.anatomy import text_config
from caft.removal.hook import Hook
from caft.removal.leaks import LeakMeter, check_leak
from caft.removal.positions import Scope
from caft.removal.receipts import LeakReceipt, Receipt, check_receipt
from caft.removal.spec import ONLY_IN_TRAINING, RemovalSpec, as_spec
from caft.removal.weights import check_editable, edited, project_trained, trained_leak


def remove(model: nn.Module, direction: Direction, *, strength: float = 1.0, scope: Scope = "response") -> Hook:
    """Remove `direction` from `model`'s residual stream for the length of a `with` block.

    with caft.remove(model, direction) as hook:
        model.generate(**batch)          # finds the last prompt token itself
        with hook.at(mask):              # any other forward pass needs a bool [batch, tokens]
            model(input_ids)

    With `scope="weights"` the weights are edited instead, and then put back. No pass needs a mask.
    """
    if scope == "adapter":
        raise CaftError(ONLY_IN_TRAINING)
    return apply(model, RemovalSpec(direction, strength, scope))


def add(model: nn.Module, direction: Direction, *, strength: float = 1.0, scope: Scope = "response") -> Hook:
    """Steer: as `remove`, but add `strength` times the direction at its own size.

    with caft.add(model, direction, strength=2):
        model.generate(**batch)
    """
    return Hook(model, RemovalSpec(direction, strength, scope, mode="add"))


def apply(model: nn.Module, spec: RemovalSpec | Direction | None) -> Hook:
    """As `remove` or `add`, whichever `spec` says. None, which is what a baseline's checkpoint has, edits nothing.

    with caft.apply(model, find_checkpoint("runs/joint-seed1").removal):
        model.generate(**batch)
    """
    return hook_for(model, as_spec(spec, "spec"), trained=True)


def hook_for(model: nn.Module, spec: RemovalSpec | None, *, trained: bool = False) -> Hook:
    """Without `trained`, an edit of the weights skips those that take a gradient, which their optimiser projects."""
    return WeightEdit(model, spec, trained) if spec and spec.in_weights else Hook(model, spec)


def keep_removed(model: nn.Module, spec: RemovalSpec | None) -> None:
    """Call this after each optimiser step. Under a removal in the weights, it projects what was trained."""
    if spec and spec.in_weights:
        project_trained(model, spec.basis)


class WeightEdit(Hook):
    """A removal in the weights, which stands wherever a hook can. Under the scope `adapter` it edits nothing.

    Its receipt is a measurement, taken on some of the passes that run within `at`.
    """

    spec: RemovalSpec
    _enabled: bool

    def __init__(self, model: nn.Module, spec: RemovalSpec, trained: bool) -> None:
        self._edit_in_place = ExitStack()
        self._installed = None
        super().__init__(model, None)
        spec.direction.check_fits(len(self._blocks), text_config(model).hidden_size)
        check_editable(model)
        self.spec, self.scope = spec, spec.scope
        self._trained = trained
        self._meter = LeakMeter(model, spec.basis)
        self._passes = 0

    def __enter__(self) -> Self:
        if self._installed:
            raise CaftError("this removal is in place already")
        self._switch(self.enabled)
        self._installed = ExitStack()
        self._installed.callback(self._edit_in_place.close)
        return self

    @property
    def enabled(self) -> bool:
        return self._enabled

    @enabled.setter
    def enabled(self, enabled: bool) -> None:
        if self._installed and enabled != self._enabled:
            self._switch(enabled)
        self._enabled = enabled

    def _switch(self, enabled: bool) -> None:
        self._edit_in_place.close()
        if enabled and self.scope == "weights":
            self._edit_in_place.enter_context(edited(self._model, self.spec.basis, trained=self._trained))

    @contextmanager
    def at(self, mask: Tensor) -> Iterator[None]:
        """Every position is edited, so `mask` only says which of them count.

        Sampling takes a pass for each token, on weights that do not change, so passes 1, 2, 4, 8... are measured.
        """
        is_measured = False
        if self._installed and self.enabled and self.scope == "weights":
            self._edited = {block: mask.sum() + self._edited.get(block, 0) for block in self.spec.direction.blocks}
            self._passes += 1
            is_measured = self._passes.bit_count() == 1
        with self._meter.watching() if is_measured else nullcontext():
            yield

    def receipt(self, name: str, lengths: Iterable[tuple[int, int]]) -> Receipt:
        if self.scope == "adapter":
            leak = trained_leak(self._model, self.spec.basis)
            return LeakReceipt(leak=check_leak(name, "the adapter", leak, torch.float32))
        counted, self._passes = check_receipt(name, self.spec, lengths, self.take_counts()), 0
        return LeakReceipt(counted.expected, counted.edited, self._meter.take(name)) if counted.expected else counted
