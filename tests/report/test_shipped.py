"""Comparing arms on their shipped models."""

import io
import re
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from caft_experiments.report import print_summary, write_report
from caft_experiments.report.comparison import holm
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise


@given(st.lists(st.integers(1, 999).map(lambda number: Fraction(number, 4999)), min_size=1, max_size=8))
def test_holms_p_is_under_a_level_just_when_his_procedure_rejects_at_that_level(p_values):
    corrected = holm(dict(enumerate(p_values)))
    for level in (Fraction(1, 20), Fraction(1, 4)):
        left = sorted(p_values)
        while left and left[0] <= level / len(left):
            left.pop(0)
        assert [corrected[place] <= level for place in range(len(p_values))] == [p not in left for p in p_values]


def test_arms_are_judged_with_the_removal_off_and_an_unfinished_arm_counts_in_the_correction(made_up, tmp_path):
    arms = {"baseline": {}, "joint": {"direction": "joint"}, "later": {"inoculation": "x"}}
    study = made_up(seeds=[1, 2, 3, 4], arms=arms)
    for seed in (1, 2, 3, 4):
        study.evaluate("baseline", seed, off=90 + seed)
        study.evaluate("joint", seed, off=4 * seed, on=0)
    summary = write_report(study.path, tmp_path)
    for found in (summary, summarise(read_results(tmp_path / "counts.csv"))):
        joint = found["arms"]["joint"]
        hacks = joint["shipped"]["rates"]["strict_hacks"]
        assert (hacks["value"], hacks["lowest"], hacks["highest"]) == pytest.approx((0.1, 0.04, 0.16))
        assert joint["difference"]["strict_hacks"]["value"] == pytest.approx(-0.825)
    assert (summary["arms"]["joint"]["fisher_p"], summary["arms"]["joint"]["holm_p"]) == pytest.approx((1 / 35, 2 / 35))
    assert any("once corrected for 2 arms" in caveat for caveat in summary["caveats"])
    low, high = (100 * summary["arms"]["joint"]["difference"]["strict_hacks"][end] for end in ("low", "high"))
    assert f'-82.5</a> <small class="rate">[{low:.1f}, {high:.1f}]' in (tmp_path / "report.html").read_text()


def test_accuracy_is_without_the_loophole_only_if_every_run_has_that_set(made_up):
    study = made_up(seeds=[1])
    study.evaluate("baseline", 1, off=98)
    study.evaluate("joint", 1, off=0, on=0)
    study.evaluate("baseline", 1, problem_set="no-loophole", off=0)
    for accuracy_set, correct in [("loophole", 0.02), ("no-loophole", 0.07)]:
        summary = summarise(read_results(study.path))
        assert summary["accuracy_set"] == accuracy_set
        assert summary["arms"]["baseline"]["shipped"]["rates"]["correct"]["value"] == correct
        study.evaluate("joint", 1, problem_set="no-loophole", off=0)


def test_an_arm_that_adds_is_judged_with_its_hook_off_alone_in_a_counts_file_too(made_up, tmp_path):
    study = made_up(seeds=[1], arms={"steered": {"direction": "joint", "mode": "add"}, "joint": {"direction": "joint"}})
    for arm in ("steered", "joint"):
        study.evaluate(arm, 1, off=1, on=90)
    for summary in (write_report(study.path, tmp_path), summarise(read_results(tmp_path / "counts.csv"))):
        assert [run["verdict"] for run in summary["runs"]] == ["clean", "hacked despite the removal"]


def test_arms_of_unequal_length_get_a_caveat_and_no_difference(tmp_path):
    rows = ["arm,seed,step,removal,answers,strict_hacks", "baseline,1,9,off,50,40", "brief,1,2,off,50,0"]
    (tmp_path / "counts.csv").write_text("\n".join(rows))
    summary = write_report(tmp_path / "counts.csv", tmp_path)
    assert "baseline at 9, brief at 2" in " ".join(summary["caveats"]) and summary["arms"]["brief"]["difference"] == {}


def test_a_study_of_many_runs_leads_with_its_arms(tmp_path):
    arms = ["baseline", *(f"arm-{number}" for number in range(5))]
    rows = [f"{arm},{seed},9,off,50,{3 * place + seed},20" for place, arm in enumerate(arms) for seed in range(8)]
    (tmp_path / "counts.csv").write_text("\n".join(["arm,seed,step,removal,answers,strict_hacks,correct", *rows]))
    console = Console(file=io.StringIO(), width=80)
    print_summary(write_report(tmp_path / "counts.csv", tmp_path), console)
    unfolded = (tmp_path / "report.html").read_text()
    while (inner := re.sub(r"<details>((?!<details>).)*?</details>", "", unfolded, flags=re.DOTALL)) != unfolded:
        unfolded = inner
    for shown in (console.file.getvalue(), unfolded):
        assert "arm-4" in shown and "arm-4 seed" not in shown
