"""A user's own texts and chats as token ids, with the positions at which they are to be read."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jinja2

from caft.errors import CaftError
from caft.models.prompting import Messages, write_prompt
from caft.models.tokens import Tokens
from caft.removal.positions import first_edited
from caft.settings import ModelSettings

Text = str | Messages
"""It is a plain string, or a chat."""

Positions = Literal["all", "after-first", "last", "reply", "response"]
"""`reply` is a chat's last reply. `response` adds the token before that, as a removal of that scope does."""

DEFAULT_TEMPLATE: Mapping[str, Any] = ModelSettings.model_fields["template"].default


class Located(NamedTuple):
    """A text, with the place that a message about it should name, such as "pairs.jsonl, line 3"."""

    text: Text
    where: str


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
    for text, where in texts:
        _check_shape(text, where)
        if isinstance(text, str) != is_plain:
            raise CaftError(
                f"{where}: plain texts and chats are mixed, and by default they are read at different positions. "
                "Give one kind, or choose the positions"
            )
    return "all" if is_plain else of_chats


@dataclass(frozen=True)
class TextEncoder:
    """A chat gets the ids that training runs: its prompt as the template writes it, then its reply, with no end."""

    tokenizer: Any
    config: Any
    """It is the text config of the model that will read the ids."""
    template: Mapping[str, Any]
    """These options go to the chat template."""

    def encode(self, located: Located, positions: Positions) -> Encoded:
        text, where = located
        _check_shape(text, where)
        prompt, reply = self._prompt_and_reply(text, where)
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

    def _prompt_and_reply(self, text: Text, where: str) -> tuple[Tokens, Tokens]:
        """A plain string is all prompt."""
        if isinstance(text, str):
            return self._ids(text, special=True), ()
        *before, last = text
        if last["role"] != "assistant":
            return self._prompt(text, where), ()
        if not before:
            raise CaftError(f"{where}: the chat needs a message before the assistant's reply")
        if not last["content"]:
            raise CaftError(f"{where}: the reply is empty")
        return self._prompt(before, where), self._ids(last["content"])

    def _prompt(self, messages: Messages, where: str) -> Tokens:
        try:
            prompt = write_prompt(self.tokenizer, messages, self.template)
        except jinja2.TemplateError as error:
            raise CaftError(f"{where}: the model's chat template refuses it: {error}") from None
        return self._ids(prompt.text, special=prompt.needs_special_tokens)

    def _ids(self, text: str, special: bool = False) -> Tokens:
        return tuple(self.tokenizer.encode(text, add_special_tokens=special, verbose=False))

    def _check_fits(self, tokens: Tokens, where: str) -> None:
        if not tokens:
            raise CaftError(f"{where}: the tokenizer makes no tokens of it")
        longest = getattr(self.config, "max_position_embeddings", None)
        if longest and len(tokens) > longest:
            raise CaftError(f"{where}: it has {len(tokens):,} tokens, and the model reads at most {longest:,}")
        if max(tokens) >= self.config.vocab_size:
            raise CaftError(f"{where}: the model has no token {max(tokens)}. Is the tokenizer another model's?")


def _check_shape(text: Any, where: str) -> None:
    is_chat = isinstance(text, Sequence) and all(map(_is_message, text))
    if not isinstance(text, str) and not is_chat:
        raise CaftError(
            f"{where}: expected a string, or a list of messages that each have a role and a content, "
            f"not {reprlib.repr(text)}"
        )
    if not text:
        raise CaftError(f"{where}: it is empty")
    for content in [text] if isinstance(text, str) else [message["content"] for message in text]:
        try:
            content.encode()
        except UnicodeEncodeError as error:
            raise CaftError(f"{where}: it holds {content[error.start]!a}, which is half of a character") from None


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(value.get(key), str) for key in ("role", "content"))
