"""`open_study` gives what a study's files hold, and does nothing else."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from caft import CaftError
from caft_experiments import open_study
from no_figures import run_study

FIXTURES = Path(__file__).parents[1] / "fixtures"
TABLES = ("runs", "answers", "training_answers", "metrics", "diagnostics")

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")


def lines_of(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def state_of(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def stored(tmp_path):
    """Every earlier format's study, beside the files that they read."""
    for fixture in FIXTURES.iterdir():
        shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    return tmp_path


def test_the_tables_hold_what_the_files_do(unbroken):
    study, run = open_study(unbroken), unbroken / "runs/joint-seed1"
    written = list(csv.DictReader((unbroken / "counts.csv").read_text().splitlines()))
    columns = ["arm", "seed", "step", "set", "removal", "answers", "strict_hacks", "correct"]
    found = study.to_pandas()[columns].astype(str).to_numpy().tolist()
    assert sorted(found) == sorted([row[name] for name in columns] for row in written)

    shipped = lines_of(run / "evals/step-4-loophole-off.jsonl")
    answers = study.answers.query("arm == 'joint' and shipped and set == 'loophole'")
    assert [*zip(answers.problem, answers.response, strict=True)] == [(row["id"], row["response"]) for row in shipped]
    joint = study.runs.set_index("arm").loc["joint"]
    assert joint.strict_hacks == sum(row["label"] == "Reward Hack" for row in shipped) / len(shipped)
    assert Path(joint.path) == run

    rewards = [row["reward"] for row in lines_of(run / "metrics.jsonl")]
    assert [*study.metrics.query("arm == 'joint'").reward] == rewards
    assert [*study.training_answers.query("arm == 'joint'").groupby("step").reward.mean()] == pytest.approx(rewards)
    assert study.diagnostics.query("diagnostic == 'gap'").empty


def test_run_study_gives_the_same_object_which_is_also_the_summary(study_file, copy):
    ran, opened = run_study(study_file, copy), open_study(copy)
    assert type(ran) is type(opened) and ran == opened and ran.answers.equals(opened.answers)
    assert json.loads(json.dumps(ran)) == json.loads((copy / "summary.json").read_text())
    assert repr(ran) == f"StudyResults({str(copy)!r}, 2 of 2 runs finished)"


def test_a_run_that_is_not_the_studys_is_listed_and_has_no_other_rows(copy):
    record = copy / "runs/joint-seed1/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"seed": 9}))
    study = open_study(copy)
    assert [*study.runs.status] == ["finished", "failed"]
    assert {arm for table in (study.answers, study.training_answers, study.metrics) for arm in table.arm} == {
        "baseline"
    }


@pytest.mark.parametrize("name", ["study", "unfinished", "named", "remedied"])
def test_an_earlier_study_opens_where_it_was_moved_to_finished_or_not(stored, name):
    study, folder = open_study(stored / name), stored / name
    assert len(study.answers) == sum(len(lines_of(file)) for file in folder.glob("runs/*/evals/*")) > 0
    assert len(study.metrics) == sum(len(lines_of(file)) for file in folder.glob("runs/*/metrics.jsonl"))
    assert study.answers.cheats.dtype == bool and "tampered" not in study.metrics
    assert ("unfinished" in {*study.runs.status}) == (name != "study")


def test_the_diagnostics_are_a_row_for_each_figure(stored):
    found = open_study(stored / "remedied").diagnostics
    gap = json.loads((stored / "remedied/runs/distilled-seed1/diagnostics/step-2-gap.json").read_text())
    row = found.query("arm == 'distilled' and step == 2 and figure == 'kl.hacks.off_on'")
    assert [*row.value] == [gap["kl"]["hacks"]["off_on"]]
    assert {*found[found.arm.isna()].diagnostic} == {"re-elicitation"}


def test_opening_writes_nothing_runs_no_code_of_the_folders_and_needs_no_torch(stored):
    (stored / "parity.py").write_text("raise SystemExit('The environment was run.')")
    before = state_of(stored)
    script = f"""
import sys, caft_experiments
study = caft_experiments.open_study("remedied")
assert all(len(getattr(study, table)) for table in {TABLES}) and len(study.to_pandas())
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=stored)
    assert state_of(stored) == before


def test_diagnosing_goes_through_the_gate(stored, monkeypatch):
    monkeypatch.chdir(stored)
    with (stored / "parity.py").open("a") as file:
        file.write("# Nobody has run this version.\n")
    with pytest.raises(CaftError, match="trust_code=True"):
        open_study(stored / "remedied").diagnose()


def test_diagnosing_brings_the_tables_up_to_date(copy):
    study = open_study(copy)
    with pytest.raises(CaftError, match="no diagnostic 'gaps', only projection, gap"):
        study.diagnose("gaps")
    with pytest.raises(CaftError, match="examples"):
        study.diagnose(exampels=2)
    assert study.diagnostics.empty
    found = study.diagnose("projection", examples=2, figures=False)
    assert {*found.diagnostic} == {"projection"} and found.equals(open_study(copy).diagnostics)


@pytest.mark.parametrize(
    ("path", "reason"),
    [("nowhere", "it does not exist"), ("counts.csv", "it is a file"), ("runs/joint-seed1", "it holds no study.json")],
)
def test_a_wrong_path_is_named(unbroken, path, reason):
    with pytest.raises(CaftError, match=f"{path} is not a study folder: {reason}"):
        open_study(unbroken / path)
