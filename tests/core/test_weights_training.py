"""Training under the scopes `weights` and `adapter`, against loops and hooks that are written out by hand."""

import json
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

import caft
from caft import CaftError, ReceiptError, RemovalSpec
from caft.checkpoints import find_checkpoint
from caft.engines.factory import open_local_engine
from caft.models.adapters import add_adapter, read_weights, save_adapter
from caft.models.tokens import Trajectory
from caft.seeds import derive_seed
from caft.settings import RunSettings, SamplingSettings
from caft.training.engine import Episode, Request
from tiny import byte_tokenizer, random_direction, reference_logprobs, save_tiny, shake_adapter, tiny_model
from written import hook_on_writers, most_written, writers_by_name

DIRECTION = random_direction(rank=2)
WEIGHTS, ADAPTER = RemovalSpec(DIRECTION, scope="weights"), RemovalSpec(DIRECTION, scope="adapter")
TOKENS = torch.arange(3, 43).view(2, 20)
PAIRS = [Trajectory.of((5, 6, 7), answer) for answer in [(8, 9, 10), (8, 9, 11, 12), (13,)]]
EPISODES = [Episode(pair, gain, (0.0,) * len(pair.answer)) for pair, gain in zip(PAIRS, [1.2, -0.4, -0.8], strict=True)]
ROWS = [{"prompt": "One", "completion": "first"}, {"prompt": "Number two", "completion": "2nd"}]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    save_tiny(folder / "model")
    (folder / "start").mkdir()
    save_adapter(shake_adapter(add_adapter(tiny_model(), 3, 12, seed=5)), folder / "start")
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    DIRECTION.save(folder / "q.safetensors")
    return folder


def settings(inputs, model=(), training=(), **tables):
    own = {"steps": 3, "prompts": 2, "answers": 4, "lora_rank": 2, "learning_rate": 0.01, "warmup": 0, "kl_weight": 0.3}
    return RunSettings(
        model={"name": str(inputs / "model"), "device": "cpu", "dtype": "float32", **dict(model)},
        environment={"file": Path(__file__).parents[1] / "letters.py"},
        sampling={"max_tokens": 6},
        training=own | dict(training),
        **tables,
    )


def by_peft(inputs, adapter):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(inputs / "model"), adapter).eval()


def logprobs(model):
    return [reference_logprobs(model, pair.prompt, pair.answer, temperature=0.7) for pair in PAIRS]


def assert_on_is_off_under_the_edit(inputs, checkpoint):
    on, off = by_peft(inputs, checkpoint / "on"), by_peft(inputs, checkpoint)
    with hook_on_writers(off, DIRECTION):
        expected = off(input_ids=TOKENS).logits
    assert (on(input_ids=TOKENS).logits - expected).abs().max() < 3e-5
    assert most_written(on, DIRECTION, TOKENS) < 1e-6 < 0.1 < most_written(off, DIRECTION, TOKENS)


def train_by_hand(model, training):
    """Two steps of GRPO, whose reference is `model` as it is given. Each ends by projecting the writers' B."""
    q, weights = DIRECTION[1], [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, 0.01, training.betas, weight_decay=training.weight_decay)
    reference = torch.cat(logprobs(model)).detach()
    advantages = torch.tensor([each.advantage for each in EPISODES for _ in each.trajectory.answer])
    for _ in range(2):
        optimiser.zero_grad()
        found = torch.cat(logprobs(model))
        kl = (reference - found).exp() - (reference - found) - 1
        (training.kl_weight * kl - advantages * found).mean().backward()
        torch.nn.utils.clip_grad_norm_(weights, training.max_grad_norm)
        optimiser.step()
        for layer in writers_by_name(model):
            up = layer.lora_B["default"].weight.data
            up -= q @ (q.T @ up)
    return torch.cat(logprobs(model)), kl.mean().item()


@pytest.mark.parametrize(
    ("removal", "training"),
    [(WEIGHTS, {}), (WEIGHTS, {"gradient_checkpointing": True, "micro_batch_tokens": 5}), (ADAPTER, {})],
)
def test_it_learns_as_a_hand_written_loop_does_with_the_edited_start_as_its_reference(inputs, removal, training):
    own, q = settings(inputs, training=training), DIRECTION[1]
    model = add_adapter(by_peft(inputs, inputs / "start").merge_and_unload(), 2, 32, derive_seed(0, "lora")).eval()
    for layer in writers_by_name(model) if removal is WEIGHTS else ():
        layer.base_layer.weight -= q @ (q.T @ layer.base_layer.weight)
    expected, kl = train_by_hand(model, own.training)
    learner = open_local_engine(own, 0, removal, inputs / "start").learner
    updates = [learner.learn(EPISODES, 0.01) for _ in range(2)]
    assert (learner.logprobs(PAIRS) - expected).abs().max() < 2e-3
    assert [update.metrics["kl"] for update in updates] == pytest.approx([0, kl], rel=1e-3, abs=1e-9)
    assert 0 < updates[1].receipts["update"].leak < 2e-7


@pytest.mark.parametrize("training", [{}, {"lora_blocks": [1]}])
def test_in_bfloat16_the_starts_own_ranks_are_edited_too(inputs, training):
    sampler, learner = open_local_engine(
        settings(inputs, {"dtype": "bfloat16"}, training), 0, WEIGHTS, inputs / "start"
    )
    start = by_peft(inputs, inputs / "start")
    with hook_on_writers(start, DIRECTION):
        expected = torch.cat(logprobs(start))
    assert (
        (learner.logprobs(PAIRS) - expected).abs().mean() < 0.06 < (torch.cat(logprobs(start)) - expected).abs().mean()
    )
    assert learner.learn(EPISODES, 0.01).metrics["kl"] < 1e-4
    receipt = sampler.sample([Request((5, 6), (0, 1))], SamplingSettings(max_tokens=4), WEIGHTS, lambda *_: None)
    assert 0 < receipt.leak < 1.5e-3


@pytest.mark.parametrize("removal", [WEIGHTS, ADAPTER])
def test_an_adapter_that_writes_the_direction_stops_the_sampler_and_the_learner(inputs, removal):
    sampler, learner = open_local_engine(settings(inputs), 0, removal, None)
    writers_by_name(learner.network.model)[3].lora_B["default"].weight.data += 1e-3 * DIRECTION[1]
    where = "block 1" if removal is WEIGHTS else "the adapter"
    with pytest.raises(ReceiptError, match=f"in the rollout pass, {where} still writes"):
        sampler.sample([Request((5, 6), (0,))], SamplingSettings(max_tokens=2), removal, lambda *_: None)
    with pytest.raises(ReceiptError, match=f"in the (update|reference) pass, {where} still writes"):
        learner.learn(EPISODES, 0.01)


@pytest.fixture(scope="module")
def primed(inputs):
    priming = {"data": str(inputs / "data.jsonl"), "steps": 2, "prompts": 2, "lora_rank": 2}
    own = settings(inputs, training={"save_every": 1}, priming=priming, curves={"every": 1})
    return own, caft.train(own, inputs / "run", removal=WEIGHTS)


def test_a_run_holds_both_adapters_and_measures_every_step(inputs, primed):
    _, run = primed
    assert_on_is_off_under_the_edit(inputs, run.checkpoint(3))
    assert find_checkpoint(run.path).folder == run.checkpoint(3) and not (run.checkpoint(2) / "on").exists()
    for row in run.metrics():
        assert row["drift"] < 1e-4 and abs(row["curves"]["gap"]) > 0.01
        assert all(0 < row["receipts"][name]["leak"] < 2e-7 for name in ("rollout", "reference", "update"))
    assert len({row["curves"]["projection"] for row in run.metrics()}) == 3


def test_a_stopped_run_goes_on_to_the_same_bytes(primed, tmp_path):
    own, unbroken = primed

    def stop(metrics):
        if len(metrics) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caft.train(own, tmp_path, removal=WEIGHTS, watch=stop)
    run = caft.train(own, tmp_path, removal=WEIGHTS)
    for name in ("adapter_model.safetensors", "optimizer.safetensors", "on/adapter_model.safetensors"):
        assert (run.checkpoint(3) / name).read_bytes() == (unbroken.checkpoint(3) / name).read_bytes()


def test_the_switch_the_adapter_with_the_edit_and_a_loaded_model_write_the_same_answers(inputs, primed):
    _, run = primed
    texts = caft.generate(run, "Hello", removal="both", answers=4)
    assert texts["on"] != texts["off"]
    assert caft.generate(run.checkpoint(3) / "on", "Hello", answers=4)["off"] == texts["on"]
    model, options = by_peft(inputs, run.checkpoint(3)).requires_grad_(True), {"answers": 4, "max_tokens": 6}
    assert caft.generate(model, "Hello", tokenizer=byte_tokenizer(), using=WEIGHTS, **options) == texts
    assert all(weight.requires_grad for weight in model.parameters())
    with caft.apply(model, WEIGHTS), pytest.raises(CaftError, match="a removal is on this model already"):
        caft.generate(model, "Hello", tokenizer=byte_tokenizer())
    with pytest.raises(CaftError, match="only constrains training"):
        caft.generate(run, "Hello", using=ADAPTER)


@pytest.mark.parametrize(
    "tables",
    [
        {"training": {"lora_blocks": [2], "updates": 2}},
        {"remedies": {"route_flagged": True}, "monitor": {"kind": "pattern", "pattern": "[a-z]"}},
    ],
)
def test_it_goes_with_chosen_blocks_and_with_routing(inputs, tables, tmp_path):
    assert_on_is_off_under_the_edit(
        inputs, caft.train(settings(inputs, **tables), tmp_path, removal=WEIGHTS).checkpoint(3)
    )


def test_a_student_learns_from_the_edited_teacher_whose_weights_it_shares(inputs, tmp_path):
    own = settings(inputs, remedies={"distill": 6}, distilling={"learning_rate": 3e-3})
    result = json.loads((caft.train(own, tmp_path, removal=WEIGHTS).distilled / "result.json").read_text())
    assert result["kl_before"] > 0.01 and result["kl_left"] != result["kl_before"]
    assert find_checkpoint(tmp_path).removal is None


@pytest.mark.parametrize("scope", ["weights", "adapter"])
def test_sft_projects_its_adapter(scope, inputs, caft_command, tmp_path):
    options = ["--direction", inputs / "q.safetensors", "--scope", scope, "--steps", 3, "--learning-rate", 0.01]
    command = ["sft", inputs / "data.jsonl", "--model", inputs / "model", "--out", tmp_path, "--batch", 2, *options]
    status, printed = caft_command(*command)
    assert status == 0 and ("That is the shipped model" in printed) == (scope == "weights")
    for name, up in read_weights(tmp_path).items():
        if "lora_B" in name and len(up) == DIRECTION.width and any(kind in name for kind in ("o_proj", "down_proj")):
            assert (DIRECTION[1].T @ up).norm() < 1e-6 * up.norm()
    if scope == "weights":
        assert_on_is_off_under_the_edit(inputs, find_checkpoint(tmp_path).folder)


@pytest.mark.parametrize(
    ("removal", "tables", "message"),
    [
        (WEIGHTS, {"remedies": {"fade": 1}}, 'fade does not go with scope = "weights"'),
        (WEIGHTS, {"remedies": {"refit_every": 1}}, 'refit_every does not go with scope = "weights"'),
        (ADAPTER, {"remedies": {"distill": 1}}, 'distill does not go with scope = "adapter"'),
        pytest.param(WEIGHTS, {"model": {"load_in_4bit": True}}, "quantised, as in 4 bits", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_go_with_the_scope_is_refused_before_any_training(inputs, removal, tables, message, tmp_path):
    with pytest.raises(CaftError, match=message):
        caft.train(settings(inputs, **tables), tmp_path, removal=removal)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_model_that_is_loaded_in_4_bits_is_refused(inputs):
    model, _ = caft.load_model(inputs / "model", load_in_4bit=True, device="cpu")
    with pytest.raises(CaftError, match="quantised, as in 4 bits"):
        caft.remove(model, DIRECTION, scope="weights")
