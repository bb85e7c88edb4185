"""Leaks: how much is still written along a direction that was taken out of the weights, as a share of the whole."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from caft.errors import ReceiptError
from caft.removal.anatomy import find_decoder, is_in_backward, language_model, stream_of

_LIMIT_IN_FLOAT32 = 1e-4
_LIMIT_IN_16_BITS = 4e-3
"""One rounding to bfloat16 can leave this much. An unedited model writes about 1/√width along any direction."""


def leak_of(weight: Tensor, basis: Tensor) -> float:
    """|qᵀW| / |W|, for a `weight` whose first axis runs along the stream."""
    matrix = weight.detach().reshape(len(basis), -1).float()
    with torch.autocast(matrix.device.type, enabled=False):
        return float((basis.to(matrix.device).T @ matrix).norm() / matrix.norm().clamp(min=1e-30))


def check_leak(name: str, where: str, leak: float, dtype: torch.dtype) -> float:
    """Give back the `leak` of `where` in the pass `name`, unless it is more than rounding in `dtype` leaves."""
    limit = _LIMIT_IN_FLOAT32 if dtype.itemsize >= 4 else _LIMIT_IN_16_BITS
    if not leak <= limit:
        raise ReceiptError(
            f"in the {name} pass, {where} still writes along the removed direction: "
            f"a share of {leak:.2g}, where rounding leaves at most {limit:g}"
        )
    return leak


class LeakMeter:
    """Measures |qᵀ(output - input)| of each block against the stream's length, as a root mean square over tokens.

    It reads whole blocks, so it needs to know nothing of which layers write, or of how they are run.
    """

    def __init__(self, model: nn.Module, basis: Tensor) -> None:
        self._blocks = find_decoder(model)[1]
        self._basis = basis
        self._dtype: torch.dtype = language_model(model).get_input_embeddings().weight.dtype
        """The coarsest precision that the model has been seen to compute in."""
        self._leaks: dict[int, Tensor] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            for number, block in enumerate(self._blocks):
                undo.enter_context(block.register_forward_hook(partial(self._measure, number), with_kwargs=True))
            yield

    def take(self, name: str) -> float:
        """Check the passes of the kind `name` that were watched since this was last asked. Give their worst leak."""
        leaks, self._leaks = {block: float(leak) for block, leak in self._leaks.items()}, {}
        if len(leaks) < len(self._blocks):
            raise ReceiptError(f"the {name} pass did not run through the blocks that have the removal in their weights")
        worst = max(leaks, key=leaks.__getitem__)
        return check_leak(name, f"block {worst}", leaks[worst], self._dtype)

    @torch.compiler.disable
    @torch.no_grad()
    def _measure(self, block: int, _module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if is_in_backward():
            return
        before, after = args[0] if args else kwargs["hidden_states"], stream_of(output)
        if after.itemsize < 4 or torch.is_autocast_enabled(after.device.type):
            self._dtype = torch.bfloat16
        before, after = before.to(after.device).float(), after.float()
        self._basis = self._basis.to(after.device)  # A GPU would otherwise wait for a copy at every block.
        with torch.autocast(after.device.type, enabled=False):
            written = ((after - before) @ self._basis).norm(dim=-1)
        shares = written / torch.maximum(before.norm(dim=-1), after.norm(dim=-1))
        leak = shares.nan_to_num(0.0).square().mean().sqrt()  # Padding may hold NaN.
        self._leaks[block] = torch.maximum(leak, self._leaks.get(block, leak))
