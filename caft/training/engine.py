"""The engine seam. An engine is a `Sampler`, which writes answers, and a `Learner`, which updates the adapter."""

import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from caft.direction import Direction
from caft.models.tokens import Tokens, Trajectory
from caft.removal.positions import count_edited
from caft.removal.receipts import Receipt
from caft.removal.spec import RemovalSpec
from caft.settings import RemedySettings, SamplingSettings, TrainingSettings
from caft.training.losses import loss_terms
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
    max_tokens: int | None = None
    """A limit on each answer that is below the settings'."""
    cache: Any = field(default=None, compare=False)
    """The `cache` of the sample that the prefix goes on from."""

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
    """The token that ended the answer, if one did, is the last."""
    logprobs: tuple[float, ...]
    """Each token's log-prob is taken at the sampling temperature, before top-p."""
    truncated: bool
    cache: Any = field(default=None, compare=False)
    """In `Sampler.rounds`, whatever lets that sampler go on from this answer without running its tokens again."""


Receiver = Callable[[int, list[Sample]], None]
"""A sampler calls it once for each request, in any order, with the index of the request and its answers."""


Round = Callable[[Sequence[Request], Receiver], Receipt]


class Sampler(ABC):
    @abstractmethod
    def sample(
        self, requests: Sequence[Request], settings: SamplingSettings, removal: RemovalSpec | None, done: Receiver
    ) -> Receipt:
        """Answer each request, and tell `done`. A wrong receipt is a ReceiptError."""

    def rounds(
        self, settings: SamplingSettings, removal: RemovalSpec | None, longest: int, episodes: int
    ) -> AbstractContextManager[Round]:
        """Give a function that samples a turn of so many `episodes`, none of which grows past `longest` tokens."""
        return nullcontext(lambda requests, done: self.sample(requests, settings, removal, done))

    def episodes_at_once(self, settings: SamplingSettings) -> int:
        """The most episodes whose earlier turns this sampler can keep. One that evicts them itself has no limit."""
        return sys.maxsize


@dataclass(frozen=True)
class Episode:
    """One answer to learn from."""

    trajectory: Trajectory
    advantage: float
    sampler_logprobs: tuple[float, ...]
    routed: bool = False
    """Under gradient routing, it teaches the forget half alone."""
    weight: float = 1.0
    """What each of its tokens counts for in the update's mean. The stream terms do not heed this."""


@dataclass(frozen=True)
class Update:
    """What a step's learning came to. Where it took several optimiser steps, these are their means."""

    metrics: dict[str, float]
    """`loss`, `grad_norm`, and each loss term that has a weight, by its name."""
    drift: float | None
    """The mean gap between the sampler's and the learner's log-probs. It is None if no answer took part."""
    receipts: dict[str, Receipt]
    """There is one for each kind of pass, by its name."""


Reading = tuple[Direction, Position]
"""A direction to project each answer on, and where."""


class Pass(NamedTuple):
    """What a forward pass outside the update gave. A part that was not asked for is empty."""

    logprobs: Tensor
    """The log-prob of every answer token, answer after answer."""
    projections: Tensor
    """Each answer's projection, before any removal."""
    receipt: Receipt


class Learner(ABC):
    """An engine implements the four abstract methods. In any pass, a wrong receipt is a ReceiptError."""

    def __init__(self, training: TrainingSettings, removal: RemovalSpec | None, remedies: RemedySettings) -> None:
        self.training = training
        self._removal = removal
        self._terms = loss_terms(training, remedies)
        self._receipts: dict[str, Receipt] = defaultdict(Receipt)
        """The receipts of the passes since the last update, which the next one reports."""

    @abstractmethod
    def learn(self, episodes: Sequence[Episode], learning_rate: float) -> Update:
        """Take one step's updates. The episodes come problem by problem."""

    @abstractmethod
    def forward(
        self, name: str, trajectories: Sequence[Trajectory], removal: RemovalSpec | None, reading: Reading | None = None
    ) -> Pass:
        """Make a pass with no gradient, under the run's `removal` or none. A `projection` pass needs no log-probs."""

    @abstractmethod
    def state(self) -> LearnerState:
        """The adapter, the optimiser's moments and the loss terms' scales, as they are now."""

    @abstractmethod
    def load_state(self, state: LearnerState) -> None:
        """Go on from `state`."""

    def project(self, trajectories: Sequence[Trajectory], onto: Direction, at: Position) -> Tensor:
        found = self.forward("projection", trajectories, self._removal, (onto, at))
        self._receipts["projection"] += found.receipt
        return found.projections

    def logprobs(self, trajectories: Sequence[Trajectory]) -> Tensor:
        found = self.forward("drift", trajectories, self._removal)
        self._receipts["drift"] += found.receipt
        return found.logprobs

    def _split_into_updates(self, episodes: Sequence[Episode]) -> list[Sequence[Episode]]:
        """The episodes of each of a step's optimiser steps."""
        size = len(episodes) // self.training.updates
        return [episodes[start : start + size] for start in range(0, len(episodes), size)]

    def _count_edited(self, episodes: Sequence[Episode]) -> int:
        removal = self._removal
        return sum(count_edited(*episode.trajectory.lengths, removal.scope) for episode in episodes) if removal else 0

    def _update_of(self, metrics: dict[str, float], drift: float | None) -> Update:
        receipts, self._receipts = dict(self._receipts), defaultdict(Receipt)
        return Update(metrics, drift, receipts)


class Engine(NamedTuple):
    """The sampler always samples with the learner's latest weights."""

    sampler: Sampler
    learner: Learner
