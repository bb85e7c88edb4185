"""Telling attention sinks from ordinary tokens, by their huge activations.

A real model makes a sink of a text's first token, of any repeats of it, and of some others such as an end of text. A
sink's activation is much the same in every text, and can be a hundred times as long as the rest: one swamps a mean.
"""

from collections.abc import Sequence

from torch import Tensor, nn

from caft.models.streams import read_streams
from caft.models.texts import Encoded
from caft.removal.anatomy import text_config

HUGE = 3
"""A sink's activation is over this many times the usual length. In SmolLM2 and GPT-2, other tokens' reach 2.4 times."""
ONLY_SINKS = "only attention sinks are read, such as a first token, whose huge activation is alike in all texts"
_SAMPLE_TOKENS = 16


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
