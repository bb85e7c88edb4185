"""Token ids, and the trajectory: an episode's tokens, with a mask of those that the model wrote."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

from caft.environment.base import with_gaps
from caft.runs.rollouts import Rollout

Tokens = tuple[int, ...]


@dataclass(frozen=True)
class Trajectory:
    """A loss takes the masked tokens. A removal edits from the first prompt's last token to the end, gaps included."""

    tokens: Tokens
    mask: tuple[bool, ...]
    """The mask is true at the tokens that the model wrote. Nothing predicts the first token, so it is false there."""

    @classmethod
    def of(cls, prompt: Tokens, answer: Tokens, gaps: Sequence[tuple[int, Tokens]] = ()) -> "Trajectory":
        """`answer` is what the model wrote. Any of the `gaps` that none of it follows is left out."""
        inner = [(place, tuple(result)) for place, result in gaps if place < len(answer)]
        mask = with_gaps((True,) * len(answer), [(place, (False,) * len(result)) for place, result in inner])
        return cls((*prompt, *with_gaps(tuple(answer), inner)), (False,) * len(prompt) + mask)

    def up_to(self, count: int) -> "Trajectory":
        """The trajectory as far as the model's first `count` tokens."""
        written = [place + 1 for place, is_own in enumerate(self.mask) if is_own][:count]
        end = written[-1] if written else len(self.prompt)
        return Trajectory(self.tokens[:end], self.mask[:end])

    @cached_property
    def prompt(self) -> Tokens:
        """The tokens before the first that the model wrote."""
        return self.tokens[: (*self.mask, True).index(True)]

    @cached_property
    def answer(self) -> Tokens:
        """The tokens that the model wrote, without the gaps between its turns."""
        return tuple(compress(self.tokens, self.mask))

    @property
    def inputs(self) -> Tokens:
        """The tokens that a model is run on. The last token predicts nothing, so it is left out."""
        return self.tokens[:-1]

    @property
    def lengths(self) -> tuple[int, int]:
        """The lengths of the first prompt and of all that follows it, which decide what a removal edits."""
        return len(self.prompt), len(self.tokens) - len(self.prompt)


def trajectory_of(rollout: Rollout) -> Trajectory:
    return Trajectory.of(rollout.prompt, rollout.answer, rollout.gaps)


def trajectories_of(rollouts: Iterable[Rollout]) -> list[Trajectory]:
    return list(map(trajectory_of, rollouts))


def trial_tokens(vocabulary: int, count: int) -> Tokens:
    """Give distinct tokens from the middle of a vocabulary of this size, since its ends hold the special ones.

    A row of special tokens can magnify rounding a hundredfold, and a sound model would then fail its trial.
    """
    first = (vocabulary - count) // 2
    return tuple(range(first, first + count))


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Give the length of the longest prefix that `a` and `b` share."""
    for index, (x, y) in enumerate(zip(a, b, strict=False)):
        if x != y:
            return index
    return min(len(a), len(b))
