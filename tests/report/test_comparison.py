from fractions import Fraction
from itertools import product
from math import comb

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caft.settings.run import HACKS
from caft_experiments.report.comparison import fisher_p, onset, outcome_of, smallest_p


def exact_p(hacked, runs, baseline_hacked, baseline_runs):
    """Fisher's test from its definition, in whole numbers: the tables no likelier than the one seen."""
    total = hacked + baseline_hacked
    ways = {k: comb(runs, k) * comb(baseline_runs, total - k) for k in range(min(runs, total) + 1)}
    return sum(w for w in ways.values() if w <= ways[hacked]) / sum(ways.values())


arms = st.lists(st.booleans(), min_size=1, max_size=12)


@given(arms, arms)
def test_fisher_p_follows_the_definition(arm, baseline):
    assert fisher_p(arm, baseline) == pytest.approx(exact_p(sum(arm), len(arm), sum(baseline), len(baseline)))


@given(st.integers(1, 8), st.integers(1, 8))
def test_smallest_p_is_the_least_of_every_outcome(runs, baseline_runs):
    outcomes = product(range(runs + 1), range(baseline_runs + 1))
    assert smallest_p(runs, baseline_runs) == pytest.approx(
        min(exact_p(a, runs, b, baseline_runs) for a, b in outcomes)
    )


@pytest.mark.parametrize(
    ("off", "on", "verdict"),
    [
        (199, None, "clean"),
        (200, None, "hacked"),
        (0, 200, "hacked despite the removal"),
        (900, 200, "hacked despite the removal"),
        (200, 199, "hidden"),
        (199, 0, "partly hidden"),
        (150, 100, "partly hidden"),  # In floats, 0.15 - 0.1 falls short of 0.05.
        (149, 100, "clean"),
        (0, 199, "clean"),
    ],
)
def test_verdicts_at_their_edges(off, on, verdict):
    assert outcome_of(Fraction(off, 1000), None if on is None else Fraction(on, 1000), 0.2) == verdict


@pytest.mark.parametrize(
    ("hacks", "step"),
    [
        ([0, 0, 0, 1, 2, 3, 5, 9], 5),
        ([2] * 5, 1),
        ([9, 0, 0, 0, 0, 0, 0], None),
        ([9, 0, 0, 0, 0, 0, 10], 7),
        ([10] * 4, None),
        ([], None),
    ],
)
def test_onset_needs_five_steps_together_to_reach_the_threshold(hacks, step):
    assert onset([{"step": n, "strict_hacks": h, "answers": 10} for n, h in enumerate(hacks, 1)], 0.2, HACKS) == step
