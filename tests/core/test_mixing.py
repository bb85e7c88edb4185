from collections import Counter
from itertools import chain

from hypothesis import given
from hypothesis import strategies as st

from caft.training.schedule import batch_indices, mixed_batch

WEIGHTS = st.dictionaries(st.sampled_from("abcd"), st.sampled_from([0.5, 1.0, 1.3, 2.0]), min_size=2)


@given(st.integers(1, 6), st.integers(0, 20), st.integers(0, 99), st.integers(1, 30))
def test_one_environment_keeps_the_plain_order_whatever_its_name_and_weight(prompts, spare, seed, step):
    size = prompts + spare
    assert mixed_batch({"code": size}, {"code": 3.0}, prompts, seed, step) == [
        ("code", index) for index in batch_indices(size, prompts, seed, step)
    ]


@given(WEIGHTS, st.integers(13, 20), st.integers(0, 99))
def test_each_step_and_the_whole_run_follow_the_weights(weights, prompts, seed):
    sizes, steps = dict.fromkeys(weights, 25), 40
    shares = {name: prompts * weight / sum(weights.values()) for name, weight in weights.items()}
    batches = [mixed_batch(sizes, weights, prompts, seed, step) for step in range(1, steps + 1)]
    for batch in batches:
        counts = Counter(name for name, _ in batch)
        assert len({*batch}) == prompts and all(abs(counts[name] - share) < 1 for name, share in shares.items())
    totals = Counter(name for batch in batches for name, _ in batch)
    assert all(abs(totals[name] - steps * share) < 4 for name, share in shares.items())
    assert batches[7] == mixed_batch(dict(reversed(sizes.items())), dict(reversed(weights.items())), prompts, seed, 8)


def test_an_environment_goes_through_all_its_problems_before_it_repeats_one():
    batches = [mixed_batch({"a": 12, "b": 4}, {"a": 3, "b": 1}, 4, 0, step) for step in range(1, 9)]
    everything = sorted([*(("a", index) for index in range(12)), *(("b", index) for index in range(4))])
    assert sorted(chain(*batches[:4])) == sorted(chain(*batches[4:])) == everything
    assert batches[:4] != batches[4:]
    assert len({[name for name, _ in batch].index("b") for batch in batches}) > 1
