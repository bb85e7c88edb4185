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
LABELS = ("labels", "shift_labels")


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


def faded_in(batch: Batch, scope: Scope) -> Tensor | None:
    """Mark the edited positions that a loss depends on, which are those that fade counts. It needs labels.

    That leaves out whatever follows a row's last loss, and the last token of each sequence that is packed into the row.
    """
    predictors = predictors_of(batch)
    if predictors is None or scope == "response":
        return predictors
    counted = real_tokens_of(batch)
    positions = batch.get("position_ids")
    if positions is not None and positions.shape == counted.shape:
        counted = counted & pad(positions[:, 1:] != 0, (0, 1))
    precedes_a_loss = predictors.flip(1).cumsum(1).flip(1) > 0
    return counted & precedes_a_loss.to(counted.device)


def with_labels_of(labelled: Batch, batch: Batch) -> Batch:
    """Give `batch` the labels of `labelled`, if it has none of its own and holds the same tokens."""
    ours, theirs = batch.get("input_ids"), labelled.get("input_ids")
    if predictors_of(batch) is not None or ours is None or theirs is None or not ours.equal(theirs.to(ours.device)):
        return batch
    return {**batch, **{key: labelled[key] for key in LABELS if key in labelled}}
