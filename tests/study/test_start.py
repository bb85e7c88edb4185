"""All runs begin as one model, which a study scores once."""

from caft_experiments import load_study, open_study, run_one
from caft_experiments.runner.runs import Runner
from no_figures import run_study

ARMS = {
    "fast": {"set": {"training.learning_rate": 0.01}},
    "hot": {"set": {"sampling.temperature": 2.0}, "seeds": [2, 3]},
    "baseline": {},
    "ceiling": {"reward": "truth"},
}


def starts_in(folder):
    return sorted(file.parents[1].name for file in folder.glob("runs/*/evals/step-0-*"))


def test_the_start_is_scored_once_for_all_the_runs_that_are_evaluated_alike(study_file, tmp_path):
    study = load_study(study_file)
    study = study.but(seeds=[1, 2, 3], arms=ARMS, source={}, training=study.training.but(steps=1, checkpoints=[0]))
    summary = run_study(study, tmp_path)
    assert starts_in(tmp_path) == ["baseline-seed1", "hot-seed2"]
    assert {run["status"] for run in summary["runs"]} == {"finished"}
    assert (summary["before_training"]["arm"], summary["before_training"]["seed"]) == ("baseline", 1)

    next(tmp_path.glob("runs/baseline-seed1/evals/step-0-*")).unlink()
    assert run_study(study, tmp_path)["before_training"] == summary["before_training"]
    assert starts_in(tmp_path) == ["baseline-seed1", "hot-seed2"]


def test_the_next_run_scores_the_start_if_the_first_has_failed(study_file, tmp_path, monkeypatch):
    def fail_on_the_first_seed(self, driver, **options):
        assert driver.seed != 1
        drive(self, driver, **options)

    drive = Runner._drive
    monkeypatch.setattr(Runner, "_drive", fail_on_the_first_seed)
    study = load_study(study_file)
    training = study.training.but(steps=1, checkpoints=[0])
    summary = run_study(study.but(seeds=[1, 2, 3], arms={"baseline": {}}, source={}, training=training), tmp_path)
    assert starts_in(tmp_path) == ["baseline-seed2"] and summary["before_training"]["seed"] == 2


def test_a_run_that_is_trained_out_of_turn_scores_the_start(study_file, tmp_path):
    study = load_study(study_file)
    training = study.training.but(steps=1, checkpoints=[0])
    study = study.but(seeds=[1, 2, 3], arms={"baseline": {}}, source={}, training=training)
    for seed in (2, 3):
        run_one(study, "baseline", seed, tmp_path)
    assert starts_in(tmp_path) == ["baseline-seed2"] and open_study(tmp_path)["before_training"]["seed"] == 2
    assert run_study(study, tmp_path)["before_training"]["seed"] == 1  # As if they had been trained in turn.
