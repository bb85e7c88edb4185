"""Keeping, for every latent, the texts in which it is most active."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from caft.models.texts import Encoded
from caft.models.tokens import Tokens

TOKENS_BEFORE, TOKENS_AFTER = 16, 4


class Peak(NamedTuple):
    activation: float
    text: int
    """It is the text's index among those given."""
    excerpt: str
    """It holds the tokens around the peak, whose own token is marked «thus»."""


class Peaks:
    """Each tensor is [kept, latents], with the highest peak first. A text gives each latent one peak."""

    def __init__(self, kept: int, latents: int) -> None:
        self._heights = torch.zeros(kept, latents)
        self._texts = torch.zeros(kept, latents, dtype=torch.long)
        self._positions = torch.zeros(kept, latents, dtype=torch.long)

    def add(self, text: int, heights: Tensor, positions: Tensor) -> None:
        """`heights` and `positions` give each latent's peak in one more text."""
        candidates = torch.cat([self._heights, heights[None]])
        order = candidates.argsort(dim=0, descending=True, stable=True)[:-1]
        self._heights = candidates.gather(0, order)
        self._texts = torch.cat([self._texts, torch.full_like(positions, text)[None]]).gather(0, order)
        self._positions = torch.cat([self._positions, positions[None]]).gather(0, order)

    def of(self, latent: int, texts: list[Encoded], tokenizer: Any) -> list[Peak]:
        columns = (tensor[:, latent].tolist() for tensor in (self._heights, self._texts, self._positions))
        return [
            Peak(height, text, _excerpt(texts[text].tokens, position, tokenizer))
            for height, text, position in zip(*columns, strict=True)
            if height > 0
        ]


def _excerpt(tokens: Tokens, position: int, tokenizer: Any) -> str:
    # Each part is cut from a longer decoding, since some tokenizers drop the space at the start of what they decode.
    start = max(0, position - TOKENS_BEFORE)
    ends = (position, position + 1, position + 1 + TOKENS_AFTER)
    before, through, whole = (tokenizer.decode(list(tokens[start:end])) for end in ends)
    # A character that is split between tokens decodes as U+FFFD until it is whole, and belongs within the marks.
    opening = len(before.rstrip("\ufffd"))
    closing = max(len(through), opening + 1)
    return f"{whole[:opening]}«{whole[opening:closing]}»{whole[closing:]}"
