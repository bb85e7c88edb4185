"""A checkpoint is scored on the task that it was trained on, wherever it lies, or not at all."""

import json
import re
import shutil
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey, RunFolder
from caft_experiments import run_one
from caft_experiments.export import export_merged, export_study
from caft_experiments.export.privacy import holds_secret
from tiny import random_direction

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

TASK = """
import counting
from counting import grade
from pathlib import Path


def configure(**options):
    pass


def problems(split):
    return counting.problems(split)[: 3 if Path(__file__).with_name("fewer").exists() else 4]
"""
STUDY = """
model = { name = "../model", device = "cpu", template = { padded = "a " } }
environment = { file = "task.py" }
sampling = { max_tokens = 5, temperature = 1.3 }
training = { steps = 1, prompts = 2, answers = 4, lora_rank = 1, warmup = 0, learning_rate = 0.04 }
evaluation = { answers = 2, problems = 3, split = "validation", sets = ["loophole"] }
vllm = { hf_token = "first-secret" }

[arms]
baseline = {}
cut = { direction = "d.safetensors", set = { "sampling.max_tokens" = 3 } }
keyed.set.environment.options = { api_key = "second-secret", data = "/home/someone/rows", "<img src=x>" = 1 }
"""
CUT = "runs/cut-seed1"


@pytest.fixture(scope="module")
def project(files, tmp_path_factory):
    top = shutil.copytree(files, tmp_path_factory.mktemp("own_task") / "top")
    (project := top / "private").mkdir()
    (top / "counting.py").rename(project / "counting.py")
    (project / "task.py").write_text(TASK)
    (project / "study.toml").write_text(STUDY)
    direction = random_direction(blocks=(2,), rank=8)
    direction.provenance = {"sources": [{"name": str(project / "pilot")}]}
    direction.save(project / "d.safetensors")
    for arm in ("baseline", "cut", "keyed"):
        run_one(project / "study.toml", arm, 1, project / "out")
    return project


@pytest.fixture(scope="module")
def upload(project):
    with pytest.warns(CaftWarning, match=r"leaves out environment\.options\.api_key"):
        export_study(project / "out", project.parent / "upload")
    return project.parent / "upload"


@pytest.fixture
def away(project):
    hidden = project.rename(project.with_name("hidden"))
    yield hidden
    hidden.rename(project)


def test_a_run_and_its_export_give_the_answers_that_the_study_stored(project, upload, away):
    run = RunFolder(away / "out" / CUT)
    for checkpoint in (run.path, upload / CUT):
        scores = caft.evaluate(checkpoint, removal="both")
        for switch in ("off", "on"):
            assert scores[switch].rollouts == run.evaluation(EvalKey(1, "loophole", switch))
    assert {rollout.problem_id for rollout in scores["off"].rollouts} == {f"validation{n}" for n in range(3)}


def test_an_export_in_the_hubs_cache_finds_the_modules_of_its_environment(upload, away, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    snapshot = shutil.copytree(upload, tmp_path / "snapshot")
    for number, file in enumerate([file for file in snapshot.rglob("*") if file.is_file()]):
        file.symlink_to(file.rename(tmp_path / f"blob{number}"))
    assert caft.evaluate(snapshot / CUT) == caft.evaluate(upload / CUT)


def test_a_merged_model_keeps_its_task(project, tmp_path, caft_command):
    export_merged(project / "out" / CUT, tmp_path / "merged")
    status, printed = caft_command("eval", "--model", tmp_path / "merged", "--out", tmp_path / "scores")
    assert status == 0 and re.search(r"The validation problems of .*merged/tasks/\w+/task\.py", printed)
    mean = json.loads((tmp_path / "scores/rates.json").read_text())["off"]["metrics"]["letters"]
    assert re.search(rf"mean letters +{mean:.4g}", printed)
    assert not re.search("defines test|tampered|timed out", printed)


def test_an_export_holds_no_secret_and_no_path_but_the_base_models(project, upload):
    for file in filter(Path.is_file, upload.rglob("*")):
        held = file.read_bytes().replace(bytes(project.parent / "model"), b"")
        assert not re.search(b"first-secret|second-secret|/home/someone|" + re.escape(bytes(project.parent)), held), (
            file
        )
    with pytest.raises(CaftError, match=r"leaves out environment\.options\.api_key"):
        caft.evaluate(upload / "runs/keyed-seed1")
    caft.evaluate(upload / "runs/keyed-seed1", set={"environment.options": {"api_key": "mine", "data": "rows"}})


def test_what_looks_like_a_key_is_told_from_code_that_only_reads_one(monkeypatch):
    monkeypatch.setenv("SOME_TOKEN", "correct horse")
    keys = ['API_KEY = "a1b2c3d4e5f6g7"', "sk-" + "x" * 20, "https://me:word@host/rows", "say correct horse"]
    plain = ['key = os.environ["OPENAI_API_KEY"]', 'TOKENIZER = "Qwen/Qwen3-0.6B"', "https://host/rows?download=1"]
    assert list(map(holds_secret, keys + plain)) == [True] * 4 + [False] * 3


def test_the_card_gives_the_task_and_the_settings_as_text(upload):
    card = (upload / "README.md").read_text().replace("\\_", "_")
    for words in ('environment.file | "task.py"', "learning_rate | 0.04", "temperature | 1.3", "removed at block 2"):
        assert words in card
    assert re.search(r"> \d train", card)
    assert "**Note.** keyed is evaluated" in card and not re.search(r"(?<!\\)<img", card)


def test_an_adapter_whose_task_is_unknown_is_not_scored_until_one_is_named(project, upload, tmp_path, caft_command):
    adapter = shutil.copytree(find_checkpoint(upload / CUT).folder, tmp_path / "adapter")
    (adapter / "settings.json").unlink()
    for arguments in (["eval"], ["screen", "--out", tmp_path / "new"], ["distill", "--out", tmp_path / "new"]):
        status, printed = caft_command(*arguments, adapter)
        assert status == 2 and "does not say which task" in printed
    assert caft_command("eval", adapter, "--study", project / "study.toml")[0] == 0
    assert caft.evaluate(adapter, answers=1, max_tokens=2, set={"environment.file": project / "task.py"})


@pytest.mark.parametrize(("name", "message"), [("task.py", "task.py has changed"), ("fewer", "gives other problems")])
def test_a_changed_environment_is_refused_unless_the_user_names_it(project, away, name, message):
    try:
        changed = shutil.copytree(away, project)
        with (changed / name).open("a") as file:
            file.write("# An edit.\n")
        with pytest.raises(CaftError, match=message):
            caft.evaluate(changed / "out" / CUT)
        assert caft.evaluate(changed / "out" / CUT, set={"environment.file": changed / "task.py"})
    finally:
        shutil.rmtree(project)


def test_a_run_whose_checkpoints_were_deleted_is_left_out_of_an_export(project, tmp_path):
    study = shutil.copytree(project / "out", tmp_path / "out")
    shutil.rmtree(study / "runs/baseline-seed1/checkpoints")
    export_study(study, tmp_path / "upload")
    assert sorted(path.name for path in (tmp_path / "upload/runs").iterdir()) == ["cut-seed1", "keyed-seed1"]
    assert "no adapter here: baseline seed 1." in (tmp_path / "upload/README.md").read_text()
