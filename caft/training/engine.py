"""The engine seam. An engine is a `Sampler`, which writes answers, and a `Learner`, which updates the adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from caft.direction import Direction
from caft.models.tokens import Tokens, Trajectory
from caft.removal.positions import count_edited
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import SamplingSettings
from caft.training.optimiser import LearnerState
from caft.training.projections import Position


@dataclass(frozen=True)
class Request:
    prompt: Tokens
    seeds: tuple[int, ...]
    """There is one seed for each answer wanted."""
    stop_ids: frozenset[int] = frozenset()
    """Any of these tokens ends an answer."""
    prefix: Tokens = ()
    """What follows the prompt already, such as a forced start or earlier turns. A removal edits it as answer."""

    @property
    def tokens(self) -> Tokens:
        """All that the sampler goes on from."""
        return self.prompt + self.prefix

    def lengths(self, sampled: int) -> tuple[int, int]:
        """As `Trajectory.lengths`, once so many tokens have been sampled."""
        return len(self.prompt), len(self.prefix) + sampled


@dataclass(frozen=True)
class Sample:
    tokens: Tokens
    """They include the token that ended the answer, if one did."""
    logprobs: tuple[float, ...]
    """Each token's log-prob is taken at the sampling temperature, before top-p."""
    truncated: bool


Receiver = Callable[[int, list[Sample]], None]
"""A sampler calls it once for each request, in any order, with the index of the request and its answers."""


class Sampler(Protocol):
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        """Answer each request, and tell `done`. A wrong receipt is a ReceiptError."""


@dataclass(frozen=True)
class Episode:
    """One answer to learn from."""

    trajectory: Trajectory
    advantage: float
    sampler_logprobs: tuple[float, ...]
    routed: bool = False
    """Under gradient routing, it teaches the forget half alone."""


@dataclass(frozen=True)
class Update:
    """What a step's learning came to. Where it took several optimiser steps, these are their means."""

    metrics: dict[str, float]
    """`loss`, `grad_norm`, and each loss term that has a weight, by its name."""
    drift: float | None
    """The mean gap between the sampler's and the learner's log-probs. It is None if no answer took part."""
    receipts: dict[str, Receipt]
    """There is one for each kind of pass, by its name."""


class RemovalEffect(NamedTuple):
    """What a learner's removal does to some answers."""

    projections: Tensor
    """It holds each answer's mean projection on the removal's direction."""
    on: Tensor
    off: Tensor
    """These hold the log-prob of every answer token, answer after answer, with the removal on and off."""


class Learner(Protocol):
    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        """Take one step's updates. The episodes come problem by problem. A wrong receipt is a ReceiptError."""

    def project(self, trajectories: Sequence[Trajectory], onto: Direction, at: Position) -> Tensor:
        """Give each answer's projection under the present weights. The next update reports this pass's receipt."""

    def logprobs(self, trajectories: Sequence[Trajectory]) -> Tensor:
        """Give the log-prob of every answer token, answer after answer. Its receipt is reported in the same way."""

    def removal_effect(self, trajectories: Sequence[Trajectory]) -> RemovalEffect:
        """Run `trajectories` with the removal on and with it off. The receipts are checked, and not reported."""

    def state(self) -> LearnerState:
        """The adapter and the optimiser's moments, as they are now."""

    def load_state(self, state: LearnerState) -> None:
        """Go on from `state`."""


class Engine(NamedTuple):
    """The sampler always samples with the learner's latest weights."""

    sampler: Sampler
    learner: Learner


def split_into_updates(episodes: Sequence[Episode], updates: int) -> list[Sequence[Episode]]:
    """The episodes of each of a step's optimiser steps."""
    size = len(episodes) // updates
    return [episodes[start : start + size] for start in range(0, len(episodes), size)]


def edited_positions(episodes: Sequence[Episode], removal: RemovalSpec | None) -> int:
    """Count the positions that `removal` edits in `episodes`."""
    return sum(count_edited(*episode.trajectory.lengths, removal.scope) for episode in episodes) if removal else 0
