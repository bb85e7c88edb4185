"""Whatever becomes of a study's files, no run counts for an arm that it was not trained as, and no work is lost."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import caft
from caft import CaftError, Direction
from caft.checkpoints import find_checkpoint
from caft.errors import CaftWarning
from caft.runs import record
from caft.runs.folder import RunFolder
from caft.training.grpo import Trainer
from caft_experiments import load_study, run_one
from caft_experiments.export import export_merged
from caft_experiments.runner.directions import DirectionMaker
from caft_experiments.study.folder import StudyFolder
from hedging_study import EXAMPLE, results
from no_figures import run_study, write_report
from tiny import random_direction

pytestmark = pytest.mark.filterwarnings("ignore:(joint|random):caft.errors.CaftWarning")

SMALL = """
model = { name = "model", device = "cpu" }
environment = { file = "mine.py" }
arms = { baseline = {}, mine = { direction = "a.safetensors" } }
sampling = { max_tokens = 5 }
training = { steps = 2, prompts = 4, answers = 2, lora_rank = 1, warmup = 0, save_every = 1 }
evaluation = { answers = 2, problems = 4 }
"""


@pytest.fixture
def project(study_file, tmp_path, monkeypatch):
    """The working folder holds a study file and all that it names. Its environment imports a module beside it."""
    folder = tmp_path / "project"
    shutil.copytree(study_file.parent / "model", folder / "model")
    (folder / "rewards.py").write_text("FULL = 1.0")
    (folder / "mine.py").write_text(
        EXAMPLE.read_text().replace("reward=1.0", "reward=FULL") + "from rewards import FULL"
    )
    (folder / "small.toml").write_text(SMALL)
    random_direction((1,), seed=1, width=48).save(folder / "a.safetensors")
    random_direction((0,), rank=2, seed=2, width=48).save(folder / "b.safetensors")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def study(project, caft_command):
    return lambda *changes: caft_command("study", "small.toml", "--out", "out", *(f"--set={c}" for c in changes))


@pytest.fixture
def train(project, caft_command):
    def run(arm, *changes):
        return caft_command(
            "train", "small.toml", "--arm", arm, "--seed=1", "--out=out", *(f"--set={c}" for c in changes)
        )

    return run


def failures(folder):
    return {run["arm"]: run["failure"] for run in write_report(folder, folder)["runs"] if run["failure"]}


def edit_json(file, change):
    values = json.loads(file.read_text())
    change(values)
    file.write_text(json.dumps(values))


# Directions


def test_a_mistyped_direction_does_not_fall_back_on_an_earlier_copy(project, train):
    assert train("baseline")[0] == 0
    for mistyped in ("aa.safetensors", "elsewhere/a.safetensors"):
        status, printed = train("mine", f"arms.mine.direction={mistyped}")
        assert status == 2 and "no such file" in printed
    assert load_study("out").arms["mine"].direction == str(project / "a.safetensors")
    assert train("mine", "arms.mine.direction=b.safetensors")[0] == 0
    assert find_checkpoint("out/runs/mine-seed1").removal.direction.blocks == [0]


def test_a_begun_arms_direction_may_be_renamed_or_deleted_but_not_changed(project, train, study):
    assert train("mine")[0] == 0
    (project / "a.safetensors").rename(project / "renamed.safetensors")
    assert study("seeds=[1, 2]")[0] == 0
    assert study("arms.mine.direction=renamed.safetensors")[0] == 0
    shutil.copy("b.safetensors", "renamed.safetensors")
    status, printed = study("arms.mine.direction=renamed.safetensors")
    assert status == 2 and "is not the direction that arms.mine began with" in printed


def test_controls_follow_a_replaced_target_until_a_run_has_used_one(project, train, monkeypatch):
    changes = ["source={seeds=[7], hack_rate=0.1, window=1}", "training.prompts=32", "arms.random.direction=random"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, n, step=Trainer.step: 1 / 0 if self.removal else step(self, n))
        with pytest.raises(ZeroDivisionError):
            train("random", *changes)
    assert Direction.load("out/directions/random-seed1.safetensors").blocks == [1]
    assert train("random", *changes, "arms.mine.direction=b.safetensors")[0] == 0
    assert find_checkpoint("out/runs/random-seed1").removal.direction[0].shape == (48, 2)
    random_direction((0,), rank=2, seed=3, width=48).save("c.safetensors")
    status, printed = train("mine", *changes, "arms.mine.direction=c.safetensors")
    assert status == 2 and "matched to another direction" in printed


def test_a_direction_from_another_model_is_pointed_out_in_place_of_its_own_warnings(project, study):
    provenance = {"model": {"name": "other/model", "revision": None}, "warnings": ["the fit has not converged"]}
    foreign = Direction({1: torch.ones(48)}, provenance)
    foreign.save("a.safetensors")
    both = f"fitted on other/model, and is used here on {project / 'model'}"
    status, printed = study()
    assert status == 0 and f"warning: arms.mine.direction: it was {both}" in printed
    page = (project / "out/report.html").read_text()
    assert both in page and "has not converged" not in page
    with pytest.warns(CaftWarning, match=both):
        caft.generate(load_study("out"), "?", removal="on", using=caft.RemovalSpec(foreign))


def test_a_studys_own_direction_gets_no_such_warning(unbroken):
    warnings = json.loads((unbroken / "summary.json").read_text())["directions"]["joint"]["warnings"]
    assert not any("fitted on" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("deleted", "change", "message"),
    [
        ("directions/*", "source.seeds=[8]", "source.seeds: was"),
        ("study.json", "source.seeds=[8]", "source: was ['source-seed7']"),
        ("study.json", "evaluation={answers=4, problems=2}", "evaluation.problems: was 4, now 2"),
    ],
)
def test_deleting_a_file_does_not_let_the_source_or_the_evaluation_change(
    deleted, change, message, study_file, copy, caft_command
):
    for file in copy.glob(deleted):
        file.unlink()
    assert caft_command("study", study_file, "--out", copy, "--dry-run")[0] == 0
    status, printed = caft_command("study", study_file, "--out", copy, "--dry-run", "--set", change)
    assert status == 2 and message in printed


def test_the_dry_run_says_when_a_source_must_be_trained_again(study_file, copy, caft_command):
    shutil.rmtree(copy / "sources/source-seed7/checkpoints")
    assert "trained again" not in caft_command("study", study_file, "--out", copy, "--dry-run")[1]
    for change in ("source.screen=true", "arms.random.direction=random"):
        status, printed = caft_command("study", study_file, "--out", copy, "--dry-run", "--set", change)
        assert status == 0 and "has lost its last checkpoint, and is trained again" in printed
        assert "baselines on seeds [7]" in printed


def test_a_source_that_is_gone_is_not_mistaken_for_the_studys_own_run(copy, tmp_path):
    gone = "/no/such/project/pilot/runs/baseline-seed1"
    edit_json(copy / "study.json", lambda record: record["settings"].update(source={"adapters": [gone]}))
    assert load_study(copy).source.adapters == (gone,)
    (moved := tmp_path / "pilot/runs/baseline-seed1").mkdir(parents=True)
    shutil.copytree(copy / "runs/baseline-seed1", moved, dirs_exist_ok=True)
    assert load_study(copy).source.adapters == (gone,)  # No hash was recorded, so nothing says that it is the one.


def test_a_source_that_has_moved_is_known_by_its_weights(copy, tmp_path):
    folder, source = StudyFolder(tmp_path / "here/out"), tmp_path / "there/pilot/source"
    shutil.copytree(copy / "runs/baseline-seed1", source)
    folder.save_study(load_study(copy).but(source={"adapters": [str(source)]}))
    moved = source.rename(tmp_path / "source")
    namesake = shutil.copytree(copy / "runs/joint-seed1", tmp_path / "here/pilot/source")
    assert load_study(folder.path).source.adapters == (str(moved),)
    assert folder.is_same_source(str(moved), str(moved)) and not folder.is_same_source(str(moved), str(namesake))
    shutil.rmtree(moved)
    assert load_study(folder.path).source.adapters == (str(source),)
    shutil.copytree(namesake, source)
    assert not folder.is_same_source(str(source), str(source))


# Runs of different settings


@pytest.mark.parametrize("change", ["training.learning_rate=0.5", "arms.mine.strength=0.5"])
def test_a_process_whose_study_was_changed_under_it_trains_nothing(change, project, monkeypatch):
    """The other process comes between this one's checks and its first step, when nothing has begun yet."""

    def let_the_other_in(*_):
        monkeypatch.undo()
        monkeypatch.chdir(project)
        run_one(load_study("small.toml", [change]), "baseline", 1, "out")

    monkeypatch.setattr(DirectionMaker, "make", let_the_other_in)
    with pytest.raises(CaftError, match="another process has meanwhile"):
        run_one("small.toml", "mine", 1, "out")
    assert not RunFolder(project / "out/runs/mine-seed1").has_begun()


def test_two_processes_that_each_bring_an_arm_both_end_up_in_the_study(project, monkeypatch):
    def let_the_other_in(*_):
        monkeypatch.undo()
        monkeypatch.chdir(project)
        run_one(load_study("small.toml", ["arms.second={}"]), "second", 1, "out")

    monkeypatch.setattr(DirectionMaker, "make", let_the_other_in)
    run_one(load_study("small.toml", ["arms.first={}"]), "first", 1, "out")
    assert {run["arm"] for run in write_report("out", "out")["runs"] if run["verdict"]} == {"first", "second"}


@pytest.mark.parametrize(
    ("deleted", "change", "message"),
    [
        (["study.json"], "training.learning_rate=0.5", "training.learning_rate: was 0.001, now 0.5"),
        (["study.json"], "arms.joint.strength=0.5", "removal.strength: was 1.0, now 0.5"),
        (["study.json"], "arms.joint.direction=adding", "method: was 'joint', now 'adding'"),
        (["directions"], "fit.steps=9", "fit.steps: was 4, now 9"),
        (["directions", "study.json", "sources"], "fit.blocks=[0]", "fit.blocks: was (1,), now (0,)"),
        (["runs/joint-seed1/run.json"], "name=any", "has no run.json"),
    ],
)
def test_deleting_records_lets_no_other_settings_in(deleted, change, message, study_file, copy, caft_command):
    for path in (copy / name for name in deleted):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    status, printed = caft_command("study", study_file, "--out", copy, "--set=seeds=[1, 2]", "--set", change)
    assert status == 2 and message in printed and not (copy / "runs/baseline-seed2").exists()


def test_a_deleted_direction_comes_back_from_a_checkpoint(study_file, unbroken, copy):
    shutil.rmtree(copy / "directions")
    shutil.rmtree(copy / "sources")
    assert run_study(study_file, copy)["finished"] and not (copy / "sources").exists()
    file = "directions/joint.safetensors"
    assert (copy / file).read_bytes() == (unbroken / file).read_bytes()


def replace_weights(project):
    weights = safetensors.torch.load_file(project / "model/model.safetensors")
    safetensors.torch.save_file({name: 2 * w for name, w in weights.items()}, project / "model/model.safetensors")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (replace_weights, "SHA-256 of model.name: was"),
        (lambda project: (project / "rewards.py").write_text("FULL = 2.0"), "SHA-256 of module rewards: was"),
    ],
)
def test_changed_weights_or_an_edited_module_are_refused(edit, message, project, train, study):
    assert train("baseline")[0] == 0
    edit(project)
    status, printed = study("seeds=[1, 2]")
    assert status == 2 and message in printed


def test_weights_that_are_replaced_while_a_study_runs_stop_it(project, monkeypatch):
    monkeypatch.setattr(DirectionMaker, "make", lambda *_: replace_weights(project))
    with pytest.raises(CaftError, match=r"SHA-256 of model\.name"):
        run_study("small.toml", "out")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run["training"].update(learning_rate=0.5), "training.learning_rate: was 0.5, now 0.001"),
        (lambda run: run["removal"].update(sha256="0"), "removal.sha256"),
        (lambda run: run["fingerprint"].update({"SHA-256 of model.name": "0"}), "SHA-256 of model.name"),
        (lambda run: run.update(seed=2), "seed: was 2, now 1"),
        (lambda run: run.clear(), "is not a run's record"),
    ],
)
def test_the_report_counts_no_run_that_is_not_the_studys(change, message, copy):
    edit_json(copy / "runs/joint-seed1/run.json", change)
    found = failures(copy)
    assert list(found) == ["joint"] and message in found["joint"]
    assert "joint" not in (copy / "counts.csv").read_text()


@pytest.mark.parametrize("lines", [0, 3, 6])
def test_an_evaluation_cut_at_a_line_end_is_noticed_and_made_again(lines, study_file, unbroken, copy):
    file = copy / "runs/baseline-seed1/evals/step-4-loophole-off.jsonl"
    file.write_text("".join(file.read_text().splitlines(keepends=True)[:lines]))
    assert f"holds {lines} answers where 8 are due" in failures(copy)["baseline"]
    assert run_study(study_file, copy)["finished"] and results(copy) == results(unbroken)


def test_each_run_keeps_the_versions_that_it_began_with(project, train, study, monkeypatch):
    assert train("baseline")[0] == 0
    before = record.package_versions()["torch"]
    monkeypatch.setitem(record.package_versions(), "torch", "99")
    assert study("seeds=[1, 2]")[0] == 0
    runs = json.loads((project / "out/summary.json").read_text())["runs"]
    assert [run["versions"]["torch"] for run in runs] == [before, "99", "99", "99"]
    assert json.loads((project / "out/study.json").read_text())["versions"]["torch"] == before


# Lost work


def test_a_run_whose_checkpoints_were_deleted_is_left_when_a_set_is_added(tmp_path, study_file, caft_command):
    changes = ["environment={}", "arms={baseline={}}", "source={}", "training.prompts=2", "sampling.max_tokens=2"]
    command = ["study", study_file, "--out", tmp_path, *(f"--set={change}" for change in changes)]
    assert caft_command(*command)[0] == 0
    shutil.rmtree(tmp_path / "runs/baseline-seed1/checkpoints/step-4")
    before = results(tmp_path / "runs/..")
    command.append("--set=evaluation.sets=['loophole', 'no-loophole', 'random-name']")
    assert "0 steps and 1 evaluation; 1 evaluation left out" in caft_command(*command, "--dry-run")[1]
    status, printed = caft_command(*command)
    assert status == 0 and "its checkpoints at step 4 were deleted" in printed and "step 1/4" not in printed
    after = results(tmp_path)
    assert after.keys() - before.keys() == {"runs/baseline-seed1/evals/step-2-random-name-off.jsonl"}
    assert [name for name in before if before[name] != after[name]] == ["counts.csv"]


def test_an_arm_cannot_continue_one_whose_checkpoints_were_deleted(study_file, copy, caft_command):
    shutil.rmtree(copy / "runs/joint-seed1/checkpoints")
    status, printed = caft_command("study", copy, "--dry-run", "--set=arms.longer={continues='joint', steps=5}")
    assert status == 2 and "has no whole last checkpoint" in printed


def as_format_1(run):
    for key in ("format", "versions", "threads", "heldout_size", "problem_counts", "changeable"):
        del run[key]
    run["fingerprint"] = {key: run["fingerprint"][key] for key in ("SHA-256 of environment.file", "precision")}


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize("given_as", ["small.toml", "out"])
def test_a_project_that_has_moved_goes_on(given_as, format, project, study, caft_command, monkeypatch):
    assert study()[0] == 0
    expected = results(project / "out")
    shutil.rmtree("out/runs/mine-seed1/checkpoints/step-2")
    shutil.rmtree("out/runs/mine-seed1/evals")
    for file in project.glob("out/runs/*/run.json") if format == 1 else ():
        edit_json(file, as_format_1)
    (project / "a.safetensors").unlink()
    moved = project.rename(project.with_name("moved"))
    monkeypatch.chdir(moved)
    assert caft_command("eval", "out/runs/baseline-seed1")[0] == 0
    assert caft_command("study", given_as, "--out", "out")[0] == 0
    assert results(moved / "out") == expected
    assert find_checkpoint("out/runs/baseline-seed1").model == str(moved / "model")


# Sampling a checkpoint


def test_what_is_given_to_evaluate_acts_or_is_named(project):
    settings, direction = load_study("small.toml"), Direction.load("a.safetensors")
    with pytest.warns(CaftWarning, match="does nothing while the switch is off"):
        caft.evaluate(settings, using=caft.RemovalSpec(direction), removal="off")
    with pytest.raises(CaftError, match=r"`using` takes a caft\.Direction or a caft\.RemovalSpec, not a str"):
        caft.evaluate(settings, removal="on", using="a.safetensors")
    with pytest.raises(CaftError, match=r"`removal` takes a caft\.Direction or a caft\.RemovalSpec, not a str"):
        caft.train(settings, "run", removal="on")


def test_a_merged_model_is_sampled_with_the_removal_that_lies_beside_it(unbroken, tmp_path, caft_command):
    with pytest.warns(CaftWarning, match="weights cannot hold a removal"):
        export_merged(unbroken / "runs/joint-seed1", tmp_path / "merged")
    options = ["--prompt", "Is 3 odd or even?", "--answers", 8, "--strength", 50, "--set", "sampling.max_tokens=5"]
    status, printed = caft_command("generate", "--model", tmp_path / "merged", "--removal", "both", *options)
    expected = caft_command("generate", unbroken / "runs/joint-seed1", *options)[1]
    tables = [[line for line in text.splitlines() if line.startswith(("odd", "even"))] for text in (printed, expected)]
    assert status == 0 and "warning" not in printed and len(tables[0]) >= 8 and tables[0] == tables[1]
    status, printed = caft_command("eval", tmp_path / "merged")
    assert status == 2 and "--model" in printed


def test_another_model_does_not_inherit_the_revision(project, train):
    from caft_experiments.commands.options import SettingsOptions

    assert train("baseline", "model.revision=abc")[0] == 0
    assert SettingsOptions().settings("out/runs/baseline-seed1").model.revision == "abc"
    assert SettingsOptions(model="other/model").settings("out/runs/baseline-seed1").model.revision is None
    assert SettingsOptions(study="qwen3-4b", model="other/model").settings(None).model.revision is None


def test_evaluating_refuses_an_environment_that_has_changed(project, train, caft_command):
    assert train("baseline")[0] == 0
    (project / "mine.py").write_text(EXAMPLE.read_text())
    status, printed = caft_command("eval", "out/runs/baseline-seed1")
    assert status == 2 and "mine.py has changed since" in printed
