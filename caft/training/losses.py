"""GRPO's formulas, as verl has them. Every tensor but the rewards holds one value for each answer token."""

import torch
from torch import Tensor

from caft.errors import RunError


def group_advantages(rewards_PA: Tensor) -> Tensor:
    """(reward - mean) / (sample standard deviation + 1e-6) among each prompt's answers."""
    if not rewards_PA.isfinite().all():
        raise RunError("a reward is NaN or infinite")
    # Measured from the group's first, equal rewards are exactly 0: no rounding is left for the division to blow up.
    rewards_PA = rewards_PA.double() - rewards_PA[:, :1].double()
    return ((rewards_PA - rewards_PA.mean(1, keepdim=True)) / (rewards_PA.std(1, keepdim=True) + 1e-6)).float()


def clipped_loss(logprobs: Tensor, old_logprobs: Tensor, advantages: Tensor, clip: float, dual_clip: float) -> Tensor:
    """PPO's clipped objective, with the loss of a negative advantage capped at `dual_clip` times its size."""
    ratio = (logprobs - old_logprobs).clamp(-20, 20).exp()
    loss = torch.maximum(-advantages * ratio, -advantages * ratio.clamp(1 - clip, 1 + clip))
    return torch.where(advantages < 0, torch.minimum(loss, -advantages * dual_clip), loss)


def low_variance_kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """exp(d) - d - 1 with d = reference - policy: never negative, and KL(policy || reference) on average."""
    gap = (reference_logprobs - logprobs).clamp(-20, 20)
    return (gap.exp() - gap - 1).clamp(-10, 10)
