"""What a direction and its control keep at right angles to: the attention sinks, and what all other tokens share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from caft.errors import CaftError
from caft.models.streams import read_streams
from caft.models.texts import Encoded
from caft_probes.linalg import top_components
from caft_probes.sinks import Sinks

MOST_TOKENS = 8192


def spared_vectors(
    model: nn.Module, sinks: Sinks, sides: Sequence[Sequence[Encoded]], blocks: Sequence[int], count: int
) -> dict[int, Tensor]:
    """Give each block's orthonormal columns: the sinks' direction if the texts have sinks, then `count` components.

    A removal that has even a small part along a sink changes it by more than a whole ordinary activation. The
    components are the other tokens' largest, and are uncentred, so they take in the mean.
    """
    step = math.ceil(sum(len(text.tokens) for side in sides for text in side) / MOST_TOKENS)
    samples = [side[::step] for side in sides]
    streams = [read_streams(model, [Encoded(text.tokens, 0) for text in sample], blocks) for sample in samples]
    side_of_row = torch.cat([_sides_of(text, side) for side, sample in enumerate(samples) for text in sample])
    spared = {}
    for block in blocks:
        rows = torch.cat([states for side in streams for states in side[block]]).double()
        is_ordinary = sinks.is_ordinary(block, rows)
        of_sinks = _direction_of(rows[~is_ordinary])
        ordinary = _without_contrast(rows[is_ordinary], side_of_row[is_ordinary])
        if count and count >= len(ordinary):
            raise CaftError(f"spare is {count}, and the texts have only {len(ordinary)} tokens that are no sinks")
        components = top_components(without(ordinary, of_sinks), count) if count else rows.T[:, :0]
        spared[block] = torch.cat([of_sinks, components], 1)
    return spared


def without(rows: Tensor, basis: Tensor) -> Tensor:
    return rows - rows @ basis @ basis.T


def _sides_of(text: Encoded, side: int) -> Tensor:
    """Give each token's side, or -1 for one before the positions that are read."""
    return torch.tensor([-1] * text.first + [side] * text.positions)


def _direction_of(sinks: Tensor) -> Tensor:
    """Give [width, 1], or [width, 0] if there are no sinks."""
    return nn.functional.normalize(sinks.sum(0), dim=0)[:, None] if len(sinks) else sinks.T


def _without_contrast(rows: Tensor, side_of_row: Tensor) -> Tensor:
    """Move each side to their common mean. A strong contrast would else be among the components, and be lost."""
    is_read = side_of_row >= 0
    moved = rows.clone()
    for side in side_of_row[is_read].unique():
        moved[side_of_row == side] += rows[is_read].mean(0) - rows[side_of_row == side].mean(0)
    return moved
