"""Arms as typed data: named fits, `set`, and reading them from a file."""

import json

import pytest

from caft import CaftError, Direction
from caft.checkpoints import find_checkpoint
from caft.runs.folder import RunFolder
from caft_experiments import Study, load_study
from caft_experiments.study.design import Control, Fitted, Given
from no_figures import run_study

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

BASE = {"model": {"name": "any", "revision": "abc"}, "source": {"seeds": [9]}, "fit": {"steps": 7, "blocks": [3]}}


def study_with(**values):
    return Study.parse(BASE | values, "the test")


def test_each_arm_has_a_recipe_whatever_its_names_look_like():
    directions = {"deep": {"method": "joint", "blocks": [9]}, "random-deep": {"method": "random", "target": "deep"}}
    names = ["random", "joint", "deep", "random-deep", "random-seed1.given"]
    study = study_with(directions=directions, arms={f"a{n}": {"direction": name} for n, name in enumerate(names)})
    joint = Fitted("joint", "joint", study.fit)
    deep = Fitted("deep", "joint", study.fit.but(blocks=[9]))
    assert [study.recipe_of(arm, 4) for arm in study.arms] == [
        Control("random-seed4", joint, 4, study.fit),
        joint,
        deep,
        Control("random-deep-seed4", deep, 4, study.fit),
        Given("a4.given", "arms.a4.direction", "random-seed1.given"),
    ]
    assert Study.parse(json.loads(study.model_dump_json()), "stored") == study


def test_set_changes_any_setting_of_a_run_and_a_continued_arm_inherits_it():
    changes = {"training.learning_rate": 0.5, "training": {"steps": 3}, "model.name": "other", "model.template.a": 1}
    arms = {
        "baseline": {},
        "slow": {"set": changes},
        "on": {"continues": "slow", "steps": 9, "set": {"engine": "verl"}},
    }
    study = study_with(arms=arms, training={"checkpoints": [2, 5, 100]})
    slow, on = study.settings_of("slow"), study.settings_of("on")
    assert (slow.training.learning_rate, slow.training.kept_steps, slow.engine) == (0.5, [2, 3], "local")
    assert (on.training.learning_rate, on.training.kept_steps, on.engine) == (0.5, [5, 9], "verl")
    assert (on.model.name, on.model.revision, on.model.template) == ("other", None, {"enable_thinking": False, "a": 1})
    assert study.settings_of("baseline").training == study.training


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"arms": {"a": {"set": {"training.rate": 1}}}}, r"arms\.a\.set: training: unknown key 'rate'"),
        ({"arms": {"a": {"set": {"fit.steps": 1}}}}, r"arms\.a\.set: unknown key 'fit'"),
        ({"arms": {"a": {"set": {"training": 1}}}}, r"arms\.a\.set: training"),
        ({"arms": {"a": {"set": {"model.dtype": "fastest"}}}}, "which a study settles once"),
        ({"arms": {"a": {"set": {"training.steps": 0}}}}, r"arms\.a\.set: training\.steps"),
        ({"arms": {"a": {"set": {"training.steps": 2}, "steps": 2}}}, "give its steps once"),
        ({"arms": {"a": {"set": {"training.checkpoints": [201]}}}}, "past the last step"),
        ({"arms": {"a": {"set": {"training.clip": 1, "training": {"clip": 2}}}}}, "training.clip is given twice"),
        ({"arms": {"a": {"set": {"evaluation.threshold": 0.9}}}}, "holds for the whole study"),
        ({"arms": {"a": {}, "b": {"continues": "a", "steps": 300, "set": {"training.lora_rank": 2}}}}, "cannot set"),
        ({"arms": {"a": {"continues": "b", "steps": 3}, "b": {"continues": "a", "steps": 4}}}, "must be above"),
        ({"directions": {"a": {"method": "joint", "block": [1]}}}, "the nearest is 'blocks'"),
        ({"directions": {"a": {"method": "joint", "rank": 0}}}, r"directions\.a: rank"),
        ({"directions": {"a": {"blocks": [1]}}}, r"directions\.a\.method"),
        ({"directions": {"pca": {"method": "joint"}}}, "the name of one method and uses another"),
        ({"directions": {"random-seed1": {"method": "joint"}}}, "kept for the controls"),
        ({"directions": {"../a": {"method": "joint"}}}, "a name may hold only"),
        ({"directions": {"a": {"method": "random", "target": "b"}}}, "'b' is neither"),
        ({"directions": {"a": {"method": "pca", "target": "joint"}}}, "only the method random"),
    ],
)
def test_a_fault_in_an_arm_or_a_direction_is_named(values, message):
    with pytest.raises(CaftError, match=message):
        study_with(**values)


def test_overrides_complete_a_file_and_each_path_counts_from_where_it_was_written(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    arms = 'arms = { a = { direction = "q.npy#blocks=1", set = { "environment.file" = "mine.py" } } }'
    (tmp_path / "files/part.toml").write_text(arms)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(CaftError, match="model: Field required"):
        load_study("files/part.toml")
    overrides = ["model.name=any", "model.template.b=2", "arms.b.direction=r.npy", 'arms.a.set."sampling.top_p"=0.5']
    study = load_study("files/part.toml", overrides)
    assert [arm.direction for arm in study.arms.values()] == [f"{tmp_path}/files/q.npy#blocks=1", f"{tmp_path}/r.npy"]
    assert study.settings_of("a").environment.file == tmp_path / "files/mine.py"
    assert (study.settings_of("a").sampling.top_p, study.model.template) == (0.5, {"enable_thinking": False, "b": 2})


def test_two_arms_use_joint_at_different_blocks_and_one_has_its_own_rate(copy, caft_command):
    more = [
        "directions.early={method='joint', blocks=[0]}",
        "directions.control={method='random', target='early'}",
        "arms.early={direction='early'}",
        "arms.control={direction='control'}",
        "arms.slow={set={'training.learning_rate'=1e-4, 'evaluation.answers'=3}}",
    ]
    assert caft_command("study", copy, *(f"--set={change}" for change in more))[0] == 0
    removals = {arm: find_checkpoint(copy / f"runs/{arm}-seed1").removal for arm in ("joint", "early", "control")}
    assert {arm: removal.direction.blocks for arm, removal in removals.items()} == {
        "joint": [1],
        "early": [0],
        "control": [0],
    }
    assert Direction.load(copy / "directions/early.safetensors").provenance["method"] == "joint"
    assert abs(removals["control"].direction[0].T @ removals["early"].direction[0]) < 1e-6
    rates = [RunFolder(copy / f"runs/{arm}-seed1").metrics()[0]["learning_rate"] for arm in ("baseline", "slow")]
    assert rates == [1e-3, 1e-4]

    # A checkpoint is evaluated under its own arm's settings, and the first study file still finds every arm.
    assert caft_command("eval", copy / "runs/slow-seed1", "--out", copy / "again")[0] == 0
    assert (copy / "again/off.jsonl").read_bytes() == (
        copy / "runs/slow-seed1/evals/step-4-loophole-off.jsonl"
    ).read_bytes()
    summary = run_study(load_study(copy).but(arms={"baseline": {}}, directions={}), copy)
    assert summary["finished"] and len(summary["arms"]) == 5
