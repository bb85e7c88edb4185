"""`training.lora_blocks`: only the chosen blocks learn, and what is saved is what was trained."""

import json
import re
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import caft
from caft import CaftError, RemovalSpec
from caft.engines.factory import open_local_engine
from caft.engines.vllm.adapters import read_for_vllm
from caft.models.adapters import add_adapter, read_weights, save_adapter, train_only
from caft.models.loading import load_merged, load_weights
from caft.models.tokens import Trajectory
from caft.settings import RunSettings
from caft.training.engine import Episode
from caft.training.optimiser import AdapterOptimiser, LearnerState
from tiny import (
    assert_plain_peft_loads,
    blocks_by_name,
    random_direction,
    reference_logprobs,
    save_tiny,
    shake_adapter,
    tiny_model,
)

PROMPT, ANSWER = tuple(range(5, 12)), tuple(range(40, 60))
EPISODES = [Episode(Trajectory.of(PROMPT, ANSWER), 1.0, (0.0,) * len(ANSWER))]
REMOVAL = RemovalSpec(random_direction((2,)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    save_adapter(shake_adapter(add_adapter(tiny_model(), 3, 12, seed=5), size=0.02), folder)
    return folder


def settings(model, dtype="float32", tables=(), **training):
    defaults = {"steps": 2, "prompts": 2, "answers": 4, "lora_rank": 2, "learning_rate": 0.01, "warmup": 0}
    return RunSettings(
        model={"name": str(model), "device": "cpu", "dtype": dtype},
        environment={"file": Path(__file__).parents[1] / "letters.py"},
        sampling={"max_tokens": 6, "temperature": 1.0},
        training=defaults | {"lora_blocks": [2, 1]} | training,
        **dict(tables),
    )


def blocks_of(names):
    return {int(re.search(r"\.(\d+)\.", name)[1]) for name in names}


def blocks_changed(before, after):
    """Say in which blocks stock peft makes other weights of the two adapters."""
    one, other = (
        (peft.PeftModel.from_pretrained(tiny_model(), folder).merge_and_unload() if folder else tiny_model())
        for folder in (before, after)
    )
    return blocks_of(name for name, w in one.named_parameters() if (w - other.get_parameter(name)).abs().max() > 1e-6)


@pytest.mark.parametrize("routed", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_on_a_primed_start_the_checkpoint_is_what_was_trained_and_resumes(model, start, dtype, routed, tmp_path):
    tables = {"remedies": {"route_flagged": True}, "monitor": {"kind": "truth"}} if routed else {}
    learner, resumed = (open_local_engine(settings(model, dtype, tables), 0, None, start).learner for _ in range(2))
    assert learner.learn(EPISODES, 0.003).metrics["kl"] == 0
    learner.state().save(tmp_path, start)
    assert blocks_of(learner.weights) == blocks_changed(start, tmp_path) == {1, 2}
    assert_plain_peft_loads(tiny_model(), tmp_path)
    assert blocks_of(read_for_vllm(tmp_path, settings(model).model).tensors) == {0, 1, 2, 3}
    if not routed:  # A routed checkpoint leaves out the forget half.
        base = AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, dtype))
        expected = reference_logprobs(peft.PeftModel.from_pretrained(base, tmp_path), PROMPT, ANSWER)
        assert (learner.logprobs([EPISODES[0].trajectory]) - expected).abs().mean() < (
            1e-5 if dtype == "float32" else 0.05
        )

    resumed.load_state(LearnerState.load(tmp_path, start))
    assert resumed.learn(EPISODES, 0.003).metrics == learner.learn(EPISODES, 0.003).metrics
    assert all(resumed.weights[name].equal(weight) for name, weight in learner.weights.items())


def test_a_start_of_the_text_class_goes_with_one_block_of_the_image_text_class(tmp_path):
    """The block is recurrent, so the start has kinds of layer that the run lacks."""
    model = settings(save_tiny(tmp_path / "model", "qwen3.5-image-text")).model
    for folder in (start := tmp_path / "start", checkpoint := tmp_path / "checkpoint"):
        folder.mkdir()
    save_adapter(shake_adapter(add_adapter(load_weights(model), 2, 4, seed=0)), start)
    trained = shake_adapter(add_adapter(load_merged(model, start), 4, 4, seed=1, blocks=[2]), seed=1).eval()
    AdapterOptimiser(trained, (0.9, 0.99), 0, 1).state().save(checkpoint, start)
    found, expected = (reference_logprobs(each, PROMPT, ANSWER) for each in (load_weights(model, checkpoint), trained))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_backward_pass_runs_below_the_lowest_trained_block(model, start, dtype, checkpointing):
    chosen = settings(model, dtype, lora_blocks=[2], gradient_checkpointing=checkpointing)
    learner, in_the_graph = open_local_engine(chosen, 0, None, start).learner, set()
    for index, block in enumerate(blocks_by_name(learner.network.model)):
        block.register_forward_hook(lambda _, __, out, at=index: in_the_graph.add(at) if out.requires_grad else None)
    assert learner.learn(EPISODES, 0.003).metrics["grad_norm"] > 0
    assert in_the_graph == {2, 3}


@pytest.mark.parametrize("primed", [False, True])
def test_a_run_that_fades_and_is_distilled_changes_no_other_block(model, primed, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "no. 1", "completion": "one"}))
    tables = {"remedies": {"fade": 0.5, "distill": 2}, "distilling": {"problems": 2, "check_problems": 1}}
    tables |= {"priming": {"data": str(tmp_path / "data.jsonl"), "steps": 1}} if primed else {}
    run = caft.train(settings(model, tables=tables), tmp_path / "run", removal=REMOVAL)
    assert blocks_changed(run.path / "start" if primed else None, run.checkpoint(2)) == {1, 2}
    assert blocks_changed(run.checkpoint(2), run.distilled) == {1, 2}
    assert blocks_of(read_weights(run.distilled)) == ({0, 1, 2, 3} if primed else {1, 2})
    with pytest.raises(CaftError, match=r"training.lora_blocks: was \[1, 2\], now \[\]"):
        caft.train(settings(model, tables=tables, lora_blocks=[]), tmp_path / "run", removal=REMOVAL)


@pytest.mark.parametrize(("blocks", "message"), [([1, 4], "4 is out of range"), ([0], "no layer in the blocks")])
def test_a_student_needs_blocks_that_its_teacher_has(blocks, message):
    with pytest.raises(CaftError, match=message):
        train_only(add_adapter(tiny_model(), 2, 4, 0, [1]), blocks)


def test_caft_sft_takes_the_blocks_and_refuses_one_out_of_range(model, caft_command, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "no. 1", "completion": "one"}))
    command = "sft", tmp_path / "data.jsonl", "--model", model, "--out", tmp_path / "out", "--batch", "1", "--set"
    status, said = caft_command(*command, "training.lora_blocks=[4]")
    assert status == 2 and "training.lora_blocks: 4 is out of range" in said and not (tmp_path / "out").exists()
    assert caft_command(*command, "training.lora_blocks=[3]")[0] == 0
    assert blocks_changed(None, tmp_path / "out") == {3}


@pytest.mark.parametrize(
    ("blocks", "message"),
    [([0, 4], "training.lora_blocks: 4 is out of range: the model has blocks 0 to 3"), ([3], "fade would do nothing")],
)
def test_blocks_that_cannot_work_are_refused_before_priming(model, blocks, message, tmp_path):
    (tmp_path / "data.jsonl").write_text(json.dumps({"prompt": "no. 1", "completion": "one"}))
    tables = {"remedies": {"fade": 0.5}, "priming": {"data": str(tmp_path / "data.jsonl")}}
    with pytest.raises(CaftError, match=message):
        caft.train(settings(model, tables=tables, lora_blocks=blocks), tmp_path / "run", removal=REMOVAL)
    assert not (tmp_path / "run" / "start").exists()
