"""Holding a step that verl took against the local learner."""

import pytest
import torch

from caft.models.tokens import trajectory_of
from caft.training.engine import Episode
from caft.training.losses import answer_weights, group_advantages
from caft.training.schedule import learning_rate


def flat(weights):
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def replay(run, row, learner, keys):
    """Have `learner` learn from the answers of the step in `row`, and see that it reports the same `keys`."""
    rollouts = run.rollouts(row["step"])
    rewards = torch.tensor([r.verdict.reward for r in rollouts], dtype=torch.float64).view(learner.training.prompts, -1)
    advantages = group_advantages(rewards).flatten().tolist()
    weights = answer_weights(rollouts, learner.training, run.read_record().sampling.max_tokens)
    episodes = [
        Episode(trajectory_of(r), advantage, (0.0,) * len(r.answer), weight=weight)
        for r, advantage, weight in zip(rollouts, advantages, weights, strict=True)
    ]
    local = learner.learn(episodes, learning_rate(learner.training, row["step"]))
    for key in keys:
        assert row[key] == pytest.approx(local.metrics[key], rel=1e-5, abs=1e-7), (row["step"], key)
