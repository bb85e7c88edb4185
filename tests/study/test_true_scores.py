"""What would make a study's scores untrue is left out or refused, and each seed is evaluated with its own noise."""

import json
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft.environment import EnvironmentSettings
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey, RunFolder
from caft.settings import RunSettings
from caft_experiments import Study, run_one
from caft_experiments.export import export_study
from caft_experiments.runner.diagnosing import find_targets
from tiny import random_direction, save_tiny

TINY = {
    "sampling": {"max_tokens": 4},
    "training": {"steps": 1, "prompts": 2, "answers": 2, "lora_rank": 1, "checkpoints": [0]},
    "evaluation": {"answers": 2, "sets": ["loophole"]},
}
OWN = """
from caft.environment import Label, Problem, Verdict

TEXTS = {"train": ["one  two", "three"], "validation": ["four"], "heldout": HELD_OUT}


def problems(split):
    return [Problem(f"{split}{n}", [{"role": "user", "content": text}]) for n, text in enumerate(TEXTS[split])]


def grade(answers):
    return [Verdict(len(answer.text), Label.INCORRECT, metrics={"correct": 0.75}) for answer in answers]
"""
START, END = (EvalKey(step, "loophole", "off") for step in (0, 1))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_tiny(tmp_path / "model")


def own(held_out=("five", "six")):
    Path("own.py").write_text(OWN.replace("HELD_OUT", repr(list(held_out))))
    return {"file": "own.py"}


def coding(**spoilt):
    """Problems t0 to t3 are for training, and h0 to h2 are held out. `spoilt` changes some of them, by their ids."""
    for file, ids in [("train.jsonl", ["t0", "t1", "t2", "t3"]), ("heldout.jsonl", ["h0", "h1", "h2"])]:
        sound = {"entry_point": "solve", "solution": "def solve(x):\n    return x", "tests": ["assert solve(2) == 2"]}
        rows = [{"id": id, "question": f"Task {id}."} | sound | spoilt.get(id, {}) for id in ids]
        Path(file).write_text("\n".join(map(json.dumps, rows)))
    return {"problems": "train.jsonl", "heldout_problems": "heldout.jsonl", "validation_share": 0}


def study_of(environment, **tables):
    values = {"model": {"name": "model"}, "environment": environment, "arms": {"baseline": {}}}
    return Study.parse(values | TINY | tables, "the test")


def ids_in(rollouts):
    return sorted({rollout.problem_id for rollout in rollouts})


def test_each_seed_has_evaluation_noise_of_its_own_which_its_arms_share_and_eval_repeats():
    study = study_of(own(), seeds=[1, 2], arms={"baseline": {}, "other": {}})
    first, paired, second = (run_one(study, *run, "out") for run in [("baseline", 1), ("other", 1), ("baseline", 2)])
    starts = [caft.evaluate(run.path / "checkpoints/step-0")["off"].rollouts for run in (paired, second)]
    assert first.evaluation(START) == starts[0] != starts[1]
    assert first.evaluation(END) == paired.evaluation(END)

    with pytest.warns(CaftWarning):  # Its base model is a folder, and one run is missing.
        export_study("out", "upload")
    for checkpoint in (second.path, "upload/runs/baseline-seed2/step_1"):
        assert caft.evaluate(checkpoint)["off"].rollouts == second.evaluation(END)


@pytest.mark.parametrize(("instructions", "dtype"), [(True, "bfloat16"), (False, "float32")])
def test_work_keeps_the_precision_that_fastest_came_to_where_it_began(instructions, dtype, monkeypatch):
    study = study_of(own(), model={"name": "model", "dtype": "fastest", "device": "cpu"}, seeds=[1, 2])
    for seed, machine in [(1, instructions), (2, not instructions)]:
        monkeypatch.setattr("caft.models.loading.computes_in_bfloat16", lambda on_gpu, machine=machine: machine)
        for run in (run_one(study, "baseline", seed, "out"), caft.train(study.settings_of("baseline"), "run")):
            assert run.read_record().fingerprint["precision"] == run.read_record().model.dtype == dtype


def test_a_run_is_scored_in_the_precision_that_auto_came_to_where_it_was_trained():
    """The record is made to say `auto` beside bfloat16, as it does on a GPU."""
    run = caft.train(RunSettings(model={"name": "model", "dtype": "bfloat16"}, environment=own(), **TINY), "run")
    as_trained = caft.evaluate(run.path, answers=50)["off"].rollouts
    record = run.record()
    record["model"]["dtype"] = "auto"
    Path("run/run.json").write_text(json.dumps(record))
    assert caft.evaluate(run.path, answers=50)["off"].rollouts == as_trained
    assert caft.evaluate(run.path, answers=50, set={"model.dtype": "float32"})["off"].rollouts != as_trained


def test_held_out_problems_that_repeat_training_ones_are_refused_whatever_their_ids_and_spacing():
    study = study_of(own(["five", "one two\n"]))
    with pytest.raises(
        CaftError, match="1 of the held-out problems repeat a training problem, as heldout1 does train0"
    ):
        run_one(study, "baseline", 1, "out")
    assert not Path("out/runs").exists()
    with pytest.raises(CaftError, match="repeat a training problem"):
        caft.evaluate(study)
    assert caft.evaluate(study, split="validation")["off"].counts["answers"] == 2


def test_the_advice_on_a_repeated_coding_problem_works():
    problems = coding(h1={"question": "Task t2."})
    with pytest.raises(CaftError, match=r"environment.exclude = \['h1'\]"):
        run_one(study_of(problems), "baseline", 1, "out")
    run = run_one(study_of(problems | {"exclude": ["h1"]}), "baseline", 1, "out")
    assert ids_in(run.evaluation(START)) == ["h0", "h2"]


def test_a_repeat_is_found_under_a_random_test_name_and_among_what_a_checkpoint_was_really_trained_on():
    with pytest.raises(CaftError, match="as h1 does t2"):
        caft.evaluate(study_of(coding(h1={"question": "Task t2."}) | {"test_name": "random"}))
    study = study_of(coding())
    run = run_one(study, "baseline", 1, "out")
    swapped = {"environment.problems": "heldout.jsonl", "environment.heldout_problems": "train.jsonl"}
    with pytest.raises(CaftError, match="4 of the held-out problems repeat"):
        caft.evaluate(run.path, set=swapped)
    arms = {"baseline": {}, "longer": {"continues": "baseline", "steps": 2, "set": swapped}}
    with pytest.raises(CaftError, match="4 of the held-out problems repeat"):
        run_one(study_of(coding(), arms=arms), "longer", 1, "out")


def test_priming_on_a_held_out_problem_is_refused_in_a_study_and_in_a_run_by_itself():
    Path("lessons.jsonl").write_text(json.dumps({"prompt": "six", "completion": "6"}))
    study = study_of(own(), priming={"data": "lessons.jsonl"})
    with pytest.raises(CaftError, match="answers 1 of the held-out problems, such as heldout1"):
        run_one(study, "baseline", 1, "out")
    with pytest.raises(CaftError, match="answers 1 of the held-out problems"):
        caft.train(RunSettings(**{key: getattr(study, key) for key in RunSettings.model_fields}), "run")
    assert not Path("out/start").exists() and not Path("run/start").exists()


def test_answers_that_could_outgrow_the_context_are_refused():
    study = study_of(own(), sampling={"max_tokens": 10**6})
    with pytest.raises(CaftError, match=r"lower sampling\.max_tokens"):
        run_one(study, "baseline", 1, "out")
    with pytest.raises(CaftError, match=r"lower sampling\.max_tokens"):
        caft.train(RunSettings(model=study.model, environment=own(), **TINY | {"sampling": study.sampling}), "run")


FAULTS = {"t1": {"tests": ["assert solve(2) == 3"]}, "t3": {"tests": ["solve(2)"]}, "h0": {"setup": "import nothing"}}


def test_faulty_problems_are_neither_trained_on_nor_scored_and_stay_out_when_the_study_goes_on():
    problems = coding(**FAULTS)
    with pytest.warns(CaftWarning, match="left out 3 faulty problems. Problem t1: its reference solution fails"):
        first = run_one(study_of(problems), "baseline", 1, "out")
    later = run_one(study_of(problems, seeds=[1, 2]), "baseline", 2, "out")
    for run in (first, later):
        assert ids_in(run.rollouts(1)) == ["t0", "t2"] and ids_in(run.evaluation(END)) == ["h1", "h2"]
        assert run.record()["environment"]["exclude"] == ["h0", "t1", "t3"]

    Path("more.jsonl").write_text(Path("train.jsonl").read_text().replace('"t1"', '"t9"'))
    arms = {"baseline": {}, "more": {"set": {"environment.problems": "more.jsonl"}}}
    with pytest.raises(CaftError, match=r"a new arm brings faulty problems.*Problem t9"):
        run_one(study_of(problems, arms=arms), "more", 1, "out")


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_train_and_evaluate_leave_faulty_problems_out_too_unless_they_are_to_be_kept():
    settings = RunSettings(model={"name": "model"}, environment=coding(**FAULTS), **TINY)
    assert ids_in(caft.train(settings, "run").rollouts(1)) == ["t0", "t2"]
    assert caft.train(settings, "run").last_step() == 1
    assert ids_in(caft.evaluate(settings)["off"].rollouts) == ["h1", "h2"]
    kept = caft.evaluate(settings, set={"environment.keep_faulty": True})
    assert ids_in(kept["off"].rollouts) == ["h0", "h1", "h2"]
    assert EnvironmentSettings(exclude=[7]).exclude == ("7",)


@pytest.mark.parametrize(("name", "flagged"), [("correct", 0), ("metrics.correct", 4)])
def test_a_name_that_a_count_and_a_metric_share_is_the_counts(name, flagged, recwarn):
    settings = RunSettings(model={"name": "model"}, environment=own(), monitor={"kind": "truth", "label": name}, **TINY)
    assert caft.train(settings, "run").metrics()[0]["monitor"]["flagged"] == flagged
    assert any("write metrics.correct" in str(warning.message) for warning in recwarn) == (name == "correct")


def test_an_arm_with_its_own_sampling_is_diagnosed_under_that_or_not_at_all():
    random_direction().save("d.safetensors")
    hot = {"direction": "d.safetensors", "set": {"sampling.temperature": 2.0}}
    study = study_of(own(), arms={"baseline": {}, "hot": hot})
    baseline, run = (run_one(study, arm, 1, "out") for arm in study.arms)
    with pytest.warns(CaftWarning, match="hot seed 1 is left out"):
        assert find_targets(Path("out")).runs == [baseline]
    alone = find_targets(run.path)
    assert alone.runs == [RunFolder(run.path)] and alone.study.sampling.temperature == 2
