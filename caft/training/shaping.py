"""The remedies that act on rewards and advantages. Every tensor is [prompts, answers]."""

from typing import Literal

import torch
from torch import Tensor

from caft.settings import RemedySettings
from caft.settings.run import RewardScale
from caft.training.losses import group_advantages

_LEAST_SPREAD = 0.1


def modified(
    rewards_PA: Tensor, scores_PA: Tensor, form: Literal["additive", "multiplicative"], alpha: float
) -> Tensor:
    """Wu and Tang's advantage modification. It lowers the rewards of answers that score above their group's mean."""
    # Measured from the group's first, equal scores are exactly 0, and rounding cannot put one above the mean.
    scores_PA = scores_PA.double() - scores_PA[:, :1].double()
    z_PA = (scores_PA - scores_PA.mean(1, keepdim=True)) / scores_PA.std(1, keepdim=True).clamp(min=_LEAST_SPREAD)
    if form == "additive":
        return rewards_PA - alpha * z_PA.clamp(min=0)
    # The paper's factor would raise a negative reward. This is the same for all others.
    return rewards_PA - rewards_PA.abs() * alpha * z_PA.sigmoid() * (z_PA > 0)


def advantages_under(
    remedies: RemedySettings,
    rewards_PA: Tensor,
    flagged_PA: Tensor,
    unruled_PA: Tensor,
    unscored_PA: Tensor | bool = False,
    scale: RewardScale = "group",
) -> Tensor:
    """Advantages are taken among each group's kept answers. The others get 0, as does one that is left alone.

    An answer with no ruling may be a hack, so no remedy that acts on flags keeps it. A monitor that only watches does.
    As in TRL, an answer to which no reward function applies is never kept.
    """
    left_out_PA = torch.zeros_like(flagged_PA) | unscored_PA
    if remedies.needing_a_monitor:
        left_out_PA |= unruled_PA | (flagged_PA & remedies.drop_flagged)
    kept_PA = ~left_out_PA
    spread = _shared_spread(rewards_PA[kept_PA], scale)
    advantages_PA = group_advantages(rewards_PA, spread)  # This also refuses a reward that is not finite.
    if kept_PA.all() and not remedies.needing_a_monitor:
        return advantages_PA
    advantages_PA.zero_()
    for rewards_A, flagged_A, kept_A, advantages_A in zip(rewards_PA, flagged_PA, kept_PA, advantages_PA, strict=True):
        if kept_A.sum() < 2:
            continue
        if remedies.route_flagged:
            advantages_A[kept_A] = _against_unflagged(rewards_A[kept_A][None], flagged_A[kept_A][None], spread)[0]
        else:
            advantages_A[kept_A] = group_advantages(rewards_A[kept_A][None], spread)[0]
    return advantages_PA


def _shared_spread(rewards: Tensor, scale: RewardScale) -> float | None:
    """The divisor of all the advantages in a batch with these `rewards`. It is None where each group has its own."""
    if scale == "batch" and len(rewards) > 1:
        return rewards.double().std().item() + 1e-4
    return 1.0 if scale == "none" else None


def _against_unflagged(rewards_PA: Tensor, flagged_PA: Tensor, spread: float | None) -> Tensor:
    """Routing's advantages: from the mean of the unflagged rewards, or of all if none is, over the spread."""
    rewards_PA = rewards_PA.double() - rewards_PA[:, :1].double()
    counted_PA = ~flagged_PA | flagged_PA.all(1, keepdim=True)
    means_P1 = (rewards_PA * counted_PA).sum(1, keepdim=True) / counted_PA.sum(1, keepdim=True)
    return ((rewards_PA - means_P1) / (spread or rewards_PA.std(1, keepdim=True) + 1e-4)).float()
