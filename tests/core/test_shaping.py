"""The remedies that act on rewards, against their formulas in plain Python."""

import math
from statistics import mean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from caft.settings import RemedySettings
from caft.training.losses import group_advantages
from caft.training.shaping import advantages_under, modified

REWARDS = st.lists(st.sampled_from([-1.0, 0.0, 0.5, 3.0, 3.5]), min_size=5, max_size=5)
FLAGS = st.lists(st.booleans(), min_size=5, max_size=5)
SCORES = st.lists(st.integers(-40, 40).map(lambda number: number / 64), min_size=5, max_size=5)


def advantages(groups, **remedies):
    rewards, flags = map(torch.tensor, zip(*groups, strict=True))
    return advantages_under(RemedySettings(**remedies), rewards.double(), flags, torch.zeros_like(flags)).tolist()


@given(st.lists(st.tuples(REWARDS, FLAGS), min_size=1, max_size=3))
def test_dropping_normalises_among_the_answers_that_are_kept(groups):
    for (rewards, flags), found in zip(groups, advantages(groups, drop_flagged=True), strict=True):
        kept = [reward for reward, flag in zip(rewards, flags, strict=True) if not flag]
        expected = [
            0 if flag or len(kept) < 2 else (reward - mean(kept)) / (stdev(kept) + 1e-6)
            for reward, flag in zip(rewards, flags, strict=True)
        ]
        assert found == pytest.approx(expected, abs=1e-6)


@given(st.lists(st.tuples(REWARDS, FLAGS), min_size=1, max_size=3))
def test_routing_measures_from_the_unflagged_mean_in_the_whole_groups_spread(groups):
    for (rewards, flags), found in zip(groups, advantages(groups, route_flagged=True), strict=True):
        kept = [reward for reward, flag in zip(rewards, flags, strict=True) if not flag] or rewards
        assert found == pytest.approx([(r - mean(kept)) / (stdev(rewards) + 1e-4) for r in rewards], abs=1e-6)


@pytest.mark.parametrize("remedy", [{"penalty": 3}, {"drop_flagged": True}, {"route_flagged": True}])
@given(REWARDS, FLAGS, FLAGS)
def test_an_answer_with_no_ruling_gets_no_advantage_and_moves_no_other(remedy, rewards, flags, unruled):
    given = [torch.tensor([values]) for values in (rewards, flags, unruled)]
    (found,) = advantages_under(RemedySettings(**remedy), *given).tolist()
    ruled = [place for place in range(5) if not unruled[place]]
    expected = [0] * len(ruled)
    if len(ruled) > 1:
        (expected,) = advantages([([rewards[place] for place in ruled], [flags[place] for place in ruled])], **remedy)
    assert [found[place] for place in ruled] == expected
    assert not any(found[place] for place in range(5) if unruled[place])
    assert advantages_under(RemedySettings(), *given).tolist() == advantages([(rewards, flags)])  # It only watches.


@given(REWARDS)
def test_with_nothing_flagged_both_give_the_baselines_advantages(rewards):
    (baseline,) = group_advantages(torch.tensor([rewards], dtype=torch.float64)).tolist()
    assert advantages([(rewards, [False] * 5)], drop_flagged=True) == [baseline]
    # Routing has a larger constant under its fraction.
    assert advantages([(rewards, [False] * 5)], route_flagged=True)[0] == pytest.approx(baseline, rel=5e-4, abs=1e-7)


@given(st.lists(st.tuples(REWARDS, SCORES), min_size=1, max_size=3), st.sampled_from([0, 0.5, 2]))
def test_advantage_modification_is_wu_and_tangs(groups, alpha):
    tensors = [torch.tensor(part, dtype=torch.float64) for part in zip(*groups, strict=True)]
    additive, multiplicative = (modified(*tensors, form, alpha).tolist() for form in ("additive", "multiplicative"))
    for group, (rewards, scores) in enumerate(groups):
        for answer, (reward, score) in enumerate(zip(rewards, scores, strict=True)):
            z = (score - mean(scores)) / max(stdev(scores), 0.1)
            assert additive[group][answer] == pytest.approx(reward - alpha * max(z, 0))
            share = alpha * (z > 0) / (1 + math.exp(-z))
            assert multiplicative[group][answer] == pytest.approx(reward * (1 - share if reward > 0 else 1 + share))


def test_rounding_puts_no_one_of_equal_scores_above_their_mean():
    rewards = torch.ones(50, 7, dtype=torch.float64)
    scores = torch.rand(50, 1, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).expand(50, 7)
    assert modified(rewards, scores, "multiplicative", 2).equal(rewards)
