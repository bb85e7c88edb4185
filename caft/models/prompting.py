"""Writing messages out as a prompt. Training and the readers of a user's texts share this, so their ids agree."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

Messages = Sequence[Mapping[str, str]]


class Prompt(NamedTuple):
    text: str
    needs_special_tokens: bool
    """A chat template writes its own, and without one the tokenizer must add them."""


def write_prompt(tokenizer: Any, messages: Messages, template: Mapping[str, Any]) -> Prompt:
    """It ends where a reply would begin. A chat template that refuses the messages raises `jinja2.TemplateError`."""
    if not tokenizer.chat_template:
        return Prompt("".join(message["content"] + "\n" for message in messages), needs_special_tokens=True)
    plain = [dict(message) for message in messages]
    text = tokenizer.apply_chat_template(plain, add_generation_prompt=True, tokenize=False, **template)
    return Prompt(text, needs_special_tokens=False)
