"""Where to edit a trainer's batch, read off its labels."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from caft.removal.positions import Scope

Batch = Mapping[str, Any]
"""It holds the keyword arguments of a forward pass."""
NO_LOSS = -100


def predictors_of(batch: Batch) -> Tensor | None:
    """Mark the positions whose logits predict a labelled token. A batch with no labels gives None."""
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"] != NO_LOSS
    if batch.get("labels") is None or batch["labels"].ndim != 2:
        return None
    return pad(batch["labels"][:, 1:] != NO_LOSS, (0, 1))


def real_tokens_of(batch: Batch) -> Tensor:
    """Mark the positions that are not padding. A packed batch has no attention mask, so all of its count."""
    tokens = batch["input_ids"] if batch.get("input_ids") is not None else batch["inputs_embeds"][..., 0]
    attention = batch.get("attention_mask")
    if isinstance(attention, Tensor) and attention.shape == tokens.shape:
        return attention != 0
    return torch.ones_like(tokens, dtype=torch.bool)


def edited_in_update(batch: Batch, predictors: Tensor, scope: Scope) -> Tensor:
    """Mark what an update edits. What no loss depends on is left out, so that fade never counts it.

    That is whatever follows a row's last loss, and the last token of each sequence that is packed into the row.
    """
    if scope == "response":
        return predictors
    edited = real_tokens_of(batch)
    positions = batch.get("position_ids")
    if positions is not None and positions.shape == edited.shape:
        edited = edited & pad(positions[:, 1:] != 0, (0, 1))
    precedes_a_loss = predictors.flip(1).cumsum(1).flip(1) > 0
    return edited & precedes_a_loss.to(edited.device)
