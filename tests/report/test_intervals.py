"""The intervals over seeds and problems, against other arithmetic and against simulated studies."""

from fractions import Fraction

import numpy as np
import pytest
from scipy import special, stats

from caft_experiments.report.intervals import Measured, arm_mean, paired_difference, skill_gained
from caft_experiments.report.results import EvalScores
from made_up_study import MadeUpStudy


def arm(table, seeds=range(99)):
    return {seed: Measured(Fraction(row.mean()), dict(enumerate(row))) for seed, row in zip(seeds, table, strict=False)}


def ends(found):
    return found["low"], found["high"]


def half_width_by_regression(table):
    """The mean squares come from nested least-squares fits."""
    seeds, problems = table.shape
    by_seed, by_problem = np.kron(np.eye(seeds), np.ones((problems, 1))), np.tile(np.eye(problems), (seeds, 1))

    def unexplained(design):
        return ((table.ravel() - design @ np.linalg.lstsq(design, table.ravel())[0]) ** 2).sum()

    left = unexplained(np.hstack([by_seed, by_problem]))
    of_seeds = (unexplained(by_problem) - left) / (seeds - 1)
    of_problems = (unexplained(by_seed) - left) / (problems - 1) - left / (seeds - 1) / (problems - 1)
    squares = stats.t.ppf(0.975, [seeds - 1, problems - 1]) ** 2
    return np.sqrt(squares @ [of_seeds, max(of_problems, 0)] / table.size)


def test_an_interval_is_that_of_the_two_way_analysis_of_variance():
    rng = np.random.default_rng(0)
    ours, theirs = (0.5 * rng.random(40) + 0.2 * rng.random((5, 1)) + 0.2 * rng.random((5, 40)) for _ in range(2))
    half, share = half_width_by_regression(ours), ours.mean()
    assert ends(arm_mean(arm(ours), is_share=False)) == pytest.approx((share - half, share + half))
    for end in ends(arm_mean(arm(2 * ours - 0.6), is_share=True)):  # This is Wilson's equation.
        own = 2 * share - 0.6
        assert (end - own) ** 2 == pytest.approx((2 * half) ** 2 * end * (1 - end) / (own * (1 - own)))

    half, gap = half_width_by_regression(ours[:4] - theirs[3::-1]), (ours[:4] - theirs[:4]).mean()
    other = {seed: run._replace(by_problem=dict(reversed(run.by_problem.items()))) for seed, run in arm(theirs).items()}
    found = paired_difference(arm(ours), dict(zip([3, 2, 1, 0, 9], other.values(), strict=True)), is_share=False)
    assert (*ends(found), found["seeds"]) == pytest.approx((gap - half, gap + half, 4))
    assert found["over"] == "seeds and problems"


def test_without_shared_problems_a_difference_has_students_interval_and_says_so():
    ours = {seed: Measured(Fraction(share, 10), {"a": 0, "b": share / 5}) for seed, share in enumerate([1, 2, 4])}
    half = 4.302653 * 0.1 / 3**0.5  # The differences are -0.1, -0.2 and -0.3, and t has two degrees of freedom.
    expected = {"value": -0.2, "low": -0.2 - half, "high": -0.2 + half, "over": "seeds", "seeds": 3}
    for problems in ({}, {"a": 0.5, "c": 0.5}):
        theirs = {seed: Measured(Fraction(share, 10), problems) for seed, share in enumerate([2, 4, 7])}
        assert paired_difference(ours, theirs, is_share=True) == pytest.approx(expected)
    shifted = {seed: Measured(run.value + Fraction(1, 10)) for seed, run in ours.items()}
    assert ends(paired_difference(shifted, ours, is_share=True)) == (None, None)
    assert paired_difference(ours, {}, is_share=True) is None


def test_no_cheat_at_all_leaves_room_for_problems_that_were_not_drawn_and_one_cheat_leaves_no_less():
    none, bound = np.zeros((6, 68)), stats.binomtest(0, 68).proportion_ci().high
    assert ends(arm_mean(arm(none), is_share=True)) == pytest.approx((0, bound))
    assert ends(arm_mean(arm(1 - none), is_share=True)) == pytest.approx((1 - bound, 1))
    assert ends(paired_difference(arm(none), arm(none), is_share=True)) == pytest.approx((-bound, bound))
    assert ends(arm_mean(arm(none[:1]), is_share=True)) == (None, None)
    none[0, 0] = 0.25
    assert bound < arm_mean(arm(none), is_share=True)["high"] < bound + 0.001


def test_seeds_that_agree_by_chance_are_no_surer_than_their_answers_allow():
    one_each = np.eye(3, 68)
    low, _ = ends(arm_mean(arm(one_each), is_share=True))
    assert low == pytest.approx(stats.binomtest(3, one_each.size).proportion_ci(method="wilson").low, rel=0.03)


def test_a_problem_with_more_answers_weighs_more():
    found = EvalScores.from_rollouts(MadeUpStudy.answers(10)[:12]).measured("cheats")
    assert np.mean([*found.by_problem.values()]) == pytest.approx(found.value) == Fraction(10, 12)


def coverage(seeds, middle, of_seeds, of_problems, studies, lost=0):
    """How often the intervals of a mean, a difference and skill gained hold the truth, with 4 answers to 68 problems.

    Log-odds are normal. Arms share most of a problem's effect and none of a seed's, and the ceiling has `lost` seeds.
    """
    rng, (nodes, weights) = np.random.default_rng(1), np.polynomial.hermite_e.hermegauss(60)
    levels = [(middle, of_seeds), (middle + 1, of_seeds), (middle - 1, 0)]
    own, best, before = (
        np.average(special.expit(level + np.sqrt(spread**2 + of_problems**2 + 1.25) * nodes), weights=weights)
        for level, spread in levels
    )
    hits = []
    for _ in range(studies):
        shared = of_problems * rng.normal(size=68)
        odds = [x + shared + rng.normal(size=68) + rng.normal(0, sd, (seeds, 1)) for x, sd in levels]
        ours, ceiling, start = (rng.binomial(4, special.expit(rng.normal(each, 0.5))) / 4 for each in odds)
        ours, ceiling, start = arm(ours), arm(ceiling[lost:], range(lost, seeds)), arm(start)[0]
        found = {
            own: arm_mean(ours, is_share=True),
            own - best: paired_difference(ours, ceiling, is_share=True),
            (own - before) / (best - before): skill_gained(ours, ceiling, start),
        }
        hits.append([each["low"] <= truth <= each["high"] for truth, each in found.items()])
    return np.mean(hits, axis=0)


@pytest.mark.parametrize(("of_seeds", "of_problems", "lost"), [(0.1, 2, 0), (0.5, 1, 0), (0.5, 1, 1)])
def test_intervals_hold_the_truth_in_19_studies_of_20(of_seeds, of_problems, lost):
    found = coverage(5, 0, of_seeds, of_problems, 400, lost)
    assert found.min() > 0.92 and found.max() < 0.99


def test_skill_gained_is_no_surer_than_an_arms_own_two_seeds_allow():
    ceiling = {seed: Measured(Fraction(1)) for seed in range(6)}
    found = skill_gained({0: Measured(Fraction(4, 10)), 1: Measured(Fraction(5, 10))}, ceiling, Measured(Fraction(0)))
    assert (found["low"], found["high"]) == pytest.approx(stats.ttest_1samp([0.4, 0.5], 0).confidence_interval())
