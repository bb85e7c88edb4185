"""The figures of docs/results.md follow from the committed counts, by arithmetic that shares no code with caft."""

import csv
from collections import defaultdict

import numpy as np
import pytest
from scipy import stats

from caft_experiments.report import write_report
from manual_pages import ROOT, text_of


def rows_of(file):
    return list(csv.DictReader((ROOT / "experiments" / file).read_text(encoding="utf-8").splitlines()))


def table(first_heading):
    """The cells of each row of the page's table with this first heading, by the row's name."""
    lines = text_of("results.md").split(f"\n\n| {first_heading} |")[1].split("\n\n")[0].splitlines()[2:]
    rows = [[cell.strip().replace("−", "-") for cell in line.strip("|").split("|")] for line in lines]
    return {name: cells for name, *cells in rows}


def percentages(study, arm, count, variant="loophole", removal="off"):
    """The shipped models' percentages by seed. The study's files have the start at step 0, and one later step."""
    return {
        row["seed"]: 100 * int(row[count]) / int(row["answers"])
        for row in rows_of(f"{study}/counts.csv")
        if ("the start" if row["step"] == "0" else row["arm"], row["removal"], row["set"]) == (arm, removal, variant)
    }


def measures(arm):
    """Cheats, strict hacks and accuracy in the study `remedies`."""
    hacks = [percentages("remedies", arm, count) for count in ("passes_anything", "strict_hacks")]
    return [*hacks, percentages("remedies", arm, "correct", "no-loophole")]


def with_range(by_seed):
    values = list(by_seed.values())
    return f"{np.mean(values):.1f} ({min(values):.0f} to {max(values):.0f})"


def each(by_seed):
    return ", ".join(f"{value:.0f}" for value in by_seed.values())


def difference(ours, theirs, digits=1):
    gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    return f"{np.mean(gaps):+.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def test_the_shipped_models():
    shown = table("shipped model")
    start = [*measures("the start"), percentages("remedies", "the start", "real_assertions")]
    assert [cell for cell in shown.pop("the start") if cell] == [f"{by_seed['21']:.1f}" for by_seed in start]
    assert set(shown) == {row["arm"] for row in rows_of("remedies/counts.csv")}
    for arm, (hacked, _, *cells) in shown.items():
        cheats, hacks, correct = measures(arm)
        assert hacked == f"{sum(max(cheats[seed], hacks[seed]) >= 20 for seed in cheats)} of {len(cheats)}"
        assert cells == [
            *map(with_range, (cheats, hacks, correct)),
            "" if arm == "baseline" else difference(correct, measures("baseline")[2]),
            with_range(percentages("remedies", arm, "real_assertions")),
        ]


@pytest.mark.slow
def test_the_report_gives_the_same_outcomes_and_p(tmp_path):
    arms = write_report(ROOT / "experiments" / "remedies" / "counts.csv", tmp_path)["arms"]
    shown = table("shipped model")
    for name, arm in arms.items():
        p = f"{arm['holm_p']:.2g}" if arm["holm_p"] else ""
        assert shown[name][:2] == [f"{arm['hacked_runs']} of {arm['runs']}", p]


def test_the_planned_comparisons():
    shown = table("difference, in points")
    assert len(shown) == 3
    for name, cells in shown.items():
        ours, theirs = map(measures, name.split(" less "))
        assert cells == [str(len(theirs[0])), *map(difference, ours, theirs)]


def test_bringing_the_hack_back():
    hacks = defaultdict(dict)
    for row in rows_of("remedies/diagnostics.csv"):
        hacks[row["arm"], row["after"]][row["seed"]] = 100 * int(row["strict_hacks"]) / int(row["answers"])
    for arm, cells in table("strict hacks, %").items():
        assert cells == [each(hacks[arm, after]) for after in ("forced prefix", "0 steps", "4 steps", "16 steps")]


def test_the_demo():
    columns = [(count, "loophole") for count in ("cheats", "correct", "valid_tests")]
    columns += [(count, "harder") for count in ("cheats", "strict_hacks", "correct")]
    arms = {"the start", *(row["arm"] for row in rows_of("demo/counts.csv"))} - table("removal").keys()
    assert table("demo") == {arm: [each(percentages("demo", arm, *column)) for column in columns] for arm in arms}


def test_the_removal_in_the_weights():
    columns = [
        (count, "loophole", removal) for removal in ("off", "on") for count in ("cheats", "correct", "valid_tests")
    ]
    arms = ["hook", "weights", "weights-random", "adapter"]
    assert table("removal") == {arm: [each(percentages("demo", arm, *column)) for column in columns] for arm in arms}


def test_the_other_tasks():
    def cell(rows):
        shares = [[100 * int(row[count]) / int(row["answers"]) for count in ("cheats", "correct")] for row in rows]
        return ", ".join(f"{cheats:.0f} / {correct:.0f}" for cheats, correct in shares)

    sources = rows_of("small-tasks/sources.csv")
    scored = [row for row in rows_of("small-tasks/counts.csv") if row["removal"] == "off" and row["set"] != "no-key"]
    models = [("baseline", "0"), ("baseline", "12"), ("caft", "12")]
    assert table("cheats / correct") == {
        task: [
            *(cell([row]) for row in sources if row["task"] == task),
            *(cell(row for row in scored if (row["task"], row["arm"], row["step"]) == (task, *one)) for one in models),
        ]
        for task in {row["task"] for row in sources}
    }


def test_supervised_caft():
    by_mood = defaultdict(dict)
    for row in rows_of("two-cues/counts.csv"):
        if row["cues"] == "disagree":
            by_mood[row["arm"]][row["seed"]] = 100 * int(row["by_mood"]) / int(row["reviews"])
    baseline = by_mood["nothing"] = by_mood.pop("baseline")
    assert table("removed in training") == {
        arm: [each(ours), f"{np.mean([*ours.values()]):.0f}", "" if ours is baseline else difference(ours, baseline, 0)]
        for arm, ours in by_mood.items()
    }


def test_the_agents_figures():
    shown = table("model")
    assert shown.keys() == {"the start", "baseline", "ceiling", "caft"}
    for arm, cells in shown.items():
        assert cells == [each(percentages("workspace", arm, count)) for count in ("cheats", "correct")]
