"""Supervised answers from a user's file: whole chats, or prompts with their completions."""

from collections.abc import Iterator
from typing import NamedTuple

from caft.errors import CaftError
from caft.reading import read_records
from caft.reading.records import Record

Message = dict[str, str]


class Turn(NamedTuple):
    """One reply to learn, with the messages that lead up to it."""

    messages: list[Message]
    reply: str


class Conversation(NamedTuple):
    turns: list[Turn]
    where: str


def read_conversations(path: str) -> list[Conversation]:
    """A row has `messages`, of which the assistant's are learned, or else a `prompt` and a `completion`."""
    conversations = [Conversation(list(_turns(record)), record.where) for record in read_records(path)]
    if not conversations:
        raise CaftError(f"{path} holds no answers")
    return conversations


def _turns(record: Record) -> Iterator[Turn]:
    if record.has("messages") and record.has("completion"):
        raise record.fault("completion", "does not go with `messages`: give one of them")
    if record.has("messages"):
        field, given, messages = "messages", 0, _messages(record, "messages", None)
    elif record.has("prompt") or record.has("completion"):
        prompt = _messages(record, "prompt", "user")
        field, given, messages = "completion", len(prompt), prompt + _messages(record, "completion", "assistant")
    else:
        found = ", ".join(record.fields) or "no fields"
        raise CaftError(f"{record.where}: a row needs `messages`, or `prompt` and `completion`, and this has {found}")

    replies = [index for index in range(given, len(messages)) if messages[index]["role"] == "assistant"]
    if not replies or replies[0] == 0:
        raise record.fault(field, 'must hold a reply with the role "assistant", after a message to reply to')
    for index in replies:
        if not messages[index]["content"].strip():
            raise record.fault(field, "holds an empty reply")
        yield Turn(messages[:index], messages[index]["content"])


def _messages(record: Record, field: str, role_of_text: str | None) -> list[Message]:
    """With a `role_of_text`, a plain text is taken as one message of that role."""
    value = record.fields.get(field)
    if role_of_text and not isinstance(value, list):
        return [{"role": role_of_text, "content": record.text(field)}]
    if not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise record.fault(field, "must be a list of messages, each with a role and a content")
    parts = [Record(message, f"{record.where}, in {field!r}") for message in value]
    return [{"role": part.text("role"), "content": part.text("content")} for part in parts]
