"""The largest components of some texts' activations, which a direction and its control can keep clear of."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from caft.models.streams import read_streams
from caft.models.texts import Encoded
from caft_probes.linalg import top_components

MOST_TOKENS = 8192


def texts_to_spare_by(*sides: Sequence[Encoded]) -> list[Encoded]:
    """Take texts at even steps through each side, with all their tokens, up to about `MOST_TOKENS` in all."""
    step = math.ceil(sum(len(text.tokens) for side in sides for text in side) / MOST_TOKENS)
    return [Encoded(text.tokens, 0) for side in sides for text in side[::step]]


def spared_components(model: nn.Module, texts: list[Encoded], blocks: Sequence[int], count: int) -> dict[int, Tensor]:
    """Give each block's as [width, count], or nothing if `count` is 0. They are uncentred, so they take in the mean."""
    if not count:
        return {}
    streams = read_streams(model, texts, blocks)
    return {block: top_components(torch.cat(states).double(), count) for block, states in streams.items()}
