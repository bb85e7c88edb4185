"""Files of pairs and of texts, and `caft fit` on them."""

import json
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

import caft
from caft import CaftError, Direction
from caft_experiments.cli import main
from caft_probes.texts.files import PAIR_FIELDS, read_pairs, read_texts
from caft_probes.texts.fitting import from_pairs, random_control
from plain_reading import chat
from tiny import random_direction, save_tiny

PAIRS = [("I love it", "I hate it, and always have"), ("Good", "Bad."), ("What a fine day", "Rain")]
CHATS = [chat("Say something", text) for pair in PAIRS for text in pair]


def write(file, *rows):
    file.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return str(file)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    save_tiny(folder / "model")
    write(folder / "pairs.jsonl", *({"with": first, "without": second} for first, second in PAIRS))
    write(folder / "chats.jsonl", *({"messages": messages} for messages in CHATS))
    write(folder / "empty-side.jsonl", {"with": "a", "without": "b"}, {"with": "a", "without": ""})
    random_direction().save(folder / "target.safetensors")
    random_direction(width=8).save(folder / "narrow.safetensors")
    (folder / "primed.toml").write_text('[model]\nname = "model"\n[priming]\nsteps = 1\n[fit]\nblocks = [3]\n')
    return folder


@pytest.fixture
def fit(folder, monkeypatch, capsys, tmp_path):
    """Runs `caft fit`, and gives its status, all that it printed, and any direction that it wrote."""
    monkeypatch.chdir(folder)

    def run(arguments):
        status, out = 0, tmp_path / "found.safetensors"
        try:
            main(["fit", *arguments.split(), *([] if "--out" in arguments else ["--out", str(out)])])
        except SystemExit as stop:
            status = stop.code
        return status, "".join(capsys.readouterr()), Direction.load(out) if out.exists() else None

    return run


@given(st.lists(st.tuples(st.text(), st.text()), min_size=1, max_size=3), st.sampled_from(PAIR_FIELDS))
def test_pairs_come_back_as_they_were_written(folder, pairs, fields):
    file = write(folder / "any.jsonl", *(dict(zip(fields[::-1], pair[::-1], strict=True)) for pair in pairs))
    assert [(first.text, second.text) for first, second in read_pairs(file)] == pairs
    assert [text for text, *_ in read_texts(file)] == [text for pair in pairs for text in pair]


@pytest.mark.parametrize(
    "row",
    [
        {"with": chat("Q", "A"), "without": chat("Q", "B")},
        {"prompt": "Q", "with": "A", "without": "B"},
        {"prompt": chat("Q"), "chosen": chat("Q", "A")[1:], "rejected": "B"},
        {"prompt": "Q", "chosen": chat("Q", "A"), "rejected": chat("Q", "B"), "messages": chat("Q", "A")},
    ],
)
def test_a_pair_of_chats_can_be_written_in_several_ways(tmp_path, row):
    ((first, second),) = read_pairs(write(tmp_path / "pairs.jsonl", row))
    assert (first.text, second.text) == (chat("Q", "A"), chat("Q", "B"))


def test_texts_are_lines_or_rows_and_a_conversation_gives_a_chat_for_each_reply(tmp_path):
    (lines := tmp_path / "a.txt").write_bytes(b"one\r\n\r\n[two]\r\n")
    assert read_texts(str(lines)) == [("one", f"{lines}, line 1", ()), ("[two]", f"{lines}, line 3", ())]
    assert [text for text, *_ in read_texts(write(tmp_path / "b", {"text": "a\nb"}, {"text": "c"}))] == ["a\nb", "c"]
    file = write(tmp_path / "c", {"messages": chat(*"1234")}, {"prompt": "Q", "completion": "A"})
    assert [text for text, *_ in read_texts(file)] == [chat(*"12"), chat(*"1234"), chat("Q", "A")]


@pytest.mark.parametrize(
    ("read", "rows", "message"),
    [
        (read_pairs, [], "holds no pairs"),
        (read_pairs, [{"with": "a", "without": "b"}, {"with": "a", "w/o": "b"}], "line 2: field 'without' is missing"),
        (read_pairs, [{"a": "a", "b": "b"}], "line 1: a row needs `with` and `without`.* this has a, b"),
        (read_pairs, [{"with": "a", "without": 3}], "line 1: field 'without' must be text"),
        (read_pairs, [{"with": ["a"], "without": "b"}], "line 1: field 'with' must be a list of messages"),
        (read_pairs, [{"with": "a", "without": "b", "chosen": "c"}], "line 1: a row holds one pair"),
        (read_pairs, [{"prompt": "Q", "with": [], "without": "b"}], "line 1: field 'with' holds no messages"),
        (read_pairs, [{"prompt": "Q", "with": chat("R", "a"), "without": "b"}], "line 1: .* a reply to `prompt`"),
        (read_texts, [], "holds no texts"),
        (read_texts, [{"body": "a"}], "line 1: a row needs `text`"),
        (read_texts, [{"text": "a"}, {"messages": chat("a", "b")}], "line 2: field 'text' is missing"),
    ],
)
def test_a_fault_in_a_file_names_its_line(tmp_path, read, rows, message):
    with pytest.raises(CaftError, match=message):
        read(write(tmp_path / "rows.jsonl", *rows))


def test_conversations_in_a_pipe_are_read_whole():
    reading, writing = os.pipe()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(json.dumps({"messages": chat("Q", "A")}))
    with os.fdopen(reading):
        assert [text for text, *_ in read_texts(f"/dev/fd/{reading}")] == [chat("Q", "A")]


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ("--blocks 1 3", {"blocks": [1, 3]}),
        ("pca --rank 2 --positions last", {"method": "pca", "rank": 2, "positions": "last"}),
    ],
)
def test_the_command_writes_what_from_pairs_gives(fit, arguments, options):
    status, printed, found = fit(f"{arguments} --pairs pairs.jsonl --model model --set model.revision=v1")
    expected = from_pairs(*caft.load_model("model"), PAIRS, **options)
    assert status == 0 and "of 3 pairs" in printed and found.blocks == expected.blocks
    for block in found.blocks:
        assert found[block].equal(expected[block]) and found.sizes[block].equal(expected.sizes[block])
    assert found.provenance["model"]["sha256"] == expected.provenance["model"]["sha256"]
    assert (found.provenance["model"]["revision"], found.provenance["file"]) == ("v1", "pairs.jsonl")


@pytest.mark.parametrize(
    ("arguments", "texts", "options"),
    [
        ("--texts chats.jsonl", CHATS, {}),
        ("--texts chats.jsonl --positions all --seed 3", CHATS, {"positions": "all", "seed": 3}),
        ("--pairs pairs.jsonl", [text for pair in PAIRS for text in pair], {}),
    ],
)
def test_the_command_writes_what_random_control_gives(fit, arguments, texts, options):
    status, printed, found = fit(f"random --target target.safetensors --model model {arguments}")
    expected = random_control(*caft.load_model("model"), random_direction(), texts, **options)
    assert status == 0 and "mean (q·h)²" in printed and found[1].equal(expected[1])


def test_a_study_gives_the_model_and_the_blocks_and_its_priming_is_warned_of(fit):
    status, printed, found = fit("--pairs pairs.jsonl --study primed.toml")
    assert status == 0 and "warning: [priming] does nothing" in printed and found.blocks == [3]


ON_PAIRS = "--model model --pairs pairs.jsonl"
CONTROL = "random --model model --texts chats.jsonl --target target.safetensors"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model model", "name the hacking checkpoint to fit on"),
        ("--pairs pairs.jsonl", "Give --model or --study"),
        ("--pairs pairs.jsonl --model nowhere", "cannot load the model nowhere"),
        ("--model model --pairs none.jsonl", "none.jsonl: no such file"),
        ("--model model --pairs empty-side.jsonl", "empty-side.jsonl, line 2, in 'without': it is empty"),
        ("--model model --texts chats.jsonl", "--texts is for a control"),
        ("pca --model model --texts chats.jsonl", "--texts does nothing with the method pca"),
        ("pca some/run --positions all", "--positions does nothing without --pairs"),
        (f"pca some/run {ON_PAIRS}", "give checkpoints or --pairs to fit on, and not both"),
        (f"joint {ON_PAIRS}", "method: Input should be 'mean-diff', 'pca' or 'logistic'"),
        (f"random {ON_PAIRS}", "needs a --target"),
        (f"{ON_PAIRS} --target target.safetensors", "needs a --target"),
        (f"{ON_PAIRS} --seed 0", "--seed does nothing"),
        (f"{ON_PAIRS} --unconfined", "--unconfined does nothing"),
        (f"{ON_PAIRS} --set fit.steps=3", "fit.steps does nothing here"),
        (f"{ON_PAIRS} --blocks 4", "block 4 is out of range"),
        (f"{ON_PAIRS} --rank 4", "can be at most 3"),
        (f"{ON_PAIRS} --positions reply", "pairs.jsonl, line 1, in 'with': the positions 'reply' need a chat"),
        (f"{ON_PAIRS} --out found.pt", "saved as .safetensors or .gguf"),
        (f"{ON_PAIRS} --rank 2 --out found.gguf", "GGUF holds one vector a block"),
        (f"{CONTROL} --pairs pairs.jsonl", "give --pairs or --texts to fit on, and not both"),
        (f"{CONTROL} --blocks 1", "--blocks does nothing for a control"),
        (f"{CONTROL} --set fit.rank=2", "fit.rank does nothing here"),
        (CONTROL.replace("target.s", "narrow.s"), "the direction has width 8"),
    ],
)
def test_a_users_error_exits_2_with_one_message_before_any_weights_load(fit, monkeypatch, arguments, message):
    monkeypatch.setattr("caft_probes.texts.files.load_weights", lambda settings: pytest.fail("the weights were loaded"))
    status, printed, found = fit(arguments)
    assert (status, found, printed.count("\n")) == (2, None, 1) and message in printed
