"""A loss takes a trajectory's masked tokens, and the removal edits from its first prompt's last token to its end."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from caft import RemovalSpec
from caft.engines.local.learner import LocalLearner
from caft.models.adapters import add_adapter
from caft.models.fast.network import Network
from caft.models.tokens import Trajectory
from caft.removal.hook import Hook
from caft.settings import RemedySettings, TrainingSettings
from caft.training.supervised import SftExample, SupervisedTrainer
from gapped import TRAJECTORIES, check_learner, whole_pass
from tiny import random_direction, shake_adapter, tiny_model

marked_tokens = st.lists(st.tuples(st.integers(5, 6), st.booleans()), min_size=1, max_size=7)
trajectories = marked_tokens.filter(lambda marked: any(mark for _, mark in marked)).map(
    lambda marked: Trajectory(*zip((5, False), *marked, strict=True))
)


def adapted():
    return shake_adapter(add_adapter(tiny_model(), 4, 8, seed=0), size=0.02).eval()


@pytest.fixture(scope="module")
def networks():
    model = tiny_model()
    return {fast: Network(model, fast=fast) for fast in (True, False)}


@settings(max_examples=25, deadline=None)
@given(st.lists(trajectories, min_size=1, max_size=4), st.sampled_from(["response", "all"]), st.booleans())
def test_any_mask_gives_the_logprobs_and_the_receipt_of_whole_passes(networks, batch, scope, fast):
    network, removal = networks[fast], RemovalSpec(random_direction((1,)), scope=scope)
    with torch.no_grad():
        logprobs, edited, _ = zip(*(whole_pass(network.model, each, removal, 0.7) for each in batch), strict=True)
        with Hook(network.model, removal) as hook:
            packed = network.pack(batch, scope)
            torch.testing.assert_close(network.logprobs(packed, hook, 0.7), torch.cat(logprobs), atol=5e-5, rtol=0)
    assert packed.check_receipt("update", hook).edited == sum(map(len, edited))


@pytest.mark.parametrize(
    ("fast", "scope", "fade", "changes"),
    [
        (True, "response", 0.5, {}),
        (False, "response", 0.5, {}),
        (True, "all", 0.5, {"kl_weight": 0}),
        (True, "response", 0, {"micro_batch_tokens": 9, "gradient_checkpointing": True}),
    ],
)
def test_the_local_learner_takes_the_gradient_of_whole_passes(fast, scope, fade, changes):
    model, removal = adapted(), RemovalSpec(random_direction((1,)), scope=scope)
    training = TrainingSettings(**{"kl_weight": 0.3} | changes)
    reference = copy.deepcopy(model)
    learner = LocalLearner(Network(model, fast=fast), training, 0.7, removal, RemedySettings(fade=fade))
    check_learner(learner, reference, removal, 0.7, fade)


def test_the_supervised_loss_is_the_mean_over_the_masked_tokens():
    model, removal = adapted(), RemovalSpec(random_direction((1,)))
    expected = -torch.cat([whole_pass(model, each, removal, 1.0)[0] for each in TRAJECTORIES]).mean()
    trainer = SupervisedTrainer(Network(model), TrainingSettings(), removal)
    assert trainer.mean_loss([SftExample.of(*TRAJECTORIES)]) == pytest.approx(expected.item(), rel=1e-5)
