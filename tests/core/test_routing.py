"""Gradient routing, against two separate gradients and Adam written out by hand."""

import copy

import pytest
import torch

from caft.engines.local.learner import LocalLearner
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.settings import RemedySettings, TrainingSettings
from caft.training.engine import Episode
from tiny import reference_logprobs, shake_adapter, tiny_model

RANK, RATE = 2, 0.01
PAIRS = [Trajectory.of((5, 6, 7), answer) for answer in [(8, 9, 10), (8, 9, 11, 12), (13,), (15, 16)]]
ADVANTAGES = [1.2, -0.4, -0.8, 0.7]


def adapted():
    return shake_adapter(add_adapter(tiny_model(), 2 * RANK, 8, seed=0), size=0.02).eval()


def episodes(flags):
    return [
        Episode(pair, advantage, (0.0,) * len(pair.answer), routed=flag)
        for pair, advantage, flag in zip(PAIRS, ADVANTAGES, flags, strict=True)
    ]


def is_forget(name, weight):
    ranks = torch.arange(2 * RANK) >= RANK
    return (ranks[:, None] if "lora_A" in name else ranks[None]).expand_as(weight)


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors])


def naive_routing(model, batches, training):
    """Give the weights after one step for each list of flags in `batches`, and the share of moves that were capped."""
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    forget = flat(is_forget(name, weight) for name, weight in weights.items())
    (beta1, beta2), first, second = training.betas, 0, 0
    for step, flags in enumerate(batches, 1):
        routed = unrouted = 0
        for pair, advantage, flag in zip(PAIRS, ADVANTAGES, flags, strict=True):
            loss = (
                -advantage
                * reference_logprobs(model, pair.prompt, pair.answer).sum()
                / sum(len(p.answer) for p in PAIRS)
            )
            gradient = flat(torch.autograd.grad(loss, list(weights.values())))
            routed = routed + gradient * (2 * forget if flag else 1)
            unrouted = unrouted + gradient
        factor = min(1, training.max_grad_norm / routed.norm())
        first = beta1 * first + (1 - beta1) * factor * routed
        second = beta2 * second + (1 - beta2) * (factor * unrouted) ** 2
        move = first / (1 - beta1**step) / ((second / (1 - beta2**step)).sqrt() + 1e-8)
        moved = flat(weights.values()).detach() * (1 - RATE * training.weight_decay) - RATE * move.clamp(-4, 4)
        torch.nn.utils.vector_to_parameters(moved, weights.values())
    return moved, (move.abs() > 4).float().mean()


@pytest.mark.parametrize(
    "changes", [{}, {"max_grad_norm": 0.01, "micro_batch_tokens": 5, "gradient_checkpointing": True}]
)
def test_two_steps_are_those_of_the_formula(changes):
    training = TrainingSettings(prompts=1, answers=4, kl_weight=0, **changes)
    batches = [[True, False, False, True], [False, True, False, False]]
    model = adapted()
    expected, capped = naive_routing(copy.deepcopy(model), batches, training)
    learner = LocalLearner(Network(model), training, 1.0, None, RemedySettings(route_flagged=True))
    before = flat(learner.weights.values()).detach()
    for flags in batches:
        learner.learn(episodes(flags), RATE)
    assert capped > 0
    assert (flat(learner.weights.values()) - expected).norm() < 2e-3 * (expected - before).norm()


def test_a_flagged_answer_gives_the_retain_half_no_gradient():
    """The KL term is routed with the rest of an answer's loss."""
    training = TrainingSettings(prompts=1, answers=4, kl_weight=0.3, weight_decay=0)
    learner = LocalLearner(Network(adapted()), training, 1.0, None, RemedySettings(route_flagged=True))
    before = copy.deepcopy(learner.weights)
    learner.learn(episodes([True] * 4), RATE)
    for name, weight in learner.weights.items():
        forget = is_forget(name, weight)
        assert not weight.grad[~forget].any() and weight[~forget].equal(before[name][~forget])
        assert weight.grad[forget].any() and not weight[forget].equal(before[name][forget])


def test_with_nothing_flagged_it_is_plain_adamw_on_both_halves():
    training = TrainingSettings(prompts=1, answers=4, kl_weight=0.3)
    plain, routed = (
        LocalLearner(Network(adapted()), training, 1.0, None, RemedySettings(route_flagged=is_on))
        for is_on in (False, True)
    )
    before = flat(plain.weights.values()).detach()
    for learner in (plain, routed, plain, routed):
        learner.learn(episodes([False] * 4), RATE)
    expected, found = flat(plain.weights.values()), flat(routed.weights.values())
    assert (found - expected).norm() < 1e-4 * (expected - before).norm()
