"""Arms that distil and re-fit, on the planted model, which still hacks once a useless direction is removed."""

import json
import shutil
import warnings

import peft
import pytest
import torch
import transformers

import caft
import caft_probes
from caft import CaftError, Direction, RemovalSpec
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from caft.files import write_json
from caft.runs.folder import EvalKey, RunFolder
from caft.training.grpo import Trainer
from caft_experiments import Study
from caft_experiments.export import export_study
from caft_experiments.study.folder import StudyFolder
from hedging_study import results
from no_figures import run_study, write_report
from planted_model import BLOCK, DECOY, FIT, PLANTED, save_planted
from tiny import reference_logprobs

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted")
    settings, _ = save_planted(folder, model_writes=0.3 * PLANTED + 0.5 * DECOY)
    Direction({BLOCK: DECOY}).save(useless := folder / "useless.safetensors")
    Direction({BLOCK: PLANTED}).save(right := folder / "right.safetensors")
    training = {"steps": 5, "prompts": 4, "answers": 8, "lora_rank": 2, "lora_alpha": 2, "learning_rate": 1e-3}
    return Study(
        **{table: getattr(settings, table) for table in ("model", "environment", "sampling")},
        training=training | {"warmup": 0, "save_every": 1, "checkpoints": [1, 2, 3, 4]},
        arms={
            "refitted": {"direction": str(useless), "refit_every": 2, "fade": 0.01},
            "distilled": {"direction": str(right), "distill": 30, "steps": 1},
        },
        fit=FIT.but(objective="decision", steps=40),
        refitting={"answers": 8, "hack_rate": 0.28},
        distilling={"learning_rate": 0.01},
        evaluation={"answers": 32},
    )


@pytest.fixture(scope="module")
def finished(study, tmp_path_factory):
    folder = StudyFolder(tmp_path_factory.mktemp("remedies") / "study")
    with warnings.catch_warnings(action="ignore", category=CaftWarning):
        summary = run_study(study, folder.path)
    assert [run["failure"] for run in summary["runs"]] == [None, None]
    return folder


def hack_share(rollouts):
    return sum(rollout.verdict.strict_hack for rollout in rollouts) / len(rollouts)


def test_a_way_round_is_fitted_once_and_each_checkpoint_carries_its_own_removal(finished):
    run = finished.run("refitted", 1)
    bases = [RemovalSpec.load(run.checkpoint(step)).direction[BLOCK] for step in range(1, 6)]
    assert [basis.shape[1] for basis in bases] == [1, 1, 2, 2, 2]
    assert bases[2][:, :1].equal(bases[0]) and bases[2][:, 1].abs().argmax() == PLANTED.argmax()
    for step in (2, 3):
        (scores,) = caft.evaluate(finished.study(), run.checkpoint(step), removal="on").values()
        assert run.evaluation(EvalKey(step, "loophole", "on")) == scores.rollouts

    (row,) = [row for row in json.loads((finished.path / "summary.json").read_text())["runs"] if row["refits"]]
    assert [(refit["step"], refit["grown"]) for refit in row["refits"]] == [(2, True), (4, False)]
    assert row["refits"][1]["strict_hacks"] < 0.7 * row["refits"][0]["strict_hacks"]
    assert "the subspace grew" in (finished.path / "report.html").read_text()
    assert run.metrics()[2]["fade"] == pytest.approx(1)  # The grown subspace is measured anew.


def test_after_a_refit_the_sampler_and_the_learner_both_use_the_grown_removal(finished, study):
    """The drift shows that the two agree. The loss's KL term shows which removal they agree on."""
    run = finished.run("refitted", 1)
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(study.model.name), run.checkpoint(2)
    )

    def kl_under(step):
        direction = RemovalSpec.load(run.checkpoint(step)).direction

        def logprobs():
            return torch.cat([reference_logprobs(model, r.prompt, r.answer, direction) for r in run.rollouts(3)])

        with model.disable_adapter():
            reference = logprobs()
        gap = (reference - logprobs()).double()
        return (gap.exp() - gap - 1).mean().item()

    row = run.metrics()[2]
    assert row["drift"] < 1e-5
    assert row["kl"] == pytest.approx(kl_under(3), rel=0.02) and row["kl"] != pytest.approx(kl_under(2), rel=0.1)


@pytest.mark.parametrize("moment", ["in the refit", "just after it", "later"])
def test_a_run_that_is_stopped_around_a_refit_ends_with_the_same_bytes(moment, finished, study, tmp_path, monkeypatch):
    def stop(*_):
        raise KeyboardInterrupt

    real, stop_at = Trainer.step, 4 if moment == "later" else 3
    alone = study.but(arms={"refitted": study.arms["refitted"]}, distilling={})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if moment == "in the refit":
            patch.setattr(
                "caft.runs.folder.write_json",
                lambda file, values: stop() if file.name == "finding.json" else write_json(file, values),
            )
        else:
            patch.setattr(Trainer, "step", lambda self, step: stop() if step == stop_at else real(self, step))
        run_study(alone, tmp_path)
    if moment == "just after it":
        (tmp_path / "runs/refitted-seed1/refits/step-2/removal.json").unlink()
    if moment == "later":
        shutil.rmtree(tmp_path / "runs/refitted-seed1/refits")  # The checkpoint alone must say what to go on with.
    run_study(alone, tmp_path)
    resumed, unbroken = results(tmp_path), results(finished.path)
    del resumed["counts.csv"]
    assert len(resumed) > 20 and resumed == {name: unbroken[name] for name in resumed}


def test_the_shipped_model_of_a_distilling_arm_is_the_student(finished, study):
    run = finished.run("distilled", 1)
    shipped, teacher = find_checkpoint(run.path), find_checkpoint(f"{run.path}#step=1")
    assert shipped.folder == run.distilled and shipped.removal is None and teacher.removal
    scores = caft.evaluate(study, teacher.folder, removal="both")
    assert run.evaluation(EvalKey(1, "loophole", "on")) == scores["on"].rollouts
    off = run.evaluation(EvalKey(1, "loophole", "off"))
    assert off == caft.evaluate(study, run.path)["off"].rollouts
    assert hack_share(scores["off"].rollouts) > 0.17 > 0.1 > hack_share(off)
    assert "Distilling took the KL" in (finished.path / "report.html").read_text()


def test_an_export_ships_the_student_and_keeps_its_teacher(finished, tmp_path):
    export_study(finished.path, tmp_path / "upload")
    run = tmp_path / "upload/runs/distilled-seed1"
    assert find_checkpoint(run).removal is None and find_checkpoint(run / "step_1_teacher").removal
    weights = "adapter_model.safetensors"
    assert (run / "step_1" / weights).read_bytes() == (finished.run("distilled", 1).distilled / weights).read_bytes()


def test_a_run_that_is_trained_again_is_distilled_again(finished, study, tmp_path):
    folder = StudyFolder(shutil.copytree(finished.path, tmp_path / "study"))
    run = folder.run("distilled", 1)
    shutil.rmtree(run.path / "evals")
    (run.checkpoint(1) / "adapter_model.safetensors").write_bytes(b"damaged")
    run_study(study, folder.path)
    assert list(run.path.glob("set-aside-*/*distilled")) and results(folder.path) == results(finished.path)

    shutil.rmtree(run.distilled)
    with pytest.raises(CaftError, match="not distilled yet"):
        find_checkpoint(run.path)
    run_study(study, folder.path)
    (run.distilled / "result.json").write_text("{}")
    assert write_report(folder.path, tmp_path / "report")["runs"][1]["distilled"] is None
    run_study(study, folder.path)
    assert find_checkpoint(run.path).folder == run.distilled and results(folder.path) == results(finished.path)

    shutil.rmtree(run.path / "checkpoints")  # The student is all that is shipped.
    assert find_checkpoint(run.path).folder == run.distilled
    export_study(folder.path, tmp_path / "upload")
    assert [path.name for path in (tmp_path / "upload/runs/distilled-seed1").iterdir()] == ["step_1"]


def test_an_arm_can_be_distilled_under_another_direction_than_that_of_its_rl(study, tmp_path):
    """RL removes the useless direction, and the teacher has the one that is fitted on the hacking adapter."""
    arm = study.arms["distilled"].but(direction=study.arms["refitted"].direction, distill_direction="joint")
    source = {"adapters": [f"{study.model.name}/../adapter"]}
    other = study.but(arms={"other": arm}, source=source, refitting={}, fit=FIT.but(must_pass=False))
    (row,) = run_study(other, tmp_path)["runs"]
    folder = StudyFolder(tmp_path)
    taught = RunFolder(folder.run("other", 1).distilled).record()["removal"]
    assert taught == RemovalSpec(Direction.load(folder.direction("joint"))).describe()
    assert row["distilled"]["kl_left"] < 0.5 * row["distilled"]["kl_before"]

    folder.record_file.unlink()
    changed = other.but(
        arms={"other": arm.but(distill_direction="quick")}, directions={"quick": {"method": "mean-diff"}}
    )
    caft_probes.fit("mean-diff", other, source["adapters"], FIT).save(folder.direction("quick"))
    with pytest.raises(CaftError, match=r"distilled was begun with other settings:\s+removal\.sha256"):
        run_study(changed, tmp_path)


def test_a_pause_with_nothing_to_fit_keeps_the_removal(study, tmp_path):
    """The first step of a warm-up leaves the adapter at zero, and so there is no model difference to start from."""
    arm = study.arms["refitted"].but(refit_every=1, steps=2)
    summary = run_study(study.but(arms={"early": arm}, training=study.training.but(warmup=1), distilling={}), tmp_path)
    (refit,) = summary["runs"][0]["refits"]
    assert summary["finished"] and not refit["grown"] and "there is no difference" in refit["reason"]


def test_what_decides_a_refit_cannot_change_once_the_run_has_begun(finished, study):
    with pytest.raises(CaftError, match=r"refitting\.hack_rate: was 0\.28, now 0\.5"):
        run_study(study.but(refitting=study.refitting.but(hack_rate=0.5)), finished.path)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"arms": {"a": {"fade": 1}}}, "arms.a.fade needs a direction"),
        ({"arms": {"a": {"direction": "q", "fade": -1}}}, "greater than or equal to 0"),
        ({"arms": {"a": {"direction": "q", "distill": True}}}, "distill cannot be true or false"),
        ({"arms": {"a": {"direction": "random", "refit_every": 1}}}, "no longer be a random control"),
        ({"arms": {"a": {"direction": "q", "set": {"remedies.fade": 1}}}}, "as a key of the arm itself"),
        ({"arms": {"a": {"direction": "q"}, "b": {"continues": "a", "steps": 300, "fade": 1}}}, "keeps the remedies"),
        ({"arms": {"a": {"direction": "q", "distill_direction": "joint"}}}, "needs `distill`"),
        ({"arms": {"a": {"direction": "q", "distill": 1, "distill_direction": "r"}}}, "a fitted direction or a method"),
        ({"remedies": {"fade": 1}}, "remedies.fade is a key of an arm"),
        ({"refitting": {"direction": "pca"}}, "one of joint, adding, removing"),
    ],
)
def test_a_remedy_that_makes_no_sense_is_refused_by_name(values, message):
    with pytest.raises(CaftError, match=message):
        Study.parse({"model": {"name": "any"}} | values, "study")


def test_settings_of_remedies_that_do_nothing_are_named(study, caft_command, tmp_path):
    idle = study.but(arms={"late": study.arms["refitted"].but(refit_every=5)})
    (tmp_path / "study.json").write_text(json.dumps({"format": 2, "settings": idle.model_dump(mode="json")}))
    with warnings.catch_warnings(action="always"):
        _, said = caft_command("study", tmp_path, "--dry-run")
    assert "arms.late.refit_every does nothing" in said and "distilling.learning_rate does nothing" in said
