"""The edit at one of vLLM's blocks, in which every token of a batch may take a different removal, or none.

It is traced once and replayed, so it holds tensor operations only, on buffers that are filled in place and never move.
"""

from typing import Any

import torch
from torch import Tensor, nn

from caft.removal.formula import Edit


class BlockEdit(nn.Module):
    """Each removal that acts at this block has a slot, which is a row of each table."""

    tokens: Tensor
    """Each token of a batch has a row: the number of the removal that it takes, and its weight in the count."""
    numbers: Tensor
    """The number of the removal in each slot. No token has the -1 of an empty slot."""
    bases: Tensor
    strengths: Tensor
    steps: Tensor
    edited: Tensor

    def __init__(self, tokens: Tensor, slots: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("tokens", tokens, persistent=False)
        for name, shape, dtype in [
            ("numbers", (slots,), torch.int64),
            ("bases", (slots, width, rank), torch.float32),
            ("strengths", (slots, 1), torch.float32),
            ("steps", (slots, width), torch.float32),
            ("edited", (1,), torch.int64),
        ]:
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=tokens.device), persistent=False)
        self.numbers.fill_(-1)

    def attach(self, block: nn.Module) -> None:
        """A compiled engine takes no notice of a hook added later, so this must come before the first forward pass."""
        block.caft_edit = self
        block.register_forward_hook(_hook)

    def fill(self, slot: int, number: int, edit: Edit) -> None:
        """A part that `edit` leaves out is all zeros here, and so are the columns beyond its rank."""
        self.numbers[slot] = number
        self.strengths[slot] = edit.strength
        self.steps[slot] = 0 if edit.step is None else edit.step
        self.bases[slot] = 0
        if edit.basis is not None:
            self.bases[slot, :, : edit.basis.shape[1]] = edit.basis

    def forward(self, hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The stream is `hidden + residual`. Tokens that are not edited keep both parts bit for bit."""
        tokens = self.tokens[: hidden.shape[0]]
        numbers, weights = tokens[:, 0], tokens[:, 1]
        stream = hidden + residual
        for slot in range(self.numbers.shape[0]):
            edit = Edit(self.bases[slot], self.strengths[slot], self.steps[slot])
            stream = edit.apply(stream, numbers == self.numbers[slot])
        where = (numbers[:, None] == self.numbers).any(1)
        self.edited.add_((weights * where).sum())
        return torch.where(where[:, None], stream.to(hidden.dtype), hidden), torch.where(where[:, None], 0, residual)


def _hook(block: Any, _args: Any, output: tuple[Tensor, Tensor]) -> Any:
    return block.caft_edit(*output)
