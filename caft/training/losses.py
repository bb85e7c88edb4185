"""GRPO's formulas, as verl has them, and the terms that are added to its loss in every learner.

A new term is a subclass of `TokenTerm` or `StreamTerm`, which `loss_terms` builds from its setting. Fade and the
logged KL are plain means under every `loss_type`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from caft.direction import Direction
from caft.errors import CaftError, RunError
from caft.removal.anatomy import reading_streams
from caft.removal.formula import component
from caft.removal.spec import RemovalSpec
from caft.runs.rollouts import Rollout
from caft.settings import RemedySettings, TrainingSettings

ByBlock = dict[str, dict[int, Any]]
"""For each stream term's name, a number or a tensor at each block."""


def group_advantages(rewards_PA: Tensor, spread: float | None = None) -> Tensor:
    """(reward - mean) / `spread` among each prompt's answers. The default is their sample standard deviation + 1e-6."""
    if not rewards_PA.isfinite().all():
        raise RunError("a reward is NaN or infinite")
    # Measured from the group's first, equal rewards are exactly 0: no rounding is left for the division to blow up.
    rewards_PA = rewards_PA.double() - rewards_PA[:, :1].double()
    centred_PA = rewards_PA - rewards_PA.mean(1, keepdim=True)
    return (centred_PA / (spread or rewards_PA.std(1, keepdim=True) + 1e-6)).float()


def answer_weights(rollouts: Sequence[Rollout], training: TrainingSettings, max_tokens: int) -> list[float]:
    """Weigh each answer of a step so that an update's weighted mean over its tokens is TRL's loss of `loss_type`."""
    lengths_UA = torch.tensor([len(each.answer) for each in rollouts], dtype=torch.float64).view(training.updates, -1)
    truncated_UA = torch.tensor([each.truncated for each in rollouts]).view_as(lengths_UA)
    kept_UA = ~(truncated_UA & training.mask_truncated_completions)
    answers = lengths_UA.shape[1]
    divisors = {
        "dapo": (lengths_UA * kept_UA).sum(1, keepdim=True),
        "grpo": answers * lengths_UA,
        "dr_grpo": torch.tensor(answers * max_tokens),
    }
    return (kept_UA * lengths_UA.sum(1, keepdim=True) / divisors[training.loss_type].clamp(min=1)).flatten().tolist()


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, training: TrainingSettings) -> Tensor:
    """PPO's clipped objective, with the loss of a negative advantage capped at `dual_clip` times its size."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    below, above = training.clip_range
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - below, 1 + above))
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * training.dual_clip), loss)


def low_variance_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = reference - policy: never negative, and KL(policy || reference) on average."""
    gap = (reference_logprobs - logprobs).clamp(-20, 20)
    return (gap.exp() - gap - 1).clamp(-10, 10)


@dataclass(frozen=True)
class LossTerm(ABC):
    """A mean over an update's tokens, which is added to the loss at a `weight`. At 0 it costs nothing."""

    weight: float
    name: ClassVar[str]
    """The key of the mean, before its weight, in a step's metrics."""


class TokenTerm(LossTerm):
    """A function of the log-probs, averaged over the tokens that the model wrote."""

    needs_reference: ClassVar[bool] = False

    @abstractmethod
    def per_token(self, logprobs: Tensor, reference: Tensor | None) -> Tensor:
        """`reference` holds the log-probs of the run's start, if the term `needs_reference`."""


class StreamTerm(LossTerm):
    """A positive function of the stream at the removal's blocks, before the edit, averaged over the edited positions.

    At each block it is divided by its mean on the first batch, c₀, and then the blocks are averaged.
    A checkpoint keeps each c₀ in a JSON file of the term's name.
    """

    @abstractmethod
    def per_position(self, stream: Tensor, basis: Tensor) -> Tensor:
        """From `stream` [..., width] and the direction's `basis` [width, k], give one number for each position."""


class KlPenalty(TokenTerm):
    name = "kl"
    needs_reference = True

    def per_token(self, logprobs: Tensor, reference: Tensor | None) -> Tensor:
        assert reference is not None
        return low_variance_kl(logprobs, reference)


class Fade(StreamTerm):
    """Σ (q·h)²: a penalty on what the model writes along the direction, so that the removal is left nothing to do."""

    name = "fade"

    def per_position(self, stream: Tensor, basis: Tensor) -> Tensor:
        return component(stream, basis).square().sum(-1)


def loss_terms(training: TrainingSettings, remedies: RemedySettings) -> "LossTerms":
    return LossTerms([KlPenalty(training.kl_weight), Fade(remedies.fade)])


class LossTerms:
    """A run's terms, as one learner or worker adds them up. A micro-batch gives its *share* of each update's mean."""

    def __init__(self, terms: Iterable[LossTerm] = ()) -> None:
        self._terms = {term.name: term for term in terms if term.weight}
        self.of_tokens = [term for term in self._terms.values() if isinstance(term, TokenTerm)]
        self.of_streams = [term for term in self._terms.values() if isinstance(term, StreamTerm)]
        self.needs_reference = any(term.needs_reference for term in self.of_tokens)
        self.scales: ByBlock = {}
        """Each stream term's c₀, once that has been measured or read from a checkpoint."""
        self._totals = dict.fromkeys(self._terms, 0.0)
        self._observed: ByBlock = {}

    @property
    def lacks_scales(self) -> bool:
        return bool(self.of_streams) and not self.scales

    @contextmanager
    def observing(self, model: nn.Module, removal: RemovalSpec | None) -> Iterator[None]:
        """Have the stream terms see each pass. Enter this after the removal's hook, so that they read before it."""
        with ExitStack() as undo:
            for term in self.of_streams:
                assert removal and removal.mode == "remove"
                observe = partial(_observe, term, removal.direction)
                reading = reading_streams(model, removal.direction.blocks, observe, first=True)
                self._observed[term.name] = undo.enter_context(reading)
            yield

    def take_sums(self, mask: Tensor) -> ByBlock:
        """Sum what the latest pass gave over `mask`, in which n marks a position that n answers share."""

        def total(values: Tensor) -> Tensor:
            return (values.to(mask.device).masked_fill(mask == 0, 0) * mask).sum()  # Padding may hold NaN.

        return {name: {at: total(seen.pop(at)) for at in list(seen)} for name, seen in self._observed.items()}

    def measure_scales(self, sums: Sequence[ByBlock], edited: int) -> None:
        """Take each c₀ from the `sums` of a first batch's micro-batches, which have so many `edited` positions."""
        for name, blocks in sums[0].items():
            scales = {block: sum(float(part[name][block]) for part in sums) / edited for block in sorted(blocks)}
            if not all(scale > 0 for scale in scales.values()):
                raise RunError(f"{name} cannot be scaled: on the first batch its mean by block is {scales}")
            self.scales[name] = scales

    def add_token_terms(
        self, loss: Tensor, logprobs: Tensor, reference: Tensor | None, weights: Tensor, written: int, factor: int = 1
    ) -> Tensor:
        """As `add`, in an update of `written` tokens. The tokens' `weights` count in the loss, and not in the logs."""
        for term in self.of_tokens:
            values = term.per_token(logprobs, reference)
            loss = loss + term.weight * factor * ((values * weights).sum() / written)
            self._totals[term.name] += (values.sum() / written).item()
        return loss

    def stream_shares(self, sums: ByBlock, edited: float) -> dict[str, Any]:
        """The whole update has `edited` positions."""
        return {
            name: sum(by_block[at] / scale for at, scale in self.scales[name].items()) / (len(by_block) * edited)
            for name, by_block in sums.items()
        }

    def add(self, loss: Tensor, shares: Mapping[str, Tensor], factor: int = 1) -> Tensor:
        """Give `loss` with the `shares` added at their weights. The gradient will later be divided by `factor`."""
        for name, share in shares.items():
            if not share.requires_grad:
                raise CaftError(
                    f"{name} has no gradient: nothing at or below the direction's blocks is trained, "
                    "or checkpointing needs use_reentrant=False"
                )
            loss = loss + self._terms[name].weight * factor * share
            self._totals[name] += share.item()
        return loss

    def take_totals(self) -> dict[str, float]:
        """Give the sum of each term's shares since this was last asked."""
        totals, self._totals = self._totals, dict.fromkeys(self._terms, 0.0)
        return totals


def _observe(term: StreamTerm, direction: Direction, block: int, stream: Tensor) -> Tensor:
    return term.per_position(stream, direction[block].to(stream.device))
