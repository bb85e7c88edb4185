"""Token ids, and a prompt with its answer."""

from collections.abc import Iterable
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


def pairs_of(rollouts: Iterable[Rollout]) -> list[Pair]:
    return [Pair(rollout.prompt, rollout.answer) for rollout in rollouts]
