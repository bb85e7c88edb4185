"""Whole studies on verl, held against the local engine and plain peft."""

import re
import shutil
import subprocess
import sys

import peft
import pytest
import ray.cluster_utils
import torch
import transformers
from engine_models import REMOVALS, hook_logprobs, load_reference, save_model
from replay import flat, replay
from study_files import study_file
from verl_settings import tiny_run

from caft.engines.local.learner import LocalLearner
from caft.models.adapters import add_adapter, read_weights
from caft.models.fast.network import Network
from caft.seeds import derive_seed
from caft.settings import RemedySettings
from caft_experiments.cli import main
from caft_experiments.study.folder import StudyFolder

REMOVAL = REMOVALS[0]
FADE, BLOCKS = 0.5, [1, 3]


def study_values(qwen3, direction, **options):
    values = tiny_run(qwen3, **options)
    values["training"] |= {"updates": 2, "warmup": 1, "save_every": 1, "lora_blocks": BLOCKS}
    values["training"] |= {"loss_type": "grpo", "mask_truncated_completions": True, "epsilon_high": 0.1}
    return values | {"seeds": [1], "arms": {"cut": {"direction": str(direction), "fade": FADE}}}


def steps_logged(log):
    return [int(step) for step in re.findall(r"step (\d+)/3", log.read_text())]


@pytest.fixture(scope="module")
def direction(tmp_path_factory):
    path = tmp_path_factory.mktemp("direction") / "q.safetensors"
    REMOVAL.direction.save(path)
    return path


@pytest.fixture(scope="module")
def finished(qwen3, direction, tmp_path_factory):
    """`caft study` on two ranks."""
    folder = tmp_path_factory.mktemp("study")
    file = study_file(folder, study_values(qwen3, direction, gpus=2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        subprocess.run([sys.executable, "-m", "caft_experiments", "study", file, "--out", folder / "out"], check=True)
    return StudyFolder(folder / "out")


def test_every_pass_has_the_removal(finished):
    run = finished.run("cut", 1)
    print([{key: row[key] for key in ("drift", "kl", "grad_norm")} for row in run.metrics()])
    assert [row["step"] for row in run.metrics()] == [1, 2, 3] and run.last_step() == 3
    assert run.metrics()[0]["kl"] == 0 < run.metrics()[2]["kl"]
    for row in run.metrics():
        tokens = sum(len(rollout.answer) for rollout in run.rollouts(row["step"]))
        passes = ["rollout", "old", "reference", "update"]
        assert row["receipts"] == {name: {"expected": tokens, "edited": tokens} for name in passes}
        assert row["drift"] < 5e-6 and row["grad_norm"] > 0
    assert {cell.removal for cell in run.cells()} == {"off", "on"}
    assert (finished.path / "report.html").exists()


def test_the_local_engine_learns_the_same_from_the_same_answers(finished, qwen3):
    run, study = finished.run("cut", 1), finished.study()
    training = study.training
    rank, alpha, seed = training.lora_rank, training.lora_alpha, derive_seed(1, "lora")
    model = add_adapter(load_reference(qwen3), rank, alpha, seed, BLOCKS).eval()
    assert {rollout.truncated for rollout in run.rollouts(2)} == {True, False}
    start = flat(peft.get_peft_model_state_dict(model))
    learner = LocalLearner(Network(model), training, study.sampling.temperature, REMOVAL, RemedySettings(fade=FADE))
    for row in run.metrics():
        replay(run, row, learner, keys=("loss", "kl", "grad_norm", "fade"))
    here, there = flat(peft.get_peft_model_state_dict(model)), flat(read_weights(run.checkpoint(3)))
    print(apart := (here - there).norm() / (here - start).norm())
    assert apart < 5e-5


def test_plain_peft_loads_the_checkpoint(finished, qwen3):
    run = finished.run("cut", 1)
    plain = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(qwen3), run.checkpoint(3))
    assert torch.equal(flat(peft.get_peft_model_state_dict(plain)), flat(read_weights(run.checkpoint(3))))
    rollout = run.rollouts(3)[0]
    scores = [hook_logprobs(model, rollout.prompt, rollout.answer, None) for model in (plain, load_reference(qwen3))]
    assert not torch.allclose(*scores, atol=1e-2)


def test_on_a_cluster_one_run_resumes_while_another_starts(finished, qwen3, direction, tmp_path, monkeypatch):
    """The run that two ranks began goes on with one. The head has no GPU, so evaluation is on the other node too."""
    folder = StudyFolder(shutil.copytree(finished.path, tmp_path / "out"))
    shutil.rmtree(folder.run("cut", 1).checkpoint(3))
    shutil.rmtree(folder.run("cut", 1).path / "evals")
    folder.log("cut", 1).unlink(missing_ok=True)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    cluster = ray.cluster_utils.Cluster()
    try:
        cluster.add_node(num_cpus=0, object_store_memory=2**27, include_dashboard=False)
        cluster.add_node(num_cpus=4, num_gpus=2, object_store_memory=2**27)
        values = study_values(qwen3, direction, address=cluster.address)
        values["arms"]["baseline"] = {}
        main(["study", study_file(tmp_path, values), "--out", str(folder.path)])
    finally:
        cluster.shutdown()

    # Each job logs the steps that it takes, so this shows that step 3 was trained anew and the others were not.
    assert steps_logged(folder.log("cut", 1)) == [3]
    assert steps_logged(folder.log("baseline", 1)) == [1, 2, 3]
    resumed, unbroken = folder.run("cut", 1), finished.run("cut", 1)
    assert resumed.metrics()[:2] == unbroken.metrics()[:2]
    assert resumed.rollouts(3) == unbroken.rollouts(3)
    before, after, again = (
        flat(read_weights(r.checkpoint(s))) for r, s in [(unbroken, 2), (unbroken, 3), (resumed, 3)]
    )
    print(apart := (again - after).norm() / (after - before).norm())
    assert apart < 1e-5
    assert all(receipt["edited"] == 0 for receipt in folder.run("baseline", 1).metrics()[0]["receipts"].values())


def check_preflight(tmp_path, values, capfd):
    main(["preflight", study_file(tmp_path, values)])
    said = capfd.readouterr().out
    print(said)
    assert "The preflight passed" in said and said.count("a strong trial adapter") == 2
    assert ", kl 0, " in said.split("step 2")[0] and said.count("reference edited") == 2


def test_the_preflight_on_qwen3_5(tmp_path, capfd):
    values = tiny_run(save_model(tmp_path / "model", "qwen3.5"), dtype="bfloat16")
    values["training"] |= {"prompts": 2, "gradient_checkpointing": False}
    check_preflight(tmp_path, values, capfd)


@pytest.mark.gpu
def test_the_preflight_with_cuda_graphs_and_sleep_in_bfloat16(qwen3, tmp_path, capfd, monkeypatch):
    monkeypatch.delenv("VLLM_ENABLE_V1_MULTIPROCESSING")
    check_preflight(tmp_path, tiny_run(qwen3, dtype="bfloat16"), capfd)
