"""The edit at one of vLLM's blocks, in which every token of a batch may take a different removal, or none.

It is traced once and replayed, so it holds tensor operations only, on buffers that are filled in place and never move.
"""

from typing import Any

import torch
from torch import Tensor, nn

from caft.removal.spec import component


class BlockEdit(nn.Module):
    """Row n of each table is the removal numbered n. Row 0 is no removal."""

    tokens: Tensor
    """[most tokens in a batch, 2]: the removal that each takes, and how much it adds to the count."""
    used: Tensor
    bases: Tensor
    strengths: Tensor
    steps: Tensor
    edited: Tensor

    def __init__(self, tokens: Tensor, removals: int, rank: int, width: int) -> None:
        super().__init__()
        self.register_buffer("tokens", tokens, persistent=False)
        for name, shape, dtype in [
            ("used", (removals + 1,), torch.bool),
            ("bases", (removals + 1, rank, width), torch.float32),
            ("strengths", (removals + 1, 1), torch.float32),
            ("steps", (removals + 1, width), torch.float32),
            ("edited", (1,), torch.int64),
        ]:
            self.register_buffer(name, torch.zeros(shape, dtype=dtype, device=tokens.device), persistent=False)

    def attach(self, block: nn.Module) -> None:
        """A compiled engine takes no notice of a hook added later, so this must come before the first forward pass."""
        block.caft_edit = self
        block.register_forward_hook(_hook)

    def fill(self, number: int, basis: list[list[float]], strength: float, step: list[float]) -> None:
        self.used[number] = True
        self.bases[number, : len(basis)] = torch.tensor(basis, dtype=torch.float32)
        self.strengths[number] = strength
        self.steps[number] = torch.tensor(step, dtype=torch.float32)

    def forward(self, hidden: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The stream is `hidden + residual`. Tokens that are not edited keep both parts bit for bit."""
        tokens = self.tokens[: hidden.shape[0]]
        numbers, weights = tokens[:, 0], tokens[:, 1]
        where = self.used[numbers]
        self.edited.add_((weights * where).sum())
        stream = hidden + residual
        change = self.steps[numbers] - self.strengths[numbers] * component(stream, self.bases[numbers])
        return (
            torch.where(where[:, None], (stream + change).to(hidden.dtype), hidden),
            torch.where(where[:, None], 0, residual),
        )


def _hook(block: Any, _args: Any, output: tuple[Tensor, Tensor]) -> Any:
    return block.caft_edit(*output)
