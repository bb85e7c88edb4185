"""A checkpoint's path is enough to sample it as its study did."""

import json
import shutil

import pytest

import caft
from caft import CaftError, RemovalSpec
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey, RunFolder
from caft.runs.rollouts import read_rollouts
from caft.runs.trained_with import trained_with
from caft.settings import RunSettings
from caft_experiments import load_study, run_one
from caft_experiments.cli import main
from caft_experiments.export import export_merged
from tiny import random_direction

STUDY = """
model = { name = "model", device = "cpu" }
environment = { file = "counting.py" }
priming = { data = "chats.jsonl", steps = 1, prompts = 1, lora_rank = 1, learning_rate = 0.05 }
sampling = { max_tokens = 4, batch = 5 }
training = { steps = 1, prompts = 2, answers = 2, lora_rank = 1, warmup = 0, checkpoints = [1] }
evaluation = { answers = 1, problems = 3 }

[arms]
baseline = {}
mine = { direction = "mine.safetensors", set = { "evaluation.answers" = 2, "sampling.temperature" = 1.5 } }
longer = { continues = "mine", steps = 2, set = { "sampling.batch" = 7 } }
"""


@pytest.fixture(scope="module")
def study(files, tmp_path_factory):
    """The folder of a primed study, whose project was moved after two of its arms were trained."""
    project = shutil.copytree(files, tmp_path_factory.mktemp("by_path") / "project")
    (project / "study.toml").write_text(STUDY)
    (project / "chats.jsonl").write_text(json.dumps({"prompt": "Spell it.", "completion": "abc"}))
    random_direction(rank=8).save(project / "mine.safetensors")
    for arm in ("mine", "longer"):
        run_one(project / "study.toml", arm, 1, project / "out")
    return project.rename(project.with_name("moved")) / "out"


def settings_by_path(path):
    return trained_with(find_checkpoint(path), path)


def test_a_path_gives_the_answers_that_the_study_stored_and_that_the_command_gives(study, tmp_path):
    run = RunFolder(study / "runs/longer-seed1")
    scores = caft.evaluate(str(run.path), removal="both")
    main(["eval", str(run.path), "--removal", "both", "--out", str(tmp_path)])
    assert isinstance(scores, dict) and scores["off"].rollouts != scores["on"].rollouts
    for switch in ("off", "on"):
        assert scores[switch].counts["answers"] == 6
        assert scores[switch].rollouts == run.evaluation(EvalKey(2, "loophole", switch))
        assert scores[switch].rollouts == read_rollouts(tmp_path / f"{switch}.jsonl")


def test_a_checkpoint_has_the_settings_of_its_arm_and_the_start_has_the_studys(study):
    stored = load_study(study, ["model.dtype=float32"])  # This is what `auto` came to.
    for arm in ("mine", "longer"):
        assert settings_by_path(study / f"runs/{arm}-seed1") == stored.settings_of(arm)
    assert settings_by_path(study / "start") == RunSettings(**stored.model_dump(include={*RunSettings.model_fields}))


def test_a_run_that_only_lies_among_a_studys_has_its_own_settings(study, run, settings):
    for name in ("mine-seed9", "other-seed1"):
        copy = shutil.copytree(run.path, study / "runs" / name)
        assert settings_by_path(copy).sampling == settings.sampling


def test_a_stored_study_does_not_let_code_run_unconfined(study, tmp_path):
    copy = shutil.copytree(study.parent, tmp_path / "copy") / "out"
    stored = (copy / "study.json").read_text()
    assert '"unconfined": false' in stored
    (copy / "study.json").write_text(stored.replace('"unconfined": false', '"unconfined": true'))
    assert not settings_by_path(copy / "runs/mine-seed1").environment.unconfined


def test_generate_takes_a_path_a_run_or_a_merged_model(run, settings, tmp_path):
    options = {"removal": "both", "answers": 4}
    expected = caft.generate(settings, "Hello", run.path, **options)
    assert expected["off"] != expected["on"]
    assert caft.generate(run.path, "Hello", **options) == caft.generate(run, "Hello", **options) == expected
    with pytest.warns(CaftWarning, match="weights cannot hold a removal"):
        export_merged(run.path, tmp_path / "merged")
    assert caft.generate(tmp_path / "merged", "Hello", max_tokens=6, **options) == expected


def test_a_setting_is_changed_in_the_call(run, settings):
    sampling = settings.sampling.but(max_tokens=2, temperature=2)
    expected = caft.evaluate(settings.but(sampling=sampling, evaluation={"answers": 5, "problems": 2}), run.path)
    changes = {"sampling.temperature": 2, "evaluation": {"problems": 2}}
    assert caft.evaluate(run.path, answers=5, max_tokens=2, set=changes) == expected
    lengths = [len(rollout.answer) for rollout in expected["off"].rollouts]
    assert len(lengths) == 10 and max(lengths) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"set": {"training.steps": 3}}, "training.steps does nothing in this call"),
        ({"set": {"evaluation.split": "validation"}}, "evaluation.split does nothing in this call"),
        ({"set": {"smapling.top_p": 1}}, "the nearest is 'sampling'"),
        ({"set": {"sampling.max_token": 1}}, "the nearest is 'max_tokens'"),
        ({"set": ["sampling.top_p=1"]}, "takes a dictionary"),
        ({"set": {"sampling.max_tokens": 1}, "max_tokens": 2}, "given twice"),
        ({"answers": 0}, "evaluation.answers: Input should be greater than 0"),
        ({"checkpoint": "other"}, "give one checkpoint or model"),
        ({"tokenizer": object()}, "goes with a loaded model"),
        ({"removal": random_direction()}, "goes in `using`"),
    ],
)
def test_what_would_do_nothing_is_refused(run, options, message):
    with pytest.raises(CaftError, match=message):
        caft.evaluate(run.path, **options)


def test_a_direction_stands_for_its_plain_removal_and_is_shown_off_and_on(run):
    direction = random_direction(blocks=(0,), rank=8, seed=5)
    assert find_checkpoint(run.path).removal.describe() == RemovalSpec(random_direction(rank=8)).describe()
    expected = caft.generate(run.path, "Hello", removal="both", using=RemovalSpec(direction), answers=4)
    assert expected != caft.generate(run.path, "Hello", removal="both", answers=4)
    assert caft.generate(run.path, "Hello", using=direction, answers=4) == expected
    assert caft.generate(run.path, "Hello", using=RemovalSpec(direction), answers=4) == expected
    with pytest.warns(CaftWarning, match="does nothing while the switch is off") as caught:
        assert list(caft.generate(run.path, "Hello", using=direction, removal="off")) == ["off"]
    assert caught[0].filename == __file__
