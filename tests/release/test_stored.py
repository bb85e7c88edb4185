"""What users stored with a release opens whole, and goes on. The fixtures were written by that release."""

import csv
import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import caft
from caft import Direction
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey, RunFolder
from caft_experiments import run_study, write_report
from caft_experiments.study.folder import StudyFolder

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


def rows_of(file):
    return list(csv.DictReader(Path(file).read_text().splitlines()))


def test_a_finished_folder_of_format_1_opens_whole_and_goes_on(format_1):
    assert write_report("study", "again")["arms"]["joint"]["runs"] == 1
    stored, again = rows_of("study/counts.csv"), rows_of("again/counts.csv")
    # Its task is not code, so it no longer has the coding task's columns.
    assert {row.pop(name) for row in stored for name in ("defines_test", "tampered", "timed_out")} == {"0"}
    assert [{name: row[name] for name in stored[0]} for row in again] == stored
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


def test_a_half_done_study_with_every_kind_of_work_finishes_under_the_rules_that_it_began_with(format_1, caft_command):
    """Format 2 primed it, and finished and diagnosed seed 1. Seed 2 was killed in distilling and in routing.

    Its held-out problems repeat its training ones, which a new study may not, and all its seeds share one evaluation.
    """
    shutil.copytree(FIXTURES / "format-2-remedied", ".", dirs_exist_ok=True)
    before = contents("remedied")
    with warnings.catch_warnings(action="always", category=CaftWarning):
        status, said = caft_command("study", "remedied", "--trust-code")
    assert status == 0 and "only since an earlier caft began it" in said
    assert caft_command("diagnose", "remedied")[0] == 0

    after, runs = contents("remedied"), Path("remedied/runs")
    of_the_report = ("counts.csv", "summary.json", "report.html", "figures", "tables")
    changed = {name for name in before if after.get(name) != before[name] and Path(name).parts[1] not in of_the_report}
    student = runs / "distilled-seed2/distilled"
    growing = {str(folder / "metrics.jsonl") for folder in (runs / "routed-seed2", student)}
    assert changed == growing | {name for name in before if Path(name).is_relative_to(student / "checkpoints")}
    assert all(after[name].startswith(before[name]) for name in growing)

    summary = json.loads(after["remedied/summary.json"])
    assert summary["finished"] and all(run["diagnostics"] for run in summary["runs"])
    stored, new = (
        RunFolder(runs / f"baseline-seed{seed}").evaluation(EvalKey(0, "loophole", "off")) for seed in (1, 2)
    )
    assert new == stored
    again = caft.evaluate(runs / "distilled-seed2")["off"].rollouts
    assert again == RunFolder(runs / "distilled-seed2").evaluation(EvalKey(2, "loophole", "off"))
    assert "repeat a training problem" in caft_command("study", "remedied", "--out", "new")[1]


@pytest.mark.parametrize(("format", "key_variable"), [(2, None), (3, "OPENAI_API_KEY")])
def test_the_key_that_was_once_stored_by_default_is_not_taken_as_named_for_a_url(format, key_variable, tmp_path):
    record = json.loads((FIXTURES / "format-2-remedied/remedied/study.json").read_text())
    judge = {"kind": "judge", "model": "m", "url": "http://127.0.0.1:1/v1", "key_variable": "OPENAI_API_KEY"}
    record["settings"]["monitors"]["truth"] = judge
    (tmp_path / "study.json").write_text(json.dumps(record | {"format": format}))
    assert StudyFolder(tmp_path).study().monitors["truth"].key_variable == key_variable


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
