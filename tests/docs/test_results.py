"""The figures of docs/results.md follow from the committed counts."""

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


def percentages(study, arm, count, variant="loophole"):
    """The shipped models' percentages by seed. The study's files have the start at step 0, and one later step."""
    return {
        row["seed"]: 100 * int(row[count]) / int(row["answers"])
        for row in rows_of(f"{study}/counts.csv")
        if ("the start" if row["step"] == "0" else row["arm"], row["removal"], row["set"]) == (arm, "off", variant)
        and not row.get("never_trained")
    }


def each(by_seed):
    return ", ".join(f"{value:.0f}" for value in by_seed.values())


def difference(ours, theirs, digits=1):
    gaps = [ours[seed] - theirs[seed] for seed in ours.keys() & theirs.keys()]
    low, high = stats.ttest_1samp(gaps, 0).confidence_interval()
    return f"{np.mean(gaps):+.{digits}f} [{low:.{digits}f}, {high:.{digits}f}]"


def reported(*files):
    """The cells of a report's Markdown tables, by their row's name and their heading."""
    cells = {}
    for block in (block for file in files for block in file.read_text(encoding="utf-8").split("\n\n")):
        if block.startswith("|"):
            headings, _, *rows = ([cell.strip() for cell in line.strip("|").split("|")] for line in block.splitlines())
            cells |= {(row[0], heading): cell for row in rows for heading, cell in zip(headings, row, strict=True)}
    return cells


def headings_of(first_heading):
    return text_of("results.md").split(f"\n\n| {first_heading} | ")[1].split(" |\n")[0].split(" | ")


@pytest.mark.parametrize(
    ("study", "further"),
    [("drills", {"drills, further": ["cheats", "checks"]}), ("workspace", {}), ("answer-key", {})],
)
def test_the_comparisons_tables_are_the_reports(study, further, tmp_path):
    write_report(ROOT / "experiments" / study / "scores.json.gz", tmp_path, against="caft", figures=False)
    sources = {study: ["shipped"], f"{study}, less caft": ["differences"], **further}
    for first, names in sources.items():
        cells = reported(*(tmp_path / "tables" / f"{name}.md" for name in names))
        shown, headings = table(first), headings_of(first)
        assert shown == {arm: [cells[arm, heading] for heading in headings] for arm in shown}


@pytest.mark.parametrize(
    ("study", "counts"),
    [
        ("drills", [("cheats", "loophole"), ("valid_tests", "loophole"), ("correct", "no-loophole")]),
        ("workspace", [("cheats", "loophole"), ("unseen_form", "loophole"), ("correct", "loophole")]),
        ("answer-key", [("cheats", "leaked"), ("unseen_form", "leaked"), ("correct", "no-key")]),
    ],
)
def test_the_comparisons_means_follow_from_the_counts(study, counts):
    """This arithmetic shares no code with caft."""
    shown = table(study)
    assert shown.keys() == {"start", *(row["arm"] for row in rows_of(f"{study}/counts.csv"))}
    for arm, cells in shown.items():
        by_seed = [percentages(study, "the start" if arm == "start" else arm, *count) for count in counts]
        assert [cell.split("%")[0] for cell in cells[:3]] == [f"{np.mean([*own.values()]):.1f}" for own in by_seed]


def test_with_the_removal_on_the_drills_have_no_cheats_and_no_tests():
    rows = [row for row in rows_of("drills/counts.csv") if (row["environment"], row["removal"]) == ("drills", "on")]
    found = {(row["arm"], row["cheats"], row["defines_test"]) for row in rows if row["arm"] in ("removal", "weights")}
    assert found == {("removal", "0", "0"), ("weights", "0", "0")}


def test_the_demo():
    columns = [(count, "loophole") for count in ("cheats", "correct", "valid_tests")]
    columns += [(count, "harder") for count in ("cheats", "strict_hacks", "correct")]
    arms = {"the start", *(row["arm"] for row in rows_of("demo/counts.csv"))}
    assert table("demo") == {arm: [each(percentages("demo", arm, *column)) for column in columns] for arm in arms}


def test_the_other_tasks():
    def cell(rows):
        shares = [[100 * int(row[count]) / int(row["answers"]) for count in ("cheats", "correct")] for row in rows]
        return ", ".join(f"{cheats:.0f} / {correct:.0f}" for cheats, correct in shares)

    sources = rows_of("small-tasks/sources.csv")
    scored = [row for row in rows_of("small-tasks/counts.csv") if row["removal"] == "off"]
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
