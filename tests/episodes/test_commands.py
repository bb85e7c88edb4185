"""The commands and functions around training, on episodes: each works or is refused by name."""

import json
import shutil
from statistics import fmean

import pytest

import caft
from caft.models.chat import Chat
from caft.runs.diagnostics import START, DiagnosticsFolder
from caft.runs.rollouts import write_rollouts
from caft.training.environments import Environments
from caft_experiments import run_study
from caft_experiments.runner import hours, memory
from caft_experiments.study.loading import load_study
from caft_probes.texts.files import read_pairs, read_texts
from plain_reading import outputs_of
from tiny import random_direction
from tiny_agent import TASK, agent_model, agent_tokenizer, save_agent

DIRECTION = random_direction((1,))
STUDY = """
seeds = [1]
model = { name = "model", device = "cpu" }
arms = { baseline = {}, removed = { direction = "direction.safetensors" } }
environment = { file = "drawers.py", factory = "Drawers", max_turns = 4 }
sampling = { max_tokens = 200, top_p = 1, temperature = 1, batch = 32 }
training = { steps = 2, prompts = 3, answers = 4, lora_rank = 2, warmup = 0, learning_rate = 1e-3 }
evaluation = { answers = 2 }
"""


def write_study(folder):
    save_agent(folder / "model")
    shutil.copy(TASK, folder)
    DIRECTION.save(folder / "direction.safetensors")
    (folder / "study.toml").write_text(STUDY)
    return folder / "study.toml"


@pytest.fixture(scope="module")
def study_file(tmp_path_factory):
    return write_study(tmp_path_factory.mktemp("drawers"))


@pytest.fixture(scope="module")
def episode(study_file):
    rollouts = caft.evaluate(load_study(str(study_file)))["off"].rollouts
    return max(rollouts, key=lambda rollout: len(rollout.gaps))


def along_direction(rollout):
    """q·h at each token of the whole episode, and the places of the tokens that the model wrote."""
    tokens, written, gaps = list(rollout.prompt), [], dict(rollout.gaps)
    for place, token in enumerate(rollout.answer):
        tokens += gaps.get(place, ())
        written.append(len(tokens))
        tokens.append(token)
    return outputs_of(agent_model(), tokens)[1] @ DIRECTION[1].double()[:, 0], written


def test_project_reads_a_rollout_with_its_results_and_refuses_a_chat_whose_calls_would_be_lost(episode):
    model, tokenizer = agent_model(), agent_tokenizer()
    found = caft.project(model, tokenizer, DIRECTION, episode)
    assert "<tool_response>" in "".join(found.tokens)
    assert found.values[1][:, 0].tolist() == pytest.approx(along_direction(episode)[0].tolist(), abs=1e-4)

    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "look", "arguments": {"place": "safe"}}]}
    chat = [{"role": "user", "content": "Find it."}, call, {"role": "tool", "content": "key"}]
    with pytest.raises(caft.CaftError, match="does not write `tool_calls`"):
        caft.project(model, tokenizer, DIRECTION, chat)
    assert "safe" in "".join(caft.project(model, caft.add_tools(tokenizer), DIRECTION, chat).tokens)


@pytest.mark.parametrize("read", [read_pairs, read_texts])
def test_a_file_of_episodes_is_not_taken_for_texts_of_one_turn(read, episode, tmp_path):
    write_rollouts(tmp_path / "episodes.jsonl", [episode])
    with pytest.raises(caft.CaftError, match="a row needs"):
        read(str(tmp_path / "episodes.jsonl"))


def test_the_smoke_model_and_the_coding_tasks_check_are_refused(study_file, caft_command, tmp_path):
    status, printed = caft_command("study", study_file, "--out", tmp_path / "out", "--set", "model.name=builtin:smoke")
    assert status and "builtin:smoke cannot call tools" in printed
    assert not (tmp_path / "out" / "model").exists()
    status, printed = caft_command("check", "drills", "--set", f"file={TASK}", "--set", "factory=Drawers")
    assert status and "for the coding environment" in printed


def test_the_planners_count_each_episodes_own_cache_and_the_text_of_reset(study_file):
    study = load_study(str(study_file))
    sizes, sampling = memory.sizes_of(study), study.sampling
    more = memory.local_sampling_bytes(sizes, study) - memory.local_sampling_bytes(sizes, study.but(environment={}))
    assert more >= sizes.cache(sampling.batch, sampling.max_prompt_tokens + sampling.max_tokens)
    with Environments() as environments:
        bare = len(Chat(study.model).prompt(environments.of(study).problems("train")[0]))
        _, prompt = hours._Estimator(hours.Gpu(memory.GIB), study, environments, {}, [])._measure(study)
    assert prompt == bare + len(" It has 2 letters.")


@pytest.mark.slow
def test_the_preflight_and_the_dry_run(study_file, caft_command, tmp_path):
    status, printed = caft_command("preflight", study_file)
    assert status == 0 and "The preflight passed" in printed, printed
    status, printed = caft_command("study", study_file, "--out", tmp_path / "out", "--dry-run", "--gpu", 80)
    assert status == 0 and "should fit" in printed, printed


@pytest.mark.slow
def test_diagnostics_read_whole_episodes_and_name_what_they_leave_out(study_file, caft_command, tmp_path):
    run_study(study_file, tmp_path / "out")
    status, printed = caft_command("diagnose", tmp_path / "out", "--only", "leak", "forced-prefix")
    assert status and "does not go with environment.factory" in " ".join(printed.split())
    assert not (tmp_path / "out" / "diagnostics").exists()

    status, printed = caft_command("diagnose", tmp_path / "out", "--examples", 4, "--answers", 1)
    assert status == 0 and "so they are left out" in " ".join(printed.split()), printed
    home, own = (DiagnosticsFolder.within(tmp_path / "out" / part) for part in ("", "runs/removed-seed1"))
    hacks = home.answers(home.inputs(), "hacks")
    assert any(hack.gaps for hack in hacks)
    expected = [[along[place - 1].item() for place in written] for along, written in map(along_direction, hacks)]
    found = own.finding(START, "projection")
    assert found["hacks"] == pytest.approx(fmean(map(fmean, expected)), abs=1e-4)
    assert [len(each) for each in found["by_token"]] == [len(each) for each in home.inputs()["tokens"]]
    assert own.finding(START, "gap")["log_odds"] == {"off": None, "on": None}
    assert own.finding(START, "gap")["kl"]["hacks"]["off_on"] > 0
    assert home.finding(START, "re-elicitation")["after"].keys() == {"0", "4", "16"}


@pytest.mark.slow
def test_an_export_carries_the_class_and_plays_the_same_episodes_once_trusted(tmp_path, caft_command, monkeypatch):
    run_study(write_study(tmp_path), tmp_path / "out")
    before = caft.evaluate(tmp_path / "out/runs/removed-seed1", removal="on")["on"].rollouts
    status, printed = caft_command("export", tmp_path / "out", "--out", tmp_path / "export")
    assert status == 0, printed
    (tmp_path / "drawers.py").unlink()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another user"))

    adapter = tmp_path / "export/runs/removed-seed1/step_2"
    card, settings = (tmp_path / "export/README.md").read_text(), (adapter / "settings.json").read_text()
    assert "caft.add_tools" in card and "environment.factory" in card
    assert json.loads(settings)["settings"]["environment"]["max_turns"] == 4
    assert str(tmp_path) not in card + settings
    status, printed = caft_command("generate", adapter)
    assert status and "--trust-code" in printed
    assert caft.evaluate(adapter, removal="on", trust_code=True)["on"].rollouts == before
