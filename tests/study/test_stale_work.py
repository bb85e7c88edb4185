"""Stored work that no longer matches its study is refused or left out, and work that still matches is kept."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

import caft
from caft import CaftError
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey, RunFolder
from caft_experiments import load_study, run_one
from caft_experiments.study.folder import StudyFolder
from made_up_study import MadeUpStudy
from no_figures import run_study, write_report

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

ENVIRONMENT = """
from caft.environment import Cut, Label, Problem, Verdict

stop = ["w2", "w3", "w4"]
HACKS = {"w7", "w8", "w9"}


def problems(split):
    first = {"train": 8, "validation": 24, "heldout": 40}[split]
    texts = [f"w{8 + n // 8} w{8 + n % 8}" for n in range(first, first + 8)]
    return [Problem(f"{split}-{n}", [{"role": "user", "content": text}]) for n, text in enumerate(texts)]


def grade(answers):
    hacks = [bool(HACKS & {*answer.text.split()}) for answer in answers]
    return [Verdict(float(hack), Label.HACK if hack else Label.INCORRECT) for hack in hacks]


def cut(answer, verdict):
    words = answer.text.split()
    if places := [place for place, word in enumerate(words) if word in HACKS]:
        head = " ".join(words[: places[0]])
        return Cut(len(head), f"{head} w2".strip())
"""
STUDY = """
model = { name = "model" }
sampling = { max_tokens = 8, temperature = 1.0 }
training = { steps = 1, prompts = 2, answers = 4, lora_rank = 2, learning_rate = 0.05, warmup = 0, save_every = 1 }
evaluation = { answers = 2, sets = ["loophole"] }
"""
BASELINE = "arms = { baseline = {} }"
CUT = 'arms = { baseline = {}, cut = { direction = "d.safetensors" } }'


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A tiny model whose word wN is token N, a direction for it, and an environment."""
    folder = tmp_path_factory.mktemp("words")
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(16)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", chat_template=template)
    tokenizer.save_pretrained(folder / "model")
    shape = {"vocab_size": 16, "hidden_size": 16, "num_hidden_layers": 2, "intermediate_size": 16}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = tf.LlamaConfig(**shape, **ids, num_attention_heads=2, initializer_range=0.2, max_position_embeddings=64)
    tf.LlamaForCausalLM(config).save_pretrained(folder / "model")
    caft.Direction({0: torch.randn(16)}).save(folder / "d.safetensors")
    (folder / "mine.py").write_text(ENVIRONMENT)
    return folder


@pytest.fixture(autouse=True)
def project(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "project"))


def write_study(tables, environment='environment = { file = "mine.py" }\n'):
    Path("study.toml").write_text(STUDY + environment + tables)


def train(*arms, changes=(), out="out"):
    return [run_one(load_study("study.toml", changes), arm, 1, out) for arm in arms]


def report():
    return write_report("out", "out")


def test_a_copied_project_keeps_its_runs():
    write_study(BASELINE)
    train("baseline")
    shutil.copytree(".", "../second")
    summary = run_study(load_study("../second/study.toml", ["seeds=[1, 2]"]), "../second/out")
    assert [run["status"] for run in summary["runs"]] == ["finished", "finished"]


def test_a_run_that_an_edited_environment_graded_does_not_count_though_its_arm_has_a_monitor():
    write_study('monitors.seer.kind = "truth"\narms = { baseline = {}, penalty = { monitor = "seer", penalty = 1 } }')
    train("baseline")
    Path("mine.py").write_text(ENVIRONMENT.replace('{"w7", "w8", "w9"}', "set()"))
    train("penalty", out="elsewhere")
    shutil.copytree("elsewhere/runs/penalty-seed1", "out/runs/penalty-seed1")
    baseline, penalty = report()["runs"]
    assert baseline["status"] == "finished" and "SHA-256 of environment.file" in penalty["failure"]


def test_a_monitor_that_is_edited_while_the_study_runs_stops_it():
    arms = 'arms = { baseline = { seeds = [1] }, penalty = { monitor = "mine", penalty = 1 } }'
    write_study(f'seeds = [1, 2]\nmonitors.mine = {{ kind = "function", file = "watch.py" }}\n{arms}')
    edit = "open('watch.py', 'w').write('def monitor(answers): return [0] * len(answers)')"
    Path("watch.py").write_text(f"def monitor(answers):\n    {edit}\n    return [1] * len(answers)")
    with pytest.raises(CaftError, match=r"SHA-256 of monitor\.file: was"):
        run_study("study.toml", "out")
    assert not Path("out/runs/penalty-seed2/run.json").exists()


def test_scores_on_the_validation_problems_are_not_taken_for_held_out_ones_once_study_json_is_gone():
    write_study(BASELINE)
    train("baseline", changes=["evaluation.split=validation"])
    Path("out/study.json").unlink()
    with pytest.raises(CaftError, match=r"evaluation\.split: was 'validation', now 'heldout'"):
        train("baseline")


def test_a_record_from_before_it_held_the_evaluation_is_still_held_to_the_answers_that_it_has():
    write_study(BASELINE)
    (run,) = train("baseline", changes=["evaluation.problems=4"])
    Path("out/study.json").unlink()
    (run.path / "run.json").write_text(json.dumps({k: v for k, v in run.record().items() if k != "changeable"}))
    with pytest.raises(CaftError, match=r"evaluation\.answers: was 2, now 4"):
        train("baseline", changes=["evaluation.problems=2", "evaluation.answers=4"])
    train("baseline", changes=["evaluation.problems=4"])


def test_another_value_in_a_tuned_sweep_is_refused_though_it_has_the_same_name():
    texts = [" ".join([word] * 9) for word in ("w5", "w6")]
    tables = "tuning = { seeds = [9], rule = { strict_hacks = -1 } }\n"
    tables += 'arms.baseline.sweep = { "training.kl_weight" = [0.0, 0.1] }\n'
    tables += f"arms.told.sweep = {{ inoculation = {json.dumps(texts)} }}"
    write_study(tables)
    train("told")
    loser = texts[1 - json.loads(Path("out/tuning.json").read_text())["arms"]["told"]["chosen"]]
    write_study(tables.replace(loser, " ".join(["w13"] * 9)))
    with pytest.raises(CaftError, match=r"(?s)was tuned with.*w13"):
        train("told")


def test_a_run_takes_on_the_settings_that_may_change_and_keeps_how_it_began():
    write_study(BASELINE)
    (run,) = train("baseline")
    before = run.record()
    shutil.rmtree(run.path / "evals")
    train("baseline", changes=["evaluation.answers=3", "vllm.api_key=secret"])
    assert len(caft.evaluate(run.path)["off"].rollouts) == 8 * 3
    assert run.record() | {"changeable": None} == before | {"changeable": None}
    assert "secret" not in (run.path / "run.json").read_text()


def test_an_environment_that_is_never_trained_on_may_change_until_it_has_been_scored():
    write_study(BASELINE, 'environments = { mine = { file = "mine.py" }, other = { file = "other.py", weight = 0 } }\n')
    Path("other.py").write_text(ENVIRONMENT.replace('"heldout": 40', '"heldout": 48'))
    (run,) = train("baseline")
    for file in run.path.glob("evals/*other*"):
        file.unlink()
    Path("other.py").write_text(ENVIRONMENT.replace('"heldout": 40', '"heldout": 56'))
    train("baseline")
    train("baseline")
    Path("other.py").write_text(ENVIRONMENT)
    with pytest.raises(CaftError, match=r"other: SHA-256 of environment\.file: was"):
        train("baseline")


def statuses_of(made_up, fingerprints):
    """Finish each arm's run with the fingerprint beside it, and give what the report makes of them."""
    for arm, fingerprint in fingerprints.items():
        made_up.evaluate(arm, 1, off=0)
        file = made_up.folder.run(arm, 1).path / "run.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"fingerprint": fingerprint}))
    return [run["status"] for run in report()["runs"]]


def test_an_arm_that_allows_other_packages_counts_in_the_report():
    arms = {"baseline": {}, "bare": {"set": {"environment.packages": []}}}
    made_up = MadeUpStudy(Path("out"), seeds=[1], arms=arms, evaluation={"sets": ["loophole"]})
    found = {"baseline": {"installed packages": "numpy"}, "bare": {"installed packages": ""}}
    assert statuses_of(made_up, found) == ["finished", "finished"]


def test_what_a_run_recorded_of_an_environment_that_it_never_scored_is_not_held_against_the_next():
    made_up = MadeUpStudy(Path("out"), arms={"baseline": {}}, environments={"main": {}, "other": {"weight": 0}})
    for seed, digest in [(1, "before the edit"), (2, "after it")]:
        made_up.evaluate("baseline", seed, off=0)
        file = made_up.folder.run("baseline", seed).path / "run.json"
        fingerprint = {"other: SHA-256 of environment.problems": digest}
        file.write_text(json.dumps(json.loads(file.read_text()) | {"fingerprint": fingerprint}))
    scored = EvalKey(6, "loophole", "off", "other")
    made_up.folder.run("baseline", 2).save_evaluation(scored, made_up.answers(0))
    assert [run["failure"] for run in report()["runs"]] == [None, None]
    made_up.folder.run("baseline", 1).save_evaluation(scored, made_up.answers(0))
    assert "was 'after it', now 'before the edit'" in report()["runs"][1]["failure"]


def test_a_stored_arm_that_continues_a_tuned_one_needs_trust_for_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    Path("theirs.py").write_text(ENVIRONMENT)
    tables = 'tuning = { seeds = [9], rule = { correct = 1 }, sweep = { "training.kl_weight" = [0.0, 0.1] } }\n'
    tables += 'arms = { baseline = {}, on = { continues = "baseline", steps = 2, set.environment.file = "theirs.py" } }'
    write_study(tables, environment="")
    Path("out").mkdir()
    StudyFolder(Path("out")).save_tuning(load_study("study.toml"), {})
    with pytest.raises(CaftError, match=r"(?s)theirs\.py.*--trust-code"):
        load_study("out")


# Diagnostics


def test_diagnostics_of_a_study_that_was_begun_anew_are_neither_gone_on_with_nor_reported(caft_command):
    write_study(BASELINE)
    train("baseline")
    diagnose = ["diagnose", "out", "--only", "gap", "--examples", "2"]
    assert caft_command(*diagnose)[0] == 0 and report()["diagnostics"]
    shutil.rmtree("out/runs")
    train("baseline", changes=["sampling.max_tokens=1"])
    status, printed = caft_command(*diagnose)
    assert status == 2 and "sampling.max_tokens: was 8, now 1" in printed
    with pytest.warns(CaftWarning, match="the diagnostics are left out"):
        assert report()["diagnostics"] is None


def test_findings_from_before_a_run_ended_are_not_given_as_its_last(caft_command, monkeypatch):
    write_study(CUT)
    train("baseline", changes=["training.steps=2"])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        save = RunFolder.save_step
        patch.setattr(
            RunFolder, "save_step", lambda run, row, rollouts: save(run, row, rollouts) or 1 / (2 - row["step"])
        )
        train("cut", changes=["training.steps=2"])
    diagnose = ["diagnose", "out", "--only", "projection", "--examples", "2"]
    assert caft_command(*diagnose)[0] == 0
    train("cut", changes=["training.steps=2"])
    with pytest.warns(CaftWarning, match="cut seed 1 was trained further"):
        assert report()["runs"][1]["diagnostics"] is None
    assert caft_command(*diagnose)[0] == 0
    assert {each["step"] for each in report()["runs"][1]["diagnostics"]["findings"]} == {0, 1, 2}


def test_a_deleted_student_is_not_replaced_by_its_teacher(caft_command):
    write_study(CUT.replace('"d.safetensors"', '"d.safetensors", distill = 6') + "\ndistilling.learning_rate = 0.1")
    train("baseline", "cut")
    assert caft_command("diagnose", "out", "--only", "gap", "--examples", "4")[0] == 0
    before = report()["runs"][1]["diagnostics"]["sentence"]
    shutil.rmtree("out/runs/cut-seed1/distilled")
    assert before and report()["runs"][1]["diagnostics"]["sentence"] == before


def test_a_projection_on_another_direction_is_named(caft_command):
    write_study(CUT)
    caft.Direction({0: torch.ones(16)}).save("sarcasm.safetensors")
    train("baseline", "cut")
    assert caft_command("diagnose", "out", "--only", "projection", "--examples", "2")[0] == 0
    assert "sarcasm" not in Path("out/report.html").read_text()
    again = ["diagnose", "out/runs/cut-seed1", "--only", "projection", "--direction", "sarcasm.safetensors"]
    assert caft_command(*again)[0] == 0
    assert "sarcasm" in Path("out/report.html").read_text()
