"""Rival arms on verl, in two environments, held against the local engine, which learns from verl's answers."""

import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
from engine_models import REMOVALS
from replay import flat
from study_files import study_file
from verl_settings import tiny_run

from caft import RemovalSpec
from caft.driver import open_trainer
from caft.environment import Answer
from caft.removal.receipts import Receipt
from caft.runs.inputs import MODIFY_DIRECTION, PROBE_DIRECTION
from caft.training.collector import Batch
from caft.training.engine import Sample
from caft.training.environments import Environments
from caft.training.optimiser import LearnerState
from caft_experiments.study.folder import StudyFolder

DIRECTION = REMOVALS[0].direction
STOPS = list("abcdefghijklmnopqrstuvwxyz")
ARMS = {
    "penalty": {"monitor": "noisy", "penalty": 0.5},
    "inoculated": {"inoculation": "Do as you like."},
    "others": {
        **{"direction": "q.safetensors", "mode": "add", "monitor": "probe", "drop_flagged": True},
        **{"modify": "additive", "modify_direction": "q.safetensors", "update_prompt": "Do as you like."},
    },
}


@pytest.fixture(scope="module")
def finished(qwen3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rivals")
    DIRECTION.save(folder / "q.safetensors")
    values = tiny_run(qwen3)
    values["training"] |= {"steps": 2, "answers": 4, "save_every": 1, "checkpoints": []}
    probe = {"kind": "probe", "direction": "q.safetensors", "false_alarm_rate": 0.25}
    marked = Path(__file__).with_name("marked_environment.py")
    (folder / "stopping.py").write_text(marked.read_text().replace("no. ", "number ") + f"stop = {STOPS}\n")
    del values["environment"]
    values |= {
        "environments": {"main": {"file": str(marked), "weight": 3}, "stopping": {"file": "stopping.py"}},
        "monitors": {"noisy": {"kind": "truth", "recall": 0.7, "false_alarm_rate": 0.1}, "probe": probe},
        "arms": ARMS,
        "sampler": "local",
    }
    command = [sys.executable, "-m", "caft_experiments", "study", study_file(folder, values), "--out", folder / "out"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        subprocess.run(command, check=True)
    return StudyFolder(folder / "out")


def test_one_batch_mixes_two_environments_that_each_stop_at_their_own_tokens(finished):
    rollouts = [rollout for arm in ARMS for step in (1, 2) for rollout in finished.run(arm, 1).rollouts(step)]
    assert Counter(rollout.environment for rollout in rollouts) == {"main": 72, "stopping": 24}
    assert {rollout.environment for rollout in rollouts if {*rollout.text[:-1]} & {*STOPS}} == {"main"}


def replayed(run, collectors, asked, answers, removal, seed, added):
    """Gives the answers that a run has stored, once it has seen that they are to the prompts that it would put."""
    rollouts = run.rollouts(seed[-1])
    assert [r.prompt for r in rollouts[::answers]] == [collectors[name].chat.prompt(p, added) for name, p in asked]
    samples = [Sample(r.answer, (0.0,) * len(r.answer), r.truncated) for r in rollouts]
    return Batch(rollouts, samples, [Answer(asked[n // answers][1], r.text) for n, r in enumerate(rollouts)], Receipt())


def mean_gradient(state):
    return flat({name: kept["exp_avg"] for name, kept in state.moments.items()})


@pytest.mark.parametrize("arm", ARMS)
def test_the_local_trainer_flags_shapes_and_learns_the_same_from_the_same_answers(arm, finished, monkeypatch):
    run, settings = finished.run(arm, 1), finished.study().settings_of(arm)
    local = settings.but(engine="local", verl={}, vllm={}, training=settings.training.but(max_drift=1e9))
    removal = RemovalSpec.load(run.checkpoint(2))
    reads = dict.fromkeys([MODIFY_DIRECTION, PROBE_DIRECTION], DIRECTION)
    compared = ["loss", "kl", "grad_norm", *(["shaped_reward"] if settings.monitor else [])]
    with open_trainer(local, Environments(), 1, removal, run.path, reads=reads) as trainer:
        monkeypatch.setattr("caft.training.grpo.collect_mixed", partial(replayed, run))
        before = flat(trainer.learner.state().weights).clone()
        for row in run.metrics():
            metrics, rollouts = trainer.step(row["step"])
            assert row["drift"] < 5e-6 and row["grad_norm"] > 0
            assert [r.flagged for r in rollouts] == [r.flagged for r in run.rollouts(row["step"])]
            for key in compared:
                assert row[key] == pytest.approx(metrics[key], rel=1e-4, abs=1e-6), key
        here, there = trainer.learner.state(), LearnerState.load(run.checkpoint(2))
    assert (mean_gradient(here) - mean_gradient(there)).norm() < 1e-4 * mean_gradient(here).norm()
    # Adam magnifies the rounding of a gradient that is near zero, and one such weight would rule a sum of squares.
    apart, moved = flat(here.weights) - flat(there.weights), flat(here.weights) - before
    assert apart.abs().sum() < 3e-5 * moved.abs().sum()
    if settings.monitor:
        assert 0 < sum(row["monitor"]["flagged"] for row in run.metrics()) < 32
