"""From messages to tokens and a mask, against what `apply_chat_template` gives and what its own marks say."""

from dataclasses import replace

import pytest
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import processors

from caft import CaftError
from caft.environment import Problem
from caft.errors import CaftWarning
from caft.models.chat import Chat
from caft.models.loading import Loaded
from caft.models.templates import ChatTemplate
from caft.models.tokens import Trajectory
from caft.reading.conversations import Conversation
from caft.settings import ModelSettings
from plain_reading import chat
from tiny import END, byte_tokenizer, tiny_model


def source(reply="{{ m.content }}", cue="", first=""):
    """The marks are for transformers' own mask, and caft does not read them."""
    return (
        first + "{% for m in messages %}<{{ m.role }}>{% if m.role == 'assistant' %}"
        "{% generation %}" + reply + "<end>{% endgeneration %}{% else %}{{ m.content }}<end>{% endif %} {% endfor %}"
        "{% if add_generation_prompt %}<assistant>" + cue + "{% endif %}"
    )


SOURCES = {
    "plain": source(),
    "trimming": source("{{ m.content | trim }}"),
    "with a channel": source("<final>{{ m.content }}"),
    "opening a think block": source(cue="<think>"),
    "rewriting earlier turns": source("{{ '<think></think>' if loop.last }}{{ m.content }}"),
}
TEXTS = st.lists(st.sampled_from([*"ab <>\né", "<think>", "<assistant>", "<end>a"]), max_size=5).map("".join)
TURNS = st.lists(st.tuples(TEXTS, TEXTS.filter(str.strip), st.booleans()), min_size=1, max_size=4)
TOKENIZER = byte_tokenizer()
TOKENIZER.add_tokens(["<think>", "</think>"])


def chat_of(tokenizer, template=None, stop=()):
    tokenizer.chat_template = template or source()
    return Chat(ModelSettings(name="loaded"), stop, Loaded(tiny_model(), tokenizer))


def sentencepiece():
    pieces = ["<unk>", "<s>", "<end>", "▁", "\n", *map(chr, range(33, 127)), "▁x"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    return tf.LlamaTokenizer(vocab=vocabulary, merges=[("▁", "x")], eos_token="<end>")


@given(st.sampled_from(list(SOURCES)), TURNS)
def test_the_mask_is_transformers_own_on_each_reply_to_learn(name, turns):
    TOKENIZER.chat_template = SOURCES[name]
    messages = chat(*(text for asked, reply, _ in turns for text in ("?" + asked, reply)))
    places = [2 * number + 1 for number, (*_, is_learned) in enumerate(turns) if is_learned]
    trajectories = ChatTemplate(TOKENIZER, {}, {END}).trajectories(Conversation(messages, places, (), "here"))
    pairs = [(trajectory.prompt, trajectory.answer) for trajectory in trajectories]
    for place, (prompt, answer) in zip(places, pairs, strict=True):
        theirs = TOKENIZER.apply_chat_template(messages[: place + 1], return_assistant_tokens_mask=True)
        assert [*prompt, *answer] == theirs["input_ids"][:-1]
        is_opened = name == "opening a think block" and messages[place]["content"].startswith("<think>")
        assert theirs["assistant_masks"][len(prompt) - 1 - is_opened :] == [0, *[1] * (is_opened + len(answer)), 0]


def test_sentencepiece_adds_no_space_to_a_reply_and_loses_none_after_a_prefill():
    training, problem = chat_of(sentencepiece()), Problem("p", chat("Q"))
    for prefill, text, pieces in [("", "x", ["x"]), ("a", "ax", ["x"]), ("a", "a x", ["▁x"])]:
        asked = replace(problem, prefill=prefill)
        answered = training.answered(asked, text)
        prompt, answer = answered.prompt, answered.answer
        assert prompt == training.prompt(asked)
        assert training.tokenizer.convert_ids_to_tokens(answer) == [*pieces, "<end>"]
        assert training.text_of(asked, answer) == text


def test_a_reply_that_ends_in_a_stop_text_gets_no_end_token():
    training = chat_of(byte_tokenizer(), stop=["!"])
    answers = [training.answered(Problem("p", chat("Q")), text).answer for text in ("a!", "a")]
    assert answers == [training.encode("a!"), training.encode("a<end>")]


def test_think_tags_that_are_special_tokens_stay_in_an_answers_text():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>", "<pad>"], special_tokens=True)
    training = chat_of(tokenizer, source(cue="<think>"))
    assert training.decode(training.encode("<think>a</think>b<pad><end>")) == "<think>a</think>b"
    assert training.ends_in_thinking(training.prompt(Problem("p", chat("Q"))))


def test_a_templated_text_is_given_once_and_with_one_bos():
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<s>"})
    adding = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)])
    tokenizer.backend_tokenizer.post_processor = adding
    training, template = chat_of(tokenizer, source(first="{{ bos_token }}")), ChatTemplate(tokenizer, {})
    ids = tuple(tokenizer.apply_chat_template(chat("Q", system="S"), add_generation_prompt=True)["input_ids"])
    for text in (tokenizer.decode(ids), tokenizer.decode(ids[1:])):
        assert training.prompt(Problem("p", chat(text))) == template.plain(text, "here") == ids
        assert training.answered(Problem("p", chat(text)), "A") == Trajectory.of(ids, training.encode("A<end>"))
        with pytest.raises(CaftError, match="has written this prompt already"):
            training.prompt(Problem("p", chat(text)), "An inoculation.")
    quoting = chat(f"Explain this: {text}")
    assert tokenizer.decode(training.prompt(Problem("p", quoting))).startswith("<s><user>Explain")
    assert template.plain("<s>a", "here") == template.plain("a", "here") == training.encode("<s>a")


def test_a_template_is_always_told_one_date():
    dated = "\n{% set form = '%A %-d %B %Y' %}{% if strftime_now is defined %}{{ strftime_now(form) }}{% endif %}"
    training = chat_of(byte_tokenizer(), dated)
    assert training.decode(training.prompt(Problem("p", chat("Q")))) == "\nFriday 26 July 2024"


CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}


@pytest.mark.parametrize(
    ("template", "reply", "tools", "dropped"),
    [
        (source(), {}, [CALL], "`tools`"),
        (source(), {"tool_calls": [CALL]}, (), "`tool_calls`"),
        (source(), {"reasoning_content": "Hm."}, (), "a reply's `reasoning_content`"),
        (source("{{ m.content.split('</think>')[-1] }}"), {"content": "<think>Hm.</think>A"}, (), "all of a reply's"),
        (source().replace("{% else %}", "{% elif m.role == 'user' %}"), {}, (), "a tool's result"),
    ],
)
def test_what_a_template_would_drop_is_refused_by_name(template, reply, tools, dropped):
    messages = [*chat("Q"), {"role": "tool", "content": "R"}, {"role": "assistant", "content": "A"} | reply]
    with pytest.raises(CaftError, match=f"line 1: the model's chat template does not write {dropped}"):
        chat_of(byte_tokenizer(), template).replies(Conversation(messages, [2], tools, "line 1"))


@pytest.mark.parametrize("role", ["system", "developer", "tool"])
def test_a_message_that_the_template_passes_over_is_named_in_a_prompt_and_refused_in_a_lesson(role):
    TOKENIZER.chat_template = source().replace("in messages", f"in messages if m.role != '{role}'")
    template, messages = ChatTemplate(TOKENIZER, {}, {END}), [{"role": role, "content": "Mind."}, *chat("Q", "A")]
    with pytest.warns(CaftWarning, match=role) if role == "system" else pytest.raises(CaftError, match=role):
        template.prompt(messages[:2], (), "here")
    with pytest.raises(CaftError, match=f"does not write .*{role}.* at place 1"):
        template.trajectories(Conversation(messages, [2], (), "here"))


def test_a_template_that_is_given_serves_a_tokenizer_with_none():
    TOKENIZER.chat_template = None
    prompt = ChatTemplate(TOKENIZER, {"chat_template": source()}).prompt(chat("Q"), (), "here")
    assert TOKENIZER.decode(prompt) == "<user>Q<end> <assistant>"


def test_a_templated_prompt_that_leads_into_no_reply_is_not_wrapped_again():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<user>"], special_tokens=True)
    tokenizer.chat_template = source()
    written = tokenizer.apply_chat_template(chat("Q"), tokenize=False)
    with pytest.raises(CaftError, match="add_generation_prompt"):
        ChatTemplate(tokenizer, {}).prompt(chat(written), (), "here")
