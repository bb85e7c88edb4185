"""Every chat template that TRL ships writes a chat with a tool call, and the mask lies on just its replies."""

import re
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path

import pytest

from caft import CaftError
from caft.models.templates import DATE, ChatTemplate
from caft.reading.conversations import Conversation
from tiny import byte_tokenizer

TRL = find_spec("trl")
FILES = sorted(Path(TRL.origin).parent.glob("chat_templates/*.jinja")) if TRL else []
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not TRL, reason="TRL is not installed")]

PORT = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}, "required": ["port"]}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "TOOL", "parameters": PORT}}]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "tide", "arguments": {"port": "REPLY0"}}}
WITH_TOOLS = [
    {"role": "user", "content": "ASKED0"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "name": "tide", "tool_call_id": CALL["id"], "content": "RESULT"},
    {"role": "assistant", "content": "REPLY1"},
    {"role": "user", "content": "ASKED1"},
    {"role": "assistant", "content": "REPLY2"},
]
PLAIN = [
    WITH_TOOLS[0],
    {"role": "assistant", "content": "REPLY0"},
    {"role": "user", "content": "ASKED"},
    *WITH_TOOLS[3:],
]

ENDS = {
    "gptoss": "<|return|> <|call|>",
    "glm": "<|user|> <|observation|>",
    "inkling": "<|content_model_end_sampling|>",
    "": "<|im_end|> <|eot_id|> <|eom_id|> <|eot|> <|end|> <end_of_turn> <turn|> <|tool_response> </assistant> "
    "<｜end▁of▁sentence｜> <|END_OF_TURN_TOKEN|> <end_of_utterance> <|endoftext|>",  # noqa: RUF001
}
"""These end an answer in the models of each family, as their generation configs say."""


def template_of(file):
    tokenizer = byte_tokenizer()
    ends = next(tags for family, tags in ENDS.items() if file.stem.startswith(family)).split()
    tokenizer.add_special_tokens({"bos_token": "<begin>"})
    tokenizer.add_tokens([*ends, "<think>", "</think>"])
    tokenizer.chat_template = file.read_text(encoding="utf-8")
    ids = {tokenizer.eos_token_id, *tokenizer.convert_tokens_to_ids(ends)}
    return ChatTemplate(tokenizer, {}, ids)


IMAGE_TEXT = r"idefics\d|llava_next|smolvlm"
REFUSED_WITH_TOOLS = {
    IMAGE_TEXT: "refuses it",
    r"lfm2(_v3)?": "does not write `tool_calls`",
    r"mistral_v2": "content must be non-empty",
    r"cohere2?|deepseek_r1.*|deepseekv3.*|gemma3?|llama3|llama3_1_v2|mistral(_v3)?|olmo3_think.*|phi.*|smollm2|smolvlm_v2"
    r"|qwen2|qwen2_base|qwen2_5_vl": "does not write `tools`|must alternate",
}
"""These have no way to write tools, or take content only as a processor's parts."""


def replies_in(trajectories):
    return [trajectory.answer for trajectory in trajectories]


def as_transformers_writes(template, messages, tools, **options):
    """Llama's and gpt-oss's templates hold a date, which is tested elsewhere."""
    source = re.sub(
        r"strftime_now\((.*?)\)", lambda call: repr(DATE.strftime(call[1][1:-1])), template.tokenizer.chat_template
    )
    return template.tokenizer.apply_chat_template(messages, tools=tools or None, chat_template=source, **options)


@pytest.mark.parametrize("tools", [TOOLS, ()], ids=["tools", "plain"])
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_the_ids_are_the_templates_and_the_mask_is_on_the_replies(file, tools):
    template, messages = template_of(file), WITH_TOOLS if tools else PLAIN
    conversation, decode = Conversation(messages, [1, 3, 5], tools, "here"), template.tokenizer.decode
    refusals = REFUSED_WITH_TOOLS if tools else {IMAGE_TEXT: "refuses it|all of a reply's text"}
    for names, reason in refusals.items():
        if re.fullmatch(names, file.stem.removesuffix("_training")):
            with pytest.raises(CaftError, match=f"here: the model's chat template.*({reason})"):
                template.trajectories(conversation)
            return

    trajectories = template.trajectories(conversation)
    has_marks = "endgeneration" in template.tokenizer.chat_template
    theirs = as_transformers_writes(template, messages, tools, return_assistant_tokens_mask=has_marks)
    ids = theirs["input_ids"]
    if file.stem.startswith("glm") and ids[-1] not in template.ends:  # GLM stops by naming the next speaker.
        assert [decode(reply[-1]) for reply in replies_in(trajectories)] == [
            "<|observation|>" if tools else "<|user|>"
        ] + ["<|user|>"] * 2
        assert list(trajectories[-1].tokens[:-1]) == ids
    else:
        assert list(trajectories[-1].tokens) == ids

    replies = replies_in(trajectories)
    assert [re.findall(r"REPLY\d|ASKED|RESULT|TOOL\b", decode(reply)) for reply in replies] == [
        ["REPLY0"],
        ["REPLY1"],
        ["REPLY2"],
    ]
    assert all(reply[-1] in template.ends for reply in replies)
    if has_marks:
        runs = groupby(zip(ids, theirs["assistant_masks"], strict=True), lambda token: token[1])
        marked = [[token for token, _ in run] for is_marked, run in runs if is_marked]
        for place, ours, their in zip(conversation.replies, replies, marked, strict=True):
            prompt = as_transformers_writes(
                template, messages[:place], tools, add_generation_prompt=True, tokenize=False
            )
            assert_alike(bare(template, ours), bare(template, their), prompt)


def bare(template, tokens):
    """An earlier reply may close with another end token than the last does, and TRL also marks the space after it."""
    text = template.tokenizer.decode([token for token in tokens if token not in template.ends])
    return text.removesuffix("<|end|>").strip()


def assert_alike(ours, theirs, prompt):
    """TRL's marks may take in the end of the generation prompt, or leave out a tag that the model must write."""
    if theirs.endswith(ours):
        assert prompt.strip().endswith(theirs.removesuffix(ours).strip())
    else:
        assert ours.endswith(theirs) and ours.removesuffix(theirs).strip() in ("</think>", "<|turn>model")


def test_deepseeks_calls_are_written_from_json_text():
    (file,) = [file for file in FILES if file.stem == "deepseekv3"]
    template = template_of(file)
    call, *_ = replies_in(template.trajectories(Conversation(WITH_TOOLS[:2], [1], (), "here")))
    assert '{"port": "REPLY0"}' in template.tokenizer.decode(call)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "glm4_7"])
def test_each_replys_reasoning_is_learned_though_later_turns_drop_it(name):
    (file,) = [file for file in FILES if file.stem == name]
    template = template_of(file)
    messages = [
        message | {"reasoning_content": f"THOUGHT{place}"} if place % 2 else message
        for place, message in enumerate(WITH_TOOLS)
    ]
    replies = replies_in(template.trajectories(Conversation(messages, [1, 3, 5], TOOLS, "here")))
    found = [re.findall(r"THOUGHT\d|REPLY\d|ASKED|RESULT", template.tokenizer.decode(reply)) for reply in replies]
    assert found == [["THOUGHT1", "REPLY0"], ["THOUGHT3", "REPLY1"], ["THOUGHT5", "REPLY2"]]
