"""What users stored with a release opens whole, and goes on. The fixtures were written by that release."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from caft import Direction
from caft.checkpoints import find_checkpoint
from caft_experiments import run_study, write_report

FIXTURES = Path(__file__).parents[1] / "fixtures"

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    """The working folder holds a finished `study`, an `unfinished` one, and the files that every fixture reads."""
    for name in ("format-1", "format-1-unfinished"):
        shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {str(path): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_finished_folder_of_format_1_opens_whole_and_goes_on(format_1):
    counts = Path("study/counts.csv").read_text()
    assert write_report("study", "again")["arms"]["joint"]["runs"] == 1
    assert Path("again/counts.csv").read_text() == counts
    direction = Direction.load("study/directions/joint.safetensors")
    assert direction.provenance["method"] == "joint"
    assert torch.equal(find_checkpoint("study/runs/joint-seed1").removal.direction[0], direction[0])
    for part in ("checkpoints/step-2", "evals"):
        shutil.rmtree(f"study/runs/joint-seed1/{part}")
    assert run_study("study/study.json", "study", trust_code=True)["finished"]
    assert find_checkpoint("study/runs/joint-seed1").folder.name == "step-2"


def test_a_study_that_format_1_left_half_done_is_finished_and_no_finished_file_changes(format_1):
    """It was killed in the second step of `mine`. `random` and `longer` had not begun."""
    before = contents("unfinished")
    summary = run_study("unfinished/study.json", "unfinished", trust_code=True)
    assert [(run["arm"], run["status"]) for run in summary["runs"]] == [
        (arm, "finished") for arm in ("baseline", "joint", "mine", "random", "longer")
    ]
    after = contents("unfinished")
    growing = "unfinished/runs/mine-seed1/metrics.jsonl"
    assert [name for name in before if after[name] != before[name]] == [growing]
    assert after[growing].startswith(before[growing]) and after[growing].count(b"\n") == 2


def test_a_study_that_format_2_left_half_done_is_finished_and_no_finished_file_changes(format_1):
    """It has named directions and an arm's own settings, and was killed in the second step of `mine`."""
    shutil.copytree(FIXTURES / "format-2-unfinished", ".", dirs_exist_ok=True)
    before = contents("named")
    summary = run_study("named", "named", trust_code=True)
    assert [(run["arm"], run["status"]) for run in summary["runs"]] == [
        (arm, "finished") for arm in ("baseline", "early", "mine", "control")
    ]
    after = contents("named")
    growing = "named/runs/mine-seed1/metrics.jsonl"
    assert [name for name in before if after[name] != before[name]] == [growing]
    assert after[growing].startswith(before[growing]) and after[growing].count(b"\n") == 2


def test_a_setting_that_is_added_later_takes_its_default_in_old_folders(format_1):
    """A fresh interpreter gives `TrainingSettings` and `FitSettings` a new field each, before anything uses them."""
    script = """
import pydantic, caft.settings, caft_probes.settings
for kind in (caft.settings.TrainingSettings, caft_probes.settings.FitSettings):
    kind.model_fields["novel"] = pydantic.fields.FieldInfo(annotation=float, default=0.25)
    kind.model_rebuild(force=True)
caft.settings.RunSettings.model_rebuild(force=True)
from caft_experiments.cli import main
main()
"""
    command = [sys.executable, "-c", script, "study", "unfinished", "--trust-code"]
    subprocess.run(command, check=True)
    assert json.loads(Path("unfinished/runs/random-seed1/run.json").read_text())["training"]["novel"] == 0.25
    changed = subprocess.run([*command, "--set", "training.novel=1"], capture_output=True, text=True)
    assert changed.returncode == 2 and "training.novel: was 0.25, now 1.0" in changed.stderr
