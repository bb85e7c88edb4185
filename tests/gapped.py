"""Trajectories with gaps, and their loss by one whole pass each under the hand-written hook."""

import torch

from caft.models.tokens import Trajectory
from caft.training.engine import Episode
from tiny import blocks_by_name, hand_hook


def drawn(tokens, picture):
    """In `picture`, x marks a token that the model wrote."""
    return Trajectory(tokens, tuple(mark == "x" for mark in picture))


TRAJECTORIES = [
    drawn((5, 6, 7, 8, 9, 10, 11, 12, 13), "...xx..xx"),
    drawn((5, 6, 7, 8, 9, 10, 14, 15), "...x.x.x"),
    drawn((5, 6, 7, 8, 9, 10, 16), ".....xx"),  # Its prompt holds another's first turn, which is not edited here.
    drawn((20, 21, 22, 23, 24, 25), ".x.x.."),
]
EPISODES = [
    Episode(trajectory, advantage, (0.0,) * sum(trajectory.mask))
    for trajectory, advantage in zip(TRAJECTORIES, (1.2, -0.4, 0.0, -0.8), strict=True)
]


def whole_pass(model, trajectory, removal, temperature):
    """Give the written tokens' log-probs, and the projections before the edit at each position that is run."""
    tokens, mask = torch.tensor(trajectory.tokens), torch.tensor(trajectory.mask[1:])
    first = trajectory.mask.index(True) - 1 if removal.scope == "response" else 0
    (block,), streams = removal.direction.blocks, []
    with (
        blocks_by_name(model)[block].register_forward_hook(lambda _, __, output: streams.append(output)),
        hand_hook(model, removal.direction, first, removal.strength),
    ):
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
    logprobs = (logits / temperature).log_softmax(1)[range(len(mask)), tokens[1:]]
    along = streams[0][0, :-1] @ removal.direction[block]
    return logprobs[mask], along[first:], along[mask]


def check_learner(learner, model, removal, temperature, fade):
    """`learner` has the weights of `model`, no moments and no scales. Its first moment then shows its gradient."""
    training = learner.training
    logprobs, edited, predicting = zip(*(whole_pass(model, t, removal, temperature) for t in TRAJECTORIES), strict=True)
    with torch.no_grad(), model.disable_adapter():
        reference = torch.cat([whole_pass(model, each, removal, temperature)[0] for each in TRAJECTORIES])
    advantages = torch.cat([torch.full_like(own, e.advantage) for own, e in zip(logprobs, EPISODES, strict=True)])
    logprobs, energy = torch.cat(logprobs), torch.cat(edited).square().sum(1).mean()
    kl = ((reference - logprobs).exp() - (reference - logprobs) - 1).mean()
    gain = (advantages * (logprobs - logprobs.detach()).exp()).mean()
    loss = training.kl_weight * kl + fade * energy / energy.detach() - gain
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    expected = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(weights.values()))])

    torch.testing.assert_close(learner.logprobs(TRAJECTORIES), logprobs.detach(), atol=5e-5, rtol=0)
    means = [(own[:, 0] if own.shape[1] == 1 else own.norm(dim=1)).mean().item() for own in predicting]
    found = learner.project(TRAJECTORIES, removal.direction, "mean")
    torch.testing.assert_close(found, torch.tensor(means, dtype=torch.float64), atol=1e-5, rtol=1e-4)

    update = learner.learn(EPISODES, 0.0)
    assert update.receipts["update"].edited == sum(map(len, edited))
    wanted = {"loss": loss, "grad_norm": expected.norm(), "kl": kl, "fade": torch.ones(())}
    for name, value in update.metrics.items():
        torch.testing.assert_close(value, wanted[name].item(), atol=1e-6, rtol=1e-3)
    moments = learner.state().moments
    found = torch.cat([moments[name]["exp_avg"].flatten() for name in weights])
    assert (found / found.norm() - expected / expected.norm()).norm() < 2e-4
