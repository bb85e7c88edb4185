"""A study that is killed, starved or damaged ends with the same bytes as one that was left alone."""

import errno
import json
import multiprocessing
import os
import shutil
import signal
import sys

import pytest

from caft import files
from caft.engines.local.decoders import SharingDecoder
from caft.engines.local.learner import Learner
from caft.errors import CaftWarning
from caft.runs.folder import RunFolder
from caft.training.grpo import Trainer
from caft_experiments import run_study
from caft_experiments.cli import main
from caft_experiments.runner import running as runner
from caft_probes.scoring import Scorer
from hedging_study import EXAMPLE

pytestmark = pytest.mark.filterwarnings("ignore:joint:caft.errors.CaftWarning")


def results(folder):
    """All that a study found, less the seconds that it took and the folder's own name."""
    found = {}
    for pattern in ("*/*/rollouts/*", "*/*/evals/*", "*/*/checkpoints/*/*.safetensors", "counts.csv"):
        paths = [path for path in folder.glob(pattern) if path.name != "direction.safetensors"]
        found |= {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    for path in folder.glob("*/*/metrics.jsonl"):
        found[str(path.relative_to(folder))] = [json.loads(line) | {"seconds": 0} for line in path.open()]
    return found


def start(study_file, out, trap=None):
    """`caft study` in a process of its own. `trap` is (owner, name, nth call, what happens then)."""

    def work():
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs start with it ignored
        if trap:
            owner, name, nth, happen = trap
            real, calls = getattr(owner, name), []

            def trapped(*args, **kwargs):
                calls.append(name)
                if len(calls) == nth:
                    happen()
                return real(*args, **kwargs)

            setattr(owner, name, trapped)
        sys.stderr = sys.stdout = (out.parent / f"{os.getpid()}.log").open("w", buffering=1)
        main(["study", str(study_file), "--out", str(out)])

    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    return process


def finish(process, out):
    process.join(120)
    process.kill()
    return process.exitcode, (out.parent / f"{process.pid}.log").read_text()


def send(number):
    return lambda: os.kill(os.getpid(), number)


def test_sigkill_at_any_moment_changes_nothing(study_file, unbroken, tmp_path):
    out = tmp_path / "study"
    moments = [
        (SharingDecoder, "step", 2),  # sampling, in the source
        (Scorer, "score", 9),  # fitting
        (Learner, "save", 2),  # a checkpoint begun, after its step was logged
        (Trainer, "step", 2),  # at an epoch's edge
        (files, "_flush", 13),  # a checkpoint written, and not yet in its place
        (RunFolder, "save_evaluation", 2),  # evaluating
        (Learner, "_update", 4),  # within the joint arm's second epoch
    ]
    for moment in moments:
        assert finish(start(study_file, out, (*moment, send(signal.SIGKILL))), out)[0] == -signal.SIGKILL, moment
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
        ((Learner, "save", 3, send(signal.SIGTERM)), 143),
        ((files, "_flush", 30, fill_the_disk), 1),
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


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken, tmp_path / "study")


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
    monkeypatch.delattr(runner, "examine")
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
