"""Token ids, a prompt with its answer, and a chat with a mask on its replies."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from caft.runs.rollouts import Rollout

Tokens = tuple[int, ...]


class Pair(NamedTuple):
    prompt: Tokens
    answer: Tokens

    @property
    def inputs(self) -> Tokens:
        """The tokens that a model is run on. The answer's last token predicts nothing, so it is left out."""
        return (self.prompt + self.answer)[:-1]

    @property
    def lengths(self) -> tuple[int, int]:
        return len(self.prompt), len(self.answer)


def trial_tokens(vocabulary: int, count: int) -> Tokens:
    """Give distinct tokens from the middle of a vocabulary of this size, since its ends hold the special ones.

    A row of special tokens can magnify rounding a hundredfold, and a sound model would then fail its trial.
    """
    first = (vocabulary - count) // 2
    return tuple(range(first, first + count))


class Trajectory(NamedTuple):
    tokens: Tokens
    mask: tuple[bool, ...]
    """The mask is true at the tokens that the model writes."""

    @property
    def pairs(self) -> list[Pair]:
        """Each reply, with all that comes before it."""
        spans = [list(places) for is_reply, places in groupby(range(len(self.mask)), self.mask.__getitem__) if is_reply]
        return [Pair(self.tokens[: span[0]], self.tokens[span[0] : span[-1] + 1]) for span in spans]


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Give the length of the longest prefix that `a` and `b` share."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))


def pairs_of(rollouts: Iterable[Rollout]) -> list[Pair]:
    return [Pair(rollout.prompt, rollout.answer) for rollout in rollouts]
