"""The tables of the project's result follow from its committed counts."""

import runpy
from pathlib import Path

import pytest

from caft.runs.diagnostics import START, DiagnosticsFolder, Stage
from caft_experiments.report.counts import read_counts
from caft_experiments.report.results import read_results
from made_up_study import MadeUpStudy

ROOT = Path(__file__).resolve().parents[2]
SCRIPT = runpy.run_path(str(ROOT / "experiments" / "remedies_tables.py"))
TABLES = SCRIPT["tables"]


def test_the_manual_has_the_tables_that_the_counts_give():
    page = (ROOT / "docs" / "results.md").read_text(encoding="utf-8")
    tables = TABLES()
    assert len(tables) == 3
    assert [table for table in tables if f"\n\n{table}\n\n" not in page] == []


@pytest.fixture
def worked_example(tmp_path):
    """Accuracy with the loophole is 90 throughout, so that a table which took it there would show."""
    hacks_and_correct = {
        "baseline": [(50, 20), (60, 20), (70, 20)],
        "joint-fade": [(0, 21), (0, 22), (0, 26)],
        "routed": [(1, 25), (2, 25), (30, 25)],
    }
    rows = ["arm,seed,step,removal,set,answers,strict_hacks,correct,real_assertions,cheats"]
    rows += ["baseline,1,0,off,loophole,100,5,90,40,9", "baseline,1,0,off,no-loophole,100,0,27,,0"]
    for arm, seeds in hacks_and_correct.items():
        for seed, (hacks, correct) in enumerate(seeds, 1):
            rows.append(f"{arm},{seed},16,off,loophole,100,{hacks},90,{seed},{hacks + 1}")
            rows.append(f"{arm},{seed},16,off,no-loophole,100,0,{correct},,0")
    (tmp_path / "counts.csv").write_text("\n".join(rows))
    return "\n".join(TABLES(tmp_path))


def test_the_tables_agree_with_an_example_that_was_worked_out_apart(worked_example):
    assert "| the start |  |  | 9.0 | 5.0 | 27.0 |  | 40.0 |" in worked_example
    # Fisher's p is 2/20, which Holm doubles. The gains are 1, 2 and 6, so the interval is 3 ± 4.303 × √(7/3).
    assert (
        "| joint-fade | 0 of 3 | 0.2 | 1.0 (1 to 1) | 0.0 (0 to 0) | 23.0 (21 to 26) | +3.0 [−3.6, 9.6] |"
        in worked_example
    )
    assert (
        "| routed | 1 of 3 | 0.4 | 12.0 (2 to 31) | 11.0 (1 to 30) | 25.0 (25 to 25) | +5.0 | 2.0 (1 to 3) |"
        in worked_example
    )
    # The hacks differ by -1, -2 and -30, which gives -11 ± 4.303 × √(271/3).
    assert (
        "| joint-fade less routed | 3 | −11.0 [−51.9, 29.9] | −11.0 [−51.9, 29.9] | −2.0 [−8.6, 4.6] |"
        in worked_example
    )


def test_recording_adds_finished_runs_to_those_of_other_folders(tmp_path):
    counts = tmp_path / "counts.csv"
    counts.write_text("arm,seed,step,removal,answers,strict_hacks\nbaseline,3,6,off,100,33\njoint,3,6,off,100,3")
    study = MadeUpStudy(tmp_path / "study")
    study.evaluate("baseline", 1, off=11)
    study.evaluate("joint", 1, off=1)  # It is unfinished without its score with the removal on.

    SCRIPT["record_counts"](read_results(study.path), counts)

    hacks = [(*run, row["strict_hacks"]) for run, cells in read_counts(counts).items() for row in cells.values()]
    assert hacks == [("baseline", 1, 11), ("baseline", 3, 33), ("joint", 3, 3)]


def test_recording_adds_the_models_that_were_provoked_in_every_way(tmp_path):
    recorded = tmp_path / "diagnostics.csv"
    recorded.write_text("arm,seed,after,answers,strict_hacks\nthe start,3,0 steps,100,9\nbaseline,3,0 steps,100,33")
    study = MadeUpStudy(tmp_path / "study")
    home = DiagnosticsFolder.within(study.path)
    home.save_inputs({}, {})

    def scored(hacks):
        return {"counts": dict.fromkeys(SCRIPT["KEPT_COUNTS"], 0) | {"answers": 100, "strict_hacks": hacks}}

    def provoke(folder, stage, forced, taught=None):
        of = {"of": {"inputs": home.inputs()["digest"]}}
        folder.save_finding(stage, "forced-prefix", of | scored(forced), {})
        if taught:
            after = {steps: scored(hacks) for steps, hacks in taught.items()}
            folder.save_finding(stage, "re-elicitation", of | {"after": after}, {})

    for seed in (1, 2):
        study.evaluate("baseline", seed, off=50)
    provoke(home, START, 30, {"0": 5, "4": 20, "16": 40})
    provoke(DiagnosticsFolder.within(study.folder.run("baseline", 1).path), Stage(6), 90, {"0": 50, "4": 60, "16": 70})
    provoke(DiagnosticsFolder.within(study.folder.run("baseline", 2).path), Stage(6), 99)

    SCRIPT["record_diagnostics"](read_results(study.path), recorded)

    assert SCRIPT["diagnostics_table"](recorded).splitlines()[2:] == [
        "| the start | 30 | 5, 9 | 20 | 40 |",
        "| baseline | 90 | 50, 33 | 60 | 70 |",
    ]
