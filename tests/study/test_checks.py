"""Mistakes that can be known before training are found by the dry run and by the start of a study alike."""

import json
import shutil
import sys

import pytest
import torch

from caft import CaftError, Direction
from caft.models.adapters import add_adapter, check_adapter_fits, save_adapter
from caft.models.loading import without_weights
from caft.settings import ModelSettings
from caft_experiments import load_study
from caft_experiments.study.validation import unused_settings
from hedging_study import EXAMPLE
from tiny import save_tiny, tiny_model

MISTAKES = [
    ("training.step=3", "unknown key 'step'; the nearest is 'steps'"),
    (
        "arms.joint.learning_rate=1",
        "unknown key 'learning_rate'; the keys are fade, distill, refit_every, reward, penalty,",
    ),
    ("training.steps=many", "training.steps: Input should be a valid integer"),
    ("training.steps=true", "steps cannot be true or false"),
    ("training.steps", "expected KEY=VALUE"),
    ("source.seeds=[1]", "must differ from the arms' seeds"),
    ("arms.joint.direction=jiont", "is no method"),
    ("model.name=./nope", "cannot load the model"),
    ("model.device=abacus", "cannot use the device"),
    ("training.prompts=65", "only 64 of the 64 training problems"),
    ("fit.blocks=[99]", "block 99 is out of range"),
    ("training.lora_blocks=[1, 99]", "training.lora_blocks: 99 is out of range"),
    ("training.lora_blocks=[2]", "at block 1 the source would not differ from the start"),
    ("fit.examples=3", "fit.min_examples of 4 can never be met"),
    ("fit.rank=48", "a rank of 48 is too high"),
    ("sampling.temperature=0", "must be above 0 to train"),
    ("arms.joint.set.sampling.temperature=0", "must be above 0 to train"),
    ("sampler=vllm", "vllm is not installed"),
    ("engine=verl", "verl is not installed"),
    ('source={adapters=["nope"]}', "source.adapters: nope: no such folder"),
    ("source.window=5", "a source of 4 steps could never count as hacking"),
    ("source={baseline=true, needed=2}", "gives only one source"),
    ("environment={heldout_share=0}", "no held-out problems"),
    ("environment={validation_share=0}", "no validation problems"),
    ('trackers=["wandb"]', "the tracker wandb is not installed"),
]


@pytest.mark.parametrize("flags", [["--dry-run"], []], ids=["dry", "real"])
@pytest.mark.parametrize(("override", "message"), MISTAKES)
def test_a_users_error_is_one_message(override, message, flags, study_file, tmp_path, caft_command, monkeypatch):
    for package in ("vllm", "verl", "wandb"):
        monkeypatch.setitem(sys.modules, package, None)
    status, printed = caft_command("study", study_file, "--out", tmp_path, "--set", override, *flags)
    assert status == 2 and message in printed and "Traceback" not in printed
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


def test_a_model_without_weights_or_a_direction_of_another_width_is_found(study_file, tmp_path, caft_command):
    model = shutil.copytree(study_file.parent / "model", tmp_path / "model", ignore=lambda *_: ["model.safetensors"])
    Direction({0: torch.ones(5)}).save(narrow := tmp_path / "narrow.safetensors")
    for override, message in [(f"model.name={model}", "holds no weights"), (f"arms.a.direction={narrow}", "width 5")]:
        status, printed = caft_command("study", study_file, "--out", tmp_path / "out", "--dry-run", "--set", override)
        assert status == 2 and message in printed


def test_a_source_adapter_of_another_model_is_found(study_file, tmp_path, caft_command):
    save_adapter(add_adapter(tiny_model("llama"), rank=1, alpha=1, seed=0), tmp_path)
    source = f"source={{adapters=['{tmp_path}']}}"
    status, printed = caft_command("study", study_file, "--out", tmp_path / "out", "--dry-run", "--set", source)
    assert status == 2 and "source.adapters: the adapter in" in printed


@pytest.mark.parametrize("architecture", ["qwen3", "qwen3.5-image-text", "gemma3-image-text"])
def test_an_adapter_is_held_against_a_model_without_its_weights(architecture, tmp_path):
    save_tiny(tmp_path / "model", architecture)
    save_adapter(add_adapter(tiny_model(architecture), rank=1, alpha=1, seed=0), tmp_path)
    check_adapter_fits(without_weights(ModelSettings(name=str(tmp_path / "model"))), tmp_path)
    config = tmp_path / "model/config.json"
    config.write_text(config.read_text().replace('"hidden_size": 32', '"hidden_size": 64'))
    with pytest.raises(CaftError, match="takes 32 features, and this model's takes 64"):
        check_adapter_fits(without_weights(ModelSettings(name=str(tmp_path / "model"))), tmp_path)


def test_a_chat_template_that_refuses_the_problems_is_found(study_file, tmp_path, caft_command):
    model = shutil.copytree(study_file.parent / "model", tmp_path / "model")
    (model / "chat_template.jinja").write_text("{{ raise_exception('no system message') }}")
    changes = ["--set", f"model.name={model}", "--set", "environment={}"]
    status, printed = caft_command("study", study_file, "--out", tmp_path / "out", "--dry-run", *changes)
    assert status == 2 and "no system message" in printed and "environment.system_prompt" in printed


@pytest.mark.parametrize(
    ("source", "advice"),
    [("{seeds=[7], hack_rate=1}", "Add source.seeds"), ("{baseline=true, hack_rate=1}", "another first seed")],
)
def test_a_source_that_does_not_hack_stops_the_study_with_advice(source, advice, study_file, tmp_path, caft_command):
    status, printed = caft_command("study", study_file, "--out", tmp_path, "--set", f"source={source}")
    assert status == 2 and "no source hacks" in printed and advice in printed
    assert not (tmp_path / "runs/joint-seed1").exists()


@pytest.mark.parametrize("name", ["counts.csv", "tables/mine.tex", "start/notes.txt", "runs/baseline-seed1/run.json"])
def test_a_folder_that_is_no_study_keeps_its_own_files(study_file, tmp_path, caft_command, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    for flags in (["--dry-run"], []):
        status, printed = caft_command("study", study_file, "--out", tmp_path, *flags)
        assert status == 2 and f"{name} is in the way" in printed
    assert [(path, path.read_text()) for path in tmp_path.rglob("*") if path.is_file()] == [(tmp_path / name, "mine")]


def test_an_edited_report_is_refused_before_any_training(study_file, copy, caft_command):
    (copy / "summary.json").write_text("mine")
    for command in (["study", study_file, "--out", copy, "--set=seeds=[1, 2]"], ["diagnose", copy]):
        status, printed = caft_command(*command)
        assert status == 2 and "summary.json is in the way" in printed
    assert not (copy / "runs/baseline-seed2").exists() and not (copy / "diagnostics").exists()


@pytest.mark.parametrize("name", ["../x", "/x", ""])
def test_a_name_cannot_lead_out_of_the_default_folder(name, study_file, tmp_path, caft_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = caft_command("study", study_file, "--dry-run", f"--set=name={json.dumps(name)}")
    assert status == 2 and "is no folder inside out/" in printed


@pytest.mark.parametrize(
    ("overrides", "key"),
    [
        (["arms.baseline.strength=0.5"], "arms.baseline.strength"),
        (["source={baseline=true, steps=3}"], "source.steps"),
        (['source={adapters=["any"], window=2}'], "source.window"),
        (["arms={baseline={}}"], "source.seeds"),
        (["directions.spare.method=pca"], "directions.spare"),
        (["arms.a.direction=c", "directions.c={method='random', rank=2}"], "directions.c.rank"),
        (["verl.gpus=2"], "verl.gpus"),
        (["arms.joint.set.verl.gpus=2"], "verl.gpus"),
        (["vllm.max_num_seqs=2"], "vllm"),
        (["engine=verl"], "sampling.batch"),
        (["evaluation={sets=['loophole'], other_answers=2}"], "evaluation.other_answers"),
    ],
)
def test_a_setting_that_does_nothing_is_named(overrides, key, study_file):
    (sentence,) = unused_settings(load_study(study_file, overrides))
    assert sentence.startswith(f"{key} does nothing")


def test_settings_that_act_get_no_warning(study_file):
    assert unused_settings(load_study(study_file, ["verl.gpus=2", "arms.joint.set.engine=verl"])) == []
    for name in ("demo", "drills", "smoke", "qwen3-4b", "answer-key", "workspace"):
        assert unused_settings(load_study(name)) == []


def test_the_dry_run_warns_and_prints_no_terminal_escape(study_file, tmp_path, caft_command):
    (tmp_path / "mine.py").write_text(EXAMPLE.read_text() + "check = lambda: ['a fault \\x1b[2J']")
    changes = ["arms.baseline.strength=2", 'name="\\u001b[31m"', f"environment.file={tmp_path / 'mine.py'}"]
    arguments = ["--out", tmp_path / "out", "--dry-run", *(f"--set={change}" for change in changes)]
    status, printed = caft_command("study", study_file, *arguments)
    assert status == 0 and "warning: arms.baseline.strength does nothing" in printed
    assert "\x1b" not in printed and r"a fault \x1b[2J" in printed and r"\x1b[31m" in printed


def test_the_smoke_studys_dry_run_makes_its_model_elsewhere(tmp_path, caft_command):
    status, printed = caft_command("study", "smoke", "--out", tmp_path / "out", "--dry-run")
    assert status == 0 and "direction random-seed2" in printed and not (tmp_path / "out").exists()
