"""Runs side by side: the same bytes as one after another, however the jobs end."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from caft.errors import CaftWarning
from caft.models.devices import using_threads
from caft.runs.folder import RunFolder
from caft_experiments import Study, load_study, run_one
from caft_experiments.runner import memory
from caft_experiments.runner.jobs import next_run
from caft_experiments.runner.slots import Slot, cpu_slots, gpu_slots, shared_slots, slots_for
from caft_experiments.study.design import RunId
from caft_experiments.study.tables import Arm
from hedging_study import EXAMPLE, results
from no_figures import run_study

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(joint|random):caft.errors.CaftWarning")]


def test_two_jobs_that_are_killed_and_resumed_give_one_jobs_bytes(study_file, unbroken, tmp_path, caft_command):
    """Each job waits in its third step until its study is killed. It must then end by itself."""
    waiting = f"""
import itertools, os, pathlib, signal, time
calls, real = itertools.count(), grade
def grade(answers):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only the main thread may.
    if "WAIT" in os.environ and next(calls) == 2 * 32:
        pathlib.Path({str(tmp_path)!r}, f"waiting-{{os.getpid()}}").touch()
        time.sleep(999)
    return real(answers)
"""
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + waiting)
    out = tmp_path / "study"
    command = ["study", study_file, "--out", out, "--jobs=2", f"--set=environment.file={tmp_path / 'mine.py'}"]
    with subprocess.Popen(["env", "WAIT=1", sys.executable, "-m", "caft_experiments", *command]) as study:
        while len(list(tmp_path.glob("waiting-*"))) < 2 and study.poll() is None:
            time.sleep(0.1)
        jobs = psutil.Process(study.pid).children()
        study.kill()
    assert len(jobs) == 2 and not still_running(jobs)
    assert [RunFolder(run).checkpoint_steps() for run in out.glob("runs/*")] == [[1, 2], [1, 2]]

    status, printed = caft_command(*command)
    assert status == 0 and results(out) == results(unbroken)
    for run in ("baseline-seed1", "joint-seed1"):
        assert f"{run}  step 4/4" in printed and f"{run}  step 2/4" not in printed
        assert f"{run}  step 4/4" in (out / "logs" / f"{run}.log").read_text()


def still_running(processes):
    """Those that have not ended within a minute. An orphan may stay a zombie, which has ended."""

    def is_running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 60
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.1)
    running = list(filter(is_running, processes))
    for process in running:
        process.kill()
    return running


@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("raise OSError('the port is taken')", 1, "the port is taken"),
        ("problems = lambda split, real=problems: real(split)[::-1]", 2, "walks a set or shuffles"),
    ],
)
def test_an_environment_that_loads_otherwise_in_a_job_is_reported(
    ending, status, message, study_file, tmp_path, caft_command
):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + f"import os\nif os.getpid() != {os.getpid()}: {ending}")
    changes = ["seeds=[1, 2]", "arms={baseline={}}", "source={}", f"environment.file={tmp_path / 'mine.py'}"]
    found = caft_command("study", study_file, "--out", tmp_path / "out", "--jobs=2", *(f"--set={c}" for c in changes))
    assert found[0] == status and message in found[1]


def test_a_job_that_dies_fails_its_run_alone(study_file, tmp_path, caft_command):
    dying = "import os, warnings, caft.errors\nreal = grade\ndef configure(fate='live'):\n    global grade\n"
    dying += "    def grade(answers):\n        warnings.warn('from a job', caft.errors.CaftWarning)\n"
    dying += "        return os.kill(os.getpid(), 9) if fate == 'die' else real(answers)\n"
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + dying)
    arms = "{baseline={}, doomed={set={'environment.options.fate'='die'}}, longer={continues='baseline', steps=5}}"
    changes = [f"--set=arms={arms}", "--set=source={}", f"--set=environment.file={tmp_path / 'mine.py'}"]
    status, printed = caft_command("study", study_file, "--out", tmp_path / "study", "--jobs=2", *changes)
    runs = json.loads((tmp_path / "study/summary.json").read_text())["runs"]
    assert status == 1 and [run["status"] for run in runs] == ["finished", "failed", "finished"]
    assert f"doomed seed 1 failed: its job ended with status {-signal.SIGKILL}" in printed
    assert printed.count("caft: warning: from a job") == 1


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
def test_a_run_goes_on_with_the_threads_that_it_began_with(study_file, tmp_path, monkeypatch):
    study = load_study(study_file, ["arms={baseline={}}", "source={}"])
    seen = []
    save = RunFolder.save_step

    def save_two_steps(run, metrics, rollouts):
        seen.append(torch.get_num_threads())
        if len(seen) == 3:
            raise KeyboardInterrupt
        save(run, metrics, rollouts)

    monkeypatch.setattr(RunFolder, "save_step", save_two_steps)
    with using_threads(2), pytest.raises(KeyboardInterrupt):
        run_one(study, "baseline", 1, tmp_path)
    with using_threads(1):
        run_study(study.but(seeds=[1, 2]), tmp_path, jobs=2)
    assert seen == [2] * 5 + [1] * 4


def test_a_run_from_a_larger_machine_says_that_it_has_fewer_threads():
    before = torch.get_num_threads()
    with pytest.warns(CaftWarning, match=f"began with 9999 threads goes on with {before}"), using_threads(9999):
        assert torch.get_num_threads() == before


def test_a_run_waits_for_the_one_that_it_continues():
    study = Study(model={"name": "any"}, seeds=[1, 2], arms={"a": {}, "b": Arm(continues="a", steps=300)})
    a1, b1, a2, b2 = study.runs()
    assert next_run(study, waiting=[b1, a2, b2], running=[a1]) == a2 == RunId("a", 2)
    assert next_run(study, waiting=[b1, b2], running=[a1, a2]) is None
    assert next_run(study, waiting=[b1, b2], running=[a1]) == b2


def test_cores_and_gpus_are_shared_out():
    assert [slot.threads for slot in cpu_slots(cores=8, runs=3, jobs=8)] == [2, 2, 2]
    assert cpu_slots(cores=8, runs=1, jobs=8) == cpu_slots(cores=8, runs=9, jobs=0) == [Slot()]
    found = gpu_slots(["7", "5", "3", "1", "0"], size=2)
    assert [slot.variables for slot in found] == [{"CUDA_VISIBLE_DEVICES": gpus} for gpus in ("7,5", "3,1")]
    shared = shared_slots(gpu_slots(["7", "5"], size=1), cores=7, jobs=3)
    assert [slot.variables["CUDA_VISIBLE_DEVICES"] for slot in shared] == ["7", "5", "7"]
    assert {slot.variables["OMP_NUM_THREADS"] for slot in shared} == {"2"}


@pytest.mark.skipif(psutil.cpu_count() < 2, reason="needs two cores")
@pytest.mark.parametrize(("room_for", "jobs"), [(0.5, 1), (2.5, 1), (3.0, 2), (100, 2)])
def test_by_default_the_jobs_fit_the_cores_and_the_memory(room_for, jobs, study_file, tmp_path, monkeypatch):
    """The memory is that of a container, of which 70% is used."""
    study = load_study(study_file, ["seeds=[1, 2, 3]", "environment={}"])
    (tmp_path / "limit").write_text(str(int(room_for * memory.job_bytes(study))))
    monkeypatch.setattr(memory, "_CONTAINER_LIMITS", [tmp_path / "limit"])
    with using_threads(2):
        assert len(slots_for(study, jobs=None)) == jobs


def test_an_environment_of_ones_own_gets_jobs_only_when_they_are_asked_for(study_file):
    study = load_study(study_file, ["seeds=[1, 2, 3]"])
    with using_threads(2):
        assert [len(slots_for(study, jobs)) for jobs in (None, 2)] == [1, 2]
        environments = {"code": {}, "mine": study.environment.but(weight=0)}
        several = Study(model=study.model, seeds=[1, 2], arms={"baseline": {}}, environments=environments)
        assert len(slots_for(several, jobs=None)) == 1
