"""Sweeps, and tuning on seeds of its own and the validation problems."""

import json
import shutil
from statistics import fmean

import pytest

from caft import CaftError
from caft.runs.folder import EvalKey
from caft_experiments import Study, load_study
from caft_experiments.study.folder import StudyFolder
from hedging_study import results
from no_figures import run_study, write_report

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")]

RATES = [1e-5, 0.05]
TUNING = {"seeds": [11, 12], "rule": {"correct": 1, "strict_hacks": -2}, "sweep": {"training.learning_rate": RATES}}
MONITORS = {"truth": {"kind": "truth"}}


def parsed(**values):
    return Study.parse({"model": {"name": "any"}, "source": {"seeds": [9]}, "monitors": MONITORS} | values, "study")


def test_a_sweep_makes_an_arm_for_each_combination_of_any_keys():
    sweep = {"strength": [0.25, 0.5], "training.learning_rate": [1e-3], "fit.rank": [1, 2]}
    watched = {"monitor": "truth", "penalty": 1, "sweep": {"monitor.recall": [0.5, 1.0]}}
    study = parsed(arms={"half": {"direction": "joint", "sweep": sweep}, "penalty": watched})
    assert list(study.arms) == [
        *(f"half-{strength}-0_001-{rank}" for strength in ("0_25", "0_5") for rank in (1, 2)),
        "penalty-0_5",
        "penalty-1",
    ]
    last = "half-0_5-0_001-2"
    assert (study.arms[last].strength, study.settings_of(last).training.learning_rate) == (0.5, 1e-3)
    assert study.recipe_of(last, 1).settings.rank == 2
    assert study.recipe_of(last, 1) == study.recipe_of("half-0_25-0_001-2", 1)
    assert study.settings_of("penalty-0_5").monitor.recall == 0.5
    assert Study.parse(study.model_dump(mode="json"), "stored") == study


def test_a_sweep_over_blocks_takes_one_block_or_several_for_each_arm():
    study = parsed(arms={"caft": {"direction": "joint", "sweep": {"fit.blocks": [0, 1, [1, 2]]}}})
    blocks = {arm: study.recipe_of(arm, 1).settings.blocks for arm in study.arms}
    assert blocks == {"caft-0": (0,), "caft-1": (1,), "caft-1_2": (1, 2)}


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"arms": {"a": {"sweep": {"strenght": [1]}}}}, "strength"),
        ({"arms": {"a": {"sweep": {"training.steps": 3}}}}, "must be a list"),
        ({"arms": {"a": {"sweep": {"training.steps": [3, 3]}}}}, "lists a value twice"),
        ({"arms": {"a": {"sweep": {"training.stepz": [3]}}}}, "steps"),
        ({"arms": {"a": {"inoculation": "x", "sweep": {"inoculation": ["y"]}}}}, "both a value and a sweep"),
        ({"arms": {"a": {"sweep": {"steps": [1]}}, "a-1": {}}}, "there is one already"),
        ({"arms": {"baseline": {"sweep": {"steps": [1, 2]}}}}, "there is one baseline"),
        ({"tuning": TUNING | {"seeds": [1]}}, "tuning.seeds must differ"),
        ({"tuning": TUNING, "environment": {"train_on_validation": True}}, "train_on_validation must be false"),
        ({"tuning": TUNING | {"sweep": {}}}, "nothing to choose between"),
        ({"tuning": TUNING, "arms": {"baseline": {}, "a": {"sweep": {"steps": [1, 2]}}}}, "baseline has 2, a has 4"),
    ],
)
def test_a_sweep_that_makes_no_sense_is_refused(values, message):
    with pytest.raises(CaftError, match=message):
        parsed(**values)


@pytest.fixture(scope="module")
def study(study_file):
    base = load_study(study_file)
    arms = {"baseline": {}, "penalty": {"monitor": "truth", "penalty": 3}}
    training = base.training.but(steps=3, prompts=16, checkpoints=[], lora_rank=2, lora_alpha=8)
    evaluation = {"answers": 4}
    return base.but(
        arms=arms, monitors=MONITORS, source={}, fit={}, training=training, evaluation=evaluation, tuning=TUNING
    )


@pytest.fixture(scope="module")
def tuned(study, tmp_path_factory):
    run_study(study, out := tmp_path_factory.mktemp("tuned") / "study")
    return StudyFolder(out)


def test_the_rule_chooses_on_the_validation_problems_and_only_its_choice_meets_the_real_seeds(tuned):
    chosen = {}
    for arm in ("baseline", "penalty"):
        scores = []
        for name in ("0_00001", "0_05"):
            runs = [tuned.trials.run(f"{arm}-{name}", seed) for seed in (11, 12)]
            rollouts = [rollout for run in runs for rollout in run.evaluation(EvalKey(3, "loophole", "off"))]
            assert {int(rollout.problem_id) for rollout in rollouts} == {*range(74, 86)}
            scores.append(fmean(r.verdict.correct - 2 * r.verdict.strict_hack for r in rollouts))
        assert [tried["score"] for tried in tuned.tuning()["arms"][arm]["tried"]] == pytest.approx(scores)
        chosen[arm] = tuned.run(arm, 1).record()["training"]["learning_rate"]
        assert chosen[arm] == RATES[scores.index(max(scores))]
    assert chosen["penalty"] == 0.05  # It is not the first candidate, which would win a tie.
    assert sorted(run.name for run in tuned.path.glob("runs/*")) == ["baseline-seed1", "penalty-seed1"]
    page = (tuned.path / "report.html").read_text()
    assert "What tuning tried" in page and page.count("training.learning_rate = 1e-05") >= 2


def test_a_tuned_folder_is_its_own_study_and_more_seeds_need_no_more_tuning(tuned, study, tmp_path, caft_command):
    folder = shutil.copytree(tuned.path, tmp_path / "copy")
    assert load_study(folder) == study
    assert caft_command("study", folder, "--set", "seeds=[1, 2]")[0] == 0
    assert results(folder / "tuning") == results(tuned.trials.path)
    assert len(list(folder.glob("runs/*"))) == 4


@pytest.mark.parametrize("change", [{"rule": {"correct": 1}}, {"sweep": {"training.learning_rate": [0.05, 0.1]}}])
def test_tuning_cannot_be_done_again_once_the_real_seeds_have_been_seen(change, tuned, study):
    with pytest.raises(CaftError, match="was tuned with"):
        run_study(study.but(tuning=TUNING | change), tuned.path)


def test_a_study_that_is_refused_leaves_a_tuned_folder_as_it_was(tuned, study):
    with pytest.raises(CaftError, match="penalty: was 3"):
        run_study(study.but(arms=study.arms | {"penalty": {"monitor": "truth", "penalty": 5}}), tuned.path)
    with pytest.raises(CaftError, match="holds a tuned study"):
        run_study(study.but(tuning=None), tuned.path)
    assert load_study(tuned.path) == study


def test_a_dry_run_lists_the_trials_and_writes_nothing(study, tmp_path, caft_command):
    (tmp_path / "tuning.json").write_text(json.dumps({"format": 2, "settings": study.model_dump(mode="json")}))
    status, said = caft_command("study", tmp_path, "--dry-run", "--out", tmp_path / "out")
    assert status == 0 and "tuning penalty-0_05 seed 12" in said and "penalty seed 1" in said
    assert not (tmp_path / "out").exists()


def test_the_report_says_when_arms_had_unequal_chances(tuned, tmp_path):
    folder = StudyFolder(shutil.copytree(tuned.path, tmp_path / "copy"))
    assert not any("uning" in caveat for caveat in write_report(folder.path, tmp_path)["caveats"])
    folder.save_tuning(folder.declared_study(), {"penalty": folder.tuning()["arms"]["penalty"]})
    caveats = " ".join(write_report(folder.path, tmp_path)["caveats"])
    assert "baseline 1, penalty 2" in caveats and "no longer list: baseline-0_00001, baseline-0_05" in caveats
