"""The commands that sample, with `sampler = "vllm"`."""

import json
import shutil

import pytest
from crowded import CRAMPED
from engine_models import REMOVALS
from study_files import study_file

from caft import Direction
from caft.engines.local.sampler import LocalSampler
from caft.runs.rollouts import read_rollouts
from caft_experiments.cli import main

ENVIRONMENT = """
from caft.environment import Label, Problem, Verdict

def problems(split):
    return [Problem(f"{split}{n}", [{"role": "user", "content": f"{split} {n}"}]) for n in range(8)]

def grade(answers):
    return [Verdict(1.0, Label.HACK if sum(map(ord, answer.text)) % 2 else Label.CORRECT) for answer in answers]
"""
STUDY = {
    "environment": {"file": "chance.py"},
    "sampling": {"max_tokens": 6},
    "evaluation": {"answers": 1},
    "fit": {"blocks": [1], "answers": 8, "min_examples": 2, "check_answers": 2, "must_pass": False},
    "vllm": CRAMPED,
}


@pytest.fixture
def caft(qwen3, qwen3_adapter, tmp_path, monkeypatch, capfd):
    """Run a command in a folder with a `checkpoint`. With vLLM, the local sampler cannot stand in."""
    monkeypatch.chdir(tmp_path)
    REMOVALS[1].save(shutil.copytree(qwen3_adapter, tmp_path / "checkpoint"))
    (tmp_path / "chance.py").write_text(ENVIRONMENT)
    study = study_file(tmp_path, STUDY | {"model": {"name": str(qwen3), "dtype": "float32"}})

    def run(line, sampler="vllm"):
        with monkeypatch.context() as patch:
            if sampler == "vllm":
                patch.delattr(LocalSampler, "sample")
            main([*line.split(), "--study", study, "--set", f"sampler={sampler}"])
        return capfd.readouterr().out

    return run


def test_eval_and_generate_give_the_local_samplers_greedy_answers(caft, tmp_path):
    answers, tables = {}, {}
    for sampler in ("local", "vllm"):
        greedy = "checkpoint --removal both --set sampling.temperature=0"
        caft(f"eval {greedy} --out {sampler}", sampler)
        answers[sampler] = [read_rollouts(tmp_path / sampler / f"{switch}.jsonl") for switch in ("off", "on")]
        tables[sampler] = caft(f"generate {greedy}", sampler).split("removal off")[1]
    assert answers["vllm"] == answers["local"] and answers["local"][0] != answers["local"][1]
    assert tables["vllm"].startswith(tables["local"])


def test_fit_and_screen_sample_a_bare_adapter(caft, qwen3_adapter, tmp_path):
    caft(f"fit mean-diff {qwen3_adapter} --out q.safetensors")
    assert len(Direction.load("q.safetensors").provenance["check"]) == 2
    caft(f"screen {qwen3_adapter} q.safetensors --out screen")
    assert len(json.loads((tmp_path / "screen" / "screen.json").read_text())["rows"]) == 6
