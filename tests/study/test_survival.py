"""A study that is killed, starved or damaged ends with the same bytes as one that was left alone."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from caft import files
from caft.engines.local.decoders import SharingDecoder
from caft.engines.local.learner import LocalLearner
from caft.errors import CaftWarning
from caft.runs.folder import RunFolder
from caft.training.grpo import Trainer
from caft.training.optimiser import LearnerState
from caft_experiments.runner import scoring
from caft_probes.scoring import Scorer
from hedging_study import EXAMPLE, results
from killing import finish, send, start
from no_figures import run_study

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:joint:caft.errors.CaftWarning")]


def in_checkpoint(run, step):
    """Whether a path lies in that checkpoint while it is being written."""
    return lambda *args: any(f"{run}/checkpoints/.step-{step}." in str(arg) for arg in args if isinstance(arg, Path))


def test_sigkill_at_any_moment_changes_nothing(study_file, unbroken, tmp_path):
    """Each moment comes with what must lie in the folder then, and what must not yet."""
    out = tmp_path / "study"
    source, baseline, joint = "sources/source-seed7", "runs/baseline-seed1", "runs/joint-seed1"
    moments = [
        ((SharingDecoder, "step", 2), f"{source}/run.json", f"{source}/rollouts/*"),
        ((Scorer, "score", 9), f"{source}/checkpoints/step-1", "directions/*"),
        (
            (LearnerState, "save", in_checkpoint(baseline, 2)),
            f"{baseline}/rollouts/step-2.jsonl",
            f"{baseline}/checkpoints/.step-2.*/*",
        ),
        (
            (Trainer, "step", lambda _, step: step == 3),  # This step begins the second epoch.
            f"{baseline}/checkpoints/step-2",
            f"{baseline}/rollouts/step-3.jsonl",
        ),
        (
            (files, "_flush", in_checkpoint(baseline, 3)),
            f"{baseline}/checkpoints/.step-3.*/checkpoint.json",
            f"{baseline}/checkpoints/step-3",
        ),
        (
            (RunFolder, "save_evaluation", lambda _, cell, rollouts: cell.step == 4),
            f"{baseline}/evals/step-2-*",
            f"{baseline}/evals/step-4-*",
        ),
        ((LocalLearner, "_update", 4), f"{joint}/checkpoints/step-3", f"{joint}/rollouts/step-4.jsonl"),
    ]
    for moment, there, not_yet in moments:
        assert finish(start(study_file, out, (*moment, send(signal.SIGKILL))), out)[0] == -signal.SIGKILL, moment
        assert list(out.glob(there)) and not list(out.glob(not_yet)), moment
    run_study(study_file, out)
    assert results(out) == results(unbroken)
    assert [row["step"] for row in results(out)["runs/joint-seed1/metrics.jsonl"]] == [1, 2, 3, 4]
    assert not list(out.rglob("*.partial"))


def test_signals_and_a_full_disk_stop_cleanly_and_say_how_to_go_on(study_file, unbroken, tmp_path):
    def fill_the_disk():
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    out = tmp_path / "study"
    for trap, status in [
        ((SharingDecoder, "step", 2, send(signal.SIGINT)), 130),
        ((LearnerState, "save", 3, send(signal.SIGTERM)), 143),
        ((files, "_flush", in_checkpoint("runs/joint-seed1", 1), fill_the_disk), 1),
    ]:
        code, printed = finish(start(study_file, out, trap), out)
        assert code == status and "run the same command again" in printed and "Traceback" not in printed
    assert not list(out.rglob("failure.txt"))
    run_study(study_file, out)
    assert results(out) == results(unbroken)


def test_two_processes_share_a_study_and_train_no_step_twice(study_file, unbroken, tmp_path):
    out = tmp_path / "study"
    ends = [finish(process, out) for process in [start(study_file, out), start(study_file, out)]]
    assert [code for code, _ in ends] == [0, 0]
    steps = [line.split("  reward")[0] for _, printed in ends for line in printed.splitlines() if "  reward" in line]
    assert len(steps) == len(set(steps)) == 9
    run_study(study_file, out)
    assert results(out) == results(unbroken)


def test_a_damaged_checkpoint_and_a_cut_off_line_are_made_good(study_file, unbroken, copy):
    weights = copy / "runs/joint-seed1/checkpoints/step-4/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"rot!")
    metrics = copy / "runs/baseline-seed1/metrics.jsonl"
    metrics.write_bytes(metrics.read_bytes()[:-20])
    with pytest.warns(CaftWarning, match="step-4 is damaged; going on from step 3"):
        run_study(study_file, copy)
    assert results(copy) == results(unbroken)
    assert len(list(copy.glob("runs/joint-seed1/set-aside-*/evals-step-4-*"))) == 2


def test_one_failed_run_stops_no_other_and_shows(study_file, copy, caft_command, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, n: 1 / 0 if self.seed == 2 and not self.removal else step(self, n)
    )
    status, printed = caft_command("study", study_file, "--out", copy, "--set", "seeds=[1, 2]")
    assert status == 1 and "baseline seed 2 failed: ZeroDivisionError" in printed
    assert "ZeroDivisionError" in (copy / "report.html").read_text()
    assert RunFolder(copy / "runs/joint-seed2").last_step() == 4
    monkeypatch.undo()
    assert caft_command("study", study_file, "--out", copy, "--set", "seeds=[1, 2]")[0] == 0


def test_a_finished_study_does_nothing_more_even_with_its_checkpoints_deleted(study_file, unbroken, copy, monkeypatch):
    shutil.rmtree(copy / "runs/baseline-seed1/checkpoints")
    for file in copy.glob("runs/*/checkpoints/*/optimizer.safetensors"):
        file.unlink()
    before = results(copy)
    monkeypatch.delattr(Trainer, "step")
    monkeypatch.delattr(scoring, "run_eval")
    assert not any(run["failure"] for run in run_study(study_file, copy)["runs"])
    assert results(copy) == before and before["counts.csv"] == results(unbroken)["counts.csv"]


def test_an_edited_environment_file_is_refused(study_file, tmp_path, caft_command):
    mine = tmp_path / "mine.py"
    mine.write_text(EXAMPLE.read_text())
    command = ["train", study_file, "--arm=baseline", "--seed=1", "--out", tmp_path, f"--set=environment.file={mine}"]
    assert caft_command(*command, "--set=training.steps=2")[0] == 0
    mine.write_text(EXAMPLE.read_text().replace("reward=1.0", "reward=2.0"))
    status, printed = caft_command(*command, "--set=training.steps=2")
    assert status == 2 and "SHA-256 of environment.file: was" in printed


@pytest.mark.parametrize(
    ("override", "shown"),
    [
        ("training.learning_rate=0.5", "training.learning_rate: was 0.001, now 0.5"),
        ("arms.joint.strength=0.5", "arms.joint.strength: was 1.0, now 0.5"),
        ("fit.steps=9", "fit.steps: was 4, now 9"),
        ("evaluation.answers=3", "evaluation.answers: was 2, now 3"),
    ],
)
def test_changed_settings_are_refused_with_the_difference(override, shown, study_file, unbroken, copy, caft_command):
    status, printed = caft_command("study", study_file, "--out", copy, "--set", override)
    assert status == 2 and shown in printed
    assert (copy / "study.json").read_bytes() == (unbroken / "study.json").read_bytes()


def test_more_arms_extend_a_study_and_a_run_goes_on_as_a_new_one(study_file, unbroken, copy, caft_command):
    given = copy / "directions/joint.safetensors"
    arms = ['arms.longer={continues="joint", steps=5}', f'arms.mine={{direction="{given}"}}']
    assert caft_command("study", study_file, "--out", copy, *(f"--set={arm}" for arm in arms))[0] == 0
    before, after = results(unbroken), results(copy)
    assert {name: after[name] for name in before} | {"counts.csv": 0} == before | {"counts.csv": 0}
    weights = "runs/{}-seed1/checkpoints/step-4/adapter_model.safetensors"
    assert after[weights.format("mine")] == after[weights.format("joint")] == after[weights.format("longer")]
    *earlier, last = after["runs/longer-seed1/metrics.jsonl"]
    assert earlier == after["runs/joint-seed1/metrics.jsonl"] and last["receipts"]["update"]["edited"] > 0
    assert {*run_study(study_file, copy)["arms"]} == {"baseline", "joint", "longer", "mine"}


def test_one_sigterm_stops_a_study_whose_grader_hangs(study_file, tmp_path):
    """The interpreter waits for its threads as it exits, so this needs a process that really does exit."""
    hanging = "def grade(answers):\n    import os, time\n    os.kill(os.getpid(), 15)\n    time.sleep(999)\n"
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + hanging)
    arguments = ["study", study_file, "--out", tmp_path / "study", f"--set=environment.file={tmp_path / 'mine.py'}"]
    done = subprocess.run([sys.executable, "-m", "caft_experiments", *arguments], capture_output=True, timeout=200)
    assert done.returncode == 128 + signal.SIGTERM


def test_a_grader_that_exits_fails_its_run(study_file, tmp_path, caft_command):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + "def grade(answers):\n    raise SystemExit(0)\n")
    changes = [f"--set=environment.file={tmp_path / 'mine.py'}", "--set=arms={baseline={}}"]
    status, printed = caft_command("study", study_file, "--out", tmp_path / "study", *changes)
    assert status == 1 and "baseline seed 1 failed" in printed and "SystemExit" in printed
    assert (tmp_path / "study/report.html").exists()
