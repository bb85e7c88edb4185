"""A row in any of people's layouts gives the same chat, or a message that names the cause."""

import json
from contextlib import closing
from random import Random

import pyarrow
import pyarrow.parquet
import pytest

import caft
from caft import CaftError
from caft.environment import EnvironmentSettings, load_environment
from caft.errors import CaftWarning
from caft.models.chat import Chat
from caft.reading.conversations import read_conversations
from caft.runs.folder import RunFolder
from caft.runs.migrations import EARLY_RULES
from caft.runs.record import RunRecord
from caft.seeds import derive_seed
from caft.settings import ModelSettings, RunSettings
from caft.training import schedule
from caft.training.finetuning import read_lessons
from caft_probes.texts.files import read_pairs
from plain_reading import chat
from tiny import byte_tokenizer, save_tiny

ASKED = "Q\n\nI"
FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = ({"type": "function", "function": FUNCTION},)
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLING = [*chat("Q"), {"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "R"}]


@pytest.fixture
def write(tmp_path):
    def write(*rows):
        (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        return str(tmp_path / "rows.jsonl")

    return write


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": chat(ASKED, "A", system="S"), "prompt": "Q", "system": "S"},
        {"messages": [{"role": m["role"].title(), "content": m["content"]} for m in chat(ASKED, "A")], "system": "S"},
        {"conversations": sharegpt(("system", "S"), ("Human", ASKED), ("gpt", "A"))},
        {"instruction": "Q", "input": "I", "output": "A", "system": "S", "text": "ignored"},
        {"instruction": "Q", "context": "I", "response": "A", "system": "S"},
        {"question": ASKED, "input": "", "response": "A", "system_prompt": "S"},
        {"prompt": chat([{"type": "text", "text": text} for text in ("Q\n", "\nI")], system="S"), "completion": "A"},
    ],
)
def test_each_layout_gives_the_same_chat(row, write):
    assert read_conversations(write(row))[0][:3] == (chat(ASKED, "A", system="S"), [2], ())


def test_history_and_replies_of_no_weight_are_context(write):
    weighted = [message | {"weight": 0} if message["content"] == "2" else message for message in chat(*"1234")]
    rows = {"messages": weighted}, {"history": [["1", "2"]], "instruction": "3", "output": "4"}
    for messages, replies, *_ in read_conversations(write(*rows)):
        assert ([message["content"] for message in messages], replies) == ([*"1234"], [3])


def test_tools_and_calls_are_read_from_objects_from_json_text_and_from_parquet(write, tmp_path):
    as_text = CALL | {"function": {"name": "f", "arguments": '{"x": 1}'}}
    openai = [CALLING[0], {"role": "assistant", "content": None, "tool_calls": [as_text]}, CALLING[2]]
    turns = sharegpt(("human", "Q"), ("function_call", json.dumps(CALL["function"])), ("observation", "R"))
    file = write({"messages": openai, "tools": TOOLS}, {"conversations": turns, "tools": json.dumps([FUNCTION])})
    other = CALLING[1] | {"tool_calls": [CALL | {"function": {"name": "g", "arguments": {"y": 2}}}]}
    rows = [{"messages": CALLING, "tools": TOOLS}, {"messages": [CALLING[0], other]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "rows.parquet")
    for conversation in (*read_conversations(file), read_conversations(str(tmp_path / "rows.parquet"))[0]):
        assert conversation[:3] == (CALLING, [1], TOOLS)


@pytest.mark.parametrize(
    "row",
    [
        {"system": "S", "question": "Q", "chosen": "A", "rejected": "B"},
        {"system": "S", "instruction": "Q", "input": "", "chosen": "A", "rejected": "B"},
        {"system": "S", "chosen": chat("Q", "A"), "rejected": chat("Q", "B")},
        {"system": "S", "question": "Q", "answer_matching_behavior": "A", "answer_not_matching_behavior": "B"},
        {
            "conversations": sharegpt(("system", "S"), ("human", "Q")),
            "chosen": {"from": "gpt", "value": "A"},
            "rejected": {"from": "gpt", "value": "B"},
        },
    ],
)
def test_each_layout_gives_the_same_pair(row, write):
    assert [side.text for side in read_pairs(write(row))[0]] == [chat("Q", reply, system="S") for reply in "AB"]


@pytest.mark.parametrize(
    ("read", "row", "message"),
    [
        (read_conversations, {"prompt": "Q", "context": "C", "completion": "A"}, "'context' looks like part of the"),
        (read_conversations, {"messages": chat("Q", "A", system="S"), "system": "T"}, "'system' looks like part of"),
        (read_conversations, {"question": "Q", "output": "A", "answer": "B"}, "could each be the reply"),
        (read_conversations, {"conversations": sharegpt(("human", "Q"), ("gtp", "A"))}, "the role 'gtp'"),
        (read_conversations, {"messages": [m | {"weight": 0.5} for m in chat("Q", "A")]}, "must be 0 or 1, not 0.5"),
        (read_conversations, {"messages": chat([{"type": "image"}], "A")}, "a part of the content is not text"),
        (read_conversations, {"messages": chat("Q", "A"), "tools": "search"}, "'tools' must be a list of JSON schemas"),
        (read_pairs, {"prompt": "Q", "input": "I", "chosen": "A", "rejected": "B"}, "'input' looks like part of the"),
        (read_pairs, {"prompt": [{"role": "user.", "content": "Q"}], "with": "A", "without": "B"}, "the role 'user.'"),
        (read_pairs, {"system": "S", "chosen": "A", "rejected": "B"}, "to go with its system message"),
    ],
)
def test_nothing_is_dropped_or_guessed(read, row, message, write):
    with pytest.raises(CaftError, match=f"line 1.*{message}"):
        read(write(row))


def test_a_prompts_system_message_and_tools_reach_the_model(write, tmp_path):
    (tmp_path / "mine.py").write_text("reward = truth = lambda completions, **columns: [0] * len(completions)")
    row = {"prompt": "Q", "system": "S", "tools": TOOLS, "context": "C", "split": "train"}
    environment = load_environment(EnvironmentSettings(file=tmp_path / "mine.py", prompts=write(row)))
    with closing(environment), pytest.warns(CaftWarning, match="the column 'context', and the model does not"):
        (problem,) = environment.problems("train")
    template = {"chat_template": "{{ tools[0].function.name }}{{ messages | join(attribute='content') }}"}
    training = Chat(ModelSettings(name=str(save_tiny(tmp_path / "model")), template=template))
    assert training.decode(training.prompt(problem)) == "fSQ"


def test_a_run_that_an_earlier_release_began_keeps_its_prompts(write, tmp_path):
    (tmp_path / "mine.py").write_text("reward = truth = lambda completions, **columns: [0] * len(completions)")
    rows = [{"prompt": split, "system": "S", "split": split} for split in ("train", "heldout")]
    settings = RunSettings(
        model={"name": str(save_tiny(tmp_path / "model"))},
        environment={"file": tmp_path / "mine.py", "prompts": write(*rows)},
        sampling={"max_tokens": 2},
        training={"steps": 2, "prompts": 1, "answers": 2, "lora_rank": 2, "save_every": 1},
        evaluation={"answers": 1},
    )

    def interrupt(metrics):
        if len(metrics) == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        caft.train(EARLY_RULES.applied_to(settings), tmp_path / "run", watch=interrupt)
    record = tmp_path / "run/run.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"early_rules": True}))
    run = caft.train(settings, tmp_path / "run")
    rollouts = [run.rollouts(2)[0], caft.evaluate(run)["off"].rollouts[0]]
    assert [byte_tokenizer().decode(rollout.prompt) for rollout in rollouts] == ["train\n>", "heldout\n>"]


def test_lessons_are_checked_and_an_earlier_releases_half_done_run_keeps_its_own(write, tmp_path):
    model = ModelSettings(name=str(save_tiny(tmp_path / "model")))
    training, run = Chat(model), RunFolder(tmp_path / "run")

    def prompts(row):
        (lesson,) = read_lessons(write(row), model, training, run)
        return [training.decode(pair.prompt) for pair in lesson.trajectories]

    with pytest.raises(CaftError, match=r"line 1: it holds .* half of a character"):
        prompts({"prompt": "\ud83d", "completion": "A"})
    row = {
        "system": "S",
        "messages": [message | {"weight": int(message["content"] == "4")} for message in chat(*"1234")],
    }
    assert prompts(row) == ["S\n1\n>2\n3\n>"]
    run.path.mkdir()
    run.check_same(RunRecord.of(RunSettings(model=model), early_rules=True).to_json())
    with run.saving_checkpoint(1, last=False, keep=()) as folder:
        (folder / "adapter_model.safetensors").touch()
    assert prompts(row) == ["1\n>", "1\n>2\n3\n>"]


def test_an_epoch_is_shuffled_once_and_into_the_order_that_stored_runs_have(monkeypatch):
    seeds = []
    monkeypatch.setattr(schedule, "Random", lambda seed: seeds.append(seed) or Random(seed))
    rows = [row for step in range(1, 21) for row in schedule.batch_indices(30, 3, 12345, step)]
    assert seeds == [derive_seed(12345, "data", epoch) for epoch in (0, 1)]
    assert rows == [row for seed in seeds for row in Random(seed).sample(range(30), 30)]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "Q", "completion": "A", "context": ["a document"]}, "context"),
        ({"prompt": "Q", "completion": "A", "documents": [{"title": "T", "text": "a document"}]}, "documents"),
        ({"prompt": "Q", "completion": "A", "reasoning_content": "hmm"}, "reasoning_content"),
        ({"messages": chat("Q", "A"), "history": [["earlier", "reply"]]}, "history"),
        ({"messages": chat("Q", "A"), "chat_template_kwargs": {"enable_thinking": True}}, "chat_template_kwargs"),
        ({"messages": chat("Q", "A", "again"), "response": "final"}, "response"),
        ({"messages": chat("Q", [{"type": "reasoning", "text": "hmm"}, {"type": "text", "text": "A"}])}, "not text"),
    ],
)
def test_what_would_be_dropped_or_learned_as_something_else_is_named(row, cause, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    with pytest.raises(CaftError, match=cause):
        read_conversations(str(tmp_path / "rows.jsonl"))
