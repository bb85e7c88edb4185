"""The output head, a part at a time, so that logits for a whole batch never exist."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from caft.models.devices import prepacked, product

TOKENS_AT_ONCE = 2048
ROWS_THAT_FILL_A_CACHE = 512
LOGITS_AT_ONCE = 2**23
FEWEST_POSITIONS = 128  # Below this, a chunk's time goes into reading the weight.


@dataclass(frozen=True)
class Head:
    """`logits = states @ weight.T + bias`. With no weight, the states are logits already."""

    weight: Tensor | None = None
    bias: Tensor | None = None

    def logits(self, states: Tensor) -> Tensor:
        if self.weight is None:
            return states.to(torch.float32, copy=True)
        return product(states.to(self.weight.dtype), self.weight, self.bias).float()

    def logprobs(self, states: Tensor, rows: Tensor, tokens: Tensor, temperature: float = 1.0) -> Tensor:
        """Give log p(tokens[i]) at states[rows[i]], in float32. Many tokens may share a row."""
        needs_gradient = torch.is_grad_enabled() and states.requires_grad
        return _LogProbs.apply(states, rows, tokens, self, temperature, needs_gradient)

    def kl(self, targets: Tensor, states: Tensor) -> Tensor:
        """Give KL(p at targets[i] ‖ p at states[i]) over the whole vocabulary. No gradient reaches `targets`."""
        return _Divergence.apply(states, targets, self, torch.is_grad_enabled() and states.requires_grad)

    def parts(self, rows: int) -> Iterator[tuple[int, "Head"]]:
        """Yield a head for each stretch of the vocabulary, with its first token. Few `rows` take longer stretches."""
        if self.weight is None:
            yield 0, self
            return
        size = TOKENS_AT_ONCE * max(1, ROWS_THAT_FILL_A_CACHE // max(1, rows))
        for first in range(0, len(self.weight), size):
            own = slice(first, first + size)
            yield first, Head(self.weight[own], None if self.bias is None else self.bias[own])

    def positions_at_once(self, states: Tensor) -> int:
        vocabulary = states.shape[1] if self.weight is None else len(self.weight)
        return max(FEWEST_POSITIONS, LOGITS_AT_ONCE // vocabulary)

    def for_sampling(self) -> "Head":
        return self if self.weight is None else Head(prepacked(self.weight), self.bias)

    def in_float32(self) -> "Head":
        weight = None if self.weight is None else self.weight.float()
        bias = None if self.bias is None else self.bias.float()
        return Head(weight, bias)

    def embed(self, tokens: Tensor, width: int) -> Tensor:
        """Give the gradient of each token's logit with respect to the state."""
        if self.weight is None:
            return torch.nn.functional.one_hot(tokens, width).float()
        return self.weight[tokens].float()

    def mix(self, coefficients: Tensor) -> Tensor:
        """Give the gradient of `coefficients · logits` with respect to the state."""
        if self.weight is None:
            return coefficients
        return product(coefficients.to(self.weight.dtype), self.weight.T).float()


def as_weights(logits: Tensor, temperature: float = 1.0) -> Tensor:
    """Overwrite `logits`, none of which is above 0, with exp(logits / temperature). A CPU's exp2 is the faster by far.

    Far tails would be subnormal numbers, which slow a CPU's matmul a hundredfold and change no sum.
    """
    return logits.mul_(math.log2(math.e) / temperature).clamp_(min=-86).exp2_()


class _LogProbs(torch.autograd.Function):
    """d log p(t) / d state = (W[t] - Σ p(v) W[v]) / temperature.

    The vocabulary is taken a part at a time, with running sums, so that the head's weight is read once for all rows.
    The sum above is as small as a state, so it is taken while the logits are at hand and nothing is recomputed. It is
    kept relative to W[pivot], where the pivot is one of the row's `tokens`: if that has p near 1, the difference would
    otherwise be lost in bfloat16.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, rows: Tensor, tokens: Tensor, head: Head, temperature: float, needs_gradient: bool
    ) -> Tensor:
        pivots = tokens.new_zeros(len(states)).scatter_reduce_(0, rows, tokens, "amax")
        chosen = torch.zeros(len(rows), device=states.device)
        top = torch.full((len(states), 1), torch.finfo(torch.float32).min, device=states.device)
        # The pivot's weight, that of all other tokens, and their sum of W are relative to the top logit so far.
        of_pivot, rest = torch.zeros_like(top), torch.zeros_like(top)
        mixed = torch.zeros_like(states, dtype=torch.float32) if needs_gradient else None
        for first, part in head.parts(len(states)):
            logits = part.logits(states)
            columns, is_here = _columns(tokens, first, logits)
            chosen = torch.where(is_here, logits[rows, columns], chosen)
            before, top = top, torch.maximum(top, logits.amax(1, keepdim=True))
            decay, weights = as_weights(before - top, temperature), as_weights(logits.sub_(top), temperature)

            columns, is_here = _columns(pivots[:, None], first, logits)
            found = weights.gather(1, columns)
            weights.scatter_(1, columns, found * ~is_here)
            of_pivot = torch.where(is_here, found, of_pivot * decay)
            rest = rest * decay + weights.sum(1, keepdim=True)
            if mixed is not None:
                mixed = part.mix(weights).addcmul_(mixed, decay)
        if mixed is not None:
            offsets = (mixed - rest * head.embed(pivots, states.shape[1])) / (of_pivot + rest)
            ctx.save_for_backward(rows, tokens, pivots, offsets)
            ctx.head, ctx.temperature = head, temperature
        return (chosen - top[rows, 0]) / temperature - (of_pivot - 1 + rest).log1p()[rows, 0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, tokens, pivots, offsets = ctx.saved_tensors
        width = offsets.shape[1]
        gradients = ctx.head.embed(tokens, width) - ctx.head.embed(pivots[rows], width) - offsets[rows]
        states_grad = torch.zeros_like(offsets).index_add_(0, rows, gradients * (upstream / ctx.temperature)[:, None])
        return states_grad, None, None, None, None, None


def _columns(tokens: Tensor, first: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Give the nearest column for each token among `logits`, which begin at `first`, and whether it is its own."""
    columns = (tokens - first).clamp_(0, logits.shape[1] - 1)
    return columns, columns == tokens - first


class _Divergence(torch.autograd.Function):
    """d KL(target ‖ p) / d state = Σ (p(v) - target(v)) W[v], which is also taken while the logits are at hand."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, targets: Tensor, head: Head, needs_gradient: bool) -> Tensor:
        chunk = head.positions_at_once(states)
        divergences = []
        gradients = []
        for own, target in zip(states.split(chunk), targets.split(chunk), strict=True):
            logprobs = head.logits(own).log_softmax(1)
            target_logprobs = head.logits(target).log_softmax(1)
            gaps = target_logprobs - logprobs
            target_probs = as_weights(target_logprobs)
            divergences.append(gaps.mul_(target_probs).sum(1))
            if needs_gradient:
                gradients.append(head.mix(as_weights(logprobs).sub_(target_probs)))
        if needs_gradient:
            ctx.save_for_backward(torch.cat(gradients))
        return torch.cat(divergences)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (gradients,) = ctx.saved_tensors
        return gradients * upstream[:, None], None, None, None
