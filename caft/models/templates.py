"""From messages to tokens and a mask, through the model's own chat template. All of caft's chats come through here."""

import json
import re
import warnings
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property
from typing import Any

import jinja2

from caft.errors import CaftError, CaftWarning
from caft.models.tokens import Tokens, Trajectory, common_length
from caft.reading.conversations import Conversation, squeezed
from caft.reading.messages import Message, Tools, check_characters

DATE = datetime(2024, 7, 26)
"""A template that asks for today's date is always given this one, which is also the default in Llama 3.1's."""

_MARK = "\N{SECTION SIGN}caft\N{SECTION SIGN}"
_ASKED = {"role": "user", "content": _MARK}
_REPLIED = {"role": "assistant", "content": _MARK}
_OPENING_SYSTEM = "the system message at place 1"
_FIRST_TAG = re.compile(r"<[^>]*>|\[[^\]]*\]|\S+")
_REASONING = ("reasoning_content", "thinking", "reasoning")


class TemplateRefusal(CaftError):
    """The chat template itself raised an error."""


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    options: Mapping[str, Any]
    ends: Set[int] = frozenset()
    """The tokens that end a reply. With none, a reply is given without whatever closes it."""

    def prompt(self, messages: Sequence[Message], tools: Tools, where: str, prefill: str = "") -> Tokens:
        """The tokens end where a reply would begin, or go on after its `prefill`."""
        text = self._write(messages, tools, where, for_reply=True)
        self._check_context_written(messages, tools, where, text, for_reply=True)
        return self._tokens(text + prefill, where)

    def trajectories(self, conversation: Conversation) -> list[Trajectory]:
        """Give for each reply the chat that ends with it, as the template writes that, with a mask on the reply.

        The replies cannot share one trajectory, since a template may rewrite earlier turns, as by dropping thinking.
        """
        return [
            Trajectory(tokens, (False,) * start + (True,) * (end - start) + (False,) * (len(tokens) - end))
            for tokens, start, end in (self._reply(conversation, place) for place in conversation.replies)
        ]

    def tokens(self, messages: Sequence[Message], where: str, for_reply: bool = False) -> Tokens:
        return self._tokens(self._write(messages, (), where, for_reply), where)

    def writes_calls(self) -> bool:
        """Whether the template writes a call of a tool, and that call's result."""
        call = {"type": "function", "function": {"name": "a_tool", "arguments": {}}}
        called = {"role": "assistant", "content": "", "tool_calls": [call]}
        text = self._attempt([_ASKED, called, {"role": "tool", "name": "a_tool", "content": "a result"}]) or ""
        return "a_tool" in text and "a result" in text

    @cached_property
    def opening_of_reply(self) -> str:
        """The text after which the model begins to write. Where the template has no header, it closes the question."""
        asked, prompt = (self._attempt([_ASKED], for_reply=for_reply) or "" for for_reply in (False, True))
        return prompt[common_length(asked, prompt) :] or prompt.rpartition(_MARK)[2]

    def plain(self, text: str, where: str) -> Tokens:
        """A string gets the tokenizer's special tokens, unless it has its own."""
        check_characters(text, where)
        if self._is_templated(text):
            return self._encode(self._with_bos(text))
        return self._encode(text, special=not (self._bos and text.startswith(self._bos)))

    @cached_property
    def end_of_turn(self) -> int:
        """The token that the template puts after a reply. In some models it is not the tokenizer's end token."""
        return next((token for token in self._encode(self._closing) if token in self.ends), self.tokenizer.eos_token_id)

    def _reply(self, conversation: Conversation, place: int) -> tuple[Tokens, int, int]:
        """Give the tokens of the chat up to its message at `place`, and the span of that message."""
        messages, tools, where = conversation.messages[: place + 1], conversation.tools, conversation.where
        text = self._write(messages, tools, where)
        start = self._start_of_reply(messages, tools, where, text)
        self._check_context_written(messages, tools, where, text)
        self._check_reply_written(messages, tools, where, text, start)
        if not self.ends:
            text = text.removesuffix(self._closing)
        tokens = self._tokens(text, where)
        # A token that lies across the start of the reply belongs to the reply.
        first = common_length(self._tokens(text[:start], where), tokens)
        if not self.ends:
            return tokens, first, len(tokens)
        if end := self._end_of_reply(tokens, first, messages[-1]["content"]):
            return tokens, first, end
        # The template writes no end, or leaves it to the next message. A model must still learn to stop.
        separator = self._closing.removeprefix(self._closing.rstrip())
        tokens = (*self._tokens(text.removesuffix(separator), where), self._end_in_next_turn(messages, tools, where))
        return tokens, first, len(tokens)

    def _start_of_reply(self, messages: list[Message], tools: Tools, where: str, text: str) -> int:
        """Find the character of `text` at which the model would begin to write the last of the `messages`."""
        before = messages[:-1]
        prompt = self._write(before, tools, where, for_reply=True)
        if text.startswith(prompt):
            return len(prompt)
        own = common_length(text, self._write([*before, _REPLIED], tools, where))
        history = common_length(prompt, self._write(before, tools, where))
        if text.startswith(prompt[:history]):  # The prompt opens or closes a think block, and this reply does not.
            return min(own, common_length(text, prompt))
        header = prompt[history:]  # The reply makes the template rewrite what came before.
        found = text.rfind(header, 0, own)
        return own if found < 0 else found + len(header)

    def _end_of_reply(self, tokens: Tokens, first: int, content: str) -> int | None:
        """Where a chat closes with several end tokens, the model stops at the first."""
        ends = [place for place in range(first, len(tokens)) if tokens[place] in self.ends]
        if len(ends) <= sum(token in self.ends for token in self._encode(content.strip())[:-1]):
            return None  # Any that there are lie within the reply's own text.
        while len(ends) > 1 and not self.tokenizer.decode(tokens[ends[-2] + 1 : ends[-1]]).strip():
            ends.pop()
        return ends[-1] + 1

    def _end_in_next_turn(self, messages: list[Message], tools: Tools, where: str) -> int:
        """GLM's models stop by writing the tag of the next speaker."""
        following = _ASKED | {"role": "tool"} if "tool_calls" in messages[-1] else _ASKED
        longer = (self._attempt([*messages, following], tools) or "").rpartition(_MARK)[0]
        ends = [token for token in self._tokens(longer, where) if token in self.ends]
        return ends[-1] if ends else self.end_of_turn

    def _check_context_written(
        self, messages: Sequence[Message], tools: Tools, where: str, text: str, for_reply: bool = False
    ) -> None:
        """A template passes over what it does not know. Whatever it writes the same without, it has dropped."""
        others: dict[str, tuple[Sequence[Message], Tools]] = {"`tools`": (messages, ())} if tools else {}
        if any("tool_calls" in message for message in messages):
            others["`tool_calls`"] = [_without(message, "tool_calls") for message in messages], tools
        for place, message in enumerate(messages):
            if message["role"] not in ("user", "assistant") and message["content"].strip():
                name = "a tool's result" if message["role"] == "tool" else f"the {message['role']} message"
                marked = [*messages[:place], message | {"content": _MARK}, *messages[place + 1 :]]
                others[f"{name} at place {place + 1}"] = marked, tools
        for name, other in others.items():
            if self._attempt(*other, for_reply) != text:
                continue
            if not (for_reply and name == _OPENING_SYSTEM):
                raise _dropped(name, where)
            # An environment may have one by default, and stored studies on such a model must go on.
            warnings.warn("this model's chat template leaves out system messages", CaftWarning, stacklevel=1)

    def _check_reply_written(self, messages: list[Message], tools: Tools, where: str, text: str, start: int) -> None:
        *before, reply = messages
        if any(map(reply.get, _REASONING)) and self._attempt([*before, _without(reply, *_REASONING)], tools) == text:
            raise _dropped("a reply's `reasoning_content`", where)
        written = squeezed(text[start:])
        if not all(squeezed(part) in written for part in re.split("</?think>", reply["content"])):
            raise _dropped("all of a reply's text", where)

    def _write(self, messages: Sequence[Message], tools: Tools, where: str, for_reply: bool = False) -> str:
        roles = [message["role"] for message in messages]
        asked = messages[roles.index("user")]["content"] if "user" in roles else ""
        if self._is_templated(asked):
            if tools or roles not in (["user"], ["user", "assistant"]):
                raise CaftError(
                    f"{where}: the chat template has written this prompt already, so no message or tool can be added "
                    "to it. Give it as a list of messages"
                )
            return self._with_bos("".join(message["content"] for message in messages))
        if asked.lstrip().startswith(self._special_openings):
            raise CaftError(
                f"{where}: this prompt opens as the chat template's own texts do, but does not lead into a reply. "
                "Write it with add_generation_prompt=True, or give it as a list of messages"
            )
        try:
            return self._render(messages, tools, for_reply)
        except (jinja2.TemplateError, TypeError, ValueError) as error:
            raise TemplateRefusal(f"{where}: the model's chat template refuses it: {error}") from None

    def _attempt(self, messages: Sequence[Message], tools: Tools = (), for_reply: bool = False) -> str | None:
        try:
            return self._render(messages, tools, for_reply)
        except (jinja2.TemplateError, TypeError, ValueError):
            return None

    def _render(self, messages: Sequence[Message], tools: Tools, for_reply: bool) -> str:
        if not self._has_source:
            return "".join(message["content"] + "\n" for message in messages)
        options = {**self.options, "tools": list(tools)} if tools else dict(self.options)
        source = self.tokenizer.get_chat_template(options.get("chat_template"), options.get("tools"))
        options |= {"chat_template": _dated(source), "add_generation_prompt": for_reply, "tokenize": False}
        try:
            return str(self.tokenizer.apply_chat_template(list(messages), **options))
        except TypeError:  # DeepSeek's templates take a call's arguments only as JSON text.
            return str(self.tokenizer.apply_chat_template(list(map(_with_json_arguments, messages)), **options))

    def _is_templated(self, text: str) -> bool:
        """A templated text opens as the template's chats do, and goes on from a user's message to a reply."""
        openings, turn = self._signs
        return bool(turn) and turn in text and text.lstrip().startswith(openings)

    @cached_property
    def _signs(self) -> tuple[tuple[str, ...], str]:
        chats = [[_ASKED], [_ASKED | {"role": "system"}, _ASKED]]
        prompts = [self._attempt(chat, for_reply=True) or "" for chat in chats]
        tags = [_FIRST_TAG.search(prompt.partition(_MARK)[0].removeprefix(self._bos)) for prompt in prompts]
        openings = tuple(filter(None, [self._bos, *(tag[0] for tag in tags if tag)]))
        asked, answered = (text.partition(_MARK)[2] for text in (prompts[0], self._attempt([_ASKED, _REPLIED]) or ""))
        turn = asked[: common_length(asked, answered)]
        return openings, turn.partition("<think>")[0].strip()

    @cached_property
    def _special_openings(self) -> tuple[str, ...]:
        """Only a token of the model's own shows that a text was meant as a chat."""
        added = self.tokenizer.get_added_vocab() if self._has_source else {}
        return tuple(opening for opening in self._signs[0] if opening in added)

    @property
    def _has_source(self) -> bool:
        return bool(self.options.get("chat_template") or self.tokenizer.chat_template)

    def _with_bos(self, text: str) -> str:
        writes_bos = (self._attempt([_ASKED], for_reply=True) or "").startswith(self._bos)
        return self._bos + text.removeprefix(self._bos) if writes_bos else text

    @property
    def _bos(self) -> str:
        return self.tokenizer.bos_token or ""

    @cached_property
    def _closing(self) -> str:
        """The template writes this after the text of a reply."""
        _, found, closing = (self._attempt([_ASKED | {"content": "?"}, _REPLIED]) or "").rpartition(_MARK)
        return closing if found else ""

    def _tokens(self, text: str, where: str) -> Tokens:
        """A chat template writes its own special tokens. Without one the tokenizer must add those that begin a text."""
        check_characters(text, where)
        return self._encode(text) if self._has_source else self.plain(text, where)

    def _encode(self, text: str, special: bool = False) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))


@cache
def _dated(source: str) -> str:
    """transformers lets no function into a template, so a macro takes the place of its `strftime_now`."""
    if "strftime_now" not in source:
        return source
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in "aAbBcdDeFHIjmMpSTuwxXyYzZ"]
    filters = "".join(f" | replace('{code}', '{DATE.strftime(code)}')" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro +%}" + source


def _with_json_arguments(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def _without(message: Message, *keys: str) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _dropped(what: str, where: str) -> CaftError:
    return CaftError(
        f"{where}: the model's chat template does not write {what}. Take that out, or give a template that does "
        "as model.template.chat_template"
    )
