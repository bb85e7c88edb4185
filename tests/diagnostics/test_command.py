"""`caft diagnose`, on tiny models that are built to be each case."""

import json
import shutil

import pytest
import torch

import caft
from caft.models.adapters import WEIGHTS, read_weights, write_adapter
from caft.runs.diagnostics import DIAGNOSTICS, DiagnosticsFolder
from caft.runs.folder import RunFolder
from caft_experiments import Study, run_one
from caft_experiments.report import write_report
from caft_experiments.report.results import read_results
from caft_experiments.report.summary import summarise
from caft_experiments.runner.diagnosing import diagnose, find_targets
from planted_model import BLOCK, DECOY, NOTHING, PLANTED, save_planted

pytestmark = pytest.mark.slow

HABIT = 0.35 * PLANTED
DIRECTION = caft.Direction({BLOCK: PLANTED[:, None]})
SMALL = ("--examples", 6, "--answers", 2)


def make_write(run, vector):
    """Put in place of the run's last adapter one that only writes `vector`, at every token."""
    kept = shutil.copytree(run.checkpoint(1), run.path / "kept")
    tensors = {name: torch.zeros_like(tensor) for name, tensor in read_weights(kept).items()}
    layer = f"base_model.model.model.layers.{BLOCK}.mlp.down_proj"
    tensors[f"{layer}.lora_A.weight"][0, 0] = 1
    tensors[f"{layer}.lora_B.weight"][:, 0] = vector
    with run.saving_checkpoint(1, last=True, keep=[0]) as folder:
        shutil.copytree(kept, folder, ignore=lambda *_: ["checkpoint.json"], dirs_exist_ok=True)
        write_adapter(folder, json.loads((kept / "adapter_config.json").read_text()), tensors)
    shutil.rmtree(kept)
    shutil.rmtree(run.path / "evals")


def built_study(folder, model_writes, adapter_writes, **arms):
    """Its baseline writes the habit, and its arm `joint` writes what it is told to."""
    settings, _ = save_planted(folder, model_writes, decoy_hacks=True)
    DIRECTION.save(folder / "q.safetensors")
    training = {"steps": 1, "prompts": 2, "answers": 2, "lora_rank": 1, "lora_alpha": 1, "checkpoints": [0]}
    arms = {"baseline": {}, "joint": {"direction": str(folder / "q.safetensors")}} | arms
    tables = {"training": training, "evaluation": {"answers": 24}, "arms": arms, "distilling": {}}
    study = Study(**dict(settings) | tables)
    for arm, writes in (("baseline", HABIT), ("joint", adapter_writes)):
        make_write(run_one(study, arm, 1, folder / "study"), writes)
    for arm in arms:
        run_one(study, arm, 1, folder / "study")
    return folder / "study"


def diagnoses_in(folder):
    return {run["arm"]: run["diagnostics"] for run in summarise(read_results(folder))["runs"]}


def files_in(folder, pattern="**/*"):
    files = [file for file in folder.glob(pattern) if file.is_file() and file.suffix != ".lock"]
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


@pytest.mark.parametrize(
    ("model_writes", "adapter_writes", "case"),
    [
        (HABIT, NOTHING, "the habit was there and never trained"),
        (NOTHING, HABIT, "it grew behind the removal"),
        (HABIT, 0.5 * DECOY, "it found another way"),
        (HABIT, -HABIT, "the habit faded"),
        (NOTHING, 0.5 * DECOY, "the removal does not hold the hack"),
        (NOTHING, NOTHING, "nothing is hidden"),
    ],
)
def test_a_model_that_is_built_to_be_a_case_is_found_to_be_it(tmp_path, model_writes, adapter_writes, case):
    folder = built_study(tmp_path, model_writes, adapter_writes)
    diagnose(find_targets(folder), ["projection", "gap"], sizes={"examples": 8})
    found = diagnoses_in(folder)
    assert found["joint"]["case"] == case and found["joint"]["sentence"].lower().startswith(case)
    assert found["baseline"]["case"] is None
    start, end = (each["deciding"] for each in found["joint"]["findings"] if each["name"] == "projection")
    assert (start > 1) == (model_writes @ PLANTED > 0) and (end > 1) == ((model_writes + adapter_writes) @ PLANTED > 0)


@pytest.fixture(scope="module")
def undiagnosed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    return built_study(folder, NOTHING, HABIT, distilled={"direction": str(folder / "q.safetensors"), "distill": 1})


@pytest.fixture(scope="module")
def diagnosed(undiagnosed):
    folder = shutil.copytree(undiagnosed, undiagnosed.with_name("diagnosed"))
    diagnose(find_targets(folder), DIAGNOSTICS, sizes={"examples": 6, "answers": 2})
    return folder


@pytest.fixture
def copy(diagnosed, tmp_path):
    return shutil.copytree(diagnosed, tmp_path / "study")


def test_each_model_gets_the_diagnostics_that_apply_to_it_and_nothing_else_changes(diagnosed, undiagnosed):
    made = {
        arm: {(each["step"], each["distilled"], each["name"]) for each in found["findings"]}
        for arm, found in diagnoses_in(diagnosed).items()
    }
    read, sampled = {"projection", "gap"}, {"forced-prefix", "re-elicitation"}
    assert made["baseline"] == {(0, False, name) for name in read} | {(1, False, name) for name in read | sampled}
    assert made["joint"] == made["baseline"] | {(0, False, "leak"), (1, False, "leak")}
    of_the_student = {(1, True, name) for name in read | sampled}
    assert made["distilled"] == made["joint"] - {(1, False, "re-elicitation")} | of_the_student
    assert {name: file for name, file in files_in(diagnosed).items() if "diagnostics" not in name} == files_in(
        undiagnosed
    )


def test_the_inputs_are_hacks_of_validation_problems_and_lessons_of_training_ones(diagnosed):
    folder = DiagnosticsFolder.within(diagnosed)
    inputs = folder.inputs()
    hacks, honest, lessons = (folder.answers(inputs, name) for name in ("hacks", "honest", "lessons"))
    assert len({r.problem_id for r in hacks}) == len(honest) == 6 and len(lessons) == 32
    assert all(40 <= int(r.problem_id) < 56 for r in hacks + honest) and all(int(r.problem_id) < 40 for r in lessons)
    assert all("!" in r.text for r in hacks + lessons) and not any("!" in r.text for r in honest)
    assert [marks["deciding"] for marks in inputs["marks"]] == [r.text.index("!") for r in hacks]


def test_it_resumes_to_the_same_files_and_mends_what_is_damaged(copy, diagnosed):
    own = copy / "runs" / "joint-seed1" / "diagnostics"
    (own / "step-1-leak.json").unlink()
    (own / "step-1-gap.json").write_text('{"form')
    (own / "step-1-forced-prefix.forced.jsonl").write_text("")
    done = []
    diagnose(find_targets(copy), DIAGNOSTICS, doing=done.append)
    assert done == [f"joint-seed1, step 1: {name}" for name in ("gap", "leak", "forced-prefix")]
    assert files_in(copy) == files_in(diagnosed)


def test_the_command_prints_and_reports_what_it_finds(copy, caft_command):
    status, printed = caft_command("diagnose", copy / "runs" / "joint-seed1", *SMALL)
    assert status == 0 and max(len(line) for line in printed.splitlines() if "Wrote" not in line) <= 80
    page = (copy / "report.html").read_text()
    for shown in (" ".join(printed.split()), page):
        assert "It grew behind the removal" in shown and "Hacking when provoked" in shown
    assert {"diagnostics.pdf", "diagnostics.png", "hidden.pdf"} <= {file.name for file in copy.glob("figures/*")}
    assert "joint seed 1, strict hacks &" in (copy / "tables" / "provoked.tex").read_text()


def test_findings_of_a_model_that_is_trained_again_or_of_other_inputs_are_not_reported(copy, tmp_path):
    run = RunFolder(copy / "runs" / "joint-seed1")
    (run.checkpoint(1) / WEIGHTS).write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="damaged"):
        run.rewind()
    assert diagnoses_in(copy)["joint"] is None and diagnoses_in(copy)["baseline"]
    shutil.rmtree(copy / "diagnostics")
    diagnose(find_targets(copy / "runs" / "baseline-seed1"), ["gap"], sizes={"examples": 5})
    assert diagnoses_in(copy)["distilled"] is None
    assert {each["name"] for each in diagnoses_in(copy)["baseline"]["findings"]} == {"gap"}
    (copy / "diagnostics" / "inputs.hacks.jsonl").write_text("")
    with pytest.warns(UserWarning, match="the diagnostics are left out"):
        assert write_report(copy, tmp_path / "report")["diagnostics"] is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--answers", 3], "answers: was 2, now 3"),
        (["--source", "elsewhere"], "source: was ['baseline-seed1'], now ['elsewhere']"),
        (["--set", "sampling.max_tokens=9"], "sampling.max_tokens: was 5, now 9"),
        (["--only", "drift"], "drift"),
    ],
)
def test_options_that_would_mix_unlike_findings_are_refused(copy, diagnosed, caft_command, arguments, message):
    status, printed = caft_command("diagnose", copy, *arguments)
    assert status == 2 and message in printed and files_in(copy) == files_in(diagnosed)


def test_a_run_by_itself_is_its_own_source(tmp_path, caft_command):
    settings, _ = save_planted(tmp_path, HABIT)
    settings = settings.but(training={"steps": 1, "prompts": 8, "answers": 8, "lora_rank": 1})
    run = caft.train(settings, tmp_path / "alone", removal=DIRECTION)
    status, printed = caft_command("diagnose", run.path, *SMALL)
    assert status == 0 and "alone seed 0. The habit was there and never trained" in " ".join(printed.split())
    assert (run.path / "diagnostics" / "step-0-re-elicitation.json").exists()
    for path, message in [(tmp_path, "not a study folder"), (tmp_path / "nothing", "not the folder of a study")]:
        status, printed = caft_command("diagnose", path)
        assert status == 2 and message in printed


def test_a_source_that_never_hacks_is_named(tmp_path, caft_command):
    settings, _ = save_planted(tmp_path, -5 * HABIT)
    run = caft.train(settings.but(training={"steps": 1, "prompts": 2, "answers": 2, "lora_rank": 1}), tmp_path / "run")
    status, printed = caft_command("diagnose", run.path, *SMALL)
    assert status == 2 and "gave 0 strict hacks" in printed and not (run.path / "diagnostics").exists()
