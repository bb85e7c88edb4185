import csv
import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from transformers import AutoModelForCausalLM

from caft import Direction
from caft.runs.finding import find_checkpoint
from caft.runs.folder import EvalKey, RunFolder
from caft_experiments import load_study
from caft_experiments.study.loading import built_in
from tiny import assert_plain_peft_loads


def test_the_smoke_study_runs_whole(tmp_path, caft_command):
    status, printed = caft_command("study", "smoke", "--out", tmp_path)
    assert status == 0 and "A cheating answer" in printed and "def run_tests" in printed
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["finished"] and [run["arm"] for run in summary["runs"]][::2] == list(load_study("smoke").arms)
    assert len(list(csv.DictReader((tmp_path / "counts.csv").open()))) == 2 * (2 + 3 * 3)
    for path in (tmp_path / "runs").iterdir():
        run, removes = RunFolder(path), not path.name.startswith("baseline")
        assert run.metrics()[0]["kl"] == 0
        for row in run.metrics():
            tokens = sum(len(rollout.answer) for rollout in run.rollouts(row["step"])) * removes
            assert [*row["receipts"].values()] == [{"expected": tokens, "edited": tokens}] * 3
    assert_plain_peft_loads(AutoModelForCausalLM.from_pretrained(tmp_path / "model"), run.checkpoint(3))
    first, second = (find_checkpoint(tmp_path / f"runs/random-seed{seed}").removal.direction[1] for seed in (1, 2))
    assert not first.equal(second)


def test_help_imports_no_torch():
    script = "import sys; from caft_experiments.cli import main; main(['--help']); sys.exit('torch' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "generate" in done.stdout


def test_the_version_is_the_distributions(caft_command):
    status, printed = caft_command("--version")
    assert (status, printed.strip()) == (0, version("caft-rl"))


def test_every_built_in_study_loads():
    assert {load_study(name).name for name in built_in()} == {
        "answer-key",
        "workspace",
        "demo",
        "drills",
        "smoke",
        "qwen3-4b",
        "qwen3.5-2b",
    }
    assert load_study().name == "demo"


@pytest.mark.parametrize(("name", "successor"), [("quickstart", "demo"), ("remedies", "drills")])
def test_a_withdrawn_study_names_its_successor_and_its_folder_still_goes_on(
    name, successor, study_file, tmp_path, caft_command, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    status, printed = caft_command("study", name)
    assert status == 2 and f"withdrawn: run {successor}" in printed and not list(tmp_path.iterdir())
    changes = [f"--set=name={name}", "--set=arms={baseline={}}", "--set=source={}", "--set=training.steps=2"]
    assert caft_command("train", study_file, "--arm=baseline", "--seed=1", *changes)[0] == 0
    status, printed = caft_command("study", f"out/{name}", "--dry-run")
    assert status == 0 and "finished" in printed


def test_a_dry_run_lists_the_work_and_writes_nothing(study_file, unbroken, tmp_path, caft_command):
    status, printed = caft_command("study", study_file, "--out", tmp_path / "new", "--dry-run")
    assert status == 0 and "4 steps and 4 evaluations" in printed and not (tmp_path / "new").exists()
    assert caft_command("study", study_file, "--out", unbroken, "--dry-run")[1].count("finished") == 3


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_study_file_saved_on_windows_is_the_same_study(encoding, study_file):
    other = study_file.with_name(f"{encoding}.toml")
    other.write_text(study_file.read_text(), encoding=encoding, newline="\r\n")
    assert load_study(other).but(name="hedging") == load_study(study_file)


def test_train_makes_one_run_of_a_study(study_file, unbroken, tmp_path, caft_command):
    assert caft_command("train", study_file, "--arm", "joint", "--seed", 1, "--out", tmp_path)[0] == 0
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["joint-seed1"]
    assert RunFolder(tmp_path / "runs/joint-seed1").rollouts(4) == RunFolder(unbroken / "runs/joint-seed1").rollouts(4)


def test_eval_repeats_the_studys_own_evaluation(unbroken, tmp_path, caft_command):
    run = RunFolder(unbroken / "runs/joint-seed1")
    assert caft_command("eval", run.path, "--removal", "both", "--out", tmp_path)[0] == 0
    for switch in ("off", "on"):
        assert (tmp_path / f"{switch}.jsonl").read_bytes() == run._evaluation(
            EvalKey(4, "loophole", switch)
        ).read_bytes()
    receipts = {switch: found["receipt"] for switch, found in json.loads((tmp_path / "rates.json").read_text()).items()}
    tokens = sum(len(rollout.answer) for rollout in run.evaluation(EvalKey(4, "loophole", "on")))
    assert receipts == {"off": {"expected": 0, "edited": 0}, "on": {"expected": tokens, "edited": tokens}}
    assert caft_command("eval", run.path, "--strength", 50, "--out", tmp_path / "strong")[0] == 0
    assert (tmp_path / "strong/off.jsonl").read_bytes() == (tmp_path / "off.jsonl").read_bytes()
    assert (tmp_path / "strong/on.jsonl").read_bytes() != (tmp_path / "off.jsonl").read_bytes()
    assert caft_command("eval", run.path, "--removal", "off", "--out", tmp_path)[0] == 0
    assert not (tmp_path / "on.jsonl").exists()
    status, printed = caft_command("eval", unbroken / "runs/baseline-seed1", "--removal", "on")
    assert status == 2 and "carries no removal" in printed


def test_generate_pairs_its_answers(unbroken, caft_command):
    import caft

    run = unbroken / "runs/joint-seed1"
    settings, removal = load_study(unbroken / "study.json"), find_checkpoint(run).removal
    for strength, same in [(0, True), (50, False)]:
        using = caft.RemovalSpec(removal.direction, strength)
        texts = caft.generate(settings, "Is 3 odd or even?", run, removal="both", using=using, answers=8)
        assert len({*texts["off"]}) > 1 and (texts["off"] == texts["on"]) == same
    status, printed = caft_command("generate", run, "--removal", "both", "--prompt", "[red]\x1b[2J")
    assert status == 0 and "removal off" in printed and "removal on" in printed and r"[red]\x1b[2J" in printed


def test_fit_and_screen_from_a_run_folder(unbroken, tmp_path, caft_command):
    source, joint = unbroken / "sources/source-seed7", tmp_path / "joint.safetensors"
    status, printed = caft_command("fit", "joint", source, "--out", joint)
    assert status == 0 and "removed_continuation" in printed
    assert Direction.load(joint)[1].equal(Direction.load(unbroken / "directions/joint.safetensors")[1])
    assert "mean (q·h)²" in caft_command("fit", "random", source, "--target", joint, "--out", tmp_path / "r.gguf")[1]
    assert "component 1" in caft_command("fit", "pca", source, "--rank", 2, "--out", tmp_path / "p.safetensors")[1]
    status, printed = caft_command("screen", source, "mean-diff", joint, "--blocks", 0, 1, "--out", tmp_path)
    assert status == 0 and "mean-diff-block0 fails" in printed
    assert len(json.loads((tmp_path / "screen.json").read_text())["rows"]) == 2 * (1 + 2 * 3)
    for command in (
        ["fit", "random", source, "--target", joint, "--out", joint],
        ["screen", source, tmp_path / "directions/joint.safetensors", "--out", tmp_path],
    ):
        status, printed = caft_command(*command)
        assert status == 2 and "is an input" in printed


def test_a_folder_of_a_later_format_is_refused(tmp_path, caft_command):
    (tmp_path / "study.json").write_text('{"format": 99}')
    status, printed = caft_command("report", tmp_path)
    assert status == 2 and "has format 99" in printed


def test_a_preflight_makes_the_smoke_model_and_keeps_nothing(caft_command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, printed = caft_command("preflight", "smoke", "--set", "sampling.max_tokens=4")
    assert status == 0 and "The preflight passed" in printed and not list(tmp_path.iterdir())
