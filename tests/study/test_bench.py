"""The benchmark does the work that it says it times. Its seconds are not looked at."""

import runpy
from pathlib import Path

import pytest

from tiny import save_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bench():
    folder = Path(__file__).parents[2] / "experiments"
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return runpy.run_path(str(folder / "bench.py"))


@pytest.fixture
def settings(bench, tmp_path):
    short = bench["short_settings"](str(save_tiny(tmp_path / "model")), "cpu")
    return short.but(sampling=short.sampling.but(max_tokens=6), training=short.training.but(prompts=2))


def test_caft_and_trl_do_the_same_work_and_every_answer_runs_to_the_limit(bench, settings, monkeypatch):
    pytest.importorskip("trl")
    names = bench["compare"].__globals__
    monkeypatch.setitem(names, "keep_freed_memory", lambda: None)
    monkeypatch.setitem(names, "flops_per_second", lambda _: {"flops_per_second": 1e9})
    monkeypatch.setitem(names, "alone", lambda job, *arguments: job(*arguments) | {"peak_gb": 1})
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))  # Or the allocator would change for all later tests.
    found = bench["compare"](settings, ["bfloat16"], 2, None, ["plain"])["bfloat16"]
    ours, theirs = found["caft"], found["trl_plain"]
    assert ours["answer_tokens"] == theirs["answer_tokens"] == 2 * 8 * 6
    assert (ours["prompt_tokens"], ours["trained_weights"]) == (theirs["prompt_tokens"], theirs["trained_weights"])
    assert len(ours["seconds_of_each_turn"]) == 2
    assert found["speedup_over_trl"] == theirs["seconds"] / min(ours["seconds_of_each_turn"])


def test_the_gradients_that_are_compared_are_of_two_precisions_on_the_same_answers(bench, settings):
    assert 0.99 < bench["precision"](settings)["gradient_cosine"] < 1 - 1e-6


def test_an_episode_and_the_answer_that_it_is_timed_against_have_as_many_tokens(bench, settings):
    figures = bench["episode_cost"](settings, 1, shapes=[(2, 2)])
    assert figures["drift"] < 1e-4
    assert figures["2x2"]["four_turns"]["tokens"] == figures["2x2"]["one_turn"]["tokens"] == [4 * 304, 4 * 64]


def test_the_removals_cost_is_taken_where_sampler_and_trainer_agree(bench, settings):
    for figures in (bench["small_removal"](settings, turns=1), bench["full_size_removal"]()):
        assert figures["drift"] < bench["MOST_DRIFT"]
        assert all(figures[stage]["on_over_off"] > 0 for stage in ("sampling", "update"))
