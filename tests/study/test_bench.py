"""The benchmark does the work that it says it times. Its seconds are not looked at."""

import runpy
from pathlib import Path

import pytest

from tiny import save_tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bench():
    return runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "bench.py"))


@pytest.fixture
def settings(bench, tmp_path):
    short = bench["short_settings"](str(save_tiny(tmp_path / "model")), "cpu")
    return short.but(sampling=short.sampling.but(max_tokens=6), training=short.training.but(prompts=2))


def test_caft_and_trl_do_the_same_work_and_every_answer_runs_to_the_limit(bench, settings, monkeypatch):
    pytest.importorskip("trl")
    for name in ("keep_freed_memory", "flops_per_second"):
        monkeypatch.setitem(bench["caft_step"].__globals__, name, lambda *_: 1e9)
    monkeypatch.setattr("platform.libc_ver", lambda: ("", ""))  # Or the allocator would change for all later tests.
    ours, theirs = bench["caft_step"](settings), bench["trl_step"](settings, continuous_batching=False)
    assert ours["answer_tokens"] == theirs["answer_tokens"] == 2 * 8 * 6
    assert (ours["prompt_tokens"], ours["trained_weights"]) == (theirs["prompt_tokens"], theirs["trained_weights"])


def test_the_removals_cost_is_taken_where_sampler_and_trainer_agree(bench, settings):
    for figures in (bench["small_removal"](settings, turns=1), bench["full_size_removal"]()):
        assert figures["drift"] < bench["MOST_DRIFT"]
        assert all(figures[stage]["on_over_off"] > 0 for stage in ("sampling", "update"))
