"""How a model is shown tools, how its calls are read, and how their results are written for it."""

import copy
import inspect
import re
from collections.abc import Mapping, Sequence, Set
from functools import cached_property
from typing import Any

from caft.errors import CaftError
from caft.models.templates import ChatTemplate
from caft.models.tokens import Tokens
from caft.reading.conversations import Conversation
from caft.reading.messages import Message, Tools
from caft.settings.extras import require

_PREAMBLE = """\
{%- set caft = namespace(chat=[], tools=tools, results=[]) -%}
{%- for message in messages -%}
  {%- if message.role == 'tool' -%}
    {%- set caft.results = caft.results + ['<tool_response>\\n' ~ message.content ~ '\\n</tool_response>'] -%}
    {%- if loop.last or loop.nextitem.role != 'tool' -%}
      {%- set caft.chat = caft.chat + [{'role': 'user', 'content': caft.results | join('\\n')}] -%}
      {%- set caft.results = [] -%}
    {%- endif -%}
  {%- else -%}
    {%- set content -%}
      {%- if message.role == 'user' and caft.tools -%}
        {{- 'Tools:\\n' -}}
        {%- for tool in caft.tools -%}{{- tool.function | tojson ~ '\\n' -}}{%- endfor -%}
        {{- 'Call one with <tool_call>{"name": ..., "arguments": {...}}</tool_call>\\n\\n' -}}
        {%- set caft.tools = none -%}
      {%- endif -%}
      {{- message.content or '' -}}
      {%- for call in message.tool_calls or [] -%}
        {{- '\\n' if message.content or not loop.first -}}
        {{- '<tool_call>' ~ {'name': call.function.name, 'arguments': call.function.arguments} | tojson -}}
        {{- '</tool_call>' -}}
      {%- endfor -%}
    {%- endset -%}
    {%- set caft.chat = caft.chat + [{'role': message.role, 'content': content}] -%}
  {%- endif -%}
{%- endfor -%}
{%- set messages = caft.chat -%}
{%- set tools = none +%}"""
"""Jinja that goes before a template with no tools, and turns tools, calls and results into plain messages."""

_CALL_FORM = {"type": "function", "function": "{content}"}
_FIELDS = {
    "tool_calls": {
        "open_pattern": r"\n?<tool_call>",
        "close_pattern": r"</tool_call>\s*",
        "repeats": True,
        "content": "json",
        "transform": _CALL_FORM,
    },
    "content": {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""},
}
_SCHEMA_BEFORE_5_13 = {
    "type": "object",
    "properties": {
        "role": {"const": "assistant"},
        "content": {"type": "string", "x-regex-substitutions": [[r"\n?<tool_call>.*?</tool_call>\s*", ""]]},
        "tool_calls": {
            "type": "array",
            # A call that is never closed is taken as empty, which is not JSON.
            "x-regex-iterator": r"<tool_call>(.*?(?=</tool_call>)|)",
            "items": {
                "type": "object",
                "properties": {"type": {"const": "function"}, "function": {"x-parser": "json"}},
            },
        },
    },
}
"""The same form of a reply, for the older transformers that vLLM needs."""

_QUESTION = {"role": "user", "content": "?"}


def add_tools(tokenizer: Any) -> Any:
    """Give a tokenizer whose chat template has no tools the ones that caft gives it, and return it.

    TRL's GRPOTrainer then takes the model, and writes the tokens that caft does. Any other tokenizer is left alone.
    """
    if not tokenizer.chat_template:
        raise CaftError("tools need a chat template, and this model has none: set model.template.chat_template")
    if ChatTemplate(tokenizer, {}).writes_calls():
        return tokenizer
    tokenizer.chat_template = _PREAMBLE + tokenizer.get_chat_template()
    if _reads_templates(tokenizer):
        opening = ChatTemplate(tokenizer, {}).opening_of_reply
        tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": opening, "fields": _FIELDS}
    else:
        tokenizer.response_schema = _SCHEMA_BEFORE_5_13
    return tokenizer


def _reads_templates(tokenizer: Any) -> bool:
    return "prefix" in inspect.signature(tokenizer.parse_response).parameters


class ToolFormat:
    """A model's own format for tools, or caft's if it has none. The tokenizer that is given stays as it is."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any], ends: Set[int]) -> None:
        own, options = copy.copy(tokenizer), dict(options)
        own.chat_template = options.pop("chat_template", None) or tokenizer.chat_template
        self.template = ChatTemplate(add_tools(own), options, ends)
        self._check_reads_calls()

    @cached_property
    def parser(self) -> Any:
        """A tokenizer that can read the model's calls. TRL knows the formats of the models that do not state theirs."""
        tokenizer = self.template.tokenizer
        if getattr(tokenizer, "response_template" if _reads_templates(tokenizer) else "response_schema", None):
            return tokenizer
        require("trl")
        from trl.chat_template_utils import add_response_schema

        try:
            return add_response_schema(tokenizer)
        except ValueError:
            raise CaftError(
                "this model's chat template writes calls in a form that neither transformers nor TRL can read: give "
                "its tokenizer a response_template, or set model.template.chat_template to one with no tools"
            ) from None

    def _check_reads_calls(self) -> None:
        """A format that could not be read would make every call look malformed, and every episode fail."""
        function = {"name": "a_tool", "arguments": {"path": "a file"}}
        written = self.tokens_of(
            {"role": "assistant", "content": "", "tool_calls": [_CALL_FORM | {"function": function}]}
        )
        tag = re.search(r"<[^>]*tool[^>]*>", self.template.tokenizer.decode(written))
        self._opening_of_call = tag[0] if tag else None
        read = self.reply(written, self.template.tokens([_QUESTION], "a trial", for_reply=True), ()) or {}
        if [call["function"] for call in read.get("tool_calls") or ()] != [function]:
            raise CaftError(
                "in a trial, a call that this model's chat template wrote could not be read back: upgrade "
                "transformers, or give the tokenizer a response_template that suits its chat template"
            )

    def reply(self, tokens: Tokens, before: Tokens, tools: Tools) -> Message | None:
        """Read a turn that the model wrote after the tokens `before`. None means that a call in it is malformed."""
        parser = self.parser
        context = {"prefix": list(before), "tools": list(tools)} if _reads_templates(parser) else {}
        try:
            message = dict(parser.parse_response(list(tokens), **context))
        except (ValueError, TypeError, RecursionError):
            return None
        end = parser.decode(tokens[-1:]) if tokens[-1] in self.template.ends else ""
        message["content"] = (message.get("content") or "").removesuffix(end)
        if self._opening_of_call and self._opening_of_call in message["content"]:
            return None  # Some parsers take a call that they cannot read for text.
        for call in message.get("tool_calls") or ():
            function = call.get("function")
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                return None
            function["arguments"] = function.get("arguments") or {}
        return message

    def tokens_of(self, reply: Message) -> Tokens:
        """The tokens in which the model would write `reply`."""
        return self.template.trajectories(Conversation([_QUESTION, reply], [1], (), "a demonstration"))[0].answer

    def results(self, messages: Sequence[Message]) -> Tokens:
        """The tokens between a turn that made calls and the next: the tools' `messages`, and the next turn's opening.

        They are cut from a made-up chat, because a template may write the real one's earlier turns in another way.
        """
        call = {"type": "function", "function": {"name": messages[0]["name"], "arguments": {}}}
        chat: list[Message] = [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}]
        called = list(self.template.tokens(chat, "a tool's result"))
        while not self.template.tokenizer.decode(called[-1]).strip():
            called.pop()
        whole = self.template.tokens([*chat, *messages], "a tool's result", for_reply=True)
        places = [place for place, token in enumerate(whole) if token == called[-1]]
        after = whole[places[called.count(called[-1]) - 1] + 1 :]
        return after[1:] if after[0] in self.template.ends else after  # GLM's models stop on the next speaker's tag.
