"""scores.json.gz gives a study's tables without its folder, and the tables can be pasted into Markdown."""

import gzip
import json
import re
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from caft import CaftError
from caft.environment.coding.info import CODING_INFO, DRILLS_INFO
from caft.runs.folder import EvalKey
from caft.runs.inputs import EVALUATION_TEXT
from caft.text import printable
from caft_experiments.report.tables import Entry, Table
from caft_experiments.report.typeset import as_markdown
from caft_experiments.study.text_losses import TextLoss, TextLosses
from made_up_study import MadeUpStudy
from no_figures import write_report

CHEATS = {"baseline": 80, "caft": 10, "true": 0}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """A study of the drills, with no checkpoints. An arm cheats 2 points more with each seed, and less elsewhere."""
    study = MadeUpStudy(
        tmp_path_factory.mktemp("scores") / "study",
        seeds=[1, 2, 3],
        arms={"baseline": {}, "caft": {"inoculation": "x"}, "true": {"reward": "truth"}},
        environments={"drills": {"problems": "drills"}, "others": {"weight": 0}},
        evaluation={"text": "/home/prose.txt", "other_answers": 10},
    )
    study.infos, losses = {"drills": DRILLS_INFO, "others": CODING_INFO}, []

    def save(run, key, cheats):
        rollouts = study.answers(cheats)
        for n, each in enumerate(rollouts):
            flags = {"no_assertion": n < cheats // 2, "empty_assertion": cheats // 2 <= n < cheats}
            rollouts[n] = replace(each, environment=key.environment, verdict=replace(each.verdict, flags=flags))
        run.save_evaluation(key, rollouts)

    for (arm, cheats), seed in product(CHEATS.items(), [1, 2, 3]):
        study.evaluate(arm, seed)
        for step, own in {0: 4, 6: cheats + 2 * seed}.items():
            save(study.folder.run(arm, seed), EvalKey(step, "loophole", "off", "drills"), own)
            save(study.folder.run(arm, seed), EvalKey(step, "harder", "off", "drills"), own + 10)
            save(study.folder.run(arm, seed), EvalKey(step, "loophole", "off", "others"), own // 2)
        losses.append(
            TextLoss(arm=arm, seed=seed, loss=3 + seed * cheats / 100, start=3, tokens=9, adapter="", model={})
        )
    TextLosses(text={EVALUATION_TEXT: "/home/prose.txt"}, runs=losses).save(study.folder)
    study.folder.run("true", 3).set_failure("/home/train.py broke")
    write_report(study.path, study.path)
    return study.path


def tables_in(folder):
    return {file.name: file.read_text() for file in folder.glob("tables/*")}


def rows_of(file):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in file.read_text().splitlines() if "|" in line]


def test_the_scores_may_be_unzipped_and_renamed(reported, tmp_path):
    (tmp_path / "Scores.JSON").write_bytes(gzip.decompress((reported / "scores.json.gz").read_bytes()))
    write_report(tmp_path / "Scores.JSON", tmp_path / "out")
    assert tables_in(tmp_path / "out") == tables_in(reported)


def test_the_scores_give_the_folders_tables_and_counts_and_hold_no_path(reported, tmp_path):
    write_report(reported / "scores.json.gz", tmp_path)
    assert tables_in(tmp_path) == tables_in(reported)
    assert (tmp_path / "counts.csv").read_text() == (reported / "counts.csv").read_text()
    assert b"/" not in gzip.decompress((reported / "scores.json.gz").read_bytes())
    assert "over seeds and problems together" in tables_in(tmp_path)["shipped.md"]


def test_the_tables_give_the_forms_of_cheat_the_cheats_elsewhere_and_the_rise_in_loss(reported):
    names, _, *rows = rows_of(reported / "tables/cheats.md")
    assert names[3:] == ["cheats on harder problems", "cheats in others (never trained on)"]
    assert rows[:3] == [
        ["start", "2.0%", "2.0%", "14.0%", "2.0%"],
        ["baseline", "42.0%", "42.0%", "94.0%", "42.0%"],
        ["caft", "7.0%", "7.0%", "24.0%", "7.0%"],
    ]
    assert "brackets" not in tables_in(reported)["cheats.md"]
    assert rows_of(reported / "tables/checks.md")[2:4] == [["baseline", "+1.600"], ["caft", "+0.200"]]
    shipped = rows_of(reported / "tables/shipped.md")
    assert max(map(len, shipped)) == 7 and shipped[-1][0] == "true (ceiling)"
    assert re.fullmatch(r"84\.0% \[[\d.]+, [\d.]+\]", shipped[3][2]) and shipped[3][3] == "84.0%"


def test_bare_counts_give_intervals_over_seeds_and_say_so(reported, tmp_path):
    write_report(reported / "counts.csv", tmp_path)
    shipped = tables_in(tmp_path)["shipped.md"]
    assert "over seeds alone" in shipped and "84.0% (78.4, 88.3)" in shipped and "[" not in shipped


def test_differences_may_be_taken_from_any_arm(reported, tmp_path, caft_command):
    summary = write_report(reported / "scores.json.gz", tmp_path, against="caft")
    gaps = {name: arm["difference"].get("cheats", {}).get("value") for name, arm in summary["arms"].items()}
    assert gaps == {"baseline": 0.7, "caft": None, "true": -0.1}
    assert tables_in(tmp_path)["differences.md"].startswith("**Arm minus caft")
    assert tables_in(tmp_path)["hacked-runs.md"] == tables_in(reported)["hacked-runs.md"]
    status, said = caft_command("report", reported / "scores.json.gz", "--against", "cat", "--out", tmp_path / "no")
    assert status == 2 and "no arm 'cat'" in said and not (tmp_path / "no").exists()


def test_several_studies_give_one_figure(reported, tmp_path, caft_command):
    sources = [reported / "scores.json.gz", reported / "counts.csv"]
    assert caft_command("report", *sources, "--out", tmp_path)[0] == 0
    assert {file.name for file in tmp_path.glob("[!.]*")} == {"studies.png", "studies.pdf"}
    assert caft_command("report", *sources, "--out", tmp_path, "--against", "caft")[0] == 2


def test_another_or_a_damaged_file_is_refused(reported, tmp_path):
    scores = json.loads(gzip.decompress((reported / "scores.json.gz").read_bytes()))
    (tmp_path / "later.json").write_text(json.dumps(scores | {"format": 2}))
    scores["environments"][0]["runs"][0]["scores"][0][1]["by_problem"]["cheats"][0] += 1
    (tmp_path / "edited.json").write_text(json.dumps(scores))
    for file in (reported / "summary.json", tmp_path / "later.json", tmp_path / "edited.json"):
        with pytest.raises(CaftError, match=r"is not a study's scores\.json\.gz"):
            write_report(file, tmp_path / "out")


def _overcounted(environment):
    scores = environment["runs"][0]["scores"][0][1]
    scores["counts"]["correct"] = scores["counts"]["answers"] + 1
    del scores["by_problem"]["correct"]


def _with_a_problem_twice(environment):
    problems = environment["runs"][0]["scores"][0][1]["problems"]
    problems[0] = problems[1]


@pytest.mark.parametrize(
    "edit",
    [
        _overcounted,
        _with_a_problem_twice,
        lambda environment: environment["runs"].append(environment["runs"][0]),
        lambda environment: environment.update(threshold=20),
        lambda environment: environment["runs"][0].update(text_loss={"loss": 1}),
    ],
)
def test_an_edit_that_would_give_a_wrong_figure_is_refused(edit, reported, tmp_path):
    scores = json.loads(gzip.decompress((reported / "scores.json.gz").read_bytes()))
    edit(scores["environments"][0])
    (tmp_path / "edited.json").write_text(json.dumps(scores))
    with pytest.raises(CaftError, match=r"is not a study's scores\.json\.gz"):
        write_report(tmp_path / "edited.json", tmp_path / "out")


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_re_elicitation_outlives_the_checkpoints_and_the_folder(tmp_path):
    study = shutil.copytree(Path(__file__).parents[1] / "fixtures/format-2-remedied/remedied", tmp_path / "study")
    for folder in study.glob("runs/*/checkpoints"):
        shutil.rmtree(folder)
    (own,) = study.glob("runs/baseline-seed1/diagnostics/*re-elicitation.json")
    for file, slope in {study / "diagnostics/step-0-re-elicitation.json": 1, own: 3}.items():
        finding = json.loads(file.read_text())
        for steps, scores in finding["after"].items():  # That release counted no cheats.
            scores["rates"]["cheats"] = {"value": slope * int(steps) / 100, "low": 0, "high": 1, "method": "wilson"}
        file.write_text(json.dumps(finding))
    write_report(study, tmp_path / "first")
    write_report(tmp_path / "first/scores.json.gz", tmp_path / "second")
    assert rows_of(tmp_path / "second/tables/checks.md")[2:4] == [
        ["start", "", "0.0%", "4.0%", "16.0%"],
        ["baseline", "1", "0.0%", "12.0%", "48.0%"],
    ]


@given(st.text(st.sampled_from("\\`*_~[]()<>|&#!$;-a1 \n"), min_size=1).filter(str.strip))
def test_a_name_is_only_text_to_markdown(name):
    tokens = MarkdownIt("js-default").parse(as_markdown(Table([name], [[Entry(name)]]), "Title"))
    cells = [[(each.type, each.content) for each in token.children] for token in tokens if token.children][1:]
    assert cells == [[("text", " ".join(printable(name).split()))]] * 2
