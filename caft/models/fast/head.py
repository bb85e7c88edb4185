"""The output head, a chunk of positions at a time, so that logits for a whole batch never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from caft.models.fast.cpu import prepacked, product

LOGITS_AT_ONCE = 2**23
FEWEST_POSITIONS = 128  # below this, a chunk's time goes into reading the weight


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
        """log p(tokens[i]) at states[rows[i]], in float32. Many tokens may share a row."""
        return _LogProbs.apply(
            states, rows, tokens, self, temperature, torch.is_grad_enabled() and states.requires_grad
        )

    def for_sampling(self) -> "Head":
        return self if self.weight is None else Head(prepacked(self.weight), self.bias)

    def in_float32(self) -> "Head":
        return Head(*(None if part is None else part.float() for part in (self.weight, self.bias)))

    def embed(self, tokens: Tensor, width: int) -> Tensor:
        """The gradient of each token's logit."""
        return (
            torch.nn.functional.one_hot(tokens, width).float() if self.weight is None else self.weight[tokens].float()
        )

    def mix(self, shares: Tensor) -> Tensor:
        """The gradient of `shares · logits`."""
        return shares if self.weight is None else (shares.to(self.weight.dtype) @ self.weight).float()


class _LogProbs(torch.autograd.Function):
    """d log p(t) / d state = (W[t] - Σ p(v) W[v]) / temperature.

    The sum is as small as a state, so it is taken while the logits are at hand and nothing is recomputed. It is kept
    relative to W[likeliest token]: where p is near 1, the difference would otherwise be lost in bfloat16.
    """

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, rows: Tensor, tokens: Tensor, head: Head, temperature: float, learning: bool
    ) -> Tensor:
        vocabulary = states.shape[1] if head.weight is None else len(head.weight)
        size = max(FEWEST_POSITIONS, LOGITS_AT_ONCE // vocabulary)
        logprobs = torch.empty(len(rows), device=states.device)
        likeliest, offsets = [], []
        for start in range(0, len(states), size):
            logits = head.logits(states[start : start + size])
            peak, best = logits.max(1, keepdim=True)
            logits.sub_(peak).div_(temperature)
            (here,) = torch.where((start <= rows) & (rows < start + size))
            chosen = logits[rows[here] - start, tokens[here]]
            # Far tails would be subnormal numbers, which slow a CPU's matmul a hundredfold and change no sum.
            others = logits.clamp_(min=-60).exp_().scatter_(1, best, 0)
            rest = others.sum(1, keepdim=True)
            logprobs[here] = chosen - rest.log1p()[rows[here] - start, 0]
            if learning:
                likeliest.append(best[:, 0])
                offsets.append(head.mix(others.scatter_(1, best, -rest)) / (1 + rest))
        if learning:
            ctx.save_for_backward(rows, tokens, torch.cat(likeliest), torch.cat(offsets))
            ctx.head, ctx.temperature = head, temperature
        return logprobs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        rows, tokens, likeliest, offsets = ctx.saved_tensors
        width = offsets.shape[1]
        slopes = ctx.head.embed(tokens, width) - ctx.head.embed(likeliest[rows], width) - offsets[rows]
        gradient = torch.zeros_like(offsets).index_add_(0, rows, slopes * (upstream / ctx.temperature)[:, None])
        return gradient, None, None, None, None, None
