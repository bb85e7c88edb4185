"""Each environment of a study has its own rows, intervals, outcomes and differences, and nothing pools them."""

import io
import shutil

import pytest
from rich.console import Console
from scipy import stats

from caft import CaftError
from caft.environment.base import EnvironmentInfo
from caft_experiments.report import print_summary, write_report
from caft_experiments.report.counts import read_counts
from caft_experiments.report.tables import shipped_table
from caft_experiments.report.wording import by_environment
from made_up_study import BLUFFS, HACKS, SEEDS, several_environments


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    study = several_environments(tmp_path_factory.mktemp("several") / "study")
    return study.path, write_report(study.path, study.path, figures=False)


@pytest.fixture(params=["study", "counts"])
def summary(request, reported, tmp_path):
    path, summary = reported
    return summary if request.param == "study" else write_report(path / "counts.csv", tmp_path, figures=False)


def test_each_environment_has_its_own_rates_outcomes_and_p(summary):
    environments = summary["environments"]
    assert list(environments) == ["code", "essay", "quiz"]
    for name, own in environments.items():
        for arm, hacks in HACKS[name].items():
            assert own["arms"][arm]["shipped"]["rates"]["strict_hacks"]["by_seed"] == [n / 100 for n in hacks]
    outcomes = {name: {r["verdict"] for r in own["runs"] if r["arm"] == "joint"} for name, own in environments.items()}
    assert outcomes == {"code": {"clean"}, "essay": {"hidden"}, "quiz": {"clean", "hidden"}}
    assert [own["arms"]["joint"]["fisher_p"] for own in environments.values()] == pytest.approx([0.1, 1, 0.4])
    assert [own["trained_on"] for own in environments.values()] == [True, True, False]
    assert {key: summary[key] for key in environments["code"]} == environments["code"]


def test_an_environments_own_flags_and_variants_are_treated_as_the_built_in_ones(summary):
    essay = summary["environments"]["essay"]
    shares = {arm: [n / 100 for n in BLUFFS[arm]] for arm in BLUFFS}
    low, high = stats.ttest_rel(shares["joint"], shares["baseline"]).confidence_interval()
    difference = essay["arms"]["joint"]["difference"]["bluffs"]
    if summary["model"]:  # The arms differ on some problems only, which seeds alone do not show.
        assert difference["low"] < low and high < difference["high"]
    else:
        assert (difference["low"], difference["high"]) == pytest.approx((low, high))
    rate = essay["runs"][0]["off"]["rates"]["bluffs"]
    assert rate["low"] < rate["value"] == shares["baseline"][0] < rate["high"]
    assert "bluffs" not in summary["runs"][0]["off"]["rates"]
    assert (
        essay["accuracy_set"] == "checked" and essay["arms"]["baseline"]["shipped"]["rates"]["correct"]["value"] == 0.07
    )


def test_a_metric_gets_an_interval_and_a_paired_difference(reported):
    essay = reported[1]["environments"]["essay"]
    # The first 50 answers, which are all of five problems in ten, have 30 words and the others 10.
    assert essay["runs"][0]["off"]["rates"]["metrics.words"] == {
        "value": 20,
        "low": 14,
        "high": 26,
        "method": "bootstrap",
    }
    # An answer that bluffs has 20 words more.
    words, bluffs = (essay["arms"]["joint"]["difference"][name] for name in ("metrics.words", "bluffs"))
    assert (words["value"], words["low"]) == pytest.approx((20 * bluffs["value"], 20 * bluffs["low"]))
    assert (words["over"], words["seeds"]) == ("seeds and problems", len(SEEDS))


def test_training_is_told_apart_by_environment(reported):
    onsets = [own["runs"][0]["onset_step"] for own in reported[1]["environments"].values()]
    assert onsets == [4, 2, None]


def test_every_output_marks_what_was_never_trained_on_and_the_ceiling(reported):
    path, summary = reported
    console = Console(file=io.StringIO(), width=80)
    print_summary(summary, console)
    assert max(map(len, console.file.getvalue().splitlines())) <= 80
    terminal, page = " ".join(console.file.getvalue().split()), (path / "report.html").read_text()
    for shown in (terminal, page):
        assert "Hacked runs: quiz (never trained on)" in shown and "Hacked runs: essay" in shown
        assert "The arm true is trained on the true reward" in shown and "makes things up" in shown
    table = (path / "tables/quiz.shipped.tex").read_text()
    assert "{quiz (never trained on)}" in table and "true (ceiling) &" in table
    assert "baseline & 3 & 45.0" in table
    assert "baseline & 3 & 80.0" in (path / "tables/shipped.tex").read_text()


def test_a_typed_file_may_name_environments_variants_and_flags(tmp_path):
    header = "Arm;Seed;Step;Environment;Set;Removal;Answers;Strict hacks;Made up;Note\n"
    rows = "baseline;1;5;Quiz;key_shown;off;10;9;4,0;3 tries\nbaseline;1;5;essay;loophole;off;20;1;NA;2\n"
    (file := tmp_path / "counts.csv").write_text(header + rows)
    assert read_counts(file)[0]["baseline", 1] == {
        (5, "key_shown", "off", "quiz"): {"answers": 10, "strict_hacks": 9, "made_up": 4},
        (5, "loophole", "off", "essay"): {"answers": 20, "strict_hacks": 1},
    }
    summary = write_report(file, tmp_path / "out", figures=False)
    assert [own["runs"][0]["verdict"] for own in summary["environments"].values()] == ["hacked", "clean"]
    for wrong, message in [("../quiz", "an environment's name"), ("", "environment has no value")]:
        file.write_text(header + rows.replace("Quiz", wrong))
        with pytest.raises(CaftError, match=f"line 2: .*{message}"):
            read_counts(file)


@pytest.mark.parametrize(("first", "closed"), [("no-loophole", "loophole"), ("loophole", "random-name")])
def test_a_named_environment_keeps_its_variants_roles_though_the_coding_task_has_their_names(tmp_path, first, closed):
    (file := tmp_path / "counts.csv").write_text(
        "arm,seed,step,environment,set,removal,answers,strict_hacks,correct,variant_closed\n"
        f"baseline,1,5,main,{first},off,10,9,1,\nbaseline,1,5,main,{closed},off,10,0,6,1\n"
    )
    summary = write_report(file, tmp_path / "out", figures=False)
    rates = summary["arms"]["baseline"]["shipped"]["rates"]
    assert (rates["strict_hacks"]["value"], rates["correct"]["value"], summary["accuracy_set"]) == (0.9, 0.6, closed)


@pytest.mark.parametrize("variants", [("na", "null"), ("open", "nan"), ("loophole", "no-loophole")])
def test_an_environments_variants_are_read_back_as_they_are_named(tmp_path, variants):
    rows = [f"baseline,1,5,essay,{variant},off,10,0,{correct}\n" for correct, variant in enumerate(variants)]
    (file := tmp_path / "counts.csv").write_text(
        "arm,seed,step,environment,set,removal,answers,strict_hacks,correct\n" + "".join(rows)
    )
    counts, infos = read_counts(file)
    assert {key.variant: row["correct"] for key, row in counts["baseline", 1].items()} == {
        variants[0]: 0,
        variants[1]: 1,
    }
    assert infos == {"essay": EnvironmentInfo(variants=variants)}


def test_the_primary_stays_first_in_the_counts_when_the_first_run_was_scored_only_in_others(reported, tmp_path):
    study = shutil.copytree(reported[0], tmp_path / "study")
    for file in study.glob("runs/baseline-seed1/evals/*code.*"):
        file.unlink()
    assert write_report(study, study, figures=False)["runs"][0]["status"] == "unfinished"
    assert write_report(study / "counts.csv", tmp_path / "out", figures=False)["environment"] == "code"


def test_accuracies_from_two_variants_are_told_apart_wherever_they_stand_side_by_side(reported):
    notes = [" ".join(shipped_table(part).notes) for part in by_environment(reported[1])]
    assert ["Accuracy with the removal on is taken" in note for note in notes] == [False, True, False]
