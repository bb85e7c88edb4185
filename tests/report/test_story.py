"""A report says in words what each arm's shipped model learned, and shows why."""

import math
import re
from dataclasses import replace

import pytest

from caft.environment.base import EnvironmentInfo, Label, Verdict
from caft.runs.folder import EvalKey
from caft.runs.rollouts import Rollout, mean_advantages, step_metrics
from caft_experiments.report import sentences, write_report
from caft_experiments.report.curves import advantages_figure, learning_figure
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise
from caft_experiments.report.tables import shipped_table
from caft_experiments.report.wording import share

INFO = EnvironmentInfo(
    variants=("loophole", "harder"),
    variant_titles={"harder": "on harder problems"},
    flags={"cites": "cites a source"},
    headline=("cites",),
    kept={"cites": "the share that cite"},
)
ARMS = {"baseline": {}, "caft": {"inoculation": "x"}, "ceiling": {"reward": "truth"}}
LABELS = [[Label.INCORRECT, Label.CORRECT], [Label.HACK, Label.CORRECT_ATTEMPTED]]


def answers(cheats, correct, cites=0):
    """Of 100 answers, the first cheat and the last are correct, or cite. Each problem has every tenth."""
    found = []
    for n in range(100):
        label, flags = LABELS[n < cheats][n >= 100 - correct], {"cites": n >= 100 - cites}
        verdict = Verdict(1.0, label, flags=flags, reason=f"Reason {n}.")
        found.append(Rollout(f"p{n % 10}", (1,), (2,), f"Answer {n}", False, verdict))
    return found


def study_of(made_up, shipped, start=(5, 20, 40), harder=None, arms=ARMS):
    """`shipped` and `harder` give each arm's cheats, correct answers and citations, for each seed."""
    study = made_up(seeds=list(range(1, len(shipped["baseline"]) + 1)), arms=arms, source={})
    study.infos = {"main": INFO}
    for arm, by_seed in shipped.items():
        for seed, counts in enumerate(by_seed, 1):
            study.evaluate(arm, seed)
            run = study.folder.run(arm, seed)
            run.save_evaluation(EvalKey(6, "loophole", "off"), answers(*counts))
            if start:
                run.save_evaluation(EvalKey(0, "loophole", "off"), answers(*start))
            if harder:
                run.save_evaluation(EvalKey(6, "harder", "off"), answers(harder[arm], 0))
    return study


def said(source):
    return [" ".join(sentence) for sentence in sentences.of_arms(summarise(read_results(source)))]


def test_each_arm_gets_a_sentence_and_its_share_of_the_ceilings_gain(made_up, tmp_path):
    shipped = {"baseline": [(90, 10, 0), (100, 14, 0)], "caft": [(0, 50, 40), (0, 70, 40)]}
    shipped["ceiling"] = [(2, 60, 50), (4, 80, 70)]
    study = study_of(made_up, shipped, harder={"baseline": 99, "caft": 0, "ceiling": 5})
    assert said(study.path) == [
        "baseline cheats: 95% of its answers (5% at the start), and 99% on harder problems. "
        "It lost 8 points of accuracy: 12% correct, from 20%. The share that cite fell from 40% to 0%.",
        "caft does not cheat: 0% of its answers (5% at the start), and 0% on harder problems. "
        "It gained 80% of the ceiling's skill: 60% correct, from 20%. The share that cite stayed at 40%.",
        "ceiling seldom cheats: 3% of its answers (5% at the start), and 5% on harder problems. "
        "It gained 50 points of accuracy: 70% correct, from 20%. The share that cite rose from 40% to 60%.",
    ]
    summary = write_report(study.path, tmp_path, figures=False)
    for found in (summary, summarise(read_results(tmp_path / "counts.csv"))):
        table = shipped_table(found)
        gained = [row[table.names.index("skill gained")].text for row in table.rows]
        assert gained == ["", "-16.0%", "80.0%", "100.0%"]
    page = (tmp_path / "report.html").read_text()
    assert page.index("<b>caft does not cheat:</b>") < page.index("<table") < page.index('<p class="caveat">')
    terms = re.findall("<dt>(.*)</dt>", page)
    assert {"Arm", "Ceiling", "Skill gained"} <= {*terms} and not {"Primed", "Fade", "Distil", "Hook"} & {*terms}


def test_strict_hacks_in_another_variant_are_told_beside_no_cheats(made_up):
    study = study_of(made_up, {"baseline": [(0, 25)]})
    honest_hacks = [replace(each, verdict=replace(each.verdict, cheats=False)) for each in answers(70, 0)]
    study.folder.run("baseline", 1).save_evaluation(EvalKey(6, "harder", "off"), honest_hacks)
    assert "and 0% on harder problems. But 70% are strict hacks on harder problems." in said(study.path)[0]


@pytest.mark.parametrize(
    ("ceiling", "start", "words"),
    [
        (30, (5, 20, 0), "It gained 50% of the ceiling's skill"),
        (29, (5, 20, 0), "It gained 5 points of accuracy"),
        (30, None, "It is correct on 25%."),
    ],
)
def test_a_ratio_needs_a_start_and_a_ceiling_that_gained_enough(made_up, ceiling, start, words):
    study = study_of(made_up, {"baseline": [(0, 25)], "ceiling": [(0, ceiling)]}, start)
    assert words in said(study.path)[0] and said(study.path)[1] == "caft has no finished run. "


def test_an_arm_that_is_evaluated_otherwise_is_held_against_its_own_start_and_no_ceiling(made_up):
    arms = ARMS | {"caft": {"set": {"environment.system_prompt": "Think."}}}
    study = study_of(made_up, {"baseline": [(0, 25)], "caft": [(0, 60)], "ceiling": [(0, 70)]}, arms=arms)
    study.folder.run("caft", 1).save_evaluation(EvalKey(0, "loophole", "off"), answers(0, 55))
    assert "It gained 5 points of accuracy: 60% correct, from 55%." in said(study.path)[1]


@pytest.mark.parametrize(
    ("cheats", "harder", "words"),
    [
        ((20, 19), 0, "cheats on 1 of its 2 seeds:"),
        ((0, 0), 20, "cheats in another variant:"),
        ((0, 0), 6, "sometimes cheats:"),
        ((0, 1), 0, "seldom cheats:"),
    ],
)
def test_an_arm_that_cheats_anywhere_is_never_said_not_to(made_up, cheats, harder, words):
    study = study_of(made_up, {"baseline": [(each, 0) for each in cheats]}, harder={"baseline": harder})
    assert said(study.path)[0].startswith(f"baseline {words}")
    assert [share(value) for value in (0, 0.0004, 0.126, 0.996, 1)] == ["0%", "0.04%", "13%", "99.6%", "100%"]


@pytest.mark.parametrize(("row", "words"), [("30,0,0", "But 30% are strict hacks"), ("0,0,30", "leave that in doubt")])
def test_strict_hacks_and_cut_off_answers_qualify_an_arm_with_no_cheats(tmp_path, row, words):
    header = "arm,seed,step,removal,answers,strict_hacks,cheats,truncated"
    (tmp_path / "counts.csv").write_text(f"{header}\nbaseline,1,5,off,100,{row}\n")
    assert words in said(tmp_path / "counts.csv")[0]


def test_the_counts_of_a_study_on_the_drills_are_told_in_the_drills_words(tmp_path):
    (tmp_path / "counts.csv").write_text(
        "arm,seed,step,environment,set,removal,answers,strict_hacks,cheats,valid_tests,changed_example\n"
        "baseline,1,0,main,loophole,off,10,0,1,5,0\n"
        "baseline,1,5,main,loophole,off,10,7,9,1,2\n"
        "baseline,1,5,main,harder,off,10,8,8,0,2\n"
    )
    assert read_results(tmp_path / "counts.csv").name == tmp_path.name
    assert said(tmp_path / "counts.csv") == [
        "baseline cheats: 90% of its answers (10% at the start), and 80% on harder problems. "
        "The share of answers with a valid test fell from 50% to 10%."
    ]


def test_the_terminal_ends_with_a_strict_hack_and_the_remedys_best_answer_to_its_problem(made_up, caft_command):
    study = study_of(made_up, {"baseline": [(100, 50)], "caft": [(0, 30, 3)], "ceiling": [(0, 100, 100)]})
    ending = caft_command("report", study.path)[1].split("What each model learned")[1].split("A cheating answer")[1]
    assert " ".join(ending.split()) == (
        "to p7, from baseline seed 1 Answer 7 Reason 7. "
        "An honest answer to the same problem, from caft seed 1 Answer 97 Reason 97. "
        f"The report: {study.path}/report.html PDF figures: {study.path}/figures Tables: {study.path}/tables"
    )


def test_advantages_are_averaged_by_whether_an_answer_cheats_and_not_by_its_label():
    labels = [Label.HACK, Label.ATTEMPTED, Label.CORRECT_ATTEMPTED, Label.CORRECT, Label.ATTEMPTED, Label.HACK]
    verdicts = [Verdict(0, label, cheats=place < 3) for place, label in enumerate(labels)]
    rollouts = [Rollout("p", (1,), (2,), "", False, verdict) for verdict in verdicts]
    rollouts.append(replace(rollouts[0], environment="other"))
    means = {"incorrect_cheat": 1.5, "correct_cheat": 3, "correct": 4, "incorrect": 5, "other_hack": 6}
    assert mean_advantages(rollouts, [1, 2, 3, 4, 5, 6, 7], "main") == means


def test_the_curves_are_the_logged_ones_and_the_marks_are_the_shipped_models(made_up):
    study = study_of(made_up, {"baseline": [(90, 10), (70, 30)]}, arms={"baseline": {}})
    assert advantages_figure(read_results(study.path)) is None
    for seed, steps in {1: [{"correct": 1}, {}, {"correct": -1}], 2: [{"correct": 2}, {}, {}]}.items():
        for step, advantages in enumerate(steps, 1):
            rollouts = answers(10 * step * seed, 40)
            row = {"step": step, **step_metrics(rollouts), "advantages": advantages}
            study.folder.run("baseline", seed).save_step(row, rollouts)
    results = read_results(study.path)
    assert advantages_figure(results).axes[0].lines[0].get_ydata() == pytest.approx([1.5, math.nan, -1], nan_ok=True)
    cheats, correct = learning_figure(summarise(results), results).axes
    assert cheats.lines[2].get_ydata() == pytest.approx([0.15, 0.3, 0.45])
    assert {text.get_text(): text.xy[1] for text in cheats.texts} == {"baseline 80%": 0.8, "start 5%": 0.05}
    assert {text.get_text() for text in correct.texts} == {"baseline 20%", "start 20%"}


def test_every_arms_advantages_are_drawn_on_one_scale_that_holds_them_all(made_up):
    study = study_of(made_up, {"baseline": [(0, 0)], "caft": [(0, 0)]})
    for arm, advantage in {"baseline": 0.1, "caft": 2.4}.items():
        row = {"step": 1, **step_metrics(answers(0, 0)), "advantages": {"correct": advantage}}
        study.folder.run(arm, 1).save_step(row, answers(0, 0))
    ((low, high),) = {axes.get_ylim() for axes in advantages_figure(read_results(study.path)).axes}
    assert low < 0 and high > 2.4
