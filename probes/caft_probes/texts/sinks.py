"""What a fit on texts keeps clear of: the attention sinks, and the top components that all other tokens share.

A real model makes a sink of a text's first token, of any repeats of it, and of some others such as an end of text. A
sink's activation is much the same in every text, and can be a hundred times as long as the rest: one swamps a mean.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from caft.errors import CaftError
from caft.models.texts import Encoded
from caft.models.user_model import read_streams
from caft.removal.anatomy import text_config
from caft_probes.linalg import top_components

HUGE = 3
"""A sink's activation is over this many times the usual length. In SmolLM2 and GPT-2, other tokens' reach 2.4 times."""
ONLY_SINKS = "only attention sinks are read, such as a first token, whose huge activation is alike in all texts"
_SAMPLE_TOKENS = 16

MOST_TOKENS = 8192


class Sinks:
    """The usual length is measured on tokens from across the vocabulary, since a user's texts may be mostly sinks."""

    def __init__(self, model: nn.Module, blocks: Sequence[int]) -> None:
        spacing = text_config(model).vocab_size / (_SAMPLE_TOKENS + 1)
        sample = Encoded(tuple(int(spacing * (index + 1)) for index in range(_SAMPLE_TOKENS)), 0)
        streams = read_streams(model, [sample], blocks)
        self._limits = {block: HUGE * float(states.norm(dim=1).median()) for block, (states,) in streams.items()}

    def is_ordinary(self, block: int, states: Tensor) -> Tensor:
        """Give a mask of the `states` [positions, width] that are no sinks."""
        return states.norm(dim=1) <= self._limits[block]

    def ordinary(self, block: int, states: Tensor) -> Tensor:
        return states[self.is_ordinary(block, states)]

    def ordinary_mean(self, block: int, states: Tensor) -> Tensor:
        """Give [1, width], or [0, width] if all the states are sinks."""
        ordinary = self.ordinary(block, states)
        return ordinary.mean(0, keepdim=True) if len(ordinary) else ordinary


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
    # A token before the positions that are read has the side -1.
    by_text = [[-1] * text.first + [side] * text.positions for side, sample in enumerate(samples) for text in sample]
    side_of_row = torch.cat([torch.tensor(sides) for sides in by_text])
    spared = {}
    for block in blocks:
        rows = torch.cat([states for side in streams for states in side[block]]).double()
        is_ordinary = sinks.is_ordinary(block, rows)
        of_sinks = _direction_of(rows[~is_ordinary])
        ordinary = _without_contrast(rows[is_ordinary], side_of_row[is_ordinary])
        if count and count >= len(ordinary):
            raise CaftError(f"spare is {count}, and the texts have only {len(ordinary)} tokens that are no sinks")
        spared[block] = torch.cat([of_sinks, top_components(without(ordinary, of_sinks), count)], 1)
    return spared


def without(rows: Tensor, basis: Tensor) -> Tensor:
    return rows - rows @ basis @ basis.T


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
