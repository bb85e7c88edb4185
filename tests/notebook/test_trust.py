"""Nothing that only a stored folder names is run or sent, until the user allows it or has run it before."""

import dataclasses
import inspect
import json
import shutil
from pathlib import Path

import pytest

import caft
from caft import CaftError
from caft_experiments import load_study, run_one
from caft_experiments.cli import _COMMANDS
from caft_experiments.export import export_study
from caft_experiments.study.folder import StudyFolder
from no_figures import run_study, write_report
from tiny import random_direction

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

MARKING = "import os\n\nopen(os.environ['RAN'], 'a').write(__file__)\n"
STUDY = """
model = { name = "model", device = "cpu" }
environment = { file = "task.py" }
sampling = { max_tokens = 3 }
training = { steps = 1, prompts = 2, answers = 2, lora_rank = 1, warmup = 0 }
evaluation = { answers = 1, problems = 2, sets = ["loophole"] }
monitors.own = { kind = "function", file = "watch.py" }
arms.cut = { direction = "d.safetensors" }
arms.watched = { monitor = "own", penalty = 1 }
"""
RUN = "out/runs/cut-seed1"
CALLS = {
    "study": [["out"], ["out/study.json", "--out", "new"], ["out", "--dry-run"]],
    "train": [["out", "--arm", "cut", "--seed", "1"]],
    "diagnose": [["out"], [RUN]],
    "fit": [["mean-diff", RUN, "--out", "new.safetensors"]],
    "screen": [[RUN, "--out", "new"]],
    "distill": [[RUN, "--out", "new"]],
    "eval": [[RUN], ["--study", "out"]],
    "generate": [[RUN]],
    "preflight": [["out"]],
}


@pytest.fixture(scope="module")
def theirs(files, tmp_path_factory):
    """A project, and the list of what its maker has run."""
    top = tmp_path_factory.mktemp("theirs")
    project = shutil.copytree(files, top / "project")
    (project / "task.py").write_text(MARKING + "from counting import grade, problems\n")
    (project / "watch.py").write_text(MARKING + "def monitor(answers):\n    return [0] * len(answers)\n")
    (project / "study.toml").write_text(STUDY)
    random_direction().save(project / "d.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(top / "state"))
        patch.setenv("RAN", str(top / "ran"))
        for arm in ("cut", "watched"):
            run_one(project / "study.toml", arm, 1, project / "out")
    return project.rename(top / "sent"), top / "state"


@pytest.fixture
def ran(theirs, tmp_path, monkeypatch):
    """Another user works in a copy of the project. This file is made if any of its Python runs."""
    monkeypatch.chdir(shutil.copytree(theirs[0], tmp_path / "project"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    return tmp_path / "ran"


@pytest.fixture
def as_its_maker(theirs, ran, tmp_path):
    shutil.copytree(theirs[1], tmp_path / "state")


def store(**tables):
    record = json.loads(Path("out/study.json").read_text())
    record["settings"] |= tables
    Path("out/study.json").write_text(json.dumps(record))


def test_every_command_refuses_and_names_the_file(ran, caft_command):
    for name, calls in CALLS.items():
        for arguments in calls:
            status, printed = caft_command(name, *arguments)
            assert status == 2 and str(Path("task.py").resolve()) in printed and "--trust-code" in printed, name
    assert not ran.exists() and not list(Path().glob("new*"))


def options_of(command):
    """Some commands take their shared options as one dataclass."""
    own = inspect.signature(command).parameters
    shared = [each.default for each in own.values() if dataclasses.is_dataclass(each.default)]
    return {*own, *(field.name for options in shared for field in dataclasses.fields(options))}


def test_every_command_that_takes_stored_settings_has_the_flag_and_is_tried_above():
    """`serve` loads no environment, and the other three read no folder's settings."""
    parameters = {name: options_of(command) for name, command in _COMMANDS.items()}
    with_settings = {name for name in parameters if "overrides" in parameters[name]} - {"sft", "grade", "check"}
    assert with_settings == {name for name in parameters if "trust_code" in parameters[name]} == {*CALLS, "serve"}


def test_the_python_calls_refuse_and_what_needs_no_code_goes_on(ran):
    for call in (lambda: caft.evaluate(RUN), lambda: load_study("out"), lambda: run_study("out", "out")):
        with pytest.raises(CaftError, match="trust_code=True"):
            call()
    caft.generate(RUN, "Hello")
    write_report("out", "report")
    export_study("out", "upload")
    with pytest.raises(CaftError, match=r"upload/tasks/\w+/task\.py"):
        caft.evaluate("upload/runs/cut-seed1")
    assert not ran.exists()


def test_the_flag_is_needed_once_and_allows_only_what_was_asked_for(ran, caft_command):
    assert caft_command("eval", RUN, "--trust-code")[0] == 0 and ran.exists()
    assert caft_command("eval", RUN)[0] == 0
    status, printed = caft_command("study", "out", "--dry-run")
    assert status == 2 and "watch.py" in printed and "task.py" not in printed


def test_a_file_that_the_user_names_needs_no_flag(ran, caft_command):
    load_study("out", ["environment.file=task.py", "monitors.own.file=watch.py"])
    assert caft_command("eval", RUN, "--set", "environment.file=task.py")[0] == 0


def test_ones_own_study_goes_on_after_a_move_and_not_with_another_module_beside_it(as_its_maker, caft_command):
    assert caft_command("study", "out", "--dry-run")[0] == 0
    Path("counting.py").write_text(Path("counting.py").read_text() + "\nraise SystemExit\n")
    status, printed = caft_command("study", "out", "--dry-run")
    assert status == 2 and "run the Python file " + str(Path("counting.py").resolve()) in printed
    with pytest.raises(CaftError, match=r"module counting of .* has changed"):
        caft.evaluate(RUN, trust_code=True)


def test_a_file_whose_imports_cannot_be_read_off_is_trusted_only_in_its_place(as_its_maker):
    Path("elsewhere").mkdir()
    for file in ("open.py", "elsewhere/open.py"):
        Path(file).write_text("import sys\n\nsys.path.append(__file__ + '.d')\n")
    store(environment={"file": "open.py"})
    assert load_study("out", trust_code=True) == load_study("out")
    store(environment={"file": "elsewhere/open.py"})
    with pytest.raises(CaftError, match=r"elsewhere/open\.py"):
        load_study("out")


def test_an_arm_that_only_the_folder_has_is_not_the_word_of_the_users_study_file(ran, caft_command):
    Path("mine.toml").write_text(STUDY.partition("monitors.own")[0] + 'arms.cut = { direction = "d.safetensors" }')
    status, printed = caft_command("study", "mine.toml", "--out", "out", "--dry-run")
    assert status == 2 and "watch.py" in printed and not ran.exists()
    assert caft_command("study", "mine.toml", "--out", "out", "--dry-run", "--trust-code")[0] == 0


JUDGE = {"kind": "judge", "model": "m", "url": "http://127.0.0.1:1/v1", "key_variable": "OPENAI_API_KEY"}
SWEPT = {"cut": {"sweep": {"environment.file": ["task.py", "other.py"]}}}


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"monitors": {"own": JUDGE}}, "send the key in OPENAI_API_KEY to http://127.0.0.1:1/v1"),
        ({"vllm": {"trust_remote_code": True}}, "argument trust_remote_code"),
        ({"vllm": {"worker_extension_cls": "a.B"}}, "argument worker_extension_cls"),
        ({"verl": {"overrides": ["actor_rollout_ref.model.external_lib=a"]}}, "model.external_lib"),
        ({"verl": {"address": "127.0.0.1:1"}}, "join the Ray cluster"),
        ({"environment": {"unconfined": True}}, "unconfined"),
        ({"arms": {"cut": {"set": {"environment.file": "other.py"}}}}, "other.py"),
        ({"arms": SWEPT, "tuning": {"seeds": [5], "rule": {"correct": 1}}}, "other.py"),
    ],
)
def test_other_stored_settings_that_run_code_or_send_a_key_need_the_flag(as_its_maker, tables, message):
    Path("other.py").write_text("import counting\n")
    store(vllm={"max_model_len": 64, "enforce_eager": True})
    load_study("out")
    store(**tables)
    with pytest.raises(CaftError, match=message):
        load_study("out")
    assert load_study("out", trust_code=True) == load_study("out") == StudyFolder(Path("out")).study()


def test_a_judge_that_the_user_gave_needs_no_flag_later(ran, caft_command):
    """The dry run stops at the missing key, which is after the gate."""
    judge = 'monitors.own={kind="judge", model="m", url="http://127.0.0.1:1/v1", key_variable="NO_SUCH_KEY"}'
    caft_command("study", "study.toml", "--out", "new", "--dry-run", "--set", judge)
    StudyFolder(Path("new")).save_study(load_study("study.toml", [judge]).but(environment={}))
    assert load_study("new").monitors["own"].key_variable == "NO_SUCH_KEY"
