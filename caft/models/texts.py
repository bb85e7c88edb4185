"""A user's own texts and chats as token ids, with the positions at which they are to be read."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from caft.errors import CaftError
from caft.models.templates import ChatTemplate
from caft.models.tokens import Tokens
from caft.reading.conversations import Conversation
from caft.reading.messages import Message, Tools, is_chat, read_messages
from caft.removal.positions import first_edited
from caft.settings import ModelSettings

Text = str | Sequence[Message]
"""A plain string, or a chat."""

Positions = Literal["all", "after-first", "last", "reply", "response"]
"""`reply` is a chat's last reply. `response` adds the token before that, as a removal of that scope does."""

DEFAULT_TEMPLATE: Mapping[str, Any] = ModelSettings.model_fields["template"].default


class Located(NamedTuple):
    """A text, with the place that a message about it should name, such as "pairs.jsonl, line 3"."""

    text: Text
    where: str
    tools: Tools = ()


class Encoded(NamedTuple):
    """Token ids, which are read from the position `first` to the end."""

    tokens: Tokens
    first: int

    @property
    def positions(self) -> int:
        return len(self.tokens) - self.first


def default_positions(texts: Sequence[Located], of_chats: Positions) -> Positions:
    """Plain strings are read at all positions, and chats at `of_chats`. A mixture has no default."""
    is_plain = isinstance(texts[0].text, str)
    for text, where, _ in texts:
        _check_shape(text, where)
        if isinstance(text, str) != is_plain:
            raise CaftError(
                f"{where}: plain texts and chats are mixed, and by default they are read at different positions. "
                "Give one kind, or choose the positions"
            )
    return "all" if is_plain else of_chats


class TextEncoder:
    """A chat gets the ids that training runs, up to the end of its last reply and without what closes that."""

    def __init__(self, tokenizer: Any, config: Any, template: Mapping[str, Any]) -> None:
        """`config` is the text config of the model that will read the ids, and `template` holds options."""
        self.template, self._config = ChatTemplate(tokenizer, template), config

    def encode(self, located: Located, positions: Positions) -> Encoded:
        text, where, tools = located
        _check_shape(text, where)
        prompt, reply = self._prompt_and_reply(text, where, tools)
        tokens = prompt + reply
        self._check_fits(tokens, where)
        if positions in ("reply", "response") and not reply:
            raise CaftError(
                f"{where}: the positions {positions!r} need a chat that ends with the assistant's reply. "
                "Add one, or choose the positions 'last', 'after-first' or 'all'"
            )
        if positions == "after-first" and len(tokens) == 1:
            raise CaftError(f"{where}: it is one token long, so there is nothing after its first")
        firsts = {
            "all": 0,
            "after-first": 1,
            "last": len(tokens) - 1,
            "reply": len(prompt),
            "response": first_edited(len(prompt), "response"),
        }
        return Encoded(tokens, firsts[positions])

    def _prompt_and_reply(self, text: Text, where: str, tools: Tools) -> tuple[Tokens, Tokens]:
        """A plain string is all prompt."""
        if isinstance(text, str):
            return self.template.plain(text, where), ()
        *before, last = messages = read_messages(text, where)
        if last["role"] != "assistant":
            return self.template.prompt(messages, tools, where), ()
        if not before:
            raise CaftError(f"{where}: the chat needs a message before the assistant's reply")
        if not last["content"].strip() and "tool_calls" not in last:
            raise CaftError(f"{where}: the reply is empty")
        (trajectory,) = self.template.trajectories(Conversation(messages, [len(before)], tools, where))
        return trajectory.prompt, trajectory.answer

    def _check_fits(self, tokens: Tokens, where: str) -> None:
        if not tokens:
            raise CaftError(f"{where}: the tokenizer makes no tokens of it")
        longest = getattr(self._config, "max_position_embeddings", None)
        if longest and len(tokens) > longest:
            raise CaftError(f"{where}: it has {len(tokens):,} tokens, and the model reads at most {longest:,}")
        if max(tokens) >= self._config.vocab_size:
            raise CaftError(f"{where}: the model has no token {max(tokens)}. Is the tokenizer another model's?")


def _check_shape(text: Any, where: str) -> None:
    if not isinstance(text, str) and not is_chat(text):
        raise CaftError(
            f"{where}: expected a string, or a list of messages that each have a role and a content, "
            f"not {reprlib.repr(text)}"
        )
    if not text:
        raise CaftError(f"{where}: it is empty")
