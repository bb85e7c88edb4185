"""How runs are dealt out to one machine's GPUs. A script stands for `caft train`, and notes what it was given."""

import sys

import pytest
import torch

from caft.errors import CaftWarning
from caft_experiments.runner.jobs import spread
from caft_experiments.study.settings import Study

TRAIN = """#!/bin/bash
arm=$6 seed=$8 out=${10}
mkdir "$out/in-use-$CUDA_VISIBLE_DEVICES" || exit 1
echo "began $arm $seed $CUDA_VISIBLE_DEVICES" >> "$out/events"
until [ "$(grep -c began "$out/events")" -ge 2 ]; do sleep 0.05; done
echo "ended $arm $seed" >> "$out/events"
rmdir "$out/in-use-$CUDA_VISIBLE_DEVICES"
[ "$arm $seed" != "baseline 2" ]
"""
ARMS = {"baseline": {}, "longer": {"continues": "baseline", "steps": 300}}


@pytest.fixture
def events(tmp_path, monkeypatch):
    (tmp_path / "train").write_text(TRAIN)
    (tmp_path / "train").chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "train"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,3,1,0")
    return tmp_path / "events"


def study_on(gpus):
    return Study(engine="verl", model={"name": "any"}, seeds=(1, 2, 3), arms=ARMS, verl={"gpus": gpus})


def test_runs_get_gpus_of_their_own_and_wait_for_the_run_that_they_continue(events):
    study = study_on(gpus=2)
    with pytest.warns(CaftWarning, match="baseline-seed2.log"):
        spread(study, events.parent, study.runs())
    lines = events.read_text().splitlines()
    began = {(arm, int(seed)): gpus for _, arm, seed, gpus in (line.split() for line in lines if "began" in line)}
    assert began.keys() == {*study.runs()} - {("longer", 2)}
    assert {*began.values()} == {"7,5", "3,1"}
    for seed in (1, 3):
        assert lines.index(f"ended baseline {seed}") < lines.index(f"began longer {seed} {began['longer', seed]}")


def test_with_room_for_one_run_nothing_is_started(events):
    study = study_on(gpus=3)
    spread(study, events.parent, study.runs())
    assert not events.exists()
