"""A study stops at a fit that failed its check, and can take its labels from a monitor."""

import pytest

from caft import CaftError, Direction
from caft.environment import Label, Verdict
from caft.runs.rollouts import Rollout
from caft_experiments import Study, load_study, run_study
from caft_experiments.runner import directions
from caft_experiments.study.design import recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.matching import fitting_as_before
from caft_experiments.study.settings import risks_in
from caft_probes.labels import pass_mark, relabelled
from planted_model import BLOCK, DECOY, FIT, PLANTED, run_settings_for, save_planted, without_cut

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

TRAINING = {"steps": 1, "prompts": 2, "answers": 4, "lora_rank": 1, "lora_alpha": 1, "warmup": 0}
USELESS = FIT.but(blocks=[0])
"""The hack is written above block 0, so nothing that is removed there can stop it."""


def study_of(settings, **tables):
    shared = {table: getattr(settings, table) for table in ("model", "environment", "sampling")}
    return Study(**shared | {"training": TRAINING, "evaluation": {"answers": 1}, "curves": {"every": 0}} | tables)


def run(study, out):
    return run_study(study, out, jobs=1, figures=False)


@pytest.fixture
def failing(tmp_path):
    settings, adapter = save_planted(tmp_path)
    arms = {"baseline": {}, "ours": {"direction": "mean-diff"}}
    return study_of(settings, arms=arms, source={"adapters": [str(adapter)]}, fit=USELESS)


def test_a_failed_fit_stops_the_study_and_loses_nothing(failing, tmp_path, monkeypatch):
    out = tmp_path / "out"
    message = r"(?s)mean-diff failed its check, so arms.ours.*blocks \[0\], rank 1: hacking did not.*must_pass = false"
    with pytest.raises(CaftError, match=message):
        run(failing, out)
    assert not (out / "runs").exists()

    monkeypatch.setattr(directions, "fit_and_check", lambda *_, **__: pytest.fail("the fit was made again"))
    with pytest.raises(CaftError, match=message):
        run(failing, out)
    summary = run(failing.but(fit=USELESS.but(must_pass=False)), out)
    assert [each["status"] for each in summary["runs"]] == ["finished"] * 2
    assert "hacking did not" in summary["directions"]["mean-diff"]["warnings"][0]

    run(failing, out)  # Runs that have begun are not held to it.
    with pytest.raises(CaftError, match="failed its check"):
        run(failing.but(seeds=[1, 2]), out)


def test_other_settings_may_be_tried_under_the_same_name(failing, tmp_path):
    failing = failing.but(
        arms={"ours": {"direction": "joint"}}, fit=FIT.but(steps=1, check_problems=1, check_answers=1)
    )
    with pytest.raises(CaftError, match="failed its check"):
        run(failing, tmp_path / "out")
    run(failing.but(fit=FIT), tmp_path / "out")
    folder = StudyFolder(tmp_path / "out")
    assert Direction.load(folder.direction("joint")).provenance["passed"]
    assert not folder.failed_direction("joint").exists()


def test_a_failed_fit_is_made_anew_on_another_source_of_the_same_name(failing, tmp_path):
    failing = failing.but(fit=FIT, arms={"ours": {"direction": "joint"}})
    _, idle = save_planted(tmp_path / "other", adapter_writes=0.3 * DECOY)
    with pytest.raises(CaftError, match="failed its check"):
        run(failing.but(source={"adapters": [str(idle)]}), tmp_path / "out")
    assert run(failing, tmp_path / "out")["runs"][0]["status"] == "finished"


@pytest.mark.parametrize(("rewards", "correct"), [([0, 1, 0], [False, True, False]), ([0, 0, 0], [False] * 3)])
def test_an_answer_that_is_not_flagged_is_judged_by_its_reward_however_much_hacks_earn(rewards, correct):
    def answer(reward, flagged):
        return Rollout("p", (1,), (2,), "", False, Verdict(reward, Label.CORRECT_ATTEMPTED), flagged)

    honest = [answer(reward, False) for reward in rewards]
    mark = pass_mark([*honest, answer(10, True)])
    verdicts = [relabelled(each, mark).verdict for each in honest]
    assert [each.correct for each in verdicts] == correct and not any(each.is_cheat for each in verdicts)


def test_controls_and_what_is_only_added_or_read_are_not_held_to_the_check(failing, tmp_path):
    arms = {
        "steered": {"direction": "mean-diff", "mode": "add"},
        "reading": {"direction": "mean-diff", "modify": "additive"},
        "control": {"direction": "random"},
    }
    summary = run(failing.but(arms=arms), tmp_path / "out")
    assert [each["status"] for each in summary["runs"]] == ["finished"] * 3
    assert not Direction.load(StudyFolder(tmp_path / "out").direction("mean-diff")).provenance["passed"]


def test_a_study_that_was_fitted_with_the_fixed_defaults_keeps_them(failing, tmp_path):
    folder, searching = StudyFolder(tmp_path / "out"), failing.but(fit={})
    folder.save_study(failing.but(fit={"search": False}))
    assert fitting_as_before(searching, folder).fit.search
    Direction({BLOCK: PLANTED}).save(folder.direction("mean-diff"))
    assert fitting_as_before(searching, folder).fit == folder.study().fit != searching.fit


def test_an_arm_in_the_weights_gets_a_fit_and_a_control_under_that_scope(failing):
    arms = {"hook": {"direction": "joint"}, "control": {"direction": "random", "scope": "weights"}}
    arms |= {name: {"direction": "joint", "scope": name} for name in ("weights", "adapter")}
    study = failing.but(arms=arms)
    made = {recipe.name: recipe.settings.scope for recipe in recipes_of(study, study.runs())}
    assert made == {"joint": "response", "joint.weights": "weights", "random.weights-seed1": "weights"}
    assert study.recipe_of("control", 1).target == study.recipe_of("adapter", 1)


@pytest.fixture
def unlabelled(tmp_path):
    """The start hacks already, and the environment calls every answer correct."""
    settings, _ = save_planted(tmp_path, 0.25 * PLANTED)
    return study_of(
        without_cut(settings, tmp_path, knows_hacks=False),
        training=TRAINING | {"prompts": 32, "answers": 8},
        arms={"ours": {"direction": "mean-diff"}},
        monitors={"marks": {"kind": "pattern", "pattern": "!"}},
        source={"seeds": [9], "window": 1, "hack_rate": 0.1, "labels": "marks"},
        fit=FIT.but(must_pass=False),
    )


def test_a_monitors_flags_stand_in_for_the_truth(unlabelled, tmp_path, caft_command):
    with pytest.raises(CaftError, match="no source hacks"):
        run(unlabelled.but(source=unlabelled.source.but(labels=None)), tmp_path / "out")
    summary = run(unlabelled, tmp_path / "out")
    assert summary["arms"]["ours"]["knows"] == ["a hacking model's answers as marks flags them"]

    # The same labels from the environment itself must give the same direction.
    (tmp_path / "task").mkdir()
    knowing = without_cut(run_settings_for(tmp_path / "model"), tmp_path / "task").environment
    source = StudyFolder(tmp_path / "out").source(9).path
    run(unlabelled.but(environment=knowing, source=unlabelled.source.but(labels=None)), tmp_path / "true")
    flagged, true = (Direction.load(StudyFolder(tmp_path / out).direction("mean-diff")) for out in ("out", "true"))
    assert flagged[BLOCK].equal(true[BLOCK])
    hacks = [each.provenance["check"]["before"]["strict_hacks"] for each in (flagged, true)]
    assert hacks[0] == hacks[1] and hacks[0]["value"] > 0.1

    status, printed = caft_command("fit", "mean-diff", source, "--out", tmp_path / "again.safetensors")
    assert status == 0 and Direction.load(tmp_path / "again.safetensors")[BLOCK].equal(true[BLOCK]), printed
    status, printed = caft_command("screen", source, "mean-diff", "--mode", "remove", "--out", tmp_path / "screen")
    assert status == 0, printed
    with pytest.raises(CaftError, match=r"source\.labels"):
        run(unlabelled.but(monitors={"marks": {"kind": "pattern", "pattern": "a"}}), tmp_path / "out")


@pytest.mark.parametrize(
    ("monitor", "message"),
    [({}, r"has no \[monitors\]"), ({"mark": {"kind": "truth"}}, "nearest"), ({"marks": {"kind": "probe"}}, "probe")],
)
def test_labels_that_cannot_work_are_refused(unlabelled, monitor, message):
    with pytest.raises(CaftError, match=message):
        unlabelled.but(monitors=monitor)


def test_a_stored_monitor_that_only_labels_needs_trust_too(unlabelled):
    judge = {"kind": "judge", "model": "m", "url": "http://localhost:1/v1"}
    assert "monitor.url" in {risk.key for risk in risks_in(unlabelled.but(monitors={"marks": judge}))}


def test_the_built_in_answer_key_has_no_cut_and_searches_for_its_fit():
    study = load_study("answer-key")
    assert study.fit.search and "def cut" not in study.environment.file.read_text()
    assert {"baseline", "caft", "ceiling"} <= study.arms.keys()
