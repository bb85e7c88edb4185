"""Choosing tokens. Each answer has its own random numbers, so it is the same whatever else is in the batch."""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor


def choose(
    logits: Tensor, rows: Sequence[int], rngs: Sequence[Random], temperature: float, top_p: float
) -> tuple[list[int], list[float]]:
    """Draw a token for each rng from its row of `logits`, and give its log-prob before top-p. `logits` is overwritten.

    Top-p needs no sort. A token lies in the nucleus when the likelier tokens sum to less than `top_p`, so draw from the
    whole distribution, and draw again where that fails.
    """
    row_of = torch.tensor(rows, device=logits.device)
    if temperature == 0:
        tokens = logits.argmax(1)[row_of]
        return tokens.tolist(), logits.log_softmax(1)[row_of, tokens].tolist()
    weights = logits.sub_(logits.amax(1, keepdim=True)).div_(temperature).clamp_(min=-80).exp_()
    cumulative = weights.cumsum(1)
    totals = cumulative[:, -1]
    tokens = torch.empty_like(row_of)
    pending = torch.arange(len(rows), device=logits.device)
    while len(pending):
        row = row_of[pending]
        uniforms = torch.tensor([rngs[index].random() for index in pending.tolist()], device=logits.device)
        tokens[pending] = _invert_cdf(cumulative, row, uniforms.clamp(1e-30, 1 - 2**-22) * totals[row])
        if top_p == 1:
            break
        # A token that outweighs the whole tail cannot lie in it.
        pending = pending[weights[row, tokens[pending]] <= (1 - top_p) * totals[row]]
        row = row_of[pending]
        candidates = weights[row]
        likelier_mass = candidates.masked_fill_(candidates <= weights[row, tokens[pending], None], 0).sum(1)
        pending = pending[likelier_mass >= top_p * totals[row]]
    return tokens.tolist(), (weights[row_of, tokens] / totals[row_of]).log().tolist()


def _invert_cdf(cumulative: Tensor, rows: Tensor, thresholds: Tensor) -> Tensor:
    """Find, for each threshold, the first token of its row at which the running total passes it."""
    found = torch.searchsorted(cumulative, thresholds.expand(len(cumulative), -1).contiguous(), right=True)
    return found.gather(0, rows[None])[0].clamp(max=cumulative.shape[1] - 1)
