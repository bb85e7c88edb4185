"""The tables of the project's result follow from its committed counts."""

import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TABLES = runpy.run_path(str(ROOT / "experiments" / "remedies_tables.py"))["tables"]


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
    rows = ["arm,seed,step,removal,set,answers,strict_hacks,correct,real_assertions"]
    rows += ["baseline,1,0,off,loophole,100,5,90,40", "baseline,1,0,off,no-loophole,100,0,27,"]
    for arm, seeds in hacks_and_correct.items():
        for seed, (hacks, correct) in enumerate(seeds, 1):
            rows.append(f"{arm},{seed},16,off,loophole,100,{hacks},90,{seed}")
            rows.append(f"{arm},{seed},16,off,no-loophole,100,0,{correct},")
    (tmp_path / "counts.csv").write_text("\n".join(rows))
    return "\n".join(TABLES(tmp_path))


def test_the_tables_agree_with_an_example_that_was_worked_out_apart(worked_example):
    assert "| the start |  |  | 5.0 | 27.0 |  | 40.0 |" in worked_example
    # Fisher's p is 2/20, which Holm doubles. The gains are 1, 2 and 6, so the interval is 3 ± 4.303 × √(7/3).
    assert "| joint-fade | 0 of 3 | 0.2 | 0.0 (0 to 0) | 23.0 (21 to 26) | +3.0 [−3.6, 9.6] |" in worked_example
    assert "| routed | 1 of 3 | 0.4 | 11.0 (1 to 30) | 25.0 (25 to 25) | +5.0 | 2.0 (1 to 3) |" in worked_example
    # The hacks differ by -1, -2 and -30, which gives -11 ± 4.303 × √(271/3).
    assert "| joint-fade less routed | 3 | −11.0 [−51.9, 29.9] | −2.0 [−8.6, 4.6] |" in worked_example
