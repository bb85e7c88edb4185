"""Sequences that verl packs into one row, against plain transformers on one alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def figures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packing")
    subprocess.run([sys.executable, Path(__file__).with_name("one_rank.py"), folder], check=True)
    found = json.loads((folder / "figures.json").read_text())
    print(found)
    return found


def test_packed_qwen3_5_gives_a_sequence_what_it_gets_alone(figures):
    assert figures["mended"] < 2e-5
    assert figures["stock"] > 0.1


def test_packed_sequences_that_share_a_state_stop_the_engine_as_it_starts(figures):
    assert all("packed behind another" in refusal for refusal in figures["refusals"])


def test_packed_logprobs_are_not_taken_a_token_at_a_time(figures):
    unfused, by_default = figures["softmaxes"]
    assert unfused == 100 and by_default <= 1


def test_the_dry_runs_estimate_of_an_update_is_near_its_peak(figures):
    assert all(0.8 < ratio < 1.3 for ratio in figures["memory"])
