"""`caft sft`, against AdamW and a hook that are written out by hand."""

import json
import os

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import by_hand
import caft
from caft import RemovalSpec
from caft.models.adapters import add_adapter, read_weights
from caft.runs.folder import RunFolder
from caft.seeds import derive_seed
from caft.training.schedule import indices_of_whole_epochs
from tiny import END, assert_plain_peft_loads, byte_tokenizer, random_direction, save_tiny, tiny_model

DIRECTION = random_direction((0, 2), rank=2)
TURNS = [("user", "Hello"), ("assistant", "Hi"), ("user", "More?"), ("assistant", "No.")]
ROWS = [
    {"prompt": "One", "completion": "first"},
    {"prompt": "Number two", "completion": "2nd"},
    {"messages": [{"role": role, "content": content} for role, content in TURNS]},
]
LESSONS = [[("One\n>", "first")], [("Number two\n>", "2nd")], [("Hello\n>", "Hi"), ("Hello\n>Hi\nMore?\n>", "No.")]]
RATE = 1e-3


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    save_tiny(folder / "model")
    DIRECTION.save(folder / "q.safetensors")
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    return folder


@pytest.fixture
def sft(inputs, caft_command, tmp_path):
    def run(*options, out="out", data=inputs / "data.jsonl"):
        fixed = ["--model", inputs / "model", "--out", tmp_path / out, "--batch", 2, "--learning-rate", RATE]
        return caft_command("sft", data, *fixed, "--set", "training.lora_rank=2", *options)

    return run


def test_the_precision_that_fastest_came_to_is_kept_on_another_machine(sft, tmp_path, monkeypatch):
    for instructions in (True, False):
        monkeypatch.setattr("caft.models.loading.computes_in_bfloat16", lambda on_gpu, has=instructions: has)
        assert sft("--steps", 1, "--set", "model.dtype=fastest")[0] == 0
        assert RunFolder(tmp_path / "out").read_record().model.dtype == "bfloat16"


def train_by_hand(spec, steps):
    tokenizer = byte_tokenizer()
    model = add_adapter(tiny_model(), 2, 32, derive_seed(0, "lora")).eval()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, weight_decay=0)
    losses = []
    for step in range(steps):
        logprobs = []
        for prompt, reply in (turn for row in indices_of_whole_epochs(3, 2, 0, step + 1) for turn in LESSONS[row]):
            answer = [*tokenizer.encode(reply), END]
            logits, _, _ = by_hand.answer_logits(model, spec, tokenizer.encode(prompt), answer)
            logprobs.append(by_hand.logprobs_of(logits, answer))
        loss = -torch.cat(logprobs).mean()
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1)
        optimiser.param_groups[0]["lr"] = RATE * (1 - step / steps)
        optimiser.step()
        losses.append(loss.item())
    return peft.get_peft_model_state_dict(model), losses


@pytest.mark.parametrize(
    ("options", "spec"),
    [
        ([], RemovalSpec(DIRECTION, scope="all")),
        (["--scope", "response", "--set", "training.gradient_checkpointing=true"], RemovalSpec(DIRECTION)),
        (
            ["--add", "--strength", 0.5, "--set", "training.micro_batch_tokens=8"],
            RemovalSpec(DIRECTION, 0.5, "all", "add"),
        ),
        (None, None),
    ],
)
def test_it_trains_a_plain_adapter_as_a_hand_written_loop_does(options, spec, sft, inputs, tmp_path):
    removal = [] if options is None else ["--direction", inputs / "q.safetensors", *options]
    status, printed = sft("--epochs", 2, *removal)
    assert status == 0 and "step 4/4" in printed

    weights, losses = train_by_hand(spec, steps=4)
    assert not RunFolder(tmp_path / "out").record()["early_rules"]
    rows, stored = RunFolder(tmp_path / "out").metrics(), read_weights(tmp_path / "out")
    assert [row["loss"] for row in rows] == pytest.approx(losses, rel=2e-6)
    learned = [name for name in weights if "lora_B" in name]
    ours, theirs = (torch.cat([found[name].flatten() for name in learned]) for found in (stored, weights))
    assert (ours - theirs).abs().sum() < 5e-5 * theirs.abs().sum()
    assert all(bool(row["receipt"]["edited"]) == bool(spec) for row in rows)
    assert_plain_peft_loads(tiny_model(), tmp_path / "out")
    carried = RemovalSpec.load(tmp_path / "out")
    assert (carried and carried.describe()) == (spec and spec.describe())


def test_it_resumes_to_the_same_bytes_and_its_adapter_is_sampled_by_its_path(sft, inputs, tmp_path, monkeypatch):
    options = ["--direction", inputs / "q.safetensors", "--steps", 5, "--set", "training.save_every=2"]
    assert sft(*options, out="unbroken")[0] == 0
    save_metrics = RunFolder.save_metrics

    def interrupt_step_four(run, row):
        save_metrics(run, row)
        if row["step"] == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "save_metrics", interrupt_step_four)
        assert sft(*options)[0] == 130
    status, printed = sft(*options)
    assert status == 0 and "step 3/5" in printed and "step 2/5" not in printed
    broken, unbroken = ((tmp_path / out / "adapter_model.safetensors").read_bytes() for out in ("out", "unbroken"))
    assert broken == unbroken
    assert "step" not in sft(*options)[1].replace(str(tmp_path), "")

    texts = caft.generate(tmp_path / "out", "One", removal="both", max_tokens=8, answers=4)
    assert texts["off"] != texts["on"]


def test_it_does_not_go_on_as_another_run(sft, inputs, tmp_path):
    assert sft("--steps", 1)[0] == 0
    other = tmp_path / "other.jsonl"
    other.write_text(json.dumps(ROWS[0]) + "\n" + json.dumps(ROWS[1]))
    refusals = {
        "training.steps: was 1, now 2": sft("--steps", 2),
        "removal: was None": sft("--steps", 1, "--direction", inputs / "q.safetensors"),
        "SHA-256 of the data": sft("--steps", 1, data=other),
        "is no fine-tuning to go on with": sft(out="."),
    }
    for message, (status, printed) in refusals.items():
        assert status == 2 and message in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", 1, "--epochs", 1], "give one of them"),
        (["--scope", "all"], "need a --direction"),
        (["--set", "training.warmup=3"], "--set training.warmup does nothing"),
        (["--set", "sampling.top_p=1"], "--set sampling does nothing"),
        (["--direction", "missing.safetensors"], "missing.safetensors"),
        (["--direction", "narrow.safetensors"], "width 8"),
    ],
)
def test_bad_options_are_refused_before_anything_is_written(options, message, sft, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    random_direction(width=8).save("narrow.safetensors")
    status, printed = sft(*options)
    assert status == 2 and message in printed and not (tmp_path / "out").exists()


def test_a_row_that_the_model_has_no_room_for_is_refused_by_its_line(sft, tmp_path):
    data = tmp_path / "long.jsonl"
    data.write_text(json.dumps(ROWS[0]) + "\n" + json.dumps({"prompt": "a" * 40000, "completion": "b"}))
    status, printed = sft(data=data)
    assert status == 2 and "long.jsonl" in printed and "2: this row has 40003 tokens" in printed


@given(st.integers(1, 30), st.integers(1, 9), st.integers(0, 3))
def test_each_epoch_takes_every_row_once(rows, size, epoch):
    steps = -(-rows // size)
    batches = [indices_of_whole_epochs(rows, size, 0, epoch * steps + step + 1) for step in range(steps)]
    assert sorted(row for batch in batches for row in batch) == list(range(rows))
    assert all(len(batch) == size for batch in batches[:-1])


def test_rows_from_a_pipe_train_as_a_files_do_and_other_rows_do_not_resume_them(sft, tmp_path):
    def piped(rows):
        reading, writing = os.pipe()
        with os.fdopen(writing, "w") as pipe:
            pipe.writelines(json.dumps(row) + "\n" for row in rows)
        with os.fdopen(reading):
            return sft(out="piped", data=f"/dev/fd/{reading}")

    assert sft()[0] == piped(ROWS)[0] == piped(ROWS)[0] == 0
    torch.testing.assert_close(read_weights(tmp_path / "piped"), read_weights(tmp_path / "out"), rtol=0, atol=0)
    status, printed = piped(ROWS[::-1])
    assert status == 2 and "SHA-256 of the data" in printed
