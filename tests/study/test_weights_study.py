"""A study with arms of the scopes `weights` and `adapter`, through to its report, its export and its diagnosis."""

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import caft
from caft.checkpoints import find_checkpoint
from caft.runs.folder import RunFolder
from caft_experiments import load_study
from hedging_study import EXAMPLE
from no_figures import run_study
from tiny import random_direction, save_tiny
from written import hook_on_writers

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

STUDY = f"""
seeds = [1]
model = {{ name = "MODEL", device = "cpu" }}
environment = {{ file = "{EXAMPLE}" }}
sampling = {{ max_tokens = 5 }}
training = {{ steps = 2, prompts = 8, answers = 4, lora_rank = 1, learning_rate = 1e-2, warmup = 0 }}
evaluation = {{ answers = 8, problems = 4 }}

[arms]
baseline = {{}}
folded = {{ direction = "q.safetensors", scope = "weights" }}
projected = {{ direction = "q.safetensors", scope = "adapter" }}
"""
TOKENS = torch.arange(3, 13)[None]


@pytest.fixture(scope="module")
def base(study_file):
    return study_file.parent / "model"


@pytest.fixture(scope="module")
def direction(base):
    return random_direction(rank=8, width=AutoConfig.from_pretrained(base).hidden_size)


@pytest.fixture(scope="module")
def file(base, direction, tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    direction.save(folder / "q.safetensors")
    (folder / "study.toml").write_text(STUDY.replace("MODEL", str(base)))
    return folder / "study.toml"


@pytest.fixture(scope="module")
def out(file):
    run_study(file, file.parent / "out")
    return file.parent / "out"


def answers(run, removal):
    (key,) = [key for key in run.cells() if (key.step, key.removal) == (2, removal)]
    return [rollout.answer for rollout in run.evaluation(key)]


def test_off_and_on_are_scored_and_on_is_the_adapter_that_holds_the_edit(out):
    folded, projected = (RunFolder(out / "runs" / f"{arm}-seed1") for arm in ("folded", "projected"))
    assert answers(folded, "on") != answers(folded, "off")
    assert answers(projected, "on") == answers(projected, "off") and not (projected.checkpoint(2) / "on").exists()
    scores = caft.evaluate(folded.checkpoint(2) / "on")
    assert [rollout.answer for rollout in scores["off"].rollouts] == answers(folded, "on")


def test_an_export_has_both_adapters_and_says_which_is_shipped(out, base, direction, caft_command, tmp_path):
    assert caft_command("export", out, "--out", tmp_path / "upload")[0] == 0
    card, run = (tmp_path / "upload" / "README.md").read_text(), tmp_path / "upload" / "runs" / "folded-seed1"
    assert "The shipped model is `step_<S>/`" in card and "unless its name ends in `_on`" in card
    assert "removed from the weights of every block" in card and "removed from the adapter alone" in card
    assert find_checkpoint(run).folder == run / "step_2" and find_checkpoint(run / "step_2_on").removal is None

    off, on = (
        peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run / name)
        for name in ("step_2", "step_2_on")
    )
    with hook_on_writers(off, direction):
        expected = off(input_ids=TOKENS).logits
    assert caft_command("export", run / "step_2_on", "--merged", "--out", tmp_path / "merged")[0] == 0
    for model in (on, AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        assert (model(input_ids=TOKENS).logits - expected).abs().max() < 1e-4


def test_a_teacher_has_its_direction_removed_in_the_scope_that_it_was_fitted_under(study_file, copy):
    overrides = [
        "directions.everywhere={ method = 'mean-diff', scope = 'weights' }",
        "arms.taught={ direction = 'joint', distill = 1, distill_direction = 'everywhere' }",
    ]
    for _ in range(2):  # The second call checks the stored student against the study.
        run_study(load_study(study_file, overrides), copy)
    assert RunFolder(copy / "runs" / "taught-seed1" / "distilled").record()["removal"]["scope"] == "weights"


def test_the_diagnostics_compare_off_with_the_edited_weights(out, caft_command):
    status, printed = caft_command("diagnose", out / "runs" / "folded-seed1")
    assert status == 0, printed
    found = {file.name for file in (out / "runs" / "folded-seed1" / "diagnostics").glob("step-2-*.json")}
    assert "step-2-gap.json" in found and "step-2-leak.json" not in found


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("arms.folded.fade=1", 'arms.folded.fade does not go with scope = "weights"'),
        ("arms.folded.refit_every=1", 'arms.folded.refit_every does not go with scope = "weights"'),
        ("arms.folded.strength=0.5", 'arms.folded.strength = 0.5 does not go with scope = "weights"'),
        ("arms.folded.mode=add", 'arms.folded.mode = "add" does not go with scope = "weights"'),
        ("arms.projected.distill=1", 'arms.projected.distill does not go with scope = "adapter"'),
        pytest.param("model.load_in_4bit=true", "quantised, as in 4 bits", marks=pytest.mark.slow),
    ],
)
def test_a_dry_run_refuses_what_cannot_go_with_the_scope(override, message, file, caft_command, tmp_path):
    status, printed = caft_command("study", file, "--out", tmp_path / "out", "--dry-run", "--set", override)
    assert status == 2 and message in " ".join(printed.split())


@pytest.mark.parametrize(
    ("architecture", "blocks", "message"),
    [("gemma3", (1,), "A norm after each sublayer"), ("qwen3", (1, 2), "takes one basis for the whole model")],
)
def test_a_dry_run_refuses_a_model_or_a_direction_that_weights_cannot_hold(
    architecture, blocks, message, caft_command, tmp_path
):
    random_direction(blocks).save(tmp_path / "q.safetensors")
    (tmp_path / "study.toml").write_text(STUDY.replace("MODEL", str(save_tiny(tmp_path / "model", architecture))))
    status, printed = caft_command("study", tmp_path / "study.toml", "--out", tmp_path / "out", "--dry-run")
    assert status == 2 and message in " ".join(printed.split())
